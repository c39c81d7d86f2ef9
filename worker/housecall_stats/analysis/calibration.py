"""Compute calibration slope and intercept, by logistic regression on the logits of the scores."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from housecall_stats.analysis.curves import sum_by_patient
from housecall_stats.analysis.threshold_metrics import Estimate
from housecall_stats.sample_size import Z_CRITICAL_95

# Scores are clipped to this distance from 0 and 1, whose logits are infinite.
SCORE_EPSILON = 1e-15
_HISTOGRAM_BIN_COUNT = 1024
_MAX_ITERATION_COUNT = 200
# Newton's method converges quadratically, so the error after a step is about the step's square.
_STEP_TOLERANCE = 1e-5
# The most that one step may change a coefficient of the standardized inputs. If every score is 0 or
# 1, the likelihood is almost flat, and an unlimited step would overshoot.
_MAX_STEP = 10.0
# The exponential of a larger value could overflow.
_MAX_MARGIN = 700.0

FloatArray = NDArray[np.float64]


@dataclass(frozen=True)
class Calibration:
    # 1 is ideal. None if no finite slope exists: the scores are constant, or a threshold separates
    # the cases from the non-cases.
    slope: Estimate | None
    # With the slope fixed at 1. 0 is ideal. A negative value means that the scores are too high.
    intercept: Estimate


def fit_calibration(
    labels: NDArray[np.bool_],
    scores: FloatArray,
    *,
    weights: FloatArray | None = None,
    patient_ids: NDArray[np.int64] | None = None,
) -> Calibration:
    """Fit the slope and the intercept by maximum likelihood. `labels` must have both classes.

    The intervals use the sandwich variance, with one cluster for each patient. That variance holds
    for a miscalibrated model, for weights, and for several samples of one patient.
    """
    clipped_scores = np.clip(scores, SCORE_EPSILON, 1 - SCORE_EPSILON)
    logits = np.log(clipped_scores / (1 - clipped_scores))
    weights = np.ones(len(labels)) if weights is None else weights / weights.mean()
    samples = _LogisticRegression(labels, logits, weights)
    # A fit to the histogram is cheap, and is so close to the result that the fit to all samples
    # usually ends after one step.
    histogram = samples.build_histogram()
    intercept = samples.fit_intercept(histogram.fit_intercept(np.zeros(1)).coefficients)
    if not samples.has_finite_slope:
        return Calibration(None, intercept.estimate_last_coefficient(patient_ids))
    center, scale = float(logits.mean()), float(logits.std())
    start = np.zeros(2)
    if histogram.has_finite_slope:
        start = histogram.fit_slope(start, center, scale).coefficients
    scaled_slope = samples.fit_slope(start, center, scale).estimate_last_coefficient(patient_ids)
    return Calibration(
        Estimate(*(value / scale for value in scaled_slope)),
        intercept.estimate_last_coefficient(patient_ids),
    )


class _Fit(NamedTuple):
    coefficients: FloatArray
    # Each sample's first-order effect on the last coefficient.
    influences: FloatArray

    def estimate_last_coefficient(self, patient_ids: NDArray[np.int64] | None) -> Estimate:
        value = float(self.coefficients[-1])
        variance = np.square(sum_by_patient(self.influences, patient_ids)).sum()
        margin = Z_CRITICAL_95 * float(np.sqrt(variance))
        return Estimate(value, value - margin, value + margin)


class _LogisticRegression:
    """Fits `labels` by Newton's method. Inputs have one row for each coefficient."""

    def __init__(self, labels: NDArray[np.bool_], logits: FloatArray, weights: FloatArray) -> None:
        self._labels, self._logits, self._weights = labels, logits, weights
        self._signs = 2.0 * labels - 1
        case_logits, non_case_logits = logits.compress(labels), logits.compress(~labels)
        self.has_finite_slope = bool(
            case_logits.min() < non_case_logits.max() and case_logits.max() > non_case_logits.min()
        )

    def build_histogram(self) -> _LogisticRegression:
        """Return the regression with one weighted row for each label and narrow range of logits."""
        logits = self._logits
        positions = (logits - logits.min()) / max(np.ptp(logits), SCORE_EPSILON)
        bin_indexes = 2 * (positions * _HISTOGRAM_BIN_COUNT).astype(np.intp) + self._labels
        weights = np.bincount(bin_indexes, self._weights).astype(np.float64)
        logit_sums = np.bincount(bin_indexes, self._weights * logits)
        rows = np.flatnonzero(weights)
        return _LogisticRegression(rows % 2 == 1, logit_sums[rows] / weights[rows], weights[rows])

    def fit_intercept(self, start: FloatArray) -> _Fit:
        return self._fit(np.ones((1, len(self._logits))), self._logits, start)

    def fit_slope(self, start: FloatArray, center: float, scale: float) -> _Fit:
        """Fit an intercept and the slope of the logits, standardized with `center` and `scale`."""
        inputs = np.array([np.ones(len(self._logits)), (self._logits - center) / scale])
        return self._fit(inputs, 0.0, start)

    def _fit(self, inputs: FloatArray, offsets: FloatArray | float, start: FloatArray) -> _Fit:
        coefficients = start.copy()
        max_step = _MAX_STEP
        for _ in range(_MAX_ITERATION_COUNT):
            margins = self._compute_margins(inputs, offsets, coefficients)
            residuals, variances = self._compute_derivatives(margins)
            # `np.einsum` replaces matrix products, whose BLAS threads would compete with the
            # threads that fit other models.
            covariance = np.linalg.pinv(np.einsum("ik,jk,k", inputs, inputs, variances))
            step = covariance @ np.einsum("ij,j", inputs, residuals)
            step_size = np.abs(step).max()
            if step_size < _STEP_TOLERANCE:
                coefficients += step
                break
            step *= min(1, max_step / step_size)
            next_margins = self._compute_margins(inputs, offsets, coefficients + step)
            # The factor allows for rounding errors in the loss near its minimum.
            if self._compute_loss(next_margins) <= self._compute_loss(margins) * (1 + 1e-12):
                coefficients += step
                max_step *= 2
            else:
                max_step = min(max_step, step_size) / 2
        return _Fit(coefficients, np.einsum("i,ij,j->j", covariance[-1], inputs, residuals))

    def _compute_margins(
        self, inputs: FloatArray, offsets: FloatArray | float, coefficients: FloatArray
    ) -> FloatArray:
        """Return the log odds that `coefficients` give to each sample's own label."""
        margins: FloatArray = np.einsum("i,ij", coefficients, inputs)
        margins += offsets
        margins *= self._signs
        return margins

    def _compute_loss(self, margins: FloatArray) -> float:
        """Return the negative log-likelihood."""
        return float(np.einsum("i,i", self._weights, np.logaddexp(0, -margins)))

    def _compute_derivatives(self, margins: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return each sample's weighted residual and variance. Both are precise for any margin."""
        odds = np.exp(np.minimum(margins, _MAX_MARGIN))
        error_probabilities = 1 / (1 + odds)
        residuals = self._weights * error_probabilities
        # The operations are in place, because allocating a large array is slower than filling it.
        variances = odds
        variances *= error_probabilities
        variances *= residuals
        residuals *= self._signs
        return residuals, variances
