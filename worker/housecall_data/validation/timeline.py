"""Estimate from a table's daily record counts where the table really ends.

The statistical tests count active days, not records, because records come in clusters: one visit
gives many measurements, and one placeholder date can have thousands of records. A day is active if
it has at least a tenth as many records as a typical recent day. Each date with records is a
candidate for the table's end, and the days after a candidate are its tail. A rate is a number of
active days, or of records, per day. Stray records are the few records that are dated after the
table's real end.
"""

from dataclasses import dataclass, replace
from datetime import date

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

# A table needs at least this many records, on this many dates, for its end to be estimated.
MIN_RECORD_COUNT = 30
MIN_DATE_COUNT = 10
# The recent rate is measured on this many dates with records, up to the candidate end.
_RECENT_DATE_COUNT = 50
# The latest rate is measured in the same way, on this many dates. A candidate is the end only if
# its tail is unlikely at both the recent rate and the latest rate.
_LATEST_DATE_COUNT = MIN_DATE_COUNT
_ACTIVE_DAY_FRACTION = 0.1
# A tail is sparse if its rate of active days is at most this fraction of the recent rate.
_SPARSE_RATE_FRACTION = 1 / 3
# A fall is abrupt if the first days of the tail have at most this fraction of the records of an
# equally long period before the tail.
_ABRUPT_RATE_FRACTION = 1 / 8
# A table is declining if its latest dates average at most this fraction of the typical count.
_DECLINING_COUNT_FRACTION = 1 / 2
# A tail's records can be stray if they number at most this fraction of the earlier records, or at
# most the records of this many typical days. A tail above both limits shows a lasting change of
# rate, not an end.
_MAX_STRAY_FRACTION = 0.05
_MAX_STRAY_DAY_COUNT = 5
# A tail is implausible if its log-likelihood ratio (see `_compare_rates`) is at least this value.
# By chance alone, one tail reaches this value with a probability under exp(-9), about 1 in 8,000.
_MIN_LOG_LIKELIHOOD_RATIO = 9
_MIN_LATEST_LOG_LIKELIHOOD_RATIO = 5.5

_Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Timeline:
    """The dates on which a table has records, as ascending ordinals, and their record counts."""

    days: NDArray[np.int64]
    counts: NDArray[np.int64]
    # Whether the rate may fall gradually, as after an epidemic. If True, only an abrupt fall counts
    # as the table's end.
    may_decline: bool = True

    @property
    def has_enough_records(self) -> bool:
        return len(self.days) >= MIN_DATE_COUNT and self.record_count >= MIN_RECORD_COUNT

    @property
    def record_count(self) -> int:
        return int(self.counts.sum())

    @property
    def last_date(self) -> date:
        return date.fromordinal(self.days[-1])

    def truncate(self, last_date: date) -> Timeline:
        """Return the timeline up to and including `last_date`."""
        length = np.searchsorted(self.days, last_date.toordinal(), side="right")
        return replace(self, days=self.days[:length], counts=self.counts[:length])

    def estimate_end(self) -> date:
        """Return the table's last date, ignoring stray records. The timeline must not be empty."""
        timeline = self
        while end_date := timeline.find_early_end(timeline.last_date):
            timeline = timeline.truncate(end_date)
        _, thresholds = timeline._compute_recent_levels()
        return date.fromordinal(timeline.days[timeline.counts >= thresholds[-1]][-1])

    def has_gradual_decline(self) -> bool:
        """Return whether the table's rate falls gradually to a level that resembles an end."""
        return self.has_enough_records and (
            replace(self, may_decline=False).estimate_end()
            < replace(self, may_decline=True).estimate_end()
        )

    def find_early_end(self, expected_end: date, *, min_gap_days: int = 1) -> date | None:
        """Return the date on which the table ends, if it implausibly precedes `expected_end`.

        Only dates at least `min_gap_days` before `expected_end` are considered.
        """
        timeline = self.truncate(expected_end)
        if not timeline.has_enough_records:
            return None
        scores = timeline._score_tails(expected_end)
        scores[expected_end.toordinal() - timeline.days < min_gap_days] = 0
        if scores.max() < _MIN_LOG_LIKELIHOOD_RATIO:
            return None
        return date.fromordinal(timeline.days[scores.argmax()])

    def is_sparse_between(self, end_date: date, last_date: date) -> bool:
        """Return whether the records after `end_date`, up to `last_date`, are sparse."""
        head = self.truncate(end_date)
        if not head.has_enough_records:
            return False
        recent_days = head.days[-_RECENT_DATE_COUNT:]
        recent_counts = head.counts[-_RECENT_DATE_COUNT:]
        recent_rate = recent_counts.sum() / (end_date.toordinal() - recent_days[0] + 1)
        # The clipping keeps one placeholder date from counting as many days of records.
        tail_counts = (
            self.truncate(last_date).counts[len(head.days) :].clip(max=recent_counts.max())
        )
        tail_rate = tail_counts.sum() / (last_date - end_date).days
        return bool(tail_rate <= recent_rate * _SPARSE_RATE_FRACTION)

    def _build_recent_windows(self) -> _Floats:
        """Return for each date the last _RECENT_DATE_COUNT counts up to it, padded with NaN."""
        padding = np.full(_RECENT_DATE_COUNT - 1, np.nan)
        return sliding_window_view(np.concatenate([padding, self.counts]), _RECENT_DATE_COUNT)

    def _compute_recent_levels(self) -> tuple[_Floats, _Floats]:
        """Return for each date the typical recent count, and the lowest count of an active day."""
        # NaN sorts last. This is many times faster than `np.nanmedian`.
        sorted_windows = np.sort(self._build_recent_windows(), axis=1)
        indexes = np.arange(len(self.days))
        typical_counts = sorted_windows[indexes, indexes.clip(max=_RECENT_DATE_COUNT - 1) // 2]
        # Rounding down to a power of two leaves few distinct thresholds.
        exponents = np.floor(np.log2(typical_counts * _ACTIVE_DAY_FRACTION)).clip(min=0)
        return typical_counts, 2**exponents

    def _score_tails(self, last_date: date) -> _Floats:
        """Return for each date how implausible its tail is, or 0 if it cannot be the end."""
        typical_counts, thresholds = self._compute_recent_levels()
        active_counts = np.zeros(len(self.days))
        stray_counts = np.zeros(len(self.days))
        is_abrupt = np.zeros(len(self.days), np.bool_)
        # Each distinct threshold takes one pass over the dates.
        for threshold in np.unique(thresholds):
            is_selected = thresholds == threshold
            clipped_counts = self.counts.clip(max=np.median(typical_counts[is_selected]))
            active_counts[is_selected] = _sum_later(self.counts >= threshold)[is_selected]
            stray_counts[is_selected] = _sum_later(clipped_counts)[is_selected]
            is_abrupt[is_selected] = _mark_abrupt_falls(self.days, clipped_counts)[is_selected]
        indexes = np.arange(len(self.days))
        recent_windows = self._build_recent_windows()
        is_active = recent_windows >= thresholds[:, None]
        recent_scores, latest_scores = (
            _compare_rates(
                (
                    is_active[:, -date_count:].sum(axis=1, dtype=np.float64),
                    self.days - self.days[(indexes - date_count + 1).clip(min=0)] + 1.0,
                ),
                (active_counts, last_date.toordinal() - self.days.astype(np.float64)),
            )
            for date_count in (_RECENT_DATE_COUNT, _LATEST_DATE_COUNT)
        )
        max_stray_counts = np.maximum(
            self.counts.cumsum() * _MAX_STRAY_FRACTION, typical_counts * _MAX_STRAY_DAY_COUNT
        )
        if self.may_decline:
            # The records after an epidemic are few compared with its peak, but they are not stray.
            # So for a declining table, the limit is based on the latest counts.
            latest_counts = np.nanmean(recent_windows[:, -_LATEST_DATE_COUNT:], axis=1)
            is_declining = latest_counts <= typical_counts * _DECLINING_COUNT_FRACTION
            max_stray_counts[is_declining] = latest_counts[is_declining] * _MAX_STRAY_DAY_COUNT
        can_be_end = (
            (indexes >= MIN_DATE_COUNT - 1)
            & (self.counts >= thresholds)
            & (is_abrupt | (not self.may_decline))
            & (stray_counts <= max_stray_counts)
            & (latest_scores >= _MIN_LATEST_LOG_LIKELIHOOD_RATIO)
        )
        return np.where(can_be_end, recent_scores, 0)


def _mark_abrupt_falls(days: NDArray[np.int64], counts: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Return for each date whether the rate of records falls abruptly after that date."""
    running_totals = np.concatenate([[0], counts.cumsum()])
    first_indexes = (np.arange(len(days)) - _LATEST_DATE_COUNT + 1).clip(min=0)
    span_days = days - days[first_indexes] + 1
    end_indexes = np.searchsorted(days, days + span_days, side="right")
    earlier_counts = running_totals[1:] - running_totals[first_indexes]
    later_counts = running_totals[end_indexes] - running_totals[1:]
    return np.asarray(later_counts <= earlier_counts * _ABRUPT_RATE_FRACTION)


def _compare_rates(recent: tuple[_Floats, _Floats], tail: tuple[_Floats, _Floats]) -> _Floats:
    """Return the log-likelihood ratio of separate rates against one common rate.

    The result is 0 where the tail is not sparse. `recent` and `tail` are each a pair of arrays: the
    numbers of active days, and the numbers of all days.
    """
    (recent_active_counts, recent_day_counts), (tail_active_counts, tail_day_counts) = recent, tail
    scores = (
        _compute_log_likelihood(*recent)
        + _compute_log_likelihood(*tail)
        - _compute_log_likelihood(
            recent_active_counts + tail_active_counts, recent_day_counts + tail_day_counts
        )
    )
    expected_counts = tail_day_counts * recent_active_counts / recent_day_counts
    return np.where(tail_active_counts <= expected_counts * _SPARSE_RATE_FRACTION, scores, 0)


def _sum_later(values: NDArray[np.bool_] | NDArray[np.int64]) -> _Floats:
    """Return for each index the sum of the values at higher indexes."""
    running_totals = values.cumsum(dtype=np.float64)
    return np.asarray(running_totals[-1] - running_totals)


def _compute_log_likelihood(active_counts: _Floats, day_counts: _Floats) -> _Floats:
    """Return the binomial log-likelihood of `active_counts` at its best-fitting rate."""

    def multiply_by_log(values: _Floats) -> _Floats:
        return np.asarray(values * np.log(values.clip(min=1)))

    return (
        multiply_by_log(active_counts)
        + multiply_by_log(day_counts - active_counts)
        - multiply_by_log(day_counts)
    )
