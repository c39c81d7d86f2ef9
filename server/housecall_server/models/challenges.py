"""Sites, workers, challenges and data versions."""

from datetime import datetime
from typing import Any

from sqlalchemy import JSON, UniqueConstraint
from sqlalchemy.orm.attributes import instance_state
from sqlmodel import Field, Relationship

from housecall_core.challenge_spec import ChallengeSpec
from housecall_core.schemas.worker import QUARTER_HOUR_SECONDS
from housecall_core.states import RerunPolicy, RunKind
from housecall_server.models.base import IdMixin, build_text_enum_type


class Site(IdMixin, table=True):
    __tablename__ = "site"

    name: str = Field(unique=True)
    # The site sets both values. The defaults apply until its first worker registers.
    platform: str = "linux/amd64"
    hold_seconds: int = QUARTER_HOUR_SECONDS


class Worker(IdMixin, table=True):
    __tablename__ = "worker"
    # `takes_hidden` is part of the key, so that a dry-run token can never select or overwrite the
    # row of a worker that takes hidden runs.
    __table_args__ = (UniqueConstraint("site_id", "name", "takes_hidden"),)

    site_id: int = Field(foreign_key="site.id")
    name: str
    host: str
    slots: int
    takes_dry: bool
    takes_hidden: bool
    sandboxed: bool
    hold_seconds: int
    gpus: int = 0
    # Actual contact times reveal when runs end. Publish `seen_at` only through `runs.workers`.
    seen_at: datetime | None = None
    # The interval in which the worker is shown as declining hidden runs. Both bounds are ticks.
    declines_from: datetime | None = None
    declines_until: datetime | None = None


class Challenge(IdMixin, table=True):
    __tablename__ = "challenge"

    name: str = Field(unique=True)
    site_id: int = Field(default=None, foreign_key="site.id")
    rules: dict[str, Any] = Field(sa_type=JSON)

    site: Site = Relationship(sa_relationship_kwargs={"lazy": "joined"})

    @property
    def spec(self) -> ChallengeSpec:
        """The parsed `rules`, cached until `rules` is replaced."""
        instance_info = instance_state(self).info
        if instance_info.get("rules") is not self.rules:
            instance_info.update(rules=self.rules, spec=ChallengeSpec.model_validate(self.rules))
        spec: ChallengeSpec = instance_info["spec"]
        return spec


class DataVersion(IdMixin, table=True):
    __tablename__ = "data_version"
    __table_args__ = (UniqueConstraint("challenge_id", "site_id", "name"),)

    challenge_id: int = Field(foreign_key="challenge.id")
    site_id: int = Field(foreign_key="site.id")
    name: str
    digest: str
    synthetic: bool
    for_dry_runs: bool
    released_at: datetime
    phase: str | None
    rerun: RerunPolicy = Field(sa_type=build_text_enum_type(RerunPolicy))
    final: bool
    sealed: bool
    withdrawn: bool = False
    purged: bool = False
    download: str | None = None  # the digest of a zip file, for dry-run data only
    # The number of scores that other versions had when this version's reruns were last queued. For
    # a final version, the column instead holds the number of finalists, or None until the final has
    # started.
    scores_seen: int | None = None

    site: Site = Relationship(sa_relationship_kwargs={"lazy": "joined"})

    @property
    def kind(self) -> RunKind:
        return RunKind.DRY if self.for_dry_runs else RunKind.HIDDEN

    @property
    def has_final_started(self) -> bool:
        """Whether this is a final version whose finalists have been queued."""
        return self.final and self.scores_seen is not None
