"""The error rates of the test for a table's end, on simulated daily counts."""

from datetime import date, timedelta

import numpy as np
import pytest

from housecall_data.validation.as_of import MIN_GAP_DAYS
from housecall_data.validation.timeline import Timeline

DAY_COUNT = 1500
LAST_DATE = date(2020, 12, 31)
DAYS = np.arange(DAY_COUNT)
RATE_FACTORS_BY_PATTERN = {
    "constant": np.ones(DAY_COUNT),
    "weekdays": (DAYS % 7 < 5) * 1.4,
    "seasonal": 1 + 0.5 * np.cos(DAYS * 2 * np.pi / 365),
    "declining": np.exp(-DAYS / 1000) * 2,
    "past epidemic": np.where((DAYS > 1000) & (DAYS < 1060), 20, 1),
}
DAILY_RATES = (0.05, 0.3, 2, 200)
SIMULATION_COUNT = 20


def simulate_timeline(rng, daily_rates):
    """Return a timeline in which each visit gives a cluster of records."""
    visit_counts = rng.poisson(daily_rates)
    counts = visit_counts + rng.poisson(2 * visit_counts)
    days = LAST_DATE.toordinal() - DAY_COUNT + 1 + DAYS
    return Timeline(days[counts > 0], counts[counts > 0])


def test_sound_tables_are_seldom_reported():
    rng = np.random.default_rng(0)
    reported_tables = [
        (pattern, rate)
        for pattern, factors in RATE_FACTORS_BY_PATTERN.items()
        for rate in DAILY_RATES
        for _ in range(SIMULATION_COUNT)
        if simulate_timeline(rng, rate * factors).find_early_end(
            LAST_DATE, min_gap_days=MIN_GAP_DAYS
        )
    ]
    # A falling rate can resemble an end if the table has only a record every few weeks.
    assert set(reported_tables) <= {("declining", 0.05), ("past epidemic", 0.05)}
    table_count = len(RATE_FACTORS_BY_PATTERN) * len(DAILY_RATES) * SIMULATION_COUNT
    assert len(reported_tables) <= 0.005 * table_count


@pytest.mark.parametrize(("rate", "lag_days"), [(0.1, 250), (0.3, 80), (2, 20), (200, 14)])
def test_lagging_tables_are_reported_with_their_end(rate, lag_days):
    rng = np.random.default_rng(0)
    true_end = LAST_DATE - timedelta(lag_days)
    for _ in range(SIMULATION_COUNT):
        timeline = simulate_timeline(rng, np.full(DAY_COUNT, rate)).truncate(true_end)
        end_date = timeline.find_early_end(LAST_DATE, min_gap_days=MIN_GAP_DAYS)
        assert 0 <= (true_end - end_date).days <= 10 / rate


@pytest.mark.parametrize(("half_life_days", "days_since_peak"), [(7, 60), (7, 200), (14, 200)])
def test_epidemic_that_subsides_is_not_an_end(half_life_days, days_since_peak):
    """The table has only the epidemic's records, and a visit every three days afterwards."""
    rng = np.random.default_rng(0)
    wave_rates = 300 * 2 ** (-abs(DAYS - DAY_COUNT + days_since_peak) / half_life_days)
    rates = (wave_rates + 0.3 * (DAYS > 1000)) * np.where(DAYS % 7 < 5, 1, 0.4)
    timelines = [simulate_timeline(rng, rates) for _ in range(SIMULATION_COUNT)]
    end_dates = [each.find_early_end(LAST_DATE, min_gap_days=MIN_GAP_DAYS) for each in timelines]
    assert end_dates.count(None) >= SIMULATION_COUNT - 1
    # A real end in the middle of the decline is still found.
    true_end = LAST_DATE - timedelta(days_since_peak - 30)
    assert timelines[0].truncate(true_end).find_early_end(LAST_DATE) == true_end


def test_daily_stray_records_do_not_extend_a_dense_table():
    rates = np.where(DAYS < DAY_COUNT - 100, 500, 2)
    timeline = simulate_timeline(np.random.default_rng(0), rates)
    assert timeline.estimate_end() == LAST_DATE - timedelta(100)
