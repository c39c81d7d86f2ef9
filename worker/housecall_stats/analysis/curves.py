"""Compute ROC, precision-recall and calibration curves on bins of samples.

A bin is the samples in one range of scores. Each bin has enough patients that its values reveal no
single patient.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from housecall_core.disclosure import MIN_CELL_COUNT

MAX_BIN_COUNT = 12
# If one patient had more than this fraction of a bin's weight, the bin's means would reveal that
# patient's score and label.
_MAX_PATIENT_WEIGHT_FRACTION = 0.25


@dataclass(frozen=True)
class BinnedCurves:
    """Arrays with one value for each bin, in descending order of score.

    `sensitivity`, `false_positive_rate` and `precision` are cumulative: they treat this bin and all
    earlier bins as predicted cases. `mean_score` and `observed` (the fraction of cases) are NaN for
    a bin in which one patient has more than _MAX_PATIENT_WEIGHT_FRACTION of the bin's weight.
    """

    sensitivity: NDArray[np.float64]
    false_positive_rate: NDArray[np.float64]
    precision: NDArray[np.float64]
    mean_score: NDArray[np.float64]
    observed: NDArray[np.float64]
    # Decision curves use these two fields.
    lowest_score: NDArray[np.float64]
    weight_share: NDArray[np.float64]


def compute_binned_curves(
    labels: NDArray[np.bool_],
    scores: NDArray[np.float64],
    weights: NDArray[np.float64] | None,
    *,
    patient_ids: NDArray[np.int64] | None = None,
) -> BinnedCurves:
    """Compute the curves. The ROC and precision-recall curves do not use `weights`."""
    order = np.argsort(-scores)
    labels, scores = labels[order], scores[order]
    sorted_ids = None if patient_ids is None else patient_ids[order]
    sample_weights = np.ones(len(scores)) if weights is None else weights[order]
    ends = compute_bin_ends(labels, scores, sorted_ids)
    starts = np.r_[0, ends[:-1]]
    cumulative_cases = labels.cumsum()[ends - 1]
    bin_weights = np.add.reduceat(sample_weights, starts)
    weight_shares = bin_weights / bin_weights.sum()
    if weights is not None:
        for index, rows in enumerate(map(slice, starts, ends, strict=True)):
            bin_ids = None if sorted_ids is None else sorted_ids[rows]
            max_weight = sum_by_patient(sample_weights[rows], bin_ids).max()
            if max_weight > _MAX_PATIENT_WEIGHT_FRACTION * bin_weights[index]:
                bin_weights[index] = np.nan
    return BinnedCurves(
        sensitivity=cumulative_cases / cumulative_cases[-1],
        false_positive_rate=(ends - cumulative_cases) / (ends - cumulative_cases)[-1],
        precision=cumulative_cases / ends,
        mean_score=np.add.reduceat(sample_weights * scores, starts) / bin_weights,
        observed=np.add.reduceat(sample_weights * labels, starts) / bin_weights,
        lowest_score=scores[ends - 1],
        weight_share=weight_shares,
    )


def compute_bin_ends(
    labels: NDArray[np.bool_],
    descending_scores: NDArray[np.float64],
    patient_ids: NDArray[np.int64] | None = None,
) -> NDArray[np.intp]:
    """Return the exclusive end index of each bin.

    Each bin has at least MIN_CELL_COUNT patients with a case, and as many with a non-case. Samples
    with equal scores are in the same bin.
    """

    def compute_min_bin_size(rows: slice) -> int:
        return _compute_min_bin_size(
            labels[rows], None if patient_ids is None else patient_ids[rows]
        )

    candidate_ends = (
        np.flatnonzero(np.r_[descending_scores[1:] != descending_scores[:-1], True]) + 1
    )
    cases = labels.cumsum()[candidate_ends - 1]
    non_cases = candidate_ends - cases
    # The position along the ROC curve, from 0 to 1.
    curve_position = (cases / cases[-1] + non_cases / non_cases[-1]) / 2
    last_bin_size = compute_min_bin_size(slice(None, None, -1))
    is_remainder_large = candidate_ends <= len(labels) - last_bin_size
    ends = [0]
    for bin_number in range(1, MAX_BIN_COUNT):
        is_bin_large = candidate_ends >= ends[-1] + compute_min_bin_size(slice(ends[-1], None))
        is_eligible = (
            is_bin_large & is_remainder_large & (curve_position >= bin_number / MAX_BIN_COUNT)
        )
        if not is_eligible.any():
            break
        ends.append(int(candidate_ends[is_eligible.argmax()]))
    return np.array([*ends[1:], len(labels)], np.intp)


def _compute_min_bin_size(labels: NDArray[np.bool_], patient_ids: NDArray[np.int64] | None) -> int:
    """Return how many leading samples a bin needs. If all are too few, return their count + 1."""
    sizes = []
    for class_indexes in (np.flatnonzero(labels), np.flatnonzero(~labels)):
        if patient_ids is not None:
            _, first_positions = np.unique(patient_ids[class_indexes], return_index=True)
            class_indexes = class_indexes[np.sort(first_positions)]
        if len(class_indexes) < MIN_CELL_COUNT:
            return len(labels) + 1
        sizes.append(int(class_indexes[MIN_CELL_COUNT - 1]) + 1)
    return max(sizes)


def sum_by_patient(
    values: NDArray[np.float64], patient_ids: NDArray[np.int64] | None
) -> NDArray[np.float64]:
    """Return the sum of each patient's `values`, in ascending order of `patient_ids`."""
    if patient_ids is None:
        return values
    return np.bincount(np.unique_inverse(patient_ids).inverse_indices, values).astype(np.float64)
