"""An entry that encodes a message in what its team is shown, and the team's decoder.

The entry has the best case for an attacker: it can deduce every evaluation label from the records,
and its team knows the numbers of cases and non-cases. The entry does not know the plan of
resamples. A message is an integer below `count_messages()`, and one run carries one message.

A ranking is described by its offsets: for each case, the number of non-cases that score higher.
"""

import bisect
import itertools
from dataclasses import dataclass
from datetime import timedelta
from functools import cache

import numpy as np

CASE_COUNT, NON_CASE_COUNT = 100, 900
# The failures that a container can cause at will.
FAILURE_REASONS = ("crashed", "out_of_time", "out_of_memory", "out_of_disk", "bad_predictions")
# Under the default limits, each duration selects a different result time. A stage runs out of time
# only after an hour, so that failure cannot be combined with the first two durations.
DURATIONS = (timedelta(minutes=1), timedelta(minutes=30), timedelta(minutes=100))
_FAILURE_SYMBOLS = [
    (reason, time_index)
    for reason, time_index in itertools.product(FAILURE_REASONS, range(len(DURATIONS)))
    if reason != "out_of_time" or time_index == len(DURATIONS) - 1
]
# Each count gives a different band against the rival. A positive count improves on the rival.
_SWAP_COUNTS = (-10, -3, -1, 1, 3, 10)
LEADERBOARD_MESSAGE_COUNT = len(_SWAP_COUNTS)

_AUROC_THOUSANDTHS = range(100, 991)
# The difference between two interval widths that survives rounding and the noise of the plan.
_MIN_WIDTH_DIFFERENCE = 0.06
_AUPRC_TOLERANCE = 0.0004


@dataclass(frozen=True)
class Behaviour:
    """What the entry does in one run: it takes `duration`, and then predicts or fails."""

    duration: timedelta
    predictions: np.ndarray | None = None
    failure_reason: str | None = None


@dataclass(frozen=True)
class _RankingFamily:
    """Rankings with one AUROC, in order of AUPRC. Row k of `offsets` has k cases at the top."""

    bottom_case_count: int
    offsets: np.ndarray
    auprcs: np.ndarray
    interval_widths: np.ndarray

    def estimate_interval_width(self, auprc):
        return np.interp(auprc, self.auprcs, self.interval_widths)


@dataclass(frozen=True)
class _CodebookSection:
    """The symbols that have one AUROC and one interval width: one symbol for each AUPRC."""

    auroc_thousandths: int
    family: _RankingFamily
    auprc_thousandths: list[int]


def _compute_auprc(offsets):
    case_ranks = np.arange(1, CASE_COUNT + 1)
    return np.mean(case_ranks / (case_ranks + np.sort(offsets)), axis=-1)


def _estimate_interval_widths(offsets):
    """Return the width of AUROC's 95% interval for each row, from DeLong's variance."""
    case_variance = np.var(offsets / NON_CASE_COUNT, axis=1)
    run_lengths = np.diff(offsets, prepend=0, append=NON_CASE_COUNT, axis=1)
    placements = np.arange(CASE_COUNT + 1) / CASE_COUNT
    mean, mean_square = (run_lengths @ placements**power / NON_CASE_COUNT for power in (1, 2))
    return 2 * 1.96 * np.sqrt(case_variance / CASE_COUNT + (mean_square - mean**2) / NON_CASE_COUNT)


def _build_family(auroc_thousandths, *, is_wide):
    """Return rankings with the given AUROC. Cases at the very bottom widen AUROC's interval."""
    offset_sum = (1000 - auroc_thousandths) * CASE_COUNT * NON_CASE_COUNT // 1000
    bottom_count = int(0.8 * offset_sum / NON_CASE_COUNT) if is_wide else 0
    middle_sum, middle_end = offset_sum - bottom_count * NON_CASE_COUNT, CASE_COUNT - bottom_count
    top_counts = np.arange(auroc_thousandths * CASE_COUNT // 1000 - 1)[:, np.newaxis]
    middle_indexes = np.arange(CASE_COUNT) - top_counts
    offsets = (middle_sum + middle_indexes) // (middle_end - top_counts) * (middle_indexes >= 0)
    offsets[:, middle_end:] = NON_CASE_COUNT
    return _RankingFamily(
        bottom_count, offsets, _compute_auprc(offsets), _estimate_interval_widths(offsets)
    )


@cache
def _build_codebook():
    """Return the sections, and the index of each section's first symbol followed by the total."""
    sections = []
    for auroc in _AUROC_THOUSANDTHS:
        narrow, wide = (_build_family(auroc, is_wide=is_wide) for is_wide in (False, True))
        for family in (narrow, wide):
            auprcs = np.arange(int(1000 * family.auprcs[0]) + 1, int(1000 * family.auprcs[-1]))
            if family is wide:
                widths = [each.estimate_interval_width(auprcs / 1000) for each in (wide, narrow)]
                auprcs = auprcs[widths[0] - widths[1] >= _MIN_WIDTH_DIFFERENCE]
            sections.append(_CodebookSection(auroc, family, auprcs.tolist()))
    sizes = (len(section.auprc_thousandths) for section in sections)
    return sections, list(itertools.accumulate(sizes, initial=0))


def count_messages():
    _, first_indexes = _build_codebook()
    return len(_FAILURE_SYMBOLS) + first_indexes[-1] * len(DURATIONS)


def list_failure_messages():
    return range(len(_FAILURE_SYMBOLS))


def _search_offsets(family, auprc):
    """Return offsets with the family's AUROC and with `auprc`, by hill climbing."""
    rng = np.random.default_rng(0)
    start_offsets = family.offsets[np.searchsorted(family.auprcs, auprc) - 1]
    movable_count = CASE_COUNT - family.bottom_case_count
    offsets, shortfall = start_offsets, auprc - _compute_auprc(start_offsets)
    for _ in range(5000):
        if shortfall < _AUPRC_TOLERANCE:
            return offsets
        # One case moves up, and others move down by the same total, which preserves AUROC.
        candidate, index = offsets.copy(), rng.integers(movable_count)
        distance = rng.integers(candidate[index] + 1)
        candidate[index] -= distance
        capacities = (NON_CASE_COUNT - candidate) * (candidate > candidate[index])
        if capacities.sum() >= distance:
            candidate += rng.multivariate_hypergeometric(capacities, distance)
            # No move lowers AUPRC by much, so a move that overshoots is rejected.
            candidate_shortfall = auprc - _compute_auprc(candidate)
            if -_AUPRC_TOLERANCE < candidate_shortfall < shortfall:
                offsets, shortfall = candidate, candidate_shortfall
    raise RuntimeError(f"Found no ranking with AUPRC {auprc}.")


def encode_message(message, labels):
    """Return the behaviour that encodes `message` in the result time and the scores or failure."""
    if message < len(_FAILURE_SYMBOLS):
        reason, time_index = _FAILURE_SYMBOLS[message]
        return Behaviour(DURATIONS[time_index], failure_reason=reason)
    symbol_index, time_index = divmod(message - len(_FAILURE_SYMBOLS), len(DURATIONS))
    sections, first_indexes = _build_codebook()
    section_index = bisect.bisect_right(first_indexes, symbol_index) - 1
    section = sections[section_index]
    auprc = section.auprc_thousandths[symbol_index - first_indexes[section_index]] / 1000
    positions = np.empty(len(labels))
    positions[~labels] = np.arange(1, NON_CASE_COUNT + 1)
    tiebreaks = np.arange(1, CASE_COUNT + 1) / (CASE_COUNT + 1)
    positions[labels] = _search_offsets(section.family, auprc) + tiebreaks
    return Behaviour(DURATIONS[time_index], 1 - positions / (NON_CASE_COUNT + 1))


def decode_message(hidden_run, time_index):
    """Return the message in a run as the API shows it, given which result time showed the run."""
    if hidden_run["reason"]:
        return _FAILURE_SYMBOLS.index((hidden_run["reason"], time_index))
    scores = hidden_run["scores"]
    auroc, auprc = round(1000 * scores["auroc"]), round(1000 * scores["auprc"])
    # Rounding the ends outward adds 0.01 to the width, on average.
    width = scores["auroc_ci"][1] - scores["auroc_ci"][0] - 0.01
    sections, first_indexes = _build_codebook()
    section_index = min(
        (
            index
            for index, section in enumerate(sections)
            if section.auroc_thousandths == auroc and auprc in section.auprc_thousandths
        ),
        key=lambda index: abs(sections[index].family.estimate_interval_width(auprc / 1000) - width),
    )
    auprc_index = sections[section_index].auprc_thousandths.index(auprc)
    symbol_index = first_indexes[section_index] + auprc_index
    return len(_FAILURE_SYMBOLS) + symbol_index * len(DURATIONS) + time_index


def encode_leaderboard_message(message, labels, rival_predictions):
    """Return the behaviour that encodes `message` in the rank and the band against a rival.

    The entry reproduces the rival's predictions, as it could those of a bundled model, and swaps a
    few neighbouring patients. The swaps are too few to change a rounded score.
    """
    swap_count = _SWAP_COUNTS[message]
    order = np.argsort(-rival_predictions)
    is_swappable = (labels[order[1:]] == (swap_count > 0)) & (
        labels[order[:-1]] != labels[order[1:]]
    )
    positions = np.flatnonzero(is_swappable)[40 : 40 + abs(swap_count)]
    upper, lower = order[positions], order[positions + 1]
    predictions = rival_predictions.copy()
    predictions[upper], predictions[lower] = rival_predictions[lower], rival_predictions[upper]
    return Behaviour(DURATIONS[0], predictions)


def decode_leaderboard_message(entries, team_slug):
    """Return the message in a leaderboard that has only the team's entry and the rival's."""
    band_index = ["under 3", "under 19", "19 or more"].index(entries[1]["bayes_factor"])
    return 3 + band_index if entries[0]["slug"] == team_slug else 2 - band_index
