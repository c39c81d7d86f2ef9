"""Noise and rounding of the counts that leave a site."""

import math

import numpy as np
import pytest

from housecall_core.disclosure import (
    COUNT_ROUNDING_MULTIPLE,
    LAPLACE_SCALE,
    MIN_CELL_COUNT,
    add_noise_and_round,
)


def draw_noisy_counts(count, **options):
    rng = np.random.default_rng(0)
    return np.array([add_noise_and_round(count, rng, **options) for _ in range(10_000)])


@pytest.mark.parametrize("count", [0, 1, MIN_CELL_COUNT, 1003])
def test_result_is_a_multiple_of_the_step_and_never_a_small_count(count):
    noisy_counts = draw_noisy_counts(count)
    assert not (noisy_counts % COUNT_ROUNDING_MULTIPLE).any()
    assert noisy_counts.min() > MIN_CELL_COUNT


@pytest.mark.parametrize("sensitivity", [1, 10])
def test_noise_is_centred_and_has_the_tail_probability_of_a_laplace_distribution(sensitivity):
    count = 500 * COUNT_ROUNDING_MULTIPLE
    noisy_counts = draw_noisy_counts(count, sensitivity=sensitivity)
    # The result differs from `count` when the noise exceeds half of the rounding step.
    tail_probability = math.exp(-COUNT_ROUNDING_MULTIPLE / 2 / (LAPLACE_SCALE * sensitivity))
    for is_in_tail in (noisy_counts < count, noisy_counts > count):
        assert is_in_tail.mean() == pytest.approx(tail_probability / 2, abs=0.015)


def test_same_seed_gives_the_same_noise():
    assert (draw_noisy_counts(1010) == draw_noisy_counts(1010)).all()
