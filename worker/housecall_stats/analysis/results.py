"""Run every analysis of a study."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from housecall_core.disclosure import MIN_CELL_COUNT
from housecall_core.errors import InputError
from housecall_core.gold_standard import GoldStandard
from housecall_stats.analysis import (
    curves,
    ensemble,
    partitions,
    subgroups,
    suppression,
    threshold_metrics,
)
from housecall_stats.analysis.calibration import Calibration, fit_calibration
from housecall_stats.analysis.grouping import Grouping
from housecall_stats.analysis.study import Study
from housecall_stats.bootstrap.jit import map_in_thread_pool


@dataclass(frozen=True)
class SubmissionResults:
    clinical_metrics: threshold_metrics.ClinicalMetrics
    curves: curves.BinnedCurves
    calibration: Calibration
    # By attribute. Only the groups that may be published are compared.
    subgroup_comparisons: dict[str, subgroups.SubgroupComparison]


@dataclass(frozen=True)
class StudyResults:
    study: Study
    evaluation: partitions.PartitionDescription
    has_sampling_weights: bool
    submission_results: list[SubmissionResults]
    ensemble: ensemble.EnsembleResult | None


def analyze_study(
    study: Study,
    groupings: Sequence[Grouping] = (),
    *,
    sampling_weights: NDArray[np.float64] | None = None,
    previous_disclosures: Sequence[suppression.Disclosure] = (),
    is_exact: bool = False,
    advance_progress: Callable[[float], None] = lambda _: None,
) -> StudyResults:
    """Compute each submission's curves, calibration, threshold metrics and subgroups.

    The results also have the ensemble. With `is_exact`, no group is suppressed.
    `advance_progress` is called with fractions of the work, which add up to at most 1.
    """
    gold_standard, analysis = study.gold_standard, study.analysis
    labels, patient_ids = gold_standard.labels, gold_standard.patient_ids
    partition = partitions.describe_partition(
        gold_standard, groupings, previous_disclosures, is_exact=is_exact
    )
    # An exact copy also shows groups with only one class, which have no score.
    published_groups = {
        grouping.attribute: {
            name: sample_indexes
            for name, sample_indexes in grouping.groups.items()
            if (cell := partition.disclosure.groups[grouping.attribute][name]).shown
            if cell.cases and cell.non_cases
        }
        for grouping in partition.groupings
    }
    weights = threshold_metrics.compute_population_weights(
        labels, sampling_weights=sampling_weights, prevalence=analysis.prevalence
    )
    if weights is not None and partition.disclosure.everyone.shown and not is_exact:
        _check_max_patient_weight(weights, gold_standard)
    plan, evaluations = study.bootstrap_plan, study.evaluations

    def analyze_submission(index: int) -> SubmissionResults:
        scores, overall_evaluation = study.submissions[index].scores, evaluations[index]
        comparisons = {
            attribute: subgroups.compare_subgroups(
                plan,
                scores,
                groups,
                overall_evaluation=overall_evaluation,
                auprc_method=study.auprc_method,
            )
            for attribute, groups in published_groups.items()
        }
        clinical_metrics = threshold_metrics.compute_clinical_metrics(
            plan, scores, threshold=analysis.threshold, weights=weights
        )
        return SubmissionResults(
            clinical_metrics,
            curves.compute_binned_curves(labels, scores, weights, patient_ids=patient_ids),
            fit_calibration(labels, scores, weights=weights, patient_ids=patient_ids),
            comparisons,
        )

    submission_results = []
    for results in map_in_thread_pool(analyze_submission, range(len(evaluations))):
        submission_results.append(results)
        advance_progress(0.5 / len(study.submissions))
    ensemble_result = None
    if not ensemble.get_ensemble_blocked_reason(study):
        ensemble_result = ensemble.build_ensemble(
            study, advance_progress=lambda fraction: advance_progress(fraction / 2)
        )
    return StudyResults(
        study,
        partition,
        sampling_weights is not None,
        submission_results,
        ensemble_result,
    )


def _check_max_patient_weight(weights: NDArray[np.float64], gold_standard: GoldStandard) -> None:
    patient_ids = gold_standard.patient_ids
    patient_weights = curves.sum_by_patient(weights, patient_ids)
    if (fraction := patient_weights.max() / weights.sum()) > 1 / MIN_CELL_COUNT:
        sample_index = patient_weights.argmax()
        if patient_ids is not None:
            sample_index = np.unique(patient_ids, return_index=True)[1][sample_index]
        raise InputError(
            f"The weight of person {gold_standard.person_ids[sample_index]} is {fraction:.0%} of "
            "the whole cohort's weight, so the report would reveal that patient. "
            f"The maximum for one person is 1/{MIN_CELL_COUNT}."
        )
