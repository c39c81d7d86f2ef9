"""Bayes factors, intervals and the ranking rule."""

import math
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from housecall_core.ranking import (
    RESAMPLE_COUNT,
    BayesFactorBand,
    RankingInput,
    classify_bayes_factor,
    compute_bayes_factor,
    compute_percentile_interval,
    compute_ranking,
    to_millionths,
)
from housecall_stats.bootstrap.evaluation import draw_bootstrap_plan, evaluate_predictions

CONSTANT_RESAMPLES = np.full(RESAMPLE_COUNT, 500_000, np.int32)


def build_resamples(*, wins, losses):
    """Return resamples that beat `CONSTANT_RESAMPLES` in `wins` positions and lose in `losses`."""
    resamples = CONSTANT_RESAMPLES.copy()
    resamples[:wins] += 1
    resamples[wins : wins + losses] -= 1
    return resamples


def summarize_ranking(ranking_inputs):
    return [
        (ranking_inputs[result.input_index].submission_order, result.tie_group, result.bayes_factor)
        for result in compute_ranking(ranking_inputs)
    ]


@pytest.mark.parametrize(
    ("wins", "losses", "expected"),
    [(0, 0, 1), (950, 50, 19), (1000, 0, math.inf), (0, 1000, 0), (500, 0, 3), (1, 0, 1001 / 999)],
)
def test_bayes_factor_splits_equal_resamples_evenly(wins, losses, expected):
    assert (
        compute_bayes_factor(build_resamples(wins=wins, losses=losses), CONSTANT_RESAMPLES)
        == expected
    )


@pytest.mark.parametrize(
    ("wins", "expected"),
    [(950, [(0, 1), (1, 2)]), (949, [(1, 1), (0, 1)])],
    ids=["not tied", "tied"],
)
def test_950_to_50_is_not_a_tie_and_949_to_51_is(wins, expected):
    best = RankingInput(
        500_001, 100, build_resamples(wins=wins, losses=1000 - wins), submission_order=0
    )
    results = compute_ranking(
        [best, RankingInput(500_000, 200, CONSTANT_RESAMPLES, submission_order=1)]
    )
    assert [(result.input_index, result.tie_group) for result in results] == expected
    assert [result.rank for result in results] == [1, 2]


def test_identical_models_are_tied_and_the_earlier_comes_first():
    ranking_inputs = [RankingInput(500_000, 100, CONSTANT_RESAMPLES, order) for order in (7, 3)]
    assert summarize_ranking(ranking_inputs) == [(3, 1, 1), (7, 1, 1)]


def test_a_cycle_of_ties_ranks_the_same_in_any_input_order():
    controls_above_each_case = {
        "A": [2] * 10,
        "B": [40, 25, 3, 2, 2, 1, 1, 0, 0, 0],
        "C": [0] * 7 + [35, 45, 60],
    }
    plan = draw_bootstrap_plan(np.arange(100) >= 90, seed=0)
    metrics = {}
    for name, control_counts in controls_above_each_case.items():
        scores = np.r_[np.arange(1, 91), 90.5 - np.array(control_counts) - 0.01 * np.arange(10)]
        evaluation = evaluate_predictions(plan, scores)
        metrics[name] = [
            to_millionths(values)
            for values in (evaluation.auroc, evaluation.auprc, evaluation.auroc_resamples)
        ]
    resamples_a, resamples_b, resamples_c = (resamples for _, _, resamples in metrics.values())
    assert (
        max(
            compute_bayes_factor(resamples_a, resamples_b),
            compute_bayes_factor(resamples_b, resamples_c),
        )
        < 19
        <= compute_bayes_factor(resamples_a, resamples_c)
    )

    for names in permutations(metrics):
        results = compute_ranking(
            [RankingInput(*metrics[name], order) for order, name in enumerate(names)]
        )
        assert [(names[result.input_index], result.tie_group) for result in results] == [
            ("B", 1),
            ("A", 1),
            ("C", 2),
        ]


def summarize_reference_ranking(ranking_inputs):
    """Apply the ranking rule without any of the optimizations in `compute_ranking`."""
    remaining = sorted(
        ranking_inputs, key=lambda item: (-item.auroc, -item.auprc, item.submission_order)
    )
    best_resamples, rows, tie_group = remaining[0].auroc_resamples, [], 0
    while remaining:
        tie_group += 1
        leader_resamples = remaining[0].auroc_resamples
        tied = [
            item
            for item in remaining
            if compute_bayes_factor(leader_resamples, item.auroc_resamples) < 19
        ]
        for item in sorted(tied, key=lambda item: (-item.auprc, item.submission_order)):
            bayes_factor = compute_bayes_factor(best_resamples, item.auroc_resamples)
            rows.append((item.submission_order, tie_group, bayes_factor))
        tied_orders = {item.submission_order for item in tied}
        remaining = [item for item in remaining if item.submission_order not in tied_orders]
    return rows


@given(st.integers(0, 2**32), st.integers(1, 15))
def test_equal_aurocs_do_not_make_the_ranking_depend_on_input_order(seed, input_count):
    rng = np.random.default_rng(seed)
    ranking_inputs = []
    for order in range(input_count):
        auroc, spread = rng.integers(5) * 10, rng.choice([0, 3, 10])
        resamples = rng.normal(auroc, spread, RESAMPLE_COUNT).astype(np.int32)
        ranking_inputs.append(RankingInput(auroc, rng.integers(3), resamples, order))
    assert summarize_ranking(
        [ranking_inputs[index] for index in rng.permutation(input_count)]
    ) == summarize_reference_ranking(ranking_inputs)


def test_no_inputs_give_an_empty_ranking():
    assert compute_ranking([]) == []


def test_bands_change_at_3_and_19():
    assert [classify_bayes_factor(factor) for factor in (0, 2.99, 3, 18.99, 19, math.inf)] == [
        *[BayesFactorBand.UNDER_3] * 2,
        *[BayesFactorBand.UNDER_19] * 2,
        *[BayesFactorBand.DECISIVE] * 2,
    ]


def test_values_are_rounded_to_the_nearest_millionth():
    assert to_millionths([0, 0.1234564, 0.1234566, 1]).tolist() == [0, 123456, 123457, 10**6]


def test_interval_is_the_middle_95_percent_in_the_unit_given():
    values = np.random.default_rng(0).random(RESAMPLE_COUNT)
    for resamples in (values, to_millionths(values)):
        assert compute_percentile_interval(resamples) == pytest.approx(
            np.percentile(resamples, [2.5, 97.5]), 1e-12
        )
