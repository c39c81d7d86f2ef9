"""Follows each frozen model over the data versions on which it was scored.

A frozen model is a submission together with the data version on which it was trained.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.metrics import roc_auc_score

from housecall_core.errors import InputError
from housecall_core.gold_standard import GoldStandard
from housecall_core.schemas.leaderboards import LeaderboardEntry
from housecall_core.schemas.reports import ReportManifest, ReportManifestRun
from housecall_stats.analysis.calibration import fit_calibration
from housecall_stats.analysis.curves import compute_binned_curves
from housecall_stats.analysis.partitions import PartitionDescription, describe_partition
from housecall_stats.analysis.suppression import Cell
from housecall_stats.analysis.threshold_metrics import compute_population_weights
from housecall_worker.egress.report_history import FrozenModelResult
from housecall_worker.egress.report_overlap import ApprovedDisclosures
from housecall_worker.reports.study_loading import load_stored_predictions
from housecall_worker.store.data_version import DataVersion
from housecall_worker.store.site_store import SiteStore
from housecall_worker.store.source_ids import read_evaluation_labels

# A leaderboard rounds a score to three decimals.
_AUROC_TOLERANCE = 0.000501


@dataclass(frozen=True)
class FrozenModelHistory:
    # Grouped by model, in the order of the latest leaderboard. A model's oldest version is first.
    results: list[FrozenModelResult]
    # The cohorts on which calibration is shown, by version name, except the report's own version.
    disclosed_cohorts: dict[str, Cell]


def follow_frozen_models(
    store: SiteStore,
    manifest: ReportManifest,
    evaluation: PartitionDescription,
    approved_disclosures: ApprovedDisclosures,
    *,
    is_exact: bool,
) -> FrozenModelHistory:
    """Return the results of every model that is frozen on a leaderboard of `manifest`.

    `evaluation` is the evaluation partition of the report's own data version.
    """
    runs_by_version = {
        leaderboard.version: list(zip(leaderboard.entries, runs, strict=True))
        for leaderboard, runs in zip(
            [*manifest.earlier, manifest.board],
            [*manifest.earlier_runs, manifest.runs],
            strict=True,
        )
        if leaderboard.version
    }
    results_by_model: dict[tuple[int, str], list[FrozenModelResult]] = {
        (entry.submission, entry.trained_on): []
        for runs in reversed(runs_by_version.values())
        for entry, _ in runs
        if entry.frozen
    }
    model_runs = [
        (version_name, entry, run)
        for version_name, runs in runs_by_version.items()
        for entry, run in runs
        if (entry.submission, entry.trained_on) in results_by_model
    ]
    versions = {version.name: version for version in store.list_versions(manifest.rules.name)}
    cohorts = _select_cohorts(
        [
            versions[name]
            for name in dict.fromkeys(run[0] for run in model_runs)
            if name in versions
        ],
        manifest,
        evaluation,
        approved_disclosures,
        is_exact=is_exact,
    )
    for version_name, entry, run in model_runs:
        result = FrozenModelResult(version_name, entry)
        if cohort := cohorts.get(version_name):
            result = _calibrate_run(
                store, versions[version_name], entry, run, cohort.gold_standard, manifest
            )
        results_by_model[entry.submission, entry.trained_on].append(result)
    return FrozenModelHistory(
        [result for results in results_by_model.values() for result in results],
        {
            name: cohort.disclosure.everyone
            for name, cohort in cohorts.items()
            if name != manifest.version
        },
    )


def _select_cohorts(
    versions: Sequence[DataVersion],
    manifest: ReportManifest,
    evaluation: PartitionDescription,
    approved_disclosures: ApprovedDisclosures,
    *,
    is_exact: bool,
) -> Mapping[str, PartitionDescription]:
    """Return the evaluation cohorts on which calibration may be shown, by version name.

    A change in calibration between two almost equal cohorts describes the few patients who differ.
    Each cohort must therefore pass the rules on changes between versions, against approved reports
    and against the cohorts that are already selected.
    """
    if not evaluation.disclosure.everyone.shown:
        return {}
    cohorts = {manifest.version: evaluation}
    for version in versions:
        if version.name in cohorts or version.is_purged:
            continue
        gold_standard = read_evaluation_labels(version).gold_standard
        source_ids = gold_standard.person_ids
        previous_disclosures = [
            *approved_disclosures.list_overlapping(source_ids, manifest.rules.analysis),
            *(
                cohort.disclosure
                for cohort in cohorts.values()
                if np.isin(source_ids, cohort.gold_standard.person_ids).any()
            ),
        ]
        cohort = describe_partition(gold_standard, [], previous_disclosures, is_exact=is_exact)
        if cohort.disclosure.everyone.shown:
            cohorts[version.name] = cohort
    return cohorts


def _calibrate_run(
    store: SiteStore,
    version: DataVersion,
    entry: LeaderboardEntry,
    run: ReportManifestRun,
    gold_standard: GoldStandard,
    manifest: ReportManifest,
) -> FrozenModelResult:
    labels, patient_ids = gold_standard.labels, gold_standard.patient_ids
    scores = load_stored_predictions(store, version, entry, run, sample_count=len(labels))
    if abs(roc_auc_score(labels, scores) - entry.auroc) > _AUROC_TOLERANCE:
        raise InputError(
            f"The predictions of {entry.name} in {store.root} do not give the server's leaderboard "
            f"of {version.name}. Either the predictions or the scores were modified."
        )
    # Sampling weights describe the patients of only one version, so no version uses them here.
    weights = compute_population_weights(
        labels, sampling_weights=None, prevalence=manifest.rules.analysis.prevalence
    )
    return FrozenModelResult(
        version.name,
        entry,
        fit_calibration(labels, scores, weights=weights, patient_ids=patient_ids),
        len(compute_binned_curves(labels, scores, None, patient_ids=patient_ids).observed),
    )
