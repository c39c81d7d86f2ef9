"""The use cases of submissions, for their teams and for organizers."""

import asyncio
import time
from contextlib import suppress

from anyio import to_thread
from sqlmodel import Session

from housecall_core.schemas.submissions import DryRunLogPublic, SubmissionCreate, SubmissionPublic
from housecall_server.accounts.authorization import SUBMITTER_ROLES, require_role, require_team_id
from housecall_server.accounts.principal import Principal
from housecall_server.errors import NotFoundError
from housecall_server.infrastructure.unit_of_work import UnitOfWork
from housecall_server.models.runs import Run
from housecall_server.models.teams import Team
from housecall_server.registry import images
from housecall_server.registry.blob_store import BlobStore
from housecall_server.runs.service import notify_workers_of_queued_runs
from housecall_server.submissions import authorization, serializers
from housecall_server.submissions import repository as submission_repository

# A long poll rereads the submission at this interval, because some changes send no notification: a
# tick passing, a new queue position, or a write by another server process.
_POLL_INTERVAL_SECONDS = 2


def list_authorized_runs(session: Session, principal: Principal, submission_id: int) -> list[Run]:
    """Return the submission's runs, if the principal is its team or one of its organizers."""
    require_role(principal, *SUBMITTER_ROLES)
    return submission_repository.list_submission_runs(session, principal, submission_id)


def check_can_submit(
    unit_of_work: UnitOfWork,
    principal: Principal,
    *,
    dry_run_only: bool,
    needs_gpu: bool,
    time_limit_seconds: int | None = None,
) -> None:
    """Raise the error, if any, with which the team's next submission would be rejected."""
    team_id = require_team_id(principal)
    with unit_of_work.begin_read() as transaction:
        submission_repository.require_submission_allowed(
            transaction.session,
            transaction.session.get_one(Team, team_id),
            dry_run_only=dry_run_only,
            is_image=True,
            needs_gpu=needs_gpu,
            time_limit_seconds=time_limit_seconds,
            now=transaction.now,
        )


def create_submission(
    unit_of_work: UnitOfWork,
    principal: Principal,
    blob_store: BlobStore,
    challenge_name: str,
    request: SubmissionCreate,
) -> SubmissionPublic:
    """Submit a team's image or an organizer's bundled model, and queue its dry run."""
    image_digest = _resolve_image(unit_of_work, principal, blob_store, challenge_name, request)
    with unit_of_work.begin_write() as transaction:
        session = transaction.session
        if image_digest:
            team = session.get_one(Team, principal.team_id)
            # Garbage collection may have deleted the image since it was resolved. Checking the
            # manifest is enough: layers are not deleted while a manifest references them, and the
            # manifest is not deleted once the submission references it.
            images.get_manifest_blob(session, team.id, "", image_digest)
        else:
            assert request.bundled_model is not None
            team = authorization.authorize_baseline_submission(
                session, principal, challenge_name, request.baseline or request.bundled_model
            )
        submission = submission_repository.insert_and_enqueue_submission(
            session, team, request, image_digest=image_digest, now=transaction.now
        )
        notify_workers_of_queued_runs(transaction)
    return get_submission(unit_of_work, principal, submission.id)


def _resolve_image(
    unit_of_work: UnitOfWork,
    principal: Principal,
    blob_store: BlobStore,
    challenge_name: str,
    request: SubmissionCreate,
) -> str | None:
    """Return the digest of `request.image`, reading its manifests without the write lock."""
    if request.image is None:
        return None
    with unit_of_work.begin_read() as transaction:
        session = transaction.session
        team = authorization.authorize_image_submission(session, principal, challenge_name, request)
        try:
            return images.resolve_image_digest(session, blob_store, team, request.image)
        except FileNotFoundError:
            # Garbage collection deleted a file after this transaction's snapshot was taken.
            raise NotFoundError(
                f"The image {request.image} is no longer stored. Push it again."
            ) from None


def list_submissions(
    unit_of_work: UnitOfWork,
    principal: Principal,
    *,
    limit: int,
    before_id: int | None = None,
    challenge_name: str | None = None,
    team_slug: str | None = None,
) -> list[SubmissionPublic]:
    """Return the submissions that the principal may read, newest first."""
    require_role(principal, *SUBMITTER_ROLES)
    with unit_of_work.begin_read() as transaction:
        session = transaction.session
        submission_ids = submission_repository.list_latest_submission_ids(
            session,
            principal,
            limit=limit,
            before_id=before_id,
            challenge_name=challenge_name,
            team_slug=team_slug,
        )
        return [
            serializers.serialize_submission(
                session, list_authorized_runs(session, principal, submission_id), transaction.now
            )
            for submission_id in submission_ids
        ]


def get_submission(
    unit_of_work: UnitOfWork, principal: Principal, submission_id: int
) -> SubmissionPublic:
    with unit_of_work.begin_read() as transaction:
        runs = list_authorized_runs(transaction.session, principal, submission_id)
        return serializers.serialize_submission(transaction.session, runs, transaction.now)


async def wait_for_submission_change(
    unit_of_work: UnitOfWork,
    principal: Principal,
    submission_id: int,
    *,
    known_revision: str | None,
    timeout_seconds: float,
) -> SubmissionPublic:
    """Return the submission when its revision differs from `known_revision`, or on timeout."""
    deadline = time.monotonic() + timeout_seconds
    with unit_of_work.submission_notifier.subscribe_to_submission(submission_id) as change_event:
        while True:
            submission = await to_thread.run_sync(
                get_submission, unit_of_work, principal, submission_id
            )
            remaining_seconds = deadline - time.monotonic()
            if submission.revision != known_revision or remaining_seconds <= 0:
                return submission
            with suppress(TimeoutError):
                async with asyncio.timeout(min(remaining_seconds, _POLL_INTERVAL_SECONDS)):
                    await change_event.wait()
            change_event.clear()


def get_dry_run_log(
    unit_of_work: UnitOfWork, principal: Principal, submission_id: int, *, chunk_offset: int = 0
) -> DryRunLogPublic:
    """Return the latest dry run's log, without its first `chunk_offset` chunks."""
    with unit_of_work.begin_read() as transaction:
        runs = list_authorized_runs(transaction.session, principal, submission_id)
        dry_run = submission_repository.get_latest_dry_run(runs)
        return serializers.read_dry_run_log(transaction.session, dry_run, chunk_offset=chunk_offset)


def cancel_submission(
    unit_of_work: UnitOfWork, principal: Principal, submission_id: int
) -> SubmissionPublic:
    with unit_of_work.begin_write() as transaction:
        session, now = transaction.session, transaction.now
        runs = list_authorized_runs(session, principal, submission_id)
        submission_repository.cancel_submission_runs(session, principal, runs, now)
        transaction.notify_subscribers_after_commit(submission_id)
        return serializers.serialize_submission(session, runs, now)


def update_description(
    unit_of_work: UnitOfWork, principal: Principal, submission_id: int, description: str
) -> None:
    with unit_of_work.begin_write() as transaction:
        runs = list_authorized_runs(transaction.session, principal, submission_id)
        runs[0].submission.description = description
