"""Compute net benefit: true positives minus weighted false positives, for each sample.

A threshold t implies that a false positive costs t / (1 - t) times what a true positive gains.
Treating nobody has a net benefit of 0.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from housecall_core.ranking import RESAMPLE_COUNT, compute_percentile_interval
from housecall_stats.analysis.curves import BinnedCurves
from housecall_stats.analysis.threshold_metrics import Estimate
from housecall_stats.bootstrap.evaluation import BootstrapPlan
from housecall_stats.bootstrap.kernels import sum_by_bin

FloatArray = NDArray[np.float64]


@dataclass(frozen=True)
class NetBenefit:
    # Of treating the samples whose score is at least the threshold.
    model: Estimate
    treat_all: float


@dataclass(frozen=True)
class DecisionPoint:
    """One point of a decision curve. The field names are columns of a report's table."""

    threshold: float
    net_benefit: float
    treat_all: float


def estimate_net_benefit(
    plan: BootstrapPlan, scores: FloatArray, *, threshold: float, weights: FloatArray | None = None
) -> NetBenefit | None:
    """Return the net benefit at `threshold`, or None at 1, where it is undefined."""
    if threshold >= 1:
        return None
    # As in dcurves, a score of 0 is never treated, even at a threshold of 0.
    is_treated = (scores >= threshold) & (scores > 0)
    cell_indexes = (2 * plan.labels + is_treated).astype(np.uint8)
    sample_weights = np.ones(len(scores)) if weights is None else weights
    cell_weights = sum_by_bin(plan.resample_counts, cell_indexes, sample_weights, 4)
    tn, fp, fn, tp = cell_weights / cell_weights.sum(axis=0)
    values = _compute_net_benefit(tp, fp, threshold)
    return NetBenefit(
        Estimate(
            float(values[RESAMPLE_COUNT]), *compute_percentile_interval(values[:RESAMPLE_COUNT])
        ),
        float(_compute_net_benefit(tp + fn, tn + fp, threshold)[RESAMPLE_COUNT]),
    )


def compute_decision_curve(curves: BinnedCurves, thresholds: FloatArray) -> list[DecisionPoint]:
    """Return the net benefit of treating each bin of `curves` and the bins above it.

    `thresholds` has the lowest score of each bin, which may be rounded. The difference between two
    points is a whole bin, so the curve isolates no patient. The points are in ascending order of
    threshold. The result is empty if calibration omits a bin, since the points would reveal it.
    """
    if np.isnan(curves.observed).any():
        return []
    true_positives = np.cumsum(curves.weight_share * curves.observed)
    false_positives = np.cumsum(curves.weight_share * (1 - curves.observed))
    return [
        DecisionPoint(
            threshold,
            float(_compute_net_benefit(true_positives[index], false_positives[index], threshold)),
            float(_compute_net_benefit(true_positives[-1], false_positives[-1], threshold)),
        )
        # The last bin is omitted, because its point is the same as treating everyone.
        for index, threshold in reversed(list(enumerate(thresholds[:-1].tolist())))
        if threshold < 1
    ]


def _compute_net_benefit(
    true_positive_share: FloatArray, false_positive_share: FloatArray, threshold: float
) -> FloatArray:
    return true_positive_share - false_positive_share * threshold / (1 - threshold)
