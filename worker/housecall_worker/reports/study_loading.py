"""Loads the labels and predictions of a study, from local files or from the site store."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from housecall_core.analysis_spec import AnalysisSpec
from housecall_core.errors import InputError
from housecall_core.gold_standard import GoldStandard
from housecall_core.ranking import AuprcMethod, round_score, to_millionths
from housecall_core.schemas.leaderboards import LeaderboardEntry
from housecall_core.schemas.reports import ReportManifest, ReportManifestRun
from housecall_data.readers.person_files import read_gold_standard, read_predictions
from housecall_stats.analysis.study import Study, StudySubmission
from housecall_worker.egress.client import ServerClient
from housecall_worker.egress.report_approval import fetch_report_manifest
from housecall_worker.store import run_results
from housecall_worker.store.data_version import DataVersion, compute_file_sha256
from housecall_worker.store.site_store import SiteStore
from housecall_worker.store.source_ids import read_evaluation_labels


class SiteStudy(NamedTuple):
    """A study, its data version, and the manifest in which the server lists the ranked runs."""

    manifest: ReportManifest
    version: DataVersion
    study: Study


def load_study_from_files(
    gold_standard_path: Path,
    prediction_paths: Sequence[str],
    *,
    title: str,
    seed: int,
    auprc_method: AuprcMethod,
    analysis: AnalysisSpec,
) -> Study:
    """Load a study with one submission for each of `prediction_paths`, named by that path."""
    gold_standard = read_gold_standard(gold_standard_path)
    submissions = [
        StudySubmission(
            name=path,
            scores=read_predictions(Path(path), gold_standard.person_ids, name=path),
            submission_order=index,
            model_description=f"sha256:{compute_file_sha256(Path(path))}",
        )
        for index, path in enumerate(prediction_paths)
    ]
    data_description = (
        f"the labels in {gold_standard_path.name} "
        f"(sha256:{compute_file_sha256(gold_standard_path)}), with the seed {seed}"
    )
    return Study(title, data_description, gold_standard, submissions, seed, auprc_method, analysis)


def load_site_study(
    store: SiteStore, server_client: ServerClient, challenge_name: str, version_name: str | None
) -> SiteStudy:
    """Load the stored predictions of the submissions on a data version's leaderboard.

    If `version_name` is None, use this site's latest version that has a leaderboard. Raise
    InputError unless the predictions reproduce the server's leaderboard. The study identifies
    patients by source id, so that they match the patients in the operator's own files.
    """
    manifest = fetch_report_manifest(server_client, challenge_name, version_name)
    spec, version = manifest.rules, _get_verified_version(store, manifest)
    if not manifest.board.entries:
        raise InputError(f"No submission has a score on {spec.name}/{version.name} yet.")
    gold_standard = read_evaluation_labels(version).gold_standard
    study = Study(
        title=spec.title,
        data_description=f"data version {version.name} of {spec.name} ({version.metadata.digest})",
        gold_standard=gold_standard,
        submissions=_load_submissions(store, version, manifest, gold_standard),
        seed=version.metadata.seed,
        auprc_method=spec.auprc,
        analysis=spec.analysis,
        synthetic=version.metadata.synthetic,
    )
    _check_study_matches_leaderboard(study, manifest, store)
    return SiteStudy(manifest, version, study)


def load_stored_predictions(
    store: SiteStore,
    version: DataVersion,
    entry: LeaderboardEntry,
    run: ReportManifestRun,
    *,
    sample_count: int,
) -> NDArray[np.float64]:
    """Return the predictions of `run`, in the order of `read_evaluation_labels`."""
    path = run_results.get_predictions_path(
        store, version, submission_id=entry.submission, run_id=run.run, attempt=run.attempt
    )
    try:
        scores: NDArray[np.float64] = np.load(path).reshape(sample_count)
    except OSError, ValueError, EOFError:
        raise InputError(
            f"The predictions of {entry.name} are missing or damaged: {path}. Restore the "
            f"site store, or ask an organizer to run `housecall rerun {entry.submission}`."
        ) from None
    return scores


def _get_verified_version(store: SiteStore, manifest: ReportManifest) -> DataVersion:
    """Return the stored version that `manifest` names, after checking its digest and its files."""
    qualified_name = f"{manifest.rules.name}/{manifest.version}"
    versions = {version.name: version for version in store.list_versions(manifest.rules.name)}
    version = versions.get(manifest.version)
    if version is None or version.metadata.digest != manifest.digest:
        raise InputError(
            f"The data version {qualified_name} with digest {manifest.digest} is not in "
            f"{store.root}. Run this command on the host that has the hidden data."
        )
    if version.is_purged:
        raise InputError(f"The data version {qualified_name} was purged, with its predictions.")
    version.require_integrity()
    return version


def _load_submissions(
    store: SiteStore, version: DataVersion, manifest: ReportManifest, gold_standard: GoldStandard
) -> list[StudySubmission]:
    submissions = []
    for entry, run in zip(manifest.board.entries, manifest.runs, strict=True):
        scores = load_stored_predictions(
            store, version, entry, run, sample_count=len(gold_standard.labels)
        )
        submissions.append(
            StudySubmission(
                name=entry.name,
                scores=scores,
                submission_order=entry.submission,
                model_description=f"submission {entry.submission}, {run.model}",
                is_baseline=entry.baseline,
                is_frozen=entry.frozen,
                retrain_reason=entry.retrain_reason,
            )
        )
    return submissions


def _check_study_matches_leaderboard(
    study: Study, manifest: ReportManifest, store: SiteStore
) -> None:
    for ranking, entry in zip(study.ranking_results, manifest.board.entries, strict=True):
        scores = study.evaluations[ranking.input_index]
        recomputed_values = (
            study.submissions[ranking.input_index].submission_order,
            ranking.tie_group,
            round_score(int(to_millionths(scores.auroc))),
            round_score(int(to_millionths(scores.auprc))),
        )
        if recomputed_values != (entry.submission, entry.tie_group, entry.auroc, entry.auprc):
            raise InputError(
                f"The predictions in {store.root} do not give the server's leaderboard, from rank "
                f"{entry.rank} ({entry.name}). Either the predictions or the scores were modified."
            )
