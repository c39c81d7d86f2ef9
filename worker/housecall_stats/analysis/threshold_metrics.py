"""Compute a model's metrics at a score threshold, and its Brier score."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from housecall_core.ranking import RESAMPLE_COUNT, compute_percentile_interval
from housecall_stats.analysis.curves import sum_by_patient
from housecall_stats.bootstrap.evaluation import BootstrapPlan
from housecall_stats.bootstrap.kernels import sum_by_bin
from housecall_stats.patients import count_patients
from housecall_stats.sample_size import Z_CRITICAL_95

FloatArray = NDArray[np.float64]

# Indexes into the fields of ConfusionMatrix.
_TN, _FP, _FN, _TP = range(4)
# The cell of each proportion's successes, and the cell of its failures.
_CELLS_BY_PROPORTION = {
    "sensitivity": (_TP, _FN),
    "specificity": (_TN, _FP),
    "ppv": (_TP, _FP),
    "npv": (_TN, _FN),
}


class Estimate(NamedTuple):
    """A point estimate with its 95% confidence interval."""

    value: float
    low: float
    high: float


class ConfusionMatrix(NamedTuple):
    """The field names are keys of `score --json`."""

    true_negatives: int
    false_positives: int
    false_negatives: int
    true_positives: int


@dataclass(frozen=True)
class ClinicalMetrics:
    # Unweighted numbers of samples.
    confusion_matrix: ConfusionMatrix
    # The number of patients with a sample in each cell of `confusion_matrix`.
    patient_counts: ConfusionMatrix
    # A metric is None if its denominator is 0.
    threshold_metrics: dict[str, Estimate | None]
    brier: Estimate


def compute_population_weights(
    labels: NDArray[np.bool_], *, sampling_weights: FloatArray | None, prevalence: float | None
) -> FloatArray | None:
    """Return each sample's weight, or None if the samples are unweighted.

    If `prevalence` is given, the weights are scaled so that the cases have that fraction of the
    total weight.
    """
    if prevalence is None:
        return sampling_weights
    weights = np.ones(len(labels)) if sampling_weights is None else sampling_weights
    case_weight, non_case_weight = weights[labels].sum(), weights[~labels].sum()
    scales: FloatArray = np.where(
        labels, prevalence / case_weight, (1 - prevalence) / non_case_weight
    )
    return weights * scales


def compute_clinical_metrics(
    plan: BootstrapPlan, scores: FloatArray, *, threshold: float, weights: FloatArray | None = None
) -> ClinicalMetrics:
    """Compute the metrics when a sample with a score of at least `threshold` is a predicted case.

    Unweighted proportions have Agresti-Coull intervals, at the effective sample size if a patient
    has several samples. All other intervals come from the resamples of `plan`.
    """
    # Each sample's cell of the confusion matrix, as an index into the fields of ConfusionMatrix.
    cell_indexes = (2 * plan.labels + (scores >= threshold)).astype(np.uint8)
    sample_weights = np.ones(len(scores)) if weights is None else weights
    tn, fp, fn, tp = cell_weights = sum_by_bin(
        plan.resample_counts, cell_indexes, sample_weights, 4
    )
    proportions = {
        name: (cell_weights[success], cell_weights[success] + cell_weights[failure])
        for name, (success, failure) in _CELLS_BY_PROPORTION.items()
    }
    determinant = tp * tn - fp * fn
    ratios = proportions | {
        "f1": (2 * tp, 2 * tp + fp + fn),
        "mcc": (determinant, np.sqrt((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn))),
        "kappa": (2 * determinant, (tp + fp) * (fp + tn) + (tp + fn) * (fn + tn)),
    }
    estimates: dict[str, Estimate | None] = {}
    for name, (numerator, denominator) in ratios.items():
        if not denominator[RESAMPLE_COUNT]:
            estimates[name] = None
        elif weights is None and name in proportions:
            success, failure = _CELLS_BY_PROPORTION[name]
            is_trial = (cell_indexes == success) | (cell_indexes == failure)
            estimates[name] = estimate_proportion(
                cell_indexes[is_trial] == success,
                None if plan.patient_ids is None else plan.patient_ids[is_trial],
            )
        else:
            estimates[name] = _estimate_bootstrap_ratio(numerator, denominator)
    squared_errors = sum_by_bin(
        plan.resample_counts, cell_indexes, sample_weights * (scores - plan.labels) ** 2, 4
    )
    confusion_matrix = ConfusionMatrix(*np.bincount(cell_indexes, minlength=4).tolist())
    return ClinicalMetrics(
        confusion_matrix,
        ConfusionMatrix(
            *(count_patients(cell_indexes == cell, plan.patient_ids) for cell in range(4))
        ),
        estimates,
        _estimate_bootstrap_ratio(squared_errors.sum(axis=0), cell_weights.sum(axis=0)),
    )


def estimate_proportion(
    is_success: NDArray[np.bool_], patient_ids: NDArray[np.int64] | None
) -> Estimate:
    """Return the mean of `is_success`, with an interval at the effective sample size."""
    design_effect = 1 if patient_ids is None else _estimate_design_effect(is_success, patient_ids)
    return compute_agresti_coull_interval(
        int(is_success.sum()) / design_effect, len(is_success) / design_effect
    )


def compute_agresti_coull_interval(success_count: float, trial_count: float) -> Estimate:
    adjusted_count = trial_count + Z_CRITICAL_95**2
    center = (success_count + Z_CRITICAL_95**2 / 2) / adjusted_count
    margin = Z_CRITICAL_95 * math.sqrt(center * (1 - center) / adjusted_count)
    return Estimate(
        float(success_count / trial_count), max(0.0, center - margin), min(1.0, center + margin)
    )


def _estimate_design_effect(is_success: NDArray[np.bool_], patient_ids: NDArray[np.int64]) -> float:
    """Return a proportion's cluster-robust variance, as a multiple of its binomial variance.

    The number of samples divided by this design effect is the effective sample size. The result is
    at least 1. The plan's resamples cannot supply the variance: they fix the number of patients
    with a case, and so omit part of the variance of a predictive value.
    """
    trial_count, proportion = len(is_success), float(is_success.mean())
    residuals = sum_by_patient(is_success.astype(np.float64) - proportion, patient_ids)
    if proportion in (0, 1):
        # Both variances are 0, so each patient counts as one trial.
        return trial_count / len(residuals)
    return max(1, float(np.square(residuals).sum()) / (trial_count * proportion * (1 - proportion)))


def _estimate_bootstrap_ratio(numerator: FloatArray, denominator: FloatArray) -> Estimate:
    value = float(numerator[RESAMPLE_COUNT] / denominator[RESAMPLE_COUNT])
    return Estimate(
        value, *compute_percentile_interval(_compute_resample_ratios(numerator, denominator))
    )


def _compute_resample_ratios(numerator: FloatArray, denominator: FloatArray) -> FloatArray:
    """Return the ratio in each resample, omitting the resamples in which its denominator is 0."""
    valid_resamples = np.flatnonzero(denominator[:RESAMPLE_COUNT])
    return numerator[valid_resamples] / denominator[valid_resamples]
