"""API schemas for submissions and their runs."""

from datetime import UTC, datetime, tzinfo
from typing import Self

from pydantic import BaseModel, Field, computed_field, model_validator

from housecall_core.contract import ResourceLimits, Stage
from housecall_core.formatting import format_alternative_times, format_score
from housecall_core.identifiers import LongText, ResourceName, Title
from housecall_core.schemas.worker import StageUsage
from housecall_core.states import FailureReason, RetrainReason, RunState
from housecall_core.validation import InputSchema


class SubmissionCreate(InputSchema):
    image: str | None = Field(default=None, min_length=1, max_length=600)
    bundled_model: ResourceName | None = None
    # The name under which an organizer's submission appears on the leaderboard.
    baseline: Title | None = None
    description: LongText = ""
    dry_run_only: bool = False
    gpu: bool = False
    # A time limit for each stage, at most the challenge's limit. The lower this limit is, the
    # earlier a held run's result times are.
    time_limit_seconds: int | None = Field(default=None, ge=1)
    # An idempotency key: repeated requests with the same key create one submission.
    key: ResourceName | None = None

    @model_validator(mode="after")
    def _validate_model_source(self) -> Self:
        if (self.image is None) == (self.bundled_model is None):
            raise ValueError("give either image or bundled_model")
        return self


class RoundedScores(BaseModel):
    auroc: float
    auroc_ci: tuple[float, float]
    auprc: float
    auprc_ci: tuple[float, float]

    def format_scores(self) -> str:
        auroc_text = format_score(self.auroc, self.auroc_ci)
        return f"AUROC {auroc_text}, AUPRC {format_score(self.auprc, self.auprc_ci)}"


class RunPublic(BaseModel):
    state: RunState
    site: str
    version: str
    queue_position: int | None = None
    # Why no worker can claim the run. Set only while the run is queued.
    obstacle: str | None = None
    cancelling: bool = False
    reason: FailureReason | None = None
    scores: RoundedScores | None = None


class DryRunPublic(RunPublic):
    stage: Stage | None
    detail: str | None
    log_pieces: int
    usage: list[StageUsage]
    # The challenge's limits, with the submission's `time_limit_seconds` applied. A site may cap a
    # limit at a lower value than is shown here.
    limits: ResourceLimits


class HiddenRunPublic(RunPublic):
    # The times, at most three, that were fixed when the run started. The outcome appears at the
    # first of these times after the run ends. Empty unless the run is held and is running.
    result_times: list[datetime] = []
    # The next time at which the outcome can appear. Set only while the run is held. After a
    # delay that the platform caused, this time can be later than every time in `result_times`.
    next_update_at: datetime | None
    # Whether the run used the model that an earlier run trained.
    frozen: bool
    # Set if a frozen rerun had to retrain.
    retrain_reason: RetrainReason | None = None
    rerun: bool
    # Whether the Ladder withholds the scores, because they do not beat the team's best.
    withheld: bool

    def format_result_times(self, timezone: tzinfo | None = UTC) -> str | None:
        """Return a sentence that says when the outcome appears, or None if the run is not held.

        If `timezone` is None, the times are local.
        """
        if self.next_update_at is None:
            return None
        next_time = format_alternative_times([self.next_update_at], timezone)
        if self.cancelling:
            return f"It will be shown as cancelled at {next_time}."
        if not self.result_times:
            return "Its result will appear at one of up to three times, fixed when it starts."
        remaining_times = [time for time in self.result_times if time >= self.next_update_at]
        if not remaining_times:
            return f"A platform delay has postponed its result until {next_time} at the earliest."
        return f"Its result will appear at {format_alternative_times(remaining_times, timezone)}."


class SubmissionPublic(BaseModel):
    id: int
    challenge: str
    team: str
    team_slug: str
    image: str | None
    bundled_model: str | None
    description: str
    submitted_at: datetime
    gpu: bool
    time_limit_seconds: int | None = None
    dry_run_only: bool
    # `state` and `reason` describe the first hidden run, or the dry run if there is no hidden run.
    state: RunState
    reason: FailureReason | None
    dry_run: DryRunPublic
    # `hidden_run` and `reruns` are the runs at the challenge's first site.
    hidden_run: HiddenRunPublic | None
    reruns: list[HiddenRunPublic]
    # The runs at all other sites, including reruns.
    further_runs: list[HiddenRunPublic]
    # Whether the team chose this submission for the final phase.
    chosen: bool
    counts_against_quota: bool
    # A hash that changes whenever another field changes.
    revision: str = ""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def hidden_runs(self) -> list[HiddenRunPublic]:
        """The hidden runs at every site, including reruns."""
        return [*filter(None, [self.hidden_run]), *self.reruns, *self.further_runs]

    @property
    def has_ended(self) -> bool:
        """Whether all runs have ended, ignoring reruns, which a team cannot cancel."""
        original_runs = [run for run in self.hidden_runs if not run.rerun]
        return self.dry_run.state.has_ended and all(run.state.has_ended for run in original_runs)

    @property
    def latest_run(self) -> DryRunPublic | HiddenRunPublic:
        """The first run that has not ended, or the last run if all have ended."""
        runs: list[DryRunPublic | HiddenRunPublic] = [self.dry_run, *self.hidden_runs]
        return next((run for run in runs if not run.state.has_ended), runs[-1])


class DryRunLogPublic(BaseModel):
    text: str
    # The number of chunks read so far. Pass it as `after` to get the following chunks.
    pieces: int
