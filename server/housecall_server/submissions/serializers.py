"""Builds the public form of submissions. No other module reads actual run state for display."""

import hashlib
from datetime import datetime
from typing import Any

from sqlmodel import Session, col, func, select

from housecall_core.challenge_spec import FinalistPolicy
from housecall_core.schemas.submissions import (
    DryRunLogPublic,
    DryRunPublic,
    HiddenRunPublic,
    SubmissionPublic,
)
from housecall_core.schemas.worker import StageUsage
from housecall_core.states import RunKind, RunState
from housecall_server.models.runs import DryRunLog, Run, Score
from housecall_server.runs import lifecycle, queue, workers
from housecall_server.scores import round_scores
from housecall_server.submissions import repository as submission_repository
from housecall_server.visibility import (
    get_next_tick,
    get_shown_retrain_reason,
    get_visible_result_schedule,
    get_visible_state,
)


def _build_common_run_fields(session: Session, run: Run, now: datetime) -> dict[str, Any]:
    state = get_visible_state(run, now)
    fields: dict[str, Any] = {
        "state": state,
        "site": run.version.site.name,
        "version": run.version.name,
    }
    if state is RunState.SCORED and not run.withheld:
        fields["scores"] = round_scores(session.get_one(Score, run.id))
    elif state is RunState.FAILED:
        fields["reason"] = run.reason
    elif not state.has_ended:
        fields["cancelling"] = run.cancelled
    if state is RunState.QUEUED:
        fields["queue_position"] = queue.get_queue_position(session, run, now)
        fields["obstacle"] = workers.get_blocked_reason(
            workers.list_site_workers(session, [run.site_id]), run, now
        )
    return fields


def _serialize_dry_run(session: Session, run: Run, now: datetime) -> DryRunPublic:
    chunk_count = session.exec(select(func.count()).where(DryRunLog.run_id == run.id)).one()
    return DryRunPublic(
        **_build_common_run_fields(session, run, now),
        stage=None if run.cancelled else run.stage,
        detail=run.detail,
        log_pieces=chunk_count,
        usage=[StageUsage(**stage) for stage in run.usage or []],
        limits=lifecycle.get_run_limits(run),
    )


def _get_earliest_visible_end(run: Run, now: datetime) -> datetime | None:
    """Return the next time at which a held run can be shown as ended, from visible state only."""
    if not run.hold_seconds or get_visible_state(run, now).has_ended:
        return None
    if run.cancelled:
        return run.shown_ended_at
    if schedule := get_visible_result_schedule(run, now):
        return schedule.get_next_result_time(now)
    return get_next_tick(now, run.hold_seconds)


def _serialize_hidden_run(session: Session, run: Run, now: datetime) -> HiddenRunPublic:
    fields = _build_common_run_fields(session, run, now)
    schedule = get_visible_result_schedule(run, now)
    retrain_reason = get_shown_retrain_reason(run, now)
    return HiddenRunPublic(
        **fields,
        result_times=schedule.list_result_times() if schedule else [],
        next_update_at=_get_earliest_visible_end(run, now),
        frozen=run.model_run_id is not None and retrain_reason is None,
        retrain_reason=retrain_reason,
        rerun=run.rerun,
        withheld=fields["state"] is RunState.SCORED and run.withheld,
    )


def serialize_submission(session: Session, runs: list[Run], now: datetime) -> SubmissionPublic:
    """Return what the team may see of the submission to which `runs` belong."""
    submission = runs[0].submission
    dry_run = _serialize_dry_run(session, submission_repository.get_latest_dry_run(runs), now)
    hidden_runs = [
        _serialize_hidden_run(session, run, now) for run in runs if run.kind is RunKind.HIDDEN
    ]
    first_site_name = submission.team.challenge.site.name
    first_site_runs = [run for run in hidden_runs if run.site == first_site_name]
    primary_run = hidden_runs[0] if hidden_runs else dry_run
    final_phase = submission.team.challenge.spec.final_phase
    public_submission = SubmissionPublic(
        id=submission.id,
        challenge=submission.team.challenge.name,
        team=submission.team.name,
        team_slug=submission.team.slug,
        image=submission.image,
        bundled_model=submission.bundled_model,
        description=submission.description,
        submitted_at=submission.submitted_at,
        gpu=submission.gpu,
        time_limit_seconds=submission.time_limit_seconds,
        dry_run_only=submission.dry_run_only,
        state=primary_run.state,
        reason=primary_run.reason,
        dry_run=dry_run,
        hidden_run=next((run for run in first_site_runs if not run.rerun), None),
        reruns=[run for run in first_site_runs if run.rerun],
        further_runs=[run for run in hidden_runs if run.site != first_site_name],
        chosen=submission.chosen
        and final_phase is not None
        and final_phase.finalists is FinalistPolicy.CHOSEN,
        counts_against_quota=submission.is_counted_against_quota(now),
    )
    public_submission.revision = hashlib.sha256(
        public_submission.model_dump_json().encode()
    ).hexdigest()[:16]
    return public_submission


def read_dry_run_log(session: Session, dry_run: Run, *, chunk_offset: int) -> DryRunLogPublic:
    """Return the log's text after its first `chunk_offset` chunks."""
    query = select(DryRunLog.text).where(DryRunLog.run_id == dry_run.id)
    chunks = session.exec(query.order_by(col(DryRunLog.id)).offset(chunk_offset)).all()
    return DryRunLogPublic(text="".join(chunks), pieces=chunk_offset + len(chunks))
