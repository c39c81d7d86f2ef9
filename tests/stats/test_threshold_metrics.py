import numpy as np
import pytest
from sklearn import metrics

from housecall_core.analysis_spec import AnalysisSpec
from housecall_core.challenge_spec import ChallengeSpec
from housecall_core.ranking import compute_percentile_interval
from housecall_stats.analysis.threshold_metrics import (
    compute_clinical_metrics,
    compute_population_weights,
)
from housecall_stats.bootstrap.evaluation import draw_bootstrap_plan, evaluate_predictions
from housecall_stats.sample_size import compute_auroc_interval_width, compute_required_sample_size

# The confusion matrix in the rheumatoid arthritis paper: TP 164, FN 37, FP 51, TN 2,525.
LABELS = np.repeat([True, True, False, False], [164, 37, 51, 2525])
PREDICTIONS = np.repeat([1.0, 0.0, 1.0, 0.0], [164, 37, 51, 2525])
PLAN = draw_bootstrap_plan(LABELS, seed=0)


def test_metrics_equal_table_4_of_the_arthritis_paper():
    actual = compute_clinical_metrics(PLAN, PREDICTIONS, threshold=0.5).threshold_metrics
    percent = {name: [round(100 * value, 1) for value in actual[name]] for name in actual}
    assert percent["sensitivity"] == [81.6, 75.6, 86.4]
    assert percent["specificity"] == [98.0, 97.4, 98.5]
    assert percent["ppv"] == [76.3, 70.1, 81.5]
    # The paper repeats the estimate, 98.6, as the upper bound.
    assert percent["npv"] == [98.6, 98.0, 99.0]
    agreement_metrics = [actual[name].value for name in ("f1", "mcc", "kappa")]
    assert agreement_metrics == pytest.approx([0.788462, 0.771866, 0.771355], abs=1e-6)


def test_sample_size_equals_the_arthritis_paper():
    assert compute_required_sample_size(sensitivity=0.8, interval_width=0.1, prevalence=0.1) == 2459
    assert (
        compute_required_sample_size(sensitivity=0.8, interval_width=0.1, prevalence=0.008)
        == 30_733
    )


def test_closed_form_auroc_interval_width_approximates_the_bootstrap():
    scores = np.random.default_rng(0).normal(size=len(LABELS)) + 1.19 * LABELS
    low, high = compute_percentile_interval(evaluate_predictions(PLAN, scores).auroc_resamples)
    width = compute_auroc_interval_width(auroc=0.8, case_count=201, non_case_count=2576)
    assert width == pytest.approx(high - low, rel=0.25)


def test_weighted_metrics_and_intervals_equal_scikit_learn():
    rng = np.random.default_rng(1)
    scores, weights = (
        (PREDICTIONS + 2 * rng.random(len(PREDICTIONS))) / 3,
        rng.uniform(0.1, 9, len(PREDICTIONS)),
    )
    actual = compute_clinical_metrics(PLAN, scores, threshold=0.5, weights=weights)
    for name, reference in {
        "sensitivity": metrics.recall_score,
        "ppv": metrics.precision_score,
        "f1": metrics.f1_score,
        "mcc": metrics.matthews_corrcoef,
        "kappa": metrics.cohen_kappa_score,
    }.items():
        expected = reference(LABELS, scores >= 0.5, sample_weight=weights)
        assert actual.threshold_metrics[name].value == pytest.approx(expected)
    resampled_weights = PLAN.resample_counts[:, :1000].T * weights
    brier_resamples = resampled_weights @ (scores - LABELS) ** 2 / resampled_weights.sum(axis=1)
    expected = metrics.brier_score_loss(LABELS, scores, sample_weight=weights)
    assert actual.brier == pytest.approx((expected, *np.percentile(brier_resamples, [2.5, 97.5])))


def test_prevalence_weights_give_the_ppv_of_bayes_rule():
    weights = compute_population_weights(LABELS, sampling_weights=None, prevalence=0.008)
    actual = compute_clinical_metrics(
        PLAN, PREDICTIONS, threshold=0.5, weights=weights
    ).threshold_metrics
    true_positives, false_positives = 0.008 * 164 / 201, 0.992 * 51 / 2576
    assert actual["ppv"].value == pytest.approx(true_positives / (true_positives + false_positives))
    assert actual["sensitivity"].value == pytest.approx(164 / 201)


def test_ppv_is_undefined_without_positive_predictions():
    actual = compute_clinical_metrics(PLAN, PREDICTIONS / 10, threshold=0.5).threshold_metrics
    assert (actual["ppv"], actual["mcc"], actual["sensitivity"].value) == (None, None, 0)


def test_analysis_spec_has_defaults_and_requires_ascending_age_bands():
    assert ChallengeSpec(name="c", title="T").analysis == AnalysisSpec()
    with pytest.raises(ValueError, match="above the one before"):
        AnalysisSpec(age_bands=[50, 18])
