"""The messages that a site and the server exchange about reports and ensembles."""

from datetime import datetime
from enum import StrEnum

from pydantic import BaseModel, Field

from housecall_core.challenge_spec import ChallengeSpec
from housecall_core.identifiers import Digest, ResourceName, RunId
from housecall_core.schemas.leaderboards import Leaderboard
from housecall_core.schemas.worker import NonNegativeInt32, ProtocolMessage, RunScores
from housecall_core.states import FailureReason
from housecall_core.units import BYTES_PER_MB

MAX_REPORT_BYTES = 16 * BYTES_PER_MB


class EnsembleMethod(StrEnum):
    RANK_AVERAGE = "rank average"
    STACKING = "logistic stacking"


class ReportManifestRequest(ProtocolMessage):
    challenge: ResourceName
    # None selects the site's latest data version that has a leaderboard.
    version: ResourceName | None = None


class ReportManifestRun(BaseModel):
    run: RunId
    attempt: NonNegativeInt32
    # The digest of the run's image, or the name of a bundled model.
    model: str


class ReportManifest(BaseModel):
    """The runs that are ranked on one data version. Only the server knows which runs these are."""

    rules: ChallengeSpec
    version: ResourceName
    digest: Digest
    board: Leaderboard
    # One run for each row of `board`, in the same order.
    runs: list[ReportManifestRun]
    # The leaderboards of the site's earlier data versions, oldest first.
    earlier: list[Leaderboard]
    # For each leaderboard in `earlier`, one run for each of its rows.
    earlier_runs: list[list[ReportManifestRun]]
    # Whether the challenge's last phase has closed, and no final is sealed.
    challenge_closed: bool
    failures: dict[FailureReason, int]
    # A digest that changes whenever the leaderboard changes.
    state: Digest


class ApprovedArtifact(ProtocolMessage):
    challenge: ResourceName
    version: ResourceName
    # The `state` of the manifest from which the artifact was built.
    state: Digest


class ApprovedReport(ApprovedArtifact):
    html: str


class ApprovedEnsemble(ApprovedArtifact):
    method: EnsembleMethod
    teams: int = Field(ge=2, le=1000)
    scores: RunScores


class ReportPublic(BaseModel):
    site: str
    version: str
    digest: Digest
    approved_at: datetime
    # Whether the leaderboard has changed since the site approved the report. Only organizers see an
    # outdated report.
    outdated: bool
    url: str
