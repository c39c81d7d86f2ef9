"""The use cases of the worker protocol. `runs.authorization` limits each token to its own runs."""

from sqlmodel import col

from housecall_core.broker import get_queue_key
from housecall_core.schemas.worker import (
    ClaimRequest,
    Heartbeat,
    HeartbeatResponse,
    RunAssignment,
    RunResult,
    WorkerRegistration,
    WorkerRegistrationResponse,
)
from housecall_core.states import RunKind, RunState
from housecall_server.accounts.principal import Principal
from housecall_server.errors import NotFoundError
from housecall_server.infrastructure.unit_of_work import UnitOfWork, WriteTransaction
from housecall_server.models.runs import Run
from housecall_server.registry import images
from housecall_server.registry.blob_store import BlobStore
from housecall_server.runs import authorization, dispatch, lifecycle


def notify_workers_of_queued_runs(transaction: WriteTransaction) -> None:
    """Notify, after the commit, every worker that accepts a kind of run that is queued.

    Call this after the transaction's last change to the queue.
    """
    transaction.notify_workers_after_commit(*dispatch.list_pending_queue_keys(transaction.session))


def register_worker(
    unit_of_work: UnitOfWork, principal: Principal, registration: WorkerRegistration
) -> WorkerRegistrationResponse:
    with unit_of_work.begin_write() as transaction:
        session = transaction.session
        site_id = authorization.authorize_worker_registration(session, principal, registration)
        site = dispatch.register_worker(session, site_id, registration, transaction.now)
        transaction.notify_workers_after_commit(get_queue_key(site.name, registration.takes))
        return WorkerRegistrationResponse(site=site.name)


def claim_run(
    unit_of_work: UnitOfWork, principal: Principal, claim: ClaimRequest
) -> RunAssignment | None:
    """Lease the next run that the worker may take, if there is one."""
    with unit_of_work.begin_write() as transaction:
        assignment = _assign_next_run(transaction, principal, claim)
        # If no run was assigned, a notification would only make the same worker claim again.
        if assignment:
            notify_workers_of_queued_runs(transaction)
        return assignment


def renew_lease(
    unit_of_work: UnitOfWork, principal: Principal, run_name: str, heartbeat: Heartbeat
) -> HeartbeatResponse:
    with unit_of_work.begin_write() as transaction:
        session = transaction.session
        run = authorization.get_authorized_run(session, principal, run_name)
        _cancel_dry_run_if_unapproved(transaction, run)
        should_continue = lifecycle.renew_run_lease(session, run, heartbeat, transaction.now)
        if heartbeat.log or heartbeat.stage:
            _notify_subscribers_unless_held(transaction, run)
    return HeartbeatResponse(go_on=should_continue)


def record_run_result(
    unit_of_work: UnitOfWork, principal: Principal, run_name: str, result: RunResult
) -> RunAssignment | None:
    """Record the result, and lease the next run if `result.then` holds a claim."""
    with unit_of_work.begin_write() as transaction:
        run = authorization.get_authorized_run(transaction.session, principal, run_name)
        lifecycle.record_run_result(transaction.session, run, result, transaction.now)
        assignment = _assign_next_run(transaction, principal, result.then) if result.then else None
        # A dry run's result may have queued hidden runs for other hosts and other sites.
        if assignment or run.kind is RunKind.DRY:
            notify_workers_of_queued_runs(transaction)
        _notify_subscribers_unless_held(transaction, run)
        return assignment


def authorize_blob_download(
    unit_of_work: UnitOfWork,
    principal: Principal,
    blob_store: BlobStore,
    run_name: str,
    digest: str,
) -> None:
    """Raise NotFoundError unless the blob is in the image of a run in progress at the site."""
    with unit_of_work.begin_read() as transaction:
        run = authorization.get_authorized_run(transaction.session, principal, run_name)
    image_digest = run.submission.image
    if (
        run.state is not RunState.RUNNING
        or not image_digest
        or digest not in images.read_image_blob_digests(blob_store, image_digest)
    ):
        raise NotFoundError(f"Blob {digest} is not part of the image of a run in progress.")


def _assign_next_run(
    transaction: WriteTransaction, principal: Principal, claim: ClaimRequest
) -> RunAssignment | None:
    session, now = transaction.session, transaction.now
    worker = authorization.get_authorized_worker(session, principal, claim.worker)
    while run := dispatch.claim_next_run(session, worker, claim, now):
        if not _cancel_dry_run_if_unapproved(transaction, run):
            return dispatch.build_assignment(session, run)
        # This ends the cancelled run, and frees the worker's slot for the next run.
        lifecycle.requeue_or_fail_run(session, run, now, is_fault=False)
    return None


def _cancel_dry_run_if_unapproved(transaction: WriteTransaction, run: Run) -> bool:
    """If `run` is a dry run and its team may no longer make dry runs, cancel it and return True.

    Such a run was queued while the challenge's `open_dry_runs` allowed dry runs by pending teams.
    """
    if run.kind is not RunKind.DRY or run.submission.team.can_make_dry_runs:
        return False
    lifecycle.cancel_runs(transaction.session, col(Run.id) == run.id, transaction.now)
    transaction.notify_subscribers_after_commit(run.submission_id)
    return True


def _notify_subscribers_unless_held(transaction: WriteTransaction, run: Run) -> None:
    # Waking a long-polling request can change its response time, which would reveal when a held run
    # made progress.
    if not run.hold_seconds:
        transaction.notify_subscribers_after_commit(run.submission_id)
