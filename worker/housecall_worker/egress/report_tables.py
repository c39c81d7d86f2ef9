"""Builds every table of a report. The page and its figures show only numbers from this module.

`report_precision` rounds the numbers, and `housecall_stats.analysis.suppression` decides which
groups are too small to show.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from housecall_core import disclosure
from housecall_core.analysis_spec import AnalysisSpec
from housecall_core.contract import EVALUATION_PARTITION, TRAINING_PARTITION
from housecall_core.ranking import (
    AuprcMethod,
    RankingResult,
    classify_bayes_factor,
    compute_bayes_factor,
    to_millionths,
)
from housecall_core.schemas.leaderboards import Leaderboard
from housecall_core.schemas.reports import ReportManifest
from housecall_stats.analysis.curves import BinnedCurves
from housecall_stats.analysis.ensemble import EnsembleResult
from housecall_stats.analysis.net_benefit import compute_decision_curve
from housecall_stats.analysis.partitions import PartitionDescription
from housecall_stats.analysis.results import StudyResults, SubmissionResults
from housecall_stats.analysis.study import Study
from housecall_stats.bootstrap.evaluation import BootstrapScores
from housecall_worker.egress import report_cohort, report_history
from housecall_worker.egress.report_precision import (
    METRICS,
    PUBLISHED_PRECISION,
    ReportPrecision,
    ReportRow,
)

_CURVE_COLUMNS = ("sensitivity", "false_positive_rate", "precision", "mean_score", "observed")


@dataclass(frozen=True)
class ReportContext:
    """What a report says besides the results of its study. Local files supply only `training`."""

    manifest: ReportManifest | None = None
    # The question in plain words, as sentences by heading.
    question: dict[str, list[str]] = field(default_factory=dict)
    training: PartitionDescription | None = None
    attrition: report_cohort.CohortAttrition | None = None
    frozen_models: Sequence[report_history.FrozenModelResult] = ()


@dataclass(frozen=True)
class PublishedReport:
    """The whole content of a report. Only an exact copy has no suppression, noise or rounding."""

    title: str
    data_description: str
    is_synthetic: bool
    is_exact: bool
    auprc_method: AuprcMethod
    analysis: AnalysisSpec
    question: dict[str, list[str]]
    has_sampling_weights: bool
    has_groupings: bool
    has_several_samples: bool
    # The numbers of cases and non-cases, with noise added. None if the whole cohort is suppressed.
    # In that case the report has only the question, and the scores that leaderboards publish.
    cohort_size: ReportRow | None
    ensemble: ReportRow | None
    # None for a report on local files.
    leaderboard: Leaderboard | None
    tables: dict[str, list[ReportRow]] = field(default_factory=dict)


def build_published_report(
    results: StudyResults,
    context: ReportContext | None = None,
    precision: ReportPrecision = PUBLISHED_PRECISION,
) -> PublishedReport:
    """Reduce exact `results` to what may leave the site, unless `precision` is exact."""
    context = context or ReportContext()
    study, manifest = results.study, context.manifest
    tables = {
        "ranking": [
            _build_ranking_row(study, ranking, manifest, precision)
            for ranking in study.ranking_results
        ],
    }
    cohort_size = None
    if results.evaluation.disclosure.everyone.shown:
        cohort_size = precision.count_by_label(study.gold_standard)
        for ranking in study.ranking_results:
            index = ranking.input_index
            key_columns = {"rank": ranking.rank, "name": study.submissions[index].name}
            submission_tables = _build_submission_tables(
                results.submission_results[index], precision
            )
            for name, rows in submission_tables.items():
                tables.setdefault(name, []).extend(key_columns | row for row in rows)
        tables |= _build_cohort_tables(results.evaluation, context, precision)
    if results.ensemble:
        tables["ensemble"] = build_ensemble_size_rows(results.ensemble, precision)
    if manifest:
        tables |= report_history.build_history_tables(manifest)
        tables["frozen"] = report_history.build_frozen_rows(context.frozen_models, precision)
    return PublishedReport(
        title=study.title,
        data_description=study.data_description,
        is_synthetic=study.synthetic,
        is_exact=precision.is_exact,
        auprc_method=study.auprc_method,
        analysis=study.analysis,
        question=context.question,
        has_sampling_weights=results.has_sampling_weights,
        has_groupings=bool(results.evaluation.groupings),
        has_several_samples=study.gold_standard.patient_ids is not None,
        cohort_size=cohort_size,
        ensemble=summarize_ensemble(study, results.ensemble, precision)
        if results.ensemble
        else None,
        leaderboard=manifest.board if manifest else None,
        tables={name: rows for name, rows in tables.items() if rows},
    )


def summarize_ensemble(
    study: Study, ensemble: EnsembleResult, precision: ReportPrecision = PUBLISHED_PRECISION
) -> ReportRow:
    """Return the ensemble's method and rounded scores, and a comparison to the best submission."""
    best_index = ensemble.best_submission_index
    return {
        "method": ensemble.most_selected_config.method.value,
        "teams": ensemble.most_selected_config.team_count,
        **precision.build_score_columns(ensemble.evaluation),
        "best_single": study.submissions[best_index].name,
        "best_single_auroc": precision.build_score_columns(study.evaluations[best_index])["auroc"],
        "bayes_factor": classify_bayes_factor(ensemble.bayes_factor).value,
    }


def build_ensemble_size_rows(
    ensemble: EnsembleResult, precision: ReportPrecision = PUBLISHED_PRECISION
) -> list[ReportRow]:
    """Return the rounded scores of each combination of ensemble size and method."""
    return [
        {"teams": config.team_count, "method": config.method.value}
        | precision.build_score_columns(scores)
        for config, scores in ensemble.evaluations_by_config.items()
    ]


def _build_cohort_tables(
    evaluation: PartitionDescription, context: ReportContext, precision: ReportPrecision
) -> dict[str, list[ReportRow]]:
    partitions = {EVALUATION_PARTITION: evaluation}
    if context.training and context.training.disclosure.everyone.shown:
        partitions = {TRAINING_PARTITION: context.training} | partitions
    tables = {
        "groups": report_cohort.build_group_rows(evaluation, precision),
        "partitions": report_cohort.build_partition_rows(partitions, precision),
        "characteristics": report_cohort.build_characteristic_rows(partitions, precision),
    }
    if context.attrition:
        tables["attrition"] = report_cohort.build_attrition_rows(
            context.attrition, tables["partitions"], precision
        )
    return tables


def _build_ranking_row(
    study: Study,
    ranking: RankingResult,
    manifest: ReportManifest | None,
    precision: ReportPrecision,
) -> ReportRow:
    submission = study.submissions[ranking.input_index]
    shows_bayes_factor = precision.is_exact or (manifest and manifest.challenge_closed)
    return {
        "rank": ranking.rank,
        "name": submission.name,
        "tie_group": ranking.tie_group,
        "baseline": submission.is_baseline,
        "frozen": submission.is_frozen,
        **precision.build_score_columns(study.evaluations[ranking.input_index]),
        "bayes_factor": classify_bayes_factor(ranking.bayes_factor).value,
        "source": submission.model_description,
        "retrain_reason": submission.retrain_reason,
        "trained_on": manifest.board.entries[ranking.input_index].trained_on if manifest else None,
        "bayes_factor_value": (
            precision.round_bayes_factor(ranking.bayes_factor) if shows_bayes_factor else None
        ),
    }


def _build_submission_tables(
    results: SubmissionResults, precision: ReportPrecision
) -> dict[str, list[ReportRow]]:
    comparisons, bin_count = results.subgroup_comparisons, len(results.curves.observed)
    return {
        "clinical": [_build_clinical_row(results, precision)],
        "curves": [
            {"bin": index + 1}
            | {
                column: precision.round_proportion(getattr(results.curves, column)[index])
                for column in _CURVE_COLUMNS
            }
            for index in range(bin_count)
        ],
        "calibration": [precision.build_calibration_columns(results.calibration, bin_count)],
        "decision-curves": _build_decision_rows(results.curves, precision),
        "subgroups": [
            {"attribute": attribute, "group": group_name}
            | precision.build_score_columns(scores, decimals=2)
            | {"attribute_flagged": comparison.is_flagged}
            for attribute, comparison in comparisons.items()
            for group_name, scores in comparison.evaluations_by_group.items()
        ],
        "subgroup-pairs": [
            {"attribute": attribute}
            | _compare_subgroup_pair(comparison.evaluations_by_group, metric, *group_names)
            for attribute, comparison in comparisons.items()
            for group_names in comparison.pairs
            for metric in METRICS
        ],
    }


def _build_decision_rows(curves: BinnedCurves, precision: ReportPrecision) -> list[ReportRow]:
    thresholds = np.array([precision.round_proportion(score) for score in curves.lowest_score])
    return [
        {
            "threshold": point.threshold,
            "net_benefit": precision.round_net_benefit(point.net_benefit),
            "treat_all": precision.round_net_benefit(point.treat_all),
        }
        for point in compute_decision_curve(curves, thresholds)
    ]


def _build_clinical_row(results: SubmissionResults, precision: ReportPrecision) -> ReportRow:
    """Return the clinical measures.

    The measures that depend on the threshold are None if any cell of the confusion matrix has fewer
    than `MIN_CELL_COUNT` patients.
    """
    metrics = results.clinical_metrics
    is_small = min(metrics.patient_counts) < disclosure.MIN_CELL_COUNT
    is_suppressed = is_small and not precision.is_exact
    row: ReportRow = {}
    for name, estimate in metrics.threshold_metrics.items():
        row |= precision.build_estimate_columns(name, None if is_suppressed else estimate)
    return row | precision.build_estimate_columns("brier", metrics.brier)


def _compare_subgroup_pair(
    scores_by_group: dict[str, BootstrapScores], metric: str, *group_names: str
) -> ReportRow:
    higher_group, lower_group = sorted(
        group_names, key=lambda name: -getattr(scores_by_group[name], metric)
    )
    higher_resamples, lower_resamples = (
        to_millionths(getattr(scores_by_group[name], f"{metric}_resamples"))
        for name in (higher_group, lower_group)
    )
    bayes_factor = compute_bayes_factor(higher_resamples, lower_resamples)
    return {
        "metric": metric,
        "higher": higher_group,
        "lower": lower_group,
        "bayes_factor": classify_bayes_factor(bayes_factor).value,
    }
