"""How scores are stored, rounded for publication and ordered."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sqlmodel import col

from housecall_core.ranking import (
    compute_bayes_factor,
    compute_percentile_interval,
    round_interval_outward,
    round_score,
)
from housecall_core.schemas.submissions import RoundedScores
from housecall_core.schemas.worker import RunScores
from housecall_server.models.runs import Run, Score

# The ORDER BY terms that put the best score first, for a query that joins Score and Run. Ties are
# broken in favour of the earlier submission, and then of the earlier run.
BEST_SCORE_ORDER = (
    col(Score.auroc).desc(),
    col(Score.auprc).desc(),
    col(Run.submission_id),
    col(Run.id),
)

_RESAMPLE_DTYPE = "<i4"  # Little-endian 32-bit integers. This is a stored format.


def encode_resamples(resamples: Sequence[int]) -> bytes:
    return np.array(resamples, _RESAMPLE_DTYPE).tobytes()


def decode_resamples(encoded_resamples: bytes) -> NDArray[np.int32]:
    return np.frombuffer(encoded_resamples, _RESAMPLE_DTYPE)


def build_score_columns(scores: RunScores) -> dict[str, Any]:
    """Return the column values that store `scores` in a Score or Ensemble row."""
    return scores.model_dump() | {"auroc_resamples": encode_resamples(scores.auroc_resamples)}


def compute_auroc_bayes_factor(score: Score, other_score: Score) -> float:
    """Return the Bayes factor for `score` having a higher AUROC than `other_score`."""
    return compute_bayes_factor(
        decode_resamples(score.auroc_resamples), decode_resamples(other_score.auroc_resamples)
    )


def round_scores(score: Score) -> RoundedScores:
    """Return the scores and confidence intervals as they are published."""
    auroc_interval = compute_percentile_interval(decode_resamples(score.auroc_resamples))
    return RoundedScores(
        auroc=round_score(score.auroc),
        auroc_ci=round_interval_outward(*auroc_interval),
        auprc=round_score(score.auprc),
        auprc_ci=round_interval_outward(score.auprc_low, score.auprc_high),
    )
