"""The messages with which a site asks the server about the models that the site stores."""

from pydantic import BaseModel, Field

from housecall_core.contract import Contract, ResourceLimits
from housecall_core.identifiers import Digest, ResourceName, RunId
from housecall_core.ranking import AuprcMethod
from housecall_core.schemas.reports import EnsembleMethod
from housecall_core.schemas.worker import NonNegativeInt32, ProtocolMessage, RunReference

MAX_REQUESTED_RUN_COUNT = 500


class RunSettings(BaseModel):
    """The fields of a `RunAssignment` that are needed to use the run's model again."""

    image: Digest | None
    bundled_model: ResourceName | None
    contract: Contract
    limits: ResourceLimits
    auprc: AuprcMethod
    gpu: bool
    frozen_from: RunReference | None


class RunDescriptionRequest(ProtocolMessage):
    runs: list[RunId] = Field(max_length=MAX_REQUESTED_RUN_COUNT)


class RunDescription(BaseModel):
    """A hidden run's settings, and the authors of its submission."""

    run: RunId
    settings: RunSettings
    team: str
    description: str
    # False if the score is sealed, withheld, cancelled or not yet visible to participants.
    is_score_public: bool


class EnsembleCandidate(BaseModel):
    submission: NonNegativeInt32
    run: RunId
    attempt: NonNegativeInt32


class EnsembleManifest(BaseModel):
    """An approved ensemble, which combines the best `teams` of `candidates`."""

    version: ResourceName
    digest: Digest
    method: EnsembleMethod
    teams: int
    # The runs that were on the leaderboard when the ensemble was approved.
    candidates: list[EnsembleCandidate]
