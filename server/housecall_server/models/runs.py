"""Submissions, runs, scores and dry-run logs."""

from datetime import datetime
from typing import Any

from sqlalchemy import JSON, Index, UniqueConstraint
from sqlmodel import Field, Relationship, SQLModel

from housecall_core.contract import Stage
from housecall_core.states import FailureReason, RetrainReason, RunKind, RunState
from housecall_server.models.base import IdMixin, build_text_enum_type
from housecall_server.models.challenges import DataVersion
from housecall_server.models.teams import Team


class Submission(IdMixin, table=True):
    __tablename__ = "submission"
    __table_args__ = (UniqueConstraint("team_id", "key"),)

    team_id: int = Field(default=None, foreign_key="team.id")
    key: str | None
    image: str | None
    bundled_model: str | None
    description: str
    dry_run_only: bool
    gpu: bool = False
    # The team's own time limit for each stage. It does not apply to reruns.
    time_limit_seconds: int | None = None
    submitted_at: datetime
    phase: str | None
    chosen: bool = False
    # The submission counts against the quota until this time.
    refunded_at: datetime | None = None

    team: Team = Relationship(sa_relationship_kwargs={"lazy": "joined"})

    def is_counted_against_quota(self, now: datetime) -> bool:
        refunded = self.refunded_at is not None and self.refunded_at <= now
        return not (refunded or self.dry_run_only or self.team.baseline)


class Run(IdMixin, table=True):
    __tablename__ = "run"
    __table_args__ = (
        Index("ix_run_queue", "state", "site_id", "kind", "gpu", "rerun", "turn", "id"),
        Index("ix_run_started", "site_id", "kind", "rerun", "shown_running_at", "turn"),
        Index("ix_run_ended", "shown_ended_at", "attempt"),
    )

    name: str = Field(unique=True)  # random, since it also names directories and containers
    submission_id: int = Field(default=None, foreign_key="submission.id", index=True)
    version_id: int = Field(default=None, foreign_key="data_version.id", index=True)
    site_id: int = Field(foreign_key="site.id")
    kind: RunKind = Field(sa_type=build_text_enum_type(RunKind))
    gpu: bool = False  # copied from the submission, for `ix_run_queue`
    rerun: bool = False  # A rerun uses no quota, and has lower priority than new submissions.
    turn: int = 0  # the queue round; each team has at most one run per round
    # For a frozen rerun, the run whose trained model is loaded.
    model_run_id: int | None = Field(default=None, foreign_key="run.id")

    # The actual state. Publish it only through `visibility` and `submissions.serializers`.
    state: RunState = Field(default=RunState.QUEUED, sa_type=build_text_enum_type(RunState))
    stage: Stage | None = Field(default=None, sa_type=build_text_enum_type(Stage))
    reason: FailureReason | None = Field(default=None, sa_type=build_text_enum_type(FailureReason))
    detail: str | None = None
    usage: list[dict[str, Any]] | None = Field(default=None, sa_type=JSON)  # for dry runs only
    withheld: bool = False  # whether the Ladder withholds the score
    # If set, the run trained its own model instead of loading the model of the run `model_run_id`.
    retrain_reason: RetrainReason | None = Field(
        default=None, sa_type=build_text_enum_type(RetrainReason)
    )
    attempt: int = 0
    faults: int = 0
    worker_id: int | None = Field(default=None, foreign_key="worker.id")
    claimed_at: datetime | None = None
    time_limit_seconds: int | None = None  # for each stage; set when the run is leased
    # When a held run's first container started. It determines the run's result times.
    container_started_at: datetime | None = None
    lease_expires_at: datetime | None = None
    charged: bool = False
    cancelled: bool = False  # Cancellation was requested while the run was visibly unfinished.

    # When the run's start and end become visible to participants.
    hold_seconds: int
    shown_running_at: datetime | None = None
    shown_ended_at: datetime | None = None

    submission: Submission = Relationship(sa_relationship_kwargs={"lazy": "joined"})
    version: DataVersion = Relationship(sa_relationship_kwargs={"lazy": "joined"})


class Score(SQLModel, table=True):
    """A run's scores in millionths.

    AUROC's resamples are encoded by `scores.encode_resamples`, and are never published. AUPRC's
    resamples stay at the site, which sends only their 95% interval.
    """

    __tablename__ = "score"

    run_id: int = Field(foreign_key="run.id", primary_key=True)
    auroc: int
    auprc: int
    auroc_resamples: bytes
    auprc_low: int
    auprc_high: int


class DryRunLog(IdMixin, table=True):
    __tablename__ = "dry_run_log"
    __table_args__ = (UniqueConstraint("run_id", "attempt", "number"),)

    run_id: int = Field(foreign_key="run.id")
    attempt: int
    number: int
    text: str
