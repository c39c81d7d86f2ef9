"""Fit an ensemble on all of a study's samples, so that it can score new samples."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, ndtri
from sklearn.linear_model import LogisticRegression

from housecall_core.schemas.reports import EnsembleMethod
from housecall_stats.analysis.ensemble import (
    EnsembleConfig,
    FloatArray,
    compute_midranks,
    fit_ensemble_weights,
)
from housecall_stats.analysis.study import Study


@dataclass(frozen=True)
class FittedEnsemble:
    """Combines the scores of its members, which are some of a study's submissions.

    A member's score is ranked among that member's scores in the study, and never among the new
    samples. A sample's result therefore does not depend on the other new samples.
    """

    method: EnsembleMethod
    member_indexes: list[int]  # The members' indexes in the study's submissions.
    weights: FloatArray
    intercept: float
    reference_scores: list[FloatArray]  # Each member's scores in the study.

    def combine_scores(self, member_scores: Sequence[FloatArray]) -> FloatArray:
        """Return the mean percentile of a rank average, or the probability of stacking."""
        weighted_sum = _sum_inputs(self.method, self.weights, self.reference_scores, member_scores)
        if self.method is EnsembleMethod.RANK_AVERAGE:
            return weighted_sum / len(self.weights)
        probabilities: FloatArray = expit(weighted_sum + self.intercept)
        return probabilities


def fit_ensemble(study: Study, config: EnsembleConfig) -> FittedEnsemble:
    """Select the members of `config` and fit their weights, with no sample held out."""
    all_weights = fit_ensemble_weights(study, config)
    member_indexes = np.flatnonzero(all_weights).tolist()
    weights, intercept = all_weights[member_indexes], 0.0
    scores = [study.submissions[index].scores for index in member_indexes]
    if config.method is EnsembleMethod.STACKING:
        # The weights may be fitted on a subset with another prevalence, and have no intercept.
        weighted_sum = _sum_inputs(config.method, weights, scores, scores)
        calibrator = LogisticRegression(solver="newton-cholesky")
        calibrator.fit(weighted_sum[:, np.newaxis], study.gold_standard.labels)
        weights, intercept = weights * calibrator.coef_.item(), calibrator.intercept_.item()
    return FittedEnsemble(config.method, member_indexes, weights, intercept, scores)


def _sum_inputs(
    method: EnsembleMethod,
    weights: FloatArray,
    reference_scores: Sequence[FloatArray],
    member_scores: Sequence[FloatArray],
) -> FloatArray:
    """Return the weighted sum of the members' percentiles, or of their normal scores."""
    total = np.zeros(len(member_scores[0]))
    for weight, reference, scores in zip(weights, reference_scores, member_scores, strict=True):
        percentiles = compute_midranks(scores, reference=reference) / (len(reference) + 1)
        total += weight * (ndtri(percentiles) if method is EnsembleMethod.STACKING else percentiles)
    return total
