"""Computes the upper bounds in docs/explanation/security.md from the product's own rules."""

import math
from datetime import UTC, datetime

from housecall_core.challenge_spec import Quota
from housecall_core.contract import ResourceLimits
from housecall_core.ranking import (
    RESAMPLE_COUNT,
    BayesFactorBand,
    round_interval_outward,
    round_score,
)
from housecall_core.states import FailureReason
from housecall_server.leaderboards.service import MAX_COMPARED_SUBMISSION_COUNT
from housecall_server.runs.lifecycle import MAX_RETRY_COUNT
from housecall_server.visibility import ResultSchedule
from housecall_stats.analysis.curves import MAX_BIN_COUNT
from housecall_worker.egress.report_precision import (
    MAX_CALIBRATION_MAGNITUDE,
    MIN_NET_BENEFIT,
    PUBLISHED_PRECISION,
)
from housecall_worker.settings import SiteSettings

_MILLIONTHS = range(0, 1_000_001, 100)
SCORE_COUNT = len(set(map(round_score, _MILLIONTHS)))
_INTERVAL_END_COUNT = len({round_interval_outward(value, value)[0] for value in _MILLIONTHS})
INTERVAL_COUNT = math.comb(_INTERVAL_END_COUNT + 1, 2)  # The low end is never above the high end.
# `bad_image` is decided before a container has read any data.
FAILURE_COUNT = len(set(FailureReason) - {FailureReason.BAD_IMAGE})
LEADERBOARD_SIZES = (0, 20, 100)  # The size 0 gives the bound for a run's own results.


def count_result_times():
    """Count the fixed result times, and one postponement for each retry."""
    schedule = ResultSchedule(
        started_at=datetime(2030, 1, 1, tzinfo=UTC),
        time_limit_seconds=ResourceLimits().seconds,
        hold_seconds=SiteSettings.model_fields["hold_seconds"].default,
    )
    return len(schedule.list_result_times()) + MAX_RETRY_COUNT


def compute_bits_per_run(entry_count=0):
    """Return the bound for a run that shares a leaderboard of `entry_count` entries.

    A rank adds to a rounded score only where an entry's score divides a rounding interval in two.
    The team's previous entry counts too, since the leaderboard shows whether the run replaces that
    entry. Every band and tie group follows from the ranks and from one band for each other entry.
    """
    other_count = max(entry_count - 1, 0)
    metric_count = (SCORE_COUNT + entry_count) * INTERVAL_COUNT
    scored_count = metric_count**2 * len(BayesFactorBand) ** other_count
    return math.log2((scored_count + FAILURE_COUNT) * count_result_times())


def compute_head_to_head_bits():
    """Return the bound for one entry's comparisons, in both directions, with the nearby ranks."""
    return 2 * (MAX_COMPARED_SUBMISSION_COUNT - 1) * math.log2(2 * len(BayesFactorBand) - 1)


def compute_report_bits():
    """Return the bound for each figure that a report shows beside curves and subgroups."""
    calibration_count = 200 * MAX_CALIBRATION_MAGNITUDE + 1  # Two decimals, of either sign.
    # A suppressed estimate is one more value.
    estimate_count = calibration_count * math.comb(calibration_count + 1, 2) + 1
    proportions = [millionths / 1e6 for millionths in _MILLIONTHS]
    threshold_count = len(set(map(PUBLISHED_PRECISION.round_proportion, proportions)))
    net_benefit_count = (SCORE_COUNT - 1) * (1 - MIN_NET_BENEFIT) + 1
    # A submission wins from 0 to RESAMPLE_COUNT resamples, in steps of a half.
    bayes_factors = {
        PUBLISHED_PRECISION.round_bayes_factor(half_wins / (2 * RESAMPLE_COUNT - half_wins))
        for half_wins in range(2 * RESAMPLE_COUNT)
    } | {"inf"}
    return {
        "Calibration slope and intercept, with their intervals": 2 * math.log2(estimate_count),
        "A decision curve: 11 thresholds and net benefits": (
            (MAX_BIN_COUNT - 1) * math.log2(threshold_count * net_benefit_count + 1)
        ),
        "A Bayes factor to two significant digits": math.log2(len(bayes_factors)),
    }


def format_value_table_rows():
    """Return the page's rows of the values that one run can vary."""
    counts = {
        "AUROC and AUPRC, to three decimals": (SCORE_COUNT, 2),
        "Their two intervals, to two decimals": (INTERVAL_COUNT, 2),
        "The result time: three fixed times, and a postponement for each of two retries": (
            count_result_times(),
            1,
        ),
    }
    rows = [
        f"| {name} | {count:,}{' each' * (repeats > 1)} | {repeats * math.log2(count):.1f} |"
        for name, (count, repeats) in counts.items()
    ]
    return [
        *rows,
        f"| A failure reason, in place of scores | {FAILURE_COUNT} | Under 0.1 more |",
        f"| **Total** | | **{compute_bits_per_run():.1f}** |",
    ]


def format_quota_table_rows(achieved_bits):
    """Return the page's rows of bits under the default quotas."""
    quota = Quota()
    run_counts = {
        "One run": 1,
        "One team, in a day": quota.day,
        "One team, in a week": quota.week,
        "One team, in the whole challenge": quota.total,
        "All teams, in a day, at the site's `hidden_runs_per_day`": SiteSettings.model_fields[
            "hidden_runs_per_day"
        ].default,
    }
    rows = []
    for name, run_count in run_counts.items():
        bounds = [math.ceil(run_count * compute_bits_per_run(size)) for size in LEADERBOARD_SIZES]
        values = [run_count, math.floor(run_count * achieved_bits), *bounds]
        rows.append(f"| {name} | {' | '.join(f'{value:,}' for value in values)} |")
    return rows
