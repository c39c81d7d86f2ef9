"""When a change to a run becomes visible to participants.

A container that has read patient records can encode them in its running time. So the outcome of a
held run (a run with `hold_seconds` > 0) becomes visible only at one of its result times. A run has
at most three result times, which are fixed when its first container starts. Each is a tick: a
multiple of `hold_seconds`, by default a quarter hour.
"""

import math
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from sqlalchemy import ColumnElement, case, or_
from sqlmodel import col, select

from housecall_core.schemas.teams import TeamStatus
from housecall_core.states import RetrainReason, RunState
from housecall_server.models.runs import Run, Submission
from housecall_server.models.teams import Team

# A run that takes at most this long is shown at its first result time.
SHORT_RUN_SECONDS = 300
# The time that an attempt may spend outside its containers: to copy the model, score and clean up.
ATTEMPT_OVERHEAD_SECONDS = 600
_CONTAINER_STAGE_COUNT = 2  # training and inference
# A held run's start is shown on the minute, and a cancelled run is shown as ended only after its
# worker has had a minute to stop it. Both delays hide the worker's exact response time, which a
# container could influence.
_WORKER_RESPONSE_SECONDS = 60


def get_next_tick(timestamp: datetime, hold_seconds: int) -> datetime:
    """Return the first tick after `timestamp`, or `timestamp` itself if `hold_seconds` is 0."""
    if not hold_seconds:
        return timestamp
    tick_index = math.floor(timestamp.timestamp() / hold_seconds) + 1
    return datetime.fromtimestamp(tick_index * hold_seconds, UTC)


def get_last_tick(timestamp: datetime, hold_seconds: int) -> datetime:
    """Return the last tick at or before `timestamp`."""
    return get_next_tick(timestamp, hold_seconds) - timedelta(seconds=hold_seconds)


def compute_visible_start_time(started_at: datetime, hold_seconds: int) -> datetime:
    """Return the time at which a start becomes visible: for a held run, the next whole minute.

    A start need not be delayed until a tick. A held run occupies its worker's slot until its end is
    visible, so the start of the next run does not depend on when the held run actually ended.
    """
    return get_next_tick(started_at, min(_WORKER_RESPONSE_SECONDS, hold_seconds))


def _compute_visible_cancel_time(cancelled_at: datetime, hold_seconds: int) -> datetime:
    """Return the tick at which a run is shown as cancelled, whether or not it had ended."""
    stop_timeout = timedelta(seconds=min(_WORKER_RESPONSE_SECONDS, hold_seconds))
    return get_next_tick(cancelled_at + stop_timeout, hold_seconds)


@dataclass(frozen=True, kw_only=True)
class ResultSchedule:
    """The times at which the outcome of a held run can become visible."""

    started_at: datetime
    time_limit_seconds: int  # for each stage
    hold_seconds: int

    @property
    def max_attempt_seconds(self) -> int:
        return _CONTAINER_STAGE_COUNT * self.time_limit_seconds + ATTEMPT_OVERHEAD_SECONDS

    def list_result_times(self) -> list[datetime]:
        """Return the ticks that follow a short run, a medium run and the longest possible run.

        The medium duration is the geometric mean of `hold_seconds` and `max_attempt_seconds`, so
        the time from `started_at` to a result time grows by about the same factor from each result
        time to the next.
        """
        durations = (
            min(SHORT_RUN_SECONDS, self.hold_seconds),
            math.sqrt(self.hold_seconds * self.max_attempt_seconds),
            self.max_attempt_seconds,
        )
        return sorted(
            {self._get_tick_after(min(seconds, self.max_attempt_seconds)) for seconds in durations}
        )

    def get_next_result_time(self, timestamp: datetime) -> datetime:
        """Return the first result time after `timestamp`.

        A retry or an outage can make a run miss its last result time. The result is then postponed
        in steps of `max_attempt_seconds` from `started_at`. A container could choose the time of a
        fault, but these steps do not depend on that time.
        """
        for result_time in self.list_result_times():
            if result_time > timestamp:
                return result_time
        elapsed_time = get_last_tick(timestamp, self.hold_seconds) - self.started_at
        step_count = math.ceil(elapsed_time.total_seconds() / self.max_attempt_seconds)
        return self._get_tick_after(step_count * self.max_attempt_seconds)

    def _get_tick_after(self, elapsed_seconds: float) -> datetime:
        timestamp = self.started_at + timedelta(seconds=elapsed_seconds)
        return get_next_tick(timestamp, self.hold_seconds)


def get_result_schedule(run: Run) -> ResultSchedule | None:
    """Return the schedule of `run` if it is held and has started a container, otherwise None."""
    if run.container_started_at is None or run.time_limit_seconds is None:
        return None
    return ResultSchedule(
        started_at=run.container_started_at,
        time_limit_seconds=run.time_limit_seconds,
        hold_seconds=run.hold_seconds,
    )


def get_visible_result_schedule(run: Run, now: datetime) -> ResultSchedule | None:
    """Return the schedule of `run` if its container is visibly running, otherwise None.

    The schedule of a cancelled run no longer applies, so the result for such a run is None too.
    """
    schedule = get_result_schedule(run)
    if schedule is None or run.cancelled or get_visible_state(run, now).has_ended:
        return None
    is_visible = compute_visible_start_time(schedule.started_at, run.hold_seconds) <= now
    return schedule if is_visible else None


def compute_visible_end_time(run: Run, ended_at: datetime) -> datetime:
    """Return the time at which the end of `run` becomes visible, if it ends at `ended_at`."""
    if run.cancelled:
        return _compute_visible_cancel_time(ended_at, run.hold_seconds)
    if schedule := get_result_schedule(run):
        return schedule.get_next_result_time(ended_at)
    # Either the run is not held, or no container has read the data.
    return get_next_tick(ended_at, run.hold_seconds)


def get_visible_state(run: Run, now: datetime) -> RunState:
    """Return the state that participants and organizers see, which can lag behind `run.state`."""
    if run.shown_ended_at and run.shown_ended_at <= now:
        return RunState.CANCELLED if run.cancelled else run.state
    if run.shown_running_at and run.shown_running_at <= now:
        return RunState.RUNNING
    return RunState.QUEUED


def get_shown_retrain_reason(run: Run, now: datetime) -> RetrainReason | None:
    """Return `run.retrain_reason` once the run is visibly scored or failed, otherwise None.

    The worker sends `retrain_reason` with the run's result. Showing the value before the run has
    visibly ended, or for a cancelled run, would reveal whether the container had already exited.
    """
    return (
        run.retrain_reason
        if get_visible_state(run, now) in (RunState.SCORED, RunState.FAILED)
        else None
    )


def build_visible_state_column(now: datetime) -> ColumnElement[str]:
    """Return the SQL equivalent of `get_visible_state`."""
    has_visibly_ended = col(Run.shown_ended_at) <= now
    return case(
        (has_visibly_ended & col(Run.cancelled), RunState.CANCELLED.value),
        (has_visibly_ended, col(Run.state)),
        (col(Run.shown_running_at) <= now, RunState.RUNNING.value),
        else_=RunState.QUEUED.value,
    )


def build_visibly_unfinished_filter(now: datetime) -> ColumnElement[bool]:
    return or_(col(Run.shown_ended_at).is_(None), col(Run.shown_ended_at) > now)


def build_leased_and_visibly_unfinished_filter(now: datetime) -> ColumnElement[bool]:
    """Match the visibly unfinished runs that have had at least one attempt."""
    # `has_attempt` is repeated so that each side of the OR is a range of `ix_run_ended`, and the
    # query does not scan the queued runs.
    has_attempt, ended_at = col(Run.attempt) > 0, col(Run.shown_ended_at)
    return (ended_at.is_(None) & has_attempt) | ((ended_at > now) & has_attempt)


def build_visibly_queued_filter(now: datetime) -> ColumnElement[bool]:
    is_visibly_unstarted = or_(col(Run.shown_running_at).is_(None), col(Run.shown_running_at) > now)
    return is_visibly_unstarted & build_visibly_unfinished_filter(now)


def build_visibly_scored_filter(now: datetime) -> ColumnElement[bool]:
    """Match the runs whose score may appear on a leaderboard or affect other visible output."""
    disqualified_submission_ids = (
        select(Submission.id).join(Team).where(Team.standing == TeamStatus.DISQUALIFIED)
    )
    return (
        (col(Run.state) == RunState.SCORED)
        & (col(Run.shown_ended_at) <= now)
        & ~col(Run.cancelled)
        & ~col(Run.withheld)
        & col(Run.submission_id).not_in(disqualified_submission_ids.correlate(None))
    )
