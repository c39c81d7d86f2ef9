"""A challenge's rules: the contents of a challenge.toml."""

from datetime import datetime
from enum import StrEnum
from itertools import pairwise
from typing import Self

from pydantic import AwareDatetime, Field, model_validator

from housecall_core.analysis_spec import AnalysisSpec
from housecall_core.contract import Contract, ResourceLimits
from housecall_core.identifiers import LongText, ResourceName, Title
from housecall_core.ranking import AuprcMethod
from housecall_core.validation import InputSchema

LOCAL_SITE_NAME = "local"


class Quota(InputSchema):
    day: int = Field(default=3, ge=0)
    week: int = Field(default=10, ge=0)
    total: int = Field(default=100, ge=0)


class PhaseQuota(InputSchema):
    """`day` and `week` override the challenge's quota. `total` limits the phase's submissions."""

    day: int | None = Field(default=None, ge=0)
    week: int | None = Field(default=None, ge=0)
    total: int | None = Field(default=None, ge=0)


class FinalistPolicy(StrEnum):
    """Which submission of each team a final phase scores."""

    # The submission that the team chose, or else the team's best on the latest data version.
    CHOSEN = "chosen"
    # The submission with the team's best AUROC on any data version, if that AUROC is above 0.5.
    # The model is retrained.
    BEST_EVER = "best-ever"


class Phase(InputSchema):
    name: ResourceName
    opens: AwareDatetime | None = None
    closes: AwareDatetime | None = None
    quota: PhaseQuota = PhaseQuota()
    final: bool = False
    ladder: bool = False
    finalists: FinalistPolicy = FinalistPolicy.CHOSEN

    @model_validator(mode="after")
    def _validate_options(self) -> Self:
        if self.final and self.ladder:
            raise ValueError("a final phase scores one submission per team, so it has no `ladder`")
        if not self.final and self.finalists is not FinalistPolicy.CHOSEN:
            raise ValueError("only a final phase has `finalists`")
        return self

    def has_opened(self, now: datetime) -> bool:
        return self.opens is None or self.opens <= now

    def has_closed(self, now: datetime) -> bool:
        return self.closes is not None and self.closes <= now


class ChallengeSpec(InputSchema):
    name: ResourceName
    title: Title
    description: LongText = ""
    terms: LongText = ""  # Each user accepts these before joining a team.
    takes_new_teams: bool = True  # Whether users may create teams themselves.
    open_dry_runs: bool = False  # Whether a pending team may push images and make dry runs.
    site: ResourceName = LOCAL_SITE_NAME
    further_sites: list[ResourceName] = Field(default=[], max_length=20)
    contract: Contract = Contract.COVID
    auprc: AuprcMethod = AuprcMethod.AVERAGE_PRECISION
    allow_gpu: bool = False
    quota: Quota = Quota()
    limits: ResourceLimits = ResourceLimits()
    analysis: AnalysisSpec = AnalysisSpec()
    phases: list[Phase] = Field(default=[], max_length=20)

    @model_validator(mode="after")
    def _validate_unique_sites(self) -> Self:
        if len(set(self.site_names)) < len(self.site_names):
            raise ValueError("a site is named twice in `site` and `further_sites`")
        return self

    @model_validator(mode="after")
    def _validate_phase_order(self) -> Self:
        if len({phase.name for phase in self.phases}) < len(self.phases):
            raise ValueError("two phases have the same name")
        for earlier, later in pairwise(self.phases):
            if earlier.final:
                raise ValueError(f"the final phase {earlier.name} must be the last")
            if earlier.closes is None:
                raise ValueError(f"the phase {earlier.name} needs `closes`, since another follows")
            later.opens = later.opens or earlier.closes
            if later.opens < earlier.closes:
                raise ValueError(f"the phase {later.name} opens before {earlier.name} closes")
        for phase in self.phases:
            if phase.final and (phase.closes is None or len(self.phases) == 1):
                raise ValueError("a final phase needs `closes`, and a phase before it")
            if phase.opens and phase.closes and phase.closes < phase.opens:
                raise ValueError(f"the phase {phase.name} closes before it opens")
        return self

    @property
    def site_names(self) -> list[str]:
        return [self.site, *self.further_sites]

    @property
    def final_phase(self) -> Phase | None:
        return next((phase for phase in self.phases if phase.final), None)

    def get_latest_phase(self, now: datetime) -> Phase | None:
        """Return the last non-final phase that has opened, even if it has since closed."""
        opened_phases = [
            phase for phase in self.phases if not phase.final and phase.has_opened(now)
        ]
        return opened_phases[-1] if opened_phases else None

    def get_phase_index(self, phase_name: str | None) -> int:
        """Return the phase's index. If `phase_name` is None, return -1, which sorts first."""
        return next(
            (index for index, phase in enumerate(self.phases) if phase.name == phase_name), -1
        )
