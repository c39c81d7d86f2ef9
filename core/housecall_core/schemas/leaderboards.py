"""API schemas for leaderboards, which are public."""

from datetime import datetime

from pydantic import BaseModel

from housecall_core.identifiers import LongText
from housecall_core.ranking import BayesFactorBand
from housecall_core.schemas.challenges import DataVersionPublic
from housecall_core.schemas.submissions import RoundedScores
from housecall_core.states import RetrainReason
from housecall_core.validation import InputSchema


class LeaderboardEntry(RoundedScores):
    """One row of a leaderboard."""

    name: str
    slug: str
    rank: int
    tie_group: int
    bayes_factor: BayesFactorBand
    baseline: bool
    submission: int
    frozen: bool
    # The data version on which the model was trained. It is the leaderboard's own, unless `frozen`.
    trained_on: str
    # Set if a frozen rerun had to retrain.
    retrain_reason: RetrainReason | None = None


class LeaderboardEnsemble(RoundedScores):
    method: str
    teams: int
    # The Bayes factor in favour of the ensemble, against the leaderboard entry with the best AUROC.
    bayes_factor: BayesFactorBand


class Leaderboard(BaseModel):
    challenge: str
    site: str
    version: str | None
    final: bool = False
    withdrawn: bool = False
    # Whether the leaderboard takes no more runs. Only a closed leaderboard has pairwise
    # comparisons.
    closed: bool = False
    entries: list[LeaderboardEntry]
    # The ensemble of the best submissions, which is not ranked.
    ensemble: LeaderboardEnsemble | None = None


class PairwiseComparisons(BaseModel):
    challenge: str
    site: str
    version: str | None
    # The number of rows on the whole leaderboard.
    total: int
    entries: list[LeaderboardEntry]
    # `bands[i][j]` is the Bayes factor for `entries[i]` having a higher AUROC than `entries[j]`.
    bands: list[list[BayesFactorBand]]


class LeaderboardPosition(BaseModel):
    site: str
    version: DataVersionPublic
    # The team's leaderboard entry. It may show a submission other than the requested submission.
    entry: LeaderboardEntry
    # The number of rows on the leaderboard.
    of: int


class RankedSubmissionPublic(BaseModel):
    submission: int
    name: str
    baseline: bool
    description: str
    team_description: str
    bundled_model: str | None
    gpu: bool
    submitted_at: datetime
    placements: list[LeaderboardPosition]


class DescriptionUpdate(InputSchema):
    description: LongText
