"""The messages that a worker and the server exchange."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, model_validator

from housecall_core.contract import Contract, ResourceLimits, Stage
from housecall_core.identifiers import Digest, ResourceName, RunId
from housecall_core.ranking import RESAMPLE_COUNT, AuprcMethod
from housecall_core.states import FailureReason, RerunPolicy, RetrainReason, RunKind, RunState

QUARTER_HOUR_SECONDS = 900
MAX_LOG_CHUNK_CHARS = 2**18

Millionths = Annotated[int, Field(ge=0, le=1_000_000)]
MetricResamples = Annotated[
    list[Millionths], Field(min_length=RESAMPLE_COUNT, max_length=RESAMPLE_COUNT)
]
# An end of a confidence interval, rounded to the two decimals that are published.
IntervalEnd = Annotated[Millionths, Field(multiple_of=10_000)]
NonNegativeInt32 = Annotated[int, Field(ge=0, lt=2**31)]


class ProtocolMessage(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class WorkerRegistration(ProtocolMessage):
    """Sent by a worker at start-up, after it has removed the containers of its earlier runs."""

    worker: ResourceName
    # Equal for all workers that use the same Docker engine.
    host: Digest
    platform: Annotated[str, StringConstraints(pattern=r"^linux/[a-z0-9]{1,16}$")]
    slots: int = Field(ge=1, le=256)
    takes: list[RunKind]
    # False for the process runner.
    sandboxed: bool
    hold_seconds: int = Field(ge=0, le=86_400)
    gpus: int = Field(default=0, ge=0, le=256)


class WorkerRegistrationResponse(ProtocolMessage):
    site: ResourceName


class DataVersionRegistration(ProtocolMessage):
    challenge: ResourceName
    name: ResourceName
    digest: Digest
    synthetic: bool
    for_dry_runs: bool
    phase: ResourceName | None = None
    rerun: RerunPolicy = RerunPolicy.RETRAIN


class ClaimRequest(ProtocolMessage):
    worker: ResourceName
    gpu_free: bool = False
    # False while the site blocks hidden runs on this worker.
    hidden: bool = True


class RunReference(ProtocolMessage):
    version: ResourceName
    run: RunId
    attempt: NonNegativeInt32


class RunAssignment(ProtocolMessage):
    """A run to execute. It names a data version and an image, never a path, command or option."""

    run: RunId
    submission: NonNegativeInt32
    attempt: NonNegativeInt32
    kind: RunKind
    challenge: ResourceName
    version: ResourceName
    version_digest: Digest
    contract: Contract
    limits: ResourceLimits
    auprc: AuprcMethod
    image: Digest | None
    bundled_model: ResourceName | None
    gpu: bool = False
    # If set, the worker skips training and uses the model that this earlier run trained.
    frozen_from: RunReference | None = None


class LogChunk(ProtocolMessage):
    # The sequence number, which the server uses to deduplicate retransmitted chunks.
    number: NonNegativeInt32
    text: str = Field(max_length=MAX_LOG_CHUNK_CHARS)


class Heartbeat(ProtocolMessage):
    attempt: NonNegativeInt32
    # True when the first container is about to start. From then on the run counts against quota.
    starting: bool = False
    stage: Stage | None = None
    log: LogChunk | None = None


class HeartbeatResponse(ProtocolMessage):
    # False tells the worker to stop the run.
    go_on: bool


class RunScores(ProtocolMessage):
    """The scores that ranking needs. Only AUROC is compared on resamples."""

    auroc: Millionths
    auprc: Millionths
    auroc_resamples: MetricResamples
    auprc_low: IntervalEnd
    auprc_high: IntervalEnd


class StageUsage(ProtocolMessage):
    """The resources that a stage used. It is sent only for dry runs."""

    stage: Stage
    seconds: float = Field(ge=0, lt=2**31)
    # The peak memory use, or None if it could not be measured.
    memory_mb: NonNegativeInt32 | None


class RunResult(ProtocolMessage):
    attempt: NonNegativeInt32
    state: Literal[RunState.SCORED, RunState.FAILED, RunState.CANCELLED]
    reason: FailureReason | None = None
    scores: RunScores | None = None
    retrain_reason: RetrainReason | None = None
    detail: str | None = Field(default=None, max_length=2000)
    usage: list[StageUsage] = Field(default=[], max_length=len(Stage))
    # The worker's claim for its next run. Sending the claim with the result saves one request.
    then: ClaimRequest | None = None
    log: LogChunk | None = None

    @model_validator(mode="after")
    def _validate_state_fields(self) -> Self:
        if (self.scores is not None) != (self.state is RunState.SCORED):
            raise ValueError("`scores` must be set if and only if `state` is 'scored'")
        if (self.reason is not None) != (self.state is RunState.FAILED):
            raise ValueError("`reason` must be set if and only if `state` is 'failed'")
        return self
