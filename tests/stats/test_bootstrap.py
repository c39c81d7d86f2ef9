import hashlib
import os
import platform
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.integrate import quad
from sklearn.metrics import average_precision_score, roc_auc_score

from housecall_core.ranking import RESAMPLE_COUNT, AuprcMethod
from housecall_stats.bootstrap import evaluation
from housecall_stats.bootstrap.evaluation import draw_bootstrap_plan, evaluate_predictions

SCORES = st.one_of(
    st.sampled_from([0.0, -0.0, 0.5, np.nextafter(0.5, 1), np.nextafter(1, 0), 1.0, 5e-324]),
    st.floats(allow_nan=False, min_value=-1e300, max_value=1e300),
)
PATIENTS = st.lists(st.tuples(st.booleans(), SCORES), min_size=2, max_size=60).filter(
    lambda patients: len({label for label, _ in patients}) == 2
)
SEEDS = st.integers(0, 2**63 - 1)


def simulate_cohort(size, prevalence=0.2):
    rng = np.random.default_rng(size)
    labels = rng.random(size) < prevalence
    return labels, rng.normal(size=size) + labels


def assert_equals_sklearn(labels, scores, *, seed, resamples):
    plan = draw_bootstrap_plan(labels, seed)
    result = evaluate_predictions(plan, scores)
    expectations = [(np.ones(len(labels), int), result.auroc, result.auprc)] + [
        (
            plan.resample_counts[:, resample],
            result.auroc_resamples[resample],
            result.auprc_resamples[resample],
        )
        for resample in resamples
    ]
    for counts, auroc, auprc in expectations:
        resampled = labels.repeat(counts), scores.repeat(counts)
        assert abs(auroc - roc_auc_score(*resampled)) < 1e-12
        assert abs(auprc - average_precision_score(*resampled)) < 1e-12


@given(PATIENTS, SEEDS, st.integers(0, RESAMPLE_COUNT - 1))
def test_metrics_equal_scikit_learn(patients, seed, resample):
    labels, scores = map(np.array, zip(*patients, strict=True))
    assert_equals_sklearn(labels, scores, seed=seed, resamples=[resample])


def test_every_resample_equals_scikit_learn():
    labels, scores = simulate_cohort(50)
    assert_equals_sklearn(labels, scores.round(1), seed=1, resamples=range(RESAMPLE_COUNT))


@pytest.mark.parametrize("prevalence", [0.01, 0.5])
@pytest.mark.parametrize(
    "transform",
    [
        lambda scores: scores,
        lambda scores: scores.round(3),
        lambda scores: (scores > 0).astype(float),
        lambda scores: 1 + scores * 1e-7,
        lambda scores: 1 + scores * 1e-13,
    ],
    ids=["distinct", "some ties", "binary", "close", "only the last bits differ"],
)
def test_large_cohorts_equal_scikit_learn(prevalence, transform):
    labels, scores = simulate_cohort(70_000, prevalence)
    assert_equals_sklearn(labels, transform(scores), seed=2, resamples=[0, 999])


@pytest.mark.parametrize(
    ("labels", "scores", "auroc", "integral"),
    [
        ([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8], 0.75, 0.7972674459),
        (
            [1, 0, 1, 0, 1, 0, 0, 0],
            [0.9, 0.9, 0.7, 0.5, 0.5, 0.5, 0.2, 0.1],
            0.7666666667,
            0.5529724285,
        ),
        ([1, 0, 0, 0, 0], [0.5] * 5, 0.5, 0.2),
        ([1, 1, 0, 0], [0.1, 0.2, 0.8, 0.9], 0, 0.3068528194),
        ([1] * 3 + [0] * 7, [1, 1, 0, 1] + [0] * 6, 0.7619047619, 0.5821566951),
    ],
)
def test_prroc_gives_the_values_of_the_r_package(labels, scores, auroc, integral):
    plan = draw_bootstrap_plan(np.array(labels, bool), seed=0)
    result = evaluate_predictions(plan, np.array(scores, float), auprc_method=AuprcMethod.PRROC)
    assert (result.auroc, result.auprc) == pytest.approx((auroc, integral), abs=1e-9, rel=0)


def integrate_precision(labels, scores):
    def compute_precision(fraction, tp, fp, step_tp, step_fp):
        return (tp + fraction * step_tp) / (tp + fp + fraction * (step_tp + step_fp))

    area = 0
    for score in np.unique(scores[labels]):
        labels_above, labels_at = labels[scores > score], labels[scores == score]
        step = labels_above.sum(), (~labels_above).sum(), labels_at.sum(), (~labels_at).sum()
        area += labels_at.sum() * quad(compute_precision, 0, 1, step)[0]
    return area / labels.sum()


@settings(max_examples=40)
@given(PATIENTS, SEEDS, st.integers(0, RESAMPLE_COUNT - 1))
def test_prroc_of_a_resample_is_the_integral_of_its_precision(patients, seed, resample):
    labels, scores = map(np.array, zip(*patients, strict=True))
    plan = draw_bootstrap_plan(labels, seed)
    counts = plan.resample_counts[:, resample]
    result = evaluate_predictions(plan, scores, auprc_method=AuprcMethod.PRROC)
    expected = integrate_precision(labels.repeat(counts), scores.repeat(counts))
    assert abs(result.auprc_resamples[resample] - expected) < 1e-9
    assert np.array_equal(
        result.auroc_resamples, evaluate_predictions(plan, scores).auroc_resamples
    )


def compute_splitmix64(key, position):
    z = (key + (position + 1) * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


@pytest.mark.parametrize("seed", [0, 2**63 - 1])
def test_plan_follows_the_documented_algorithm(seed):
    labels, _ = simulate_cohort(2500)
    plan = draw_bootstrap_plan(labels, seed)
    for resample in (0, 63, 64, 999):
        expected = np.zeros(len(labels), int)
        for stratum in (0, 1):
            patient_indexes = np.flatnonzero(labels == stratum)
            key = compute_splitmix64(compute_splitmix64(seed, stratum), resample)
            for draw in range(len(patient_indexes)):
                expected[
                    patient_indexes[compute_splitmix64(key, draw) * len(patient_indexes) >> 64]
                ] += 1
        assert np.array_equal(plan.resample_counts[:, resample], expected)


def test_plan_for_a_seed_never_changes():
    plan = draw_bootstrap_plan(np.arange(3000) % 7 == 0, seed=12345)
    counts = plan.resample_counts[:, :RESAMPLE_COUNT]
    assert hashlib.sha256(counts.tobytes()).hexdigest()[:32] == "6dd76efea3b3fc1648457734c7b90df8"


def test_resamples_keep_class_sizes_and_are_uniform_and_independent():
    labels, _ = simulate_cohort(5000)
    counts = draw_bootstrap_plan(labels, seed=3).resample_counts[:, :RESAMPLE_COUNT]
    for class_mask in (labels, ~labels):
        assert (counts[class_mask].sum(axis=0) == class_mask.sum()).all()
    assert (counts == 0).mean() == pytest.approx(np.exp(-1), abs=1e-3)
    assert counts.mean(axis=1).std() == pytest.approx(RESAMPLE_COUNT**-0.5, rel=0.05)
    assert np.abs(np.corrcoef(counts.T) - np.eye(RESAMPLE_COUNT)).max() < 6 * len(labels) ** -0.5


def assert_results_equal(actual, expected):
    np.testing.assert_equal(astuple(actual), astuple(expected))


@pytest.mark.parametrize("core_count", [1, 3, 64])
def test_results_do_not_depend_on_the_number_of_cores(core_count, monkeypatch):
    labels, scores = simulate_cohort(500)
    expected = evaluate_predictions(draw_bootstrap_plan(labels, seed=4), scores)
    monkeypatch.setattr(evaluation, "count_usable_cores", lambda: core_count)
    assert_results_equal(
        evaluate_predictions(draw_bootstrap_plan(labels, seed=4), scores), expected
    )


def test_many_threads_can_draw_and_score_at_once():
    labels, scores = simulate_cohort(5000)

    def draw_and_evaluate(seed):
        return evaluate_predictions(draw_bootstrap_plan(labels, seed), scores)

    with ThreadPoolExecutor(8) as pool:
        for seed, result in enumerate(list(pool.map(draw_and_evaluate, range(16)))):
            assert_results_equal(result, draw_and_evaluate(seed))


def test_cpu_without_simd_extensions_gives_identical_results(tmp_path):
    program = textwrap.dedent("""
        import numpy as np
        from housecall_stats.bootstrap.evaluation import draw_bootstrap_plan, evaluate_predictions

        plan = draw_bootstrap_plan(np.arange(900) % 7 == 0, 5)
        result = evaluate_predictions(plan, np.arange(900) * 37 % 701 / 701)
        print(result.auroc_resamples.tolist(), result.auprc_resamples.tolist())
    """)
    baseline_cpu_environment = {
        "NUMBA_CPU_NAME": "x86-64" if platform.machine() == "x86_64" else "generic",
        "NUMBA_CPU_FEATURES": "",
        "NUMBA_CACHE_DIR": str(tmp_path),
    }
    output = subprocess.check_output(
        [sys.executable, "-c", program], env=os.environ | baseline_cpu_environment
    )
    result = evaluate_predictions(
        draw_bootstrap_plan(np.arange(900) % 7 == 0, 5), np.arange(900) * 37 % 701 / 701
    )
    expected = f"{result.auroc_resamples.tolist()} {result.auprc_resamples.tolist()}\n"
    assert output.decode() == expected


@pytest.mark.parametrize(
    ("labels", "seed"), [([], 0), ([1, 1], 0), ([0, 0], 0), ([0, 1], -1), ([0, 1], 2**63)]
)
def test_plan_requires_both_classes_and_a_seed_in_range(labels, seed):
    with pytest.raises(ValueError, match=r"both classes|seed"):
        draw_bootstrap_plan(np.array(labels, bool), seed)


@pytest.mark.parametrize("scores", [[0.5], [0.1, 0.2, 0.3], [0.5, np.nan], [np.inf, 0.5]])
def test_scores_must_be_finite_and_match_the_plan(scores):
    with pytest.raises(ValueError, match="one finite score"):
        evaluate_predictions(draw_bootstrap_plan(np.array([False, True]), seed=0), np.array(scores))
