"""Computes intervals, Bayes factors and the ranking.

The inputs are metrics on bootstrap resamples. Submissions that are compared must have been scored
on the same resamples.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, Any

# Each function imports NumPy itself, because the API's schemas import this module for its
# constants, and importing NumPy would slow the start of every command.
if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, NDArray

RESAMPLE_COUNT = 1000
BAYES_FACTOR_TIE_THRESHOLD = 19


class AuprcMethod(StrEnum):
    AVERAGE_PRECISION = "average-precision"
    PRROC = "prroc"


class BayesFactorBand(StrEnum):
    """The range that is published in place of an exact Bayes factor."""

    UNDER_3 = "under 3"
    UNDER_19 = "under 19"
    DECISIVE = "19 or more"


@dataclass(frozen=True)
class RankingInput:
    """A submission's metrics, in millionths."""

    auroc: int
    auprc: int
    auroc_resamples: NDArray[np.int32]
    # Unique among the inputs. A lower value means an earlier submission.
    submission_order: int


@dataclass(frozen=True)
class RankingResult:
    """The position of the submission at `input_index` in the ranking inputs."""

    input_index: int
    rank: int
    tie_group: int
    # `compute_bayes_factor(best, this)`, where `best` is the submission with the highest AUROC.
    bayes_factor: float


def to_millionths(values: ArrayLike) -> NDArray[np.int32]:
    """Round to the six decimals in which metrics are reported and compared."""
    import numpy as np

    return np.rint(np.asarray(values, dtype=np.float64) * 1e6).astype(np.int32)


def round_score(millionths: int, decimals: int = 3) -> float:
    """Convert a score in millionths to the value that is published.

    The server and the sites must round identically. Otherwise a site could not reproduce the
    server's leaderboard, and its report would be rejected.
    """
    return round(millionths / 1e6, decimals) + 0.0  # Adding 0.0 turns -0.0 into 0.0.


def compute_percentile_interval(resamples: NDArray[Any]) -> tuple[float, float]:
    """Return the 95% percentile interval, in the unit of `resamples`."""
    import numpy as np

    # np.percentile gives the same result, but takes ten times as long. Speed matters, because a
    # leaderboard needs two intervals for each submission.
    last_index = len(resamples) - 1
    low, high = np.interp(
        (0.025 * last_index, 0.975 * last_index), np.arange(last_index + 1), np.sort(resamples)
    )
    return float(low), float(high)


def round_interval_outward(low: float, high: float) -> tuple[float, float]:
    """Convert an interval in millionths to two decimals, rounding `low` down and `high` up.

    Rounding to the nearest value could leave the score outside its own interval.
    """
    return math.floor(low / 10_000) / 100, math.ceil(high / 10_000) / 100


def compute_bayes_factor(resamples_a: NDArray[Any], resamples_b: NDArray[Any]) -> float:
    """Return the number of resamples that model A wins, divided by the number that model B wins.

    A resample with equal values counts as half a win for each model.
    """
    return float(_compute_bayes_factors(resamples_a, resamples_b[None])[0])


def classify_bayes_factor(bayes_factor: float) -> BayesFactorBand:
    if bayes_factor < 3:
        return BayesFactorBand.UNDER_3
    if bayes_factor < BAYES_FACTOR_TIE_THRESHOLD:
        return BayesFactorBand.UNDER_19
    return BayesFactorBand.DECISIVE


def compute_ranking(ranking_inputs: Sequence[RankingInput]) -> list[RankingResult]:
    """Rank the submissions, best first.

    Until no submission remains, these steps are repeated:

    1. The remaining submission with the best AUROC becomes the leader.
    2. The leader and every remaining submission that is tied with it form a tie group.
    3. The group is ordered by AUPRC, and appended to the ranking.

    Pairwise comparisons are not transitive, so the Bayes factor cannot be a sort key. It decides
    only which submissions belong to a group.
    """
    import numpy as np

    if not ranking_inputs:
        return []

    def get_tiebreak_key(index: int) -> tuple[int, int]:
        return -ranking_inputs[index].auprc, ranking_inputs[index].submission_order

    # Two submissions with equal AUROCs can each be tied with a different set of submissions, so the
    # tie group depends on which of the two is the leader. `get_tiebreak_key` makes that choice
    # independent of the order of `ranking_inputs`.
    remaining_indices = sorted(
        range(len(ranking_inputs)),
        key=lambda index: (-ranking_inputs[index].auroc, get_tiebreak_key(index)),
    )
    resamples = np.stack([ranking_input.auroc_resamples for ranking_input in ranking_inputs])
    best_factors = _compute_bayes_factors(resamples[remaining_indices[0]], resamples)
    minimums, maximums = resamples.min(axis=1).tolist(), resamples.max(axis=1).tolist()

    results: list[RankingResult] = []
    tie_group = 0
    while remaining_indices:
        tie_group += 1
        leader_index = remaining_indices[0]
        # If a submission's highest resample is below the leader's lowest, the submission loses
        # every resample, so it cannot be tied with the leader.
        candidate_indices = [
            index for index in remaining_indices if maximums[index] >= minimums[leader_index]
        ]
        factors = _compute_bayes_factors(resamples[leader_index], resamples[candidate_indices])
        tied_indices = {
            candidate_indices[position]
            for position in np.flatnonzero(factors < BAYES_FACTOR_TIE_THRESHOLD)
        }
        for index in sorted(tied_indices, key=get_tiebreak_key):
            results.append(
                RankingResult(index, len(results) + 1, tie_group, float(best_factors[index]))
            )
        remaining_indices = [index for index in remaining_indices if index not in tied_indices]
    return results


def _compute_bayes_factors(
    resamples: NDArray[Any], other_resamples: NDArray[Any]
) -> NDArray[np.float64]:
    """Return `compute_bayes_factor(resamples, row)` for each row of `other_resamples`."""
    import numpy as np

    signs = (resamples > other_resamples).view(np.int8) - (resamples < other_resamples).view(
        np.int8
    )
    margins = signs.sum(axis=1, dtype=np.int32)
    # A resample with equal values is half a win, so the counts are doubled to keep them integers.
    doubled_wins, doubled_losses = len(resamples) + margins, len(resamples) - margins
    factors = np.full(len(other_resamples), math.inf)
    np.divide(doubled_wins, doubled_losses, out=factors, where=doubled_losses > 0)
    return factors
