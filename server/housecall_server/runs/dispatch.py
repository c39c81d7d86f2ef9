"""Registers workers, and decides which run each worker executes next."""

from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import ColumnElement
from sqlalchemy.orm import lazyload
from sqlmodel import Session, col, select
from sqlmodel.sql.expression import SelectOfScalar

from housecall_core.broker import get_queue_key
from housecall_core.schemas.worker import (
    ClaimRequest,
    RunAssignment,
    RunReference,
    WorkerRegistration,
)
from housecall_core.states import RunKind, RunState
from housecall_server.models.challenges import DataVersion, Site, Worker
from housecall_server.models.runs import Run, Submission
from housecall_server.runs import lifecycle, workers
from housecall_server.runs import queue as run_queue
from housecall_server.visibility import (
    build_leased_and_visibly_unfinished_filter,
    get_result_schedule,
)

# A correlated subquery, because with a join PostgreSQL would scan every submission.
_RUN_TEAM_ID_SUBQUERY = (
    select(Submission.team_id)
    .where(Submission.id == Run.submission_id)
    .correlate(Run)
    .scalar_subquery()
)


def register_worker(
    session: Session, site_id: int, registration: WorkerRegistration, now: datetime
) -> Site:
    """Create or update the worker, requeue any runs that it had leased, and return its site."""
    site = session.get_one(Site, site_id)
    if RunKind.HIDDEN in registration.takes and registration.sandboxed:
        site.platform, site.hold_seconds = registration.platform, registration.hold_seconds
    column_values: dict[str, Any] = {
        "host": registration.host,
        "slots": registration.slots,
        "takes_dry": RunKind.DRY in registration.takes,
        "takes_hidden": RunKind.HIDDEN in registration.takes,
        "sandboxed": registration.sandboxed,
        "hold_seconds": registration.hold_seconds,
        "gpus": registration.gpus,
        "seen_at": now,
    }
    takes_hidden = RunKind.HIDDEN in registration.takes
    if worker := workers.find_worker(
        session, site_id, registration.worker, takes_hidden=takes_hidden
    ):
        worker.sqlmodel_update(column_values)
        # The worker has restarted, so its runs are requeued before their leases expire.
        leased_runs_query = select(Run).where(
            Run.state == RunState.RUNNING, Run.worker_id == worker.id
        )
        for run in session.exec(leased_runs_query).all():
            lifecycle.requeue_or_fail_run(session, run, now)
    else:
        session.add(Worker(site_id=site_id, name=registration.worker, **column_values))
    return site


def claim_next_run(
    session: Session, worker: Worker, request: ClaimRequest, now: datetime
) -> Run | None:
    """Lease the next eligible run to the worker and return it, or return None."""
    workers.record_worker_contact(worker, now)
    host_runs = _list_runs_occupying_host(session, worker.host, now)
    # Each claim says whether the worker declines hidden runs, and that status is published. A
    # worker sends a claim as soon as its run ends, so a change of status could reveal when a held
    # run ended. The status is therefore not updated while a held run occupies one of the worker's
    # slots.
    if not any(run.worker_id == worker.id and run.container_started_at for run in host_runs):
        workers.record_declining_status(worker, is_declining=not request.hidden, now=now)
    if run := _select_next_run(session, worker, request, host_runs, now):
        lifecycle.lease_run(session, run, worker, now)
    return run


def build_assignment(session: Session, run: Run) -> RunAssignment:
    training_run = session.get_one(Run, run.model_run_id) if run.model_run_id else None
    frozen_from = (
        RunReference(
            version=training_run.version.name, run=training_run.name, attempt=training_run.attempt
        )
        if training_run
        else None
    )
    spec = run.submission.team.challenge.spec
    return RunAssignment(
        run=run.name,
        submission=run.submission_id,
        attempt=run.attempt,
        kind=run.kind,
        challenge=spec.name,
        version=run.version.name,
        version_digest=run.version.digest,
        contract=spec.contract,
        limits=lifecycle.get_run_limits(run),
        auprc=spec.auprc,
        image=run.submission.image,
        bundled_model=run.submission.bundled_model,
        gpu=run.gpu,
        frozen_from=frozen_from,
    )


def _select_next_run(
    session: Session, worker: Worker, request: ClaimRequest, host_runs: list[Run], now: datetime
) -> Run | None:
    """Return the worker's next eligible run, unless its host is executing the other kind of run.

    A host never executes dry runs and hidden runs at the same time. If the next run's kind differs
    from that of `host_runs`, return None instead of skipping that run. As a result, the host's
    current runs finish without being replaced, so neither kind can starve the other.
    """
    worker_runs = [run for run in host_runs if run.worker_id == worker.id]
    may_claim_hidden = worker.takes_hidden and request.hidden
    has_free_slot = len(worker_runs) < worker.slots
    # A held run's retry has the highest priority. The run still occupies a slot of its previous
    # worker, so that worker can claim the retry without a free slot.
    retry_ids = [
        run.id
        for run in (host_runs if has_free_slot else worker_runs)
        if run.state is RunState.QUEUED
    ]
    if retry_ids and may_claim_hidden:
        retry_query = _build_queue_query(worker, RunKind.HIDDEN).where(col(Run.id).in_(retry_ids))
        if retry := _find_queue_head(session, retry_query, gpu=request.gpu_free):
            return retry
    if not has_free_slot:
        return None
    # Workers on one host may share GPUs. `request.gpu_free` becomes true when a run actually ends,
    # so starting the next GPU run at that moment would reveal when a held run ended. The held GPU
    # runs of every worker on the host therefore count against `worker.gpus`.
    gpu_run_count = sum(
        run.gpu for run in host_runs if run.worker_id == worker.id or run.hold_seconds
    )
    gpu = request.gpu_free and gpu_run_count < worker.gpus
    dry_run = hidden_run = None
    if worker.takes_dry:
        dry_run = _find_first_eligible_run(session, worker, RunKind.DRY, gpu=gpu, now=now)
    if may_claim_hidden:
        hidden_run = _find_first_eligible_run(session, worker, RunKind.HIDDEN, gpu=gpu, now=now)
    if hidden_run and hidden_run.rerun and dry_run:
        # A long queue of reruns would keep blocking dry runs on this host, so the dry run goes
        # first.
        hidden_run = None
    run = min(filter(None, (dry_run, hidden_run)), key=lambda run: run.id, default=None)
    return run if run and all(host_run.kind is run.kind for host_run in host_runs) else None


def _list_runs_occupying_host(session: Session, host: str, now: datetime) -> list[Run]:
    """Return the runs that occupy a slot of a worker on `host`.

    Once its container has started, a held run occupies its slot until its end is visible. If the
    slot were free earlier, the start of the next run and every queue position would reveal when the
    held run actually ended.
    """
    is_held = build_leased_and_visibly_unfinished_filter(now) & col(
        Run.container_started_at
    ).is_not(None)
    query = (
        select(Run, Worker.host)
        .join(Worker)
        .where((col(Run.state) == RunState.RUNNING) | is_held)
        .options(lazyload("*"))
    )
    return [
        run
        for run, run_host in session.exec(query)
        if run_host == host and not _is_overdue_retry(run, now)
    ]


def _is_overdue_retry(run: Run, now: datetime) -> bool:
    """Return whether `run` still awaits a retry at the last result time of its latest attempt.

    Such a run releases its slot, since its worker may never be able to retry the run. A container
    could choose the time of the fault, so the slot is released at a result time instead of at the
    fault.
    """
    schedule = get_result_schedule(run)
    if run.state is not RunState.QUEUED or schedule is None or run.claimed_at is None:
        return False
    attempt_started_at = max(run.claimed_at, schedule.started_at)
    attempt_deadline = attempt_started_at + timedelta(seconds=schedule.max_attempt_seconds)
    return schedule.get_next_result_time(attempt_deadline) <= now


def _build_queue_query(worker: Worker, kind: RunKind) -> SelectOfScalar[int]:
    query = (
        select(Run.id)
        .where(Run.state == RunState.QUEUED, Run.site_id == worker.site_id, Run.kind == kind)
        .order_by(*run_queue.QUEUE_ORDER)
        .limit(1)
    )
    if not worker.sandboxed:
        query = (
            query.join(Submission)
            .join(DataVersion)
            .where(col(DataVersion.synthetic), col(Submission.bundled_model).is_not(None))
        )
    return query


def _find_first_eligible_run(
    session: Session, worker: Worker, kind: RunKind, *, gpu: bool, now: datetime
) -> Run | None:
    query = _build_queue_query(worker, kind)
    run = _find_queue_head(session, query, gpu=gpu)
    if run is None or kind is RunKind.DRY or run.attempt:
        return run
    # A team's next run waits until its previous run has visibly ended, even if a slot is free.
    # Otherwise the Ladder would compare the next run with a score that is not yet visible.
    held_team_ids = _list_team_ids_with_held_runs(session, worker.site_id, now)
    if run.submission.team_id not in held_team_ids:
        return run
    is_eligible = (col(Run.attempt) > 0) | _RUN_TEAM_ID_SUBQUERY.not_in(held_team_ids)
    return _find_queue_head(session, query.where(is_eligible), gpu=gpu)


def _find_queue_head(session: Session, queue: SelectOfScalar[int], *, gpu: bool) -> Run | None:
    # `ix_run_queue` sorts GPU and CPU runs separately, so each group has its own head.
    head_run_ids = [
        queue.where(Run.gpu == needs_gpu).correlate(None).scalar_subquery()
        for needs_gpu in {False, gpu}
    ]
    query = select(Run).where(col(Run.id).in_(head_run_ids)).order_by(*run_queue.QUEUE_ORDER)
    return session.exec(query).first()


def _list_team_ids_with_held_runs(session: Session, site_id: int, now: datetime) -> list[int]:
    query = select(_RUN_TEAM_ID_SUBQUERY, Run.site_id).where(
        build_leased_and_visibly_unfinished_filter(now), Run.hold_seconds > 0
    )
    return [team_id for team_id, run_site_id in session.exec(query) if run_site_id == site_id]


def list_pending_queue_keys(session: Session) -> list[str]:
    """Return the broker queue keys of the workers that accept a RunKind with a queued run."""

    def build_queued_run_filter(kind: RunKind) -> ColumnElement[bool]:
        site_queue = select(Run.id).where(
            Run.state == RunState.QUEUED, Run.site_id == Worker.site_id
        )
        # The ORDER BY matches `ix_run_queue`. Without it, PostgreSQL scans every ended run.
        queue_head = (
            site_queue.where(Run.kind == kind)
            .order_by(col(Run.gpu), *run_queue.QUEUE_ORDER)
            .limit(1)
        )
        return queue_head.scalar_subquery().is_not(None)

    has_pending_run = col(Worker.takes_dry) & build_queued_run_filter(RunKind.DRY)
    has_pending_run |= col(Worker.takes_hidden) & build_queued_run_filter(RunKind.HIDDEN)
    query = select(Site.name, Worker.takes_hidden).join(Worker).where(has_pending_run).distinct()
    return [
        get_queue_key(site_name, [RunKind.HIDDEN if takes_hidden else RunKind.DRY])
        for site_name, takes_hidden in session.exec(query)
    ]
