"""An ensemble that is fitted on one set of samples, and applied to another."""

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import rankdata

from housecall_core.gold_standard import GoldStandard
from housecall_core.schemas.reports import EnsembleMethod
from housecall_stats.analysis.ensemble import EnsembleConfig
from housecall_stats.analysis.fitted_ensemble import fit_ensemble
from housecall_stats.analysis.study import Study, StudySubmission

SAMPLE_COUNT = 40_000


def simulate_samples(seed):
    """Return the true risks, the labels, and three models' scores. The first model is noise."""
    rng = np.random.default_rng(seed)
    signals = rng.normal(size=(3, SAMPLE_COUNT))
    risks = expit(signals[1] + 0.5 * signals[2] - 2)
    return risks, rng.random(SAMPLE_COUNT) < risks, expit(3 * signals)


def fit_top_two(method):
    _, labels, scores = simulate_samples(0)
    submissions = [StudySubmission("", row, index, "") for index, row in enumerate(scores)]
    study = Study("", "", GoldStandard(np.arange(SAMPLE_COUNT), labels), submissions, seed=0)
    return fit_ensemble(study, EnsembleConfig(2, method)), scores


def test_a_rank_average_is_the_mean_percentile_of_the_best_members():
    ensemble, scores = fit_top_two(EnsembleMethod.RANK_AVERAGE)
    expected_scores = rankdata(scores[1:], axis=1).mean(axis=0) / (SAMPLE_COUNT + 1)
    assert ensemble.member_indexes == [1, 2]
    assert np.allclose(ensemble.combine_scores(scores[1:]), expected_scores)


def test_stacking_recovers_the_true_risk_of_new_samples():
    ensemble, _ = fit_top_two(EnsembleMethod.STACKING)
    risks, _, scores = simulate_samples(1)
    assert np.abs(ensemble.combine_scores(scores[1:]) - risks).mean() < 0.01


@pytest.mark.parametrize("method", EnsembleMethod)
def test_a_score_is_bounded_and_independent_of_the_other_new_samples(method):
    ensemble, _ = fit_top_two(method)
    scores = np.array([[0, 1, 0.3], [0, 1, 0.6]])
    combined_scores = ensemble.combine_scores(scores)
    assert 0 < combined_scores[0] < combined_scores[2] < combined_scores[1] < 1
    assert ensemble.combine_scores(scores[:, 2:]) == combined_scores[2]
