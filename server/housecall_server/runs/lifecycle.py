"""The run state machine. Every transition is made here, inside a write transaction.

A hidden run is charged (`Run.charged`) once its worker reports that it is starting the container. A
submission's quota is refunded automatically only if all of its runs end uncharged. Reruns are
ignored for this purpose.
"""

import secrets
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement
from sqlmodel import Session, col, insert, select, update

from housecall_core.contract import ResourceLimits
from housecall_core.schemas.teams import TeamStatus
from housecall_core.schemas.worker import Heartbeat, LogChunk, RunResult
from housecall_core.states import RUN_STATE_TRANSITIONS, FailureReason, RunKind, RunState
from housecall_server.challenges import data_versions
from housecall_server.errors import ConflictError, NotFoundError
from housecall_server.models.challenges import DataVersion, Worker
from housecall_server.models.runs import DryRunLog, Run, Score, Submission
from housecall_server.runs import ladder, queue, workers
from housecall_server.scores import build_score_columns
from housecall_server.visibility import (
    build_visibly_unfinished_filter,
    compute_visible_end_time,
    compute_visible_start_time,
)

LEASE_DURATION = timedelta(seconds=30)
MAX_RETRY_COUNT = 2


class RerunRequest(NamedTuple):
    """A submission to run again."""

    submission_id: int
    gpu: bool
    model_run_id: int | None = None  # the run whose trained model is reused, or None to retrain


def _transition_state(run: Run, state: RunState) -> None:
    if state not in RUN_STATE_TRANSITIONS[run.state]:
        raise RuntimeError(f"Invalid run state transition from {run.state} to {state}.")
    run.state = state


def _is_held(session: Session, version: DataVersion) -> bool:
    """Return whether hidden runs on `version` are held: shown as ended only at a result time.

    At a site with real data, hidden runs on synthetic versions are held too, because they share
    workers with the runs on real data.
    """
    return not version.for_dry_runs and data_versions.has_real_data(session, version.site_id)


def _build_version_fields(session: Session, version: DataVersion) -> dict[str, Any]:
    """Return the Run columns that are derived from the data version."""
    hold_seconds = version.site.hold_seconds if _is_held(session, version) else 0
    return {
        "version_id": version.id,
        "site_id": version.site_id,
        "kind": version.kind,
        "hold_seconds": hold_seconds,
    }


def _build_identity_fields(submission_id: int, *, gpu: bool) -> dict[str, Any]:
    return {"name": secrets.token_hex(12), "submission_id": submission_id, "gpu": gpu}


def enqueue_run(
    session: Session, submission: Submission, version: DataVersion, now: datetime
) -> None:
    run = Run(
        **_build_identity_fields(submission.id, gpu=submission.gpu),
        **_build_version_fields(session, version),
    )
    run.turn = queue.compute_next_queue_round(session, submission.team_id, run, now)
    session.add(run)
    session.flush()


def enqueue_reruns(
    session: Session, version: DataVersion, rerun_requests: Sequence[RerunRequest]
) -> None:
    if rerun_requests:
        common_fields = _build_version_fields(session, version) | {"rerun": True}
        rows = [
            _build_identity_fields(request.submission_id, gpu=request.gpu)
            | common_fields
            | {"model_run_id": request.model_run_id}
            for request in rerun_requests
        ]
        session.exec(insert(Run), params=rows)


def retarget_unstarted_runs(
    session: Session, run_filter: ColumnElement[bool], version: DataVersion
) -> None:
    """Set `version` as the data version of each queued, never-leased run matching `run_filter`."""
    is_unstarted = (col(Run.state) == RunState.QUEUED) & (col(Run.attempt) == 0)
    is_on_other_version = col(Run.version_id) != version.id
    update_statement = (
        update(Run)
        .where(run_filter, is_unstarted, is_on_other_version)
        .values(_build_version_fields(session, version))
    )
    session.flush()
    # Executing on the connection bypasses the per-row audit listener. The audit log already records
    # the release of `version`, and will record each run's version when the run ends.
    session.connection().execute(update_statement)


def get_run_limits(run: Run) -> ResourceLimits:
    """Return the challenge's limits, with the time limit that applies to `run`.

    A team's own time limit does not apply to a rerun or a final run, whose data may be larger than
    the data for which the team chose that limit.
    """
    limits = run.submission.team.challenge.spec.limits
    seconds = limits.seconds
    if run.container_started_at and run.time_limit_seconds:
        seconds = run.time_limit_seconds
    elif run.submission.time_limit_seconds and not run.rerun:
        seconds = min(seconds, run.submission.time_limit_seconds)
    return limits.model_copy(update={"seconds": seconds})


def lease_run(session: Session, run: Run, worker: Worker, now: datetime) -> None:
    """Start a new attempt of `run` on `worker`."""
    is_held = _is_held(session, run.version)
    _transition_state(run, RunState.RUNNING)
    run.attempt += 1
    run.worker_id = worker.id
    # The result times depend on `time_limit_seconds` and `hold_seconds`, so a retry keeps both.
    if run.container_started_at is None:
        run.time_limit_seconds = get_run_limits(run).seconds
        if is_held:
            # The site's `hold_seconds` may have increased since the run was queued.
            run.hold_seconds = max(run.hold_seconds, worker.hold_seconds)
    run.claimed_at = now
    run.lease_expires_at = now + LEASE_DURATION
    run.shown_running_at = run.shown_running_at or compute_visible_start_time(now, run.hold_seconds)


def get_site_run(session: Session, site_id: int, name: str) -> Run:
    run = session.exec(select(Run).where(Run.name == name, Run.site_id == site_id)).first()
    if run is None:
        raise NotFoundError("This site has no such run.")
    return run


def _is_leased(run: Run, attempt: int) -> bool:
    return run.state is RunState.RUNNING and run.attempt == attempt


def renew_run_lease(session: Session, run: Run, heartbeat: Heartbeat, now: datetime) -> bool:
    """Apply a heartbeat, and return whether the worker should continue the run."""
    if not _is_leased(run, heartbeat.attempt):
        return False
    # The claim already recorded the worker's contact in `Worker.seen_at`, so heartbeats shortly
    # after the claim need not load the Worker row.
    if workers.is_contact_record_due(run.claimed_at, now):
        workers.record_worker_contact(session.get_one(Worker, run.worker_id), now)
    run.lease_expires_at = now + LEASE_DURATION
    if run.kind is RunKind.DRY:
        run.stage = heartbeat.stage
        _store_log_chunk(session, run, heartbeat.log)
    elif heartbeat.starting and not run.cancelled:
        run.charged = True
        if run.hold_seconds:
            run.container_started_at = run.container_started_at or now
    return not run.cancelled


def record_run_result(session: Session, run: Run, result: RunResult, now: datetime) -> None:
    """Apply a worker's result. A result for any attempt but the leased one is ignored."""
    if not _is_leased(run, result.attempt):
        return  # The result is late or a duplicate.
    if result.retrain_reason and not (run.model_run_id and run.submission.bundled_model):
        raise ConflictError(
            f"retrain_reason is '{result.retrain_reason}', but run {run.name} is not a frozen "
            "rerun of a bundled model."
        )
    if run.kind is RunKind.DRY:
        run.detail = result.detail and _replace_nul_characters(result.detail)
        run.usage = [stage.model_dump(mode="json") for stage in result.usage]
        _store_log_chunk(session, run, result.log)
    if (
        run.cancelled
        or result.state is RunState.CANCELLED
        or result.reason is FailureReason.PLATFORM_FAULT
    ):
        # A worker that shuts down reports its run as cancelled, which does not count as a fault.
        requeue_or_fail_run(session, run, now, is_fault=result.state is RunState.FAILED)
        return
    _release_lease(run)
    run.retrain_reason = result.retrain_reason
    if result.scores:
        score = Score(run_id=run.id, **build_score_columns(result.scores))
        run.withheld = ladder.should_withhold_score(session, run, score, now)
        session.add(score)
    _end_run(session, run, result.state, result.reason, now)


def requeue_or_fail_run(
    session: Session, run: Run, now: datetime, *, is_fault: bool = True
) -> None:
    """End an attempt that produced no result, and requeue the run if it has retries left."""
    _release_lease(run)
    run.faults += is_fault
    if run.cancelled:
        _end_run(session, run, RunState.CANCELLED, None, now)
    elif run.faults > MAX_RETRY_COUNT:
        _end_run(session, run, RunState.FAILED, FailureReason.PLATFORM_FAULT, now)
    else:
        _transition_state(run, RunState.QUEUED)
        # A held run stays visibly running, so that its retries are not observable.
        if not run.hold_seconds:
            run.shown_running_at = None


def reclaim_expired_leases(session: Session, now: datetime) -> None:
    query = select(Run).where(Run.state == RunState.RUNNING, col(Run.lease_expires_at) < now)
    for run in session.exec(query).all():
        requeue_or_fail_run(session, run, now)


def cancel_runs(session: Session, run_filter: ColumnElement[bool], now: datetime) -> bool:
    """Cancel the visibly unfinished runs that match `run_filter`, and return whether any matched.

    The return value and all side effects depend only on what the participant could see. So a result
    that is not yet visible is discarded, as if the run were still in progress.
    """
    runs = session.exec(select(Run).where(run_filter, build_visibly_unfinished_filter(now))).all()
    for run in runs:
        if not run.cancelled:
            _cancel_run(session, run, now)
    return bool(runs)


def _cancel_run(session: Session, run: Run, now: datetime) -> None:
    run.cancelled = True
    run.shown_ended_at = compute_visible_end_time(run, now)
    _refund_if_uncharged(session, run)
    if run.state is RunState.QUEUED:
        _transition_state(run, RunState.CANCELLED)


def _release_lease(run: Run) -> None:
    run.lease_expires_at = run.stage = None


def _end_run(
    session: Session, run: Run, state: RunState, reason: FailureReason | None, now: datetime
) -> None:
    _transition_state(run, state)
    run.reason = reason
    run.shown_ended_at = run.shown_ended_at or compute_visible_end_time(run, now)
    submission = run.submission
    needs_hidden_runs = (
        run.kind is RunKind.DRY and state is RunState.SCORED and not submission.dry_run_only
    )
    hidden_versions = []
    if needs_hidden_runs and submission.team.standing is TeamStatus.APPROVED:
        # Use the phase in which the submission was made, even if that phase has since closed.
        hidden_versions = data_versions.list_phase_versions(
            session, submission.team.challenge, submission.phase
        )
    for version in hidden_versions:
        enqueue_run(session, submission, version, now)
    if not hidden_versions:
        _refund_if_uncharged(session, run)


def _refund_if_uncharged(session: Session, run: Run) -> None:
    """Refund the submission's quota once it is certain that no site will start its container."""
    if run.charged or run.rerun or run.submission.refunded_at:
        return
    submission_runs_query = select(Run.charged, Run.shown_ended_at).where(
        Run.submission_id == run.submission_id
    )
    runs = session.exec(submission_runs_query.where(~col(Run.rerun))).all()
    uncharged_end_times = [ended_at for charged, ended_at in runs if ended_at and not charged]
    if len(uncharged_end_times) == len(runs):
        run.submission.refunded_at = max(uncharged_end_times)


def _replace_nul_characters(text: str) -> str:
    return text.replace("\0", "\ufffd")  # PostgreSQL rejects NUL in text.


def _store_log_chunk(session: Session, run: Run, chunk: LogChunk | None) -> None:
    if chunk is None:
        return
    chunk_key = {"run_id": run.id, "attempt": run.attempt, "number": chunk.number}
    if not session.exec(select(DryRunLog.id).filter_by(**chunk_key)).first():
        session.add(DryRunLog(**chunk_key, text=_replace_nul_characters(chunk.text)))
