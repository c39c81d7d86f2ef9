import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.special import expit, logit
from statsmodels.discrete.discrete_model import Logit

from housecall_stats.analysis.calibration import SCORE_EPSILON, fit_calibration

RNG = np.random.default_rng(0)
LOGITS = RNG.normal(-2, 1.5, 3000)
LABELS = RNG.random(3000) < expit(LOGITS)
SCORES_BY_NAME = {
    "calibrated": expit(LOGITS),
    "too extreme": expit(3 * LOGITS + 1),
    "reversed": expit(-LOGITS),
    "almost constant": 0.5 + LOGITS / 1000,
    "far too low": expit(LOGITS - 14),
    "some exactly 0 and 1": np.r_[np.zeros(30), np.ones(30), expit(LOGITS[60:])],
    "rounded": expit(2 * LOGITS).round(1),
}


def fit_with_statsmodels(labels, scores, patient_ids):
    """Return the slope and the intercept, each as a value and its standard error."""
    logits, ones = logit(np.clip(scores, SCORE_EPSILON, 1 - SCORE_EPSILON)), np.ones(len(scores))
    options = {"cov_type": "cluster", "cov_kwds": {"groups": patient_ids, "use_correction": False}}
    fits = []
    for model in (Logit(labels, np.c_[ones, logits]), Logit(labels, ones, offset=logits)):
        # Newton's method in statsmodels has no line search, so it diverges from a distant start.
        start = model.fit(method="bfgs", maxiter=200, disp=False).params
        fits.append(model.fit(start, method="newton", tol=1e-10, disp=False, **options))
    return [(fit.params[-1], fit.bse[-1]) for fit in fits]


def assert_equal_fits(calibration, expected_fits):
    for estimate, (value, error) in zip(vars(calibration).values(), expected_fits, strict=True):
        assert estimate.value == pytest.approx(value, abs=1e-7)
        assert estimate.high - estimate.low == pytest.approx(2 * 1.96 * error, rel=1e-4)


@pytest.mark.parametrize("name", SCORES_BY_NAME)
def test_slope_intercept_and_intervals_equal_those_of_statsmodels(name):
    scores = SCORES_BY_NAME[name]
    assert_equal_fits(
        fit_calibration(LABELS, scores),
        fit_with_statsmodels(LABELS, scores, np.arange(len(LABELS))),
    )


def test_a_weight_counts_like_repeated_rows_and_intervals_are_clustered_by_patient():
    scores, patient_ids = SCORES_BY_NAME["too extreme"], np.argsort(np.argsort(LABELS)) // 5
    weights = np.where(LABELS, 1, 3)
    assert_equal_fits(
        fit_calibration(LABELS, scores, weights=weights.astype(float), patient_ids=patient_ids),
        fit_with_statsmodels(*(values.repeat(weights) for values in (LABELS, scores, patient_ids))),
    )


@pytest.mark.parametrize("threshold", [-3, 0, 1])
def test_scores_of_only_0_and_1_have_the_maximum_likelihood_fit(threshold):
    is_flagged = threshold < LOGITS
    calibration = fit_calibration(LABELS, is_flagged.astype(float))
    low, high = logit(np.array([SCORE_EPSILON, 1 - SCORE_EPSILON]))
    log_odds_ratio = logit(LABELS[is_flagged].mean()) - logit(LABELS[~is_flagged].mean())
    assert calibration.slope.value == pytest.approx(log_odds_ratio / (high - low), abs=1e-9)
    logits = np.where(is_flagged, high, low)
    intercept = brentq(lambda value: expit(logits + value).sum() - LABELS.sum(), -80, 80)
    assert calibration.intercept.value == pytest.approx(intercept, abs=1e-7)


@pytest.mark.parametrize(
    "scores",
    [np.full(3000, 0.3), np.zeros(3000), np.ones(3000), LABELS * 1.0, 0.6 - 0.2 * LABELS],
    ids=["constant", "0", "1", "perfect", "reversed"],
)
def test_a_slope_that_does_not_exist_is_none_and_the_intercept_is_finite(scores):
    calibration = fit_calibration(LABELS, scores)
    assert calibration.slope is None
    logits = logit(np.clip(scores, SCORE_EPSILON, 1 - SCORE_EPSILON))
    assert expit(logits + calibration.intercept.value).mean() == pytest.approx(LABELS.mean())
    assert np.isfinite(calibration.intercept).all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning:statsmodels")
def test_classes_that_overlap_only_within_one_histogram_bin_have_a_slope():
    scores = np.linspace(0.1, 0.9, 3000)
    labels = scores > 0.7
    labels[labels.argmax() + np.array([-1, 0])] = True, False
    expected_fits = fit_with_statsmodels(labels, scores, np.arange(3000))
    assert fit_calibration(labels, scores).slope.value == pytest.approx(expected_fits[0][0])
