"""Frees disk space by deleting abandoned uploads and unreferenced blobs.

A Blob row means that a team owns a blob. A BlobUpload row records the blob's upload, and remains
after the Blob row is deleted. A blob's file is deleted only if it has a BlobUpload row with no
matching Blob row. A file that is unknown to the database is kept, so a server that is started on
the wrong database loses no image.
"""

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta

from sqlalchemy import and_, or_
from sqlmodel import Session, col, delete, select

from housecall_core.errors import InputError
from housecall_core.schemas.teams import TeamStatus
from housecall_core.states import FailureReason, RunKind, RunState
from housecall_server.infrastructure.database import Database
from housecall_server.models.challenges import DataVersion
from housecall_server.models.registry import Blob, BlobUpload, Tag
from housecall_server.models.runs import Run, Submission
from housecall_server.models.teams import Team
from housecall_server.registry import images
from housecall_server.registry.blob_store import BlobStore
from housecall_server.visibility import build_visibly_unfinished_filter

UPLOAD_IDLE_TIMEOUT = timedelta(hours=6)
UNREFERENCED_BLOB_RETENTION = timedelta(days=7)


def collect_garbage(database: Database, store: BlobStore) -> None:
    store.remove_idle_uploads(idle_seconds=UPLOAD_IDLE_TIMEOUT.total_seconds())
    now = database.clock()

    def find_unused_digests(session: Session, team_id: int) -> set[str]:
        recent_uploads_query = select(BlobUpload.digest).where(
            BlobUpload.sent_at > now - UNREFERENCED_BLOB_RETENTION
        )
        root_digests: list[str | None] = [
            *session.exec(recent_uploads_query.filter_by(team_id=team_id))
        ]
        if session.get_one(Team, team_id).standing is TeamStatus.APPROVED:
            root_digests += session.exec(select(Tag.digest).filter_by(team_id=team_id))
            root_digests += session.exec(select(Submission.image).filter_by(team_id=team_id))
        else:
            # An unapproved team's tags and submissions do not by themselves keep an image. Anyone
            # can create such a team, and only the team itself can prune its images, so those images
            # could otherwise use disk space indefinitely.
            root_digests += _list_rerunnable_image_digests(session, team_id, now)
        return _find_unreachable_digests(session, store, team_id, root_digests)

    with database.open_read_session() as session:
        team_ids = session.exec(select(Blob.team_id).distinct()).all()
    for team_id in team_ids:
        with database.open_read_session() as session:
            if not find_unused_digests(session, team_id):
                continue
        with database.open_write_session() as session:
            _delete_blob_rows(session, team_id, find_unused_digests(session, team_id))
    _delete_orphaned_files(database, store)


def prune_team_images(database: Database, store: BlobStore, team_id: int) -> None:
    """Remove all of a team's images except those of stored models and of possible reruns."""
    store.remove_idle_uploads(team_id, idle_seconds=0)
    with database.open_write_session() as session:
        root_digests = _list_rerunnable_image_digests(session, team_id, database.clock())
        _delete_blob_rows(
            session, team_id, _find_unreachable_digests(session, store, team_id, root_digests)
        )
    _delete_orphaned_files(database, store)


def _list_rerunnable_image_digests(
    session: Session, team_id: int, now: datetime
) -> Sequence[str | None]:
    """Return the images that a stored model needs, or that may have to run again.

    Only visible run states are used. Otherwise the amount of freed space would reveal a held run's
    outcome before its result time.
    """
    may_be_rerun = or_(
        build_visibly_unfinished_filter(now),
        and_(
            col(Run.kind) == RunKind.HIDDEN, col(Run.state) == RunState.SCORED, ~col(Run.cancelled)
        ),
        and_(col(Run.reason) == FailureReason.PLATFORM_FAULT, ~col(Run.cancelled)),
        # A run can store its model at the site before a cancellation reaches the worker.
        and_(col(Run.kind) == RunKind.HIDDEN, col(Run.cancelled), col(Run.attempt) > 0),
    )
    query = select(Submission.image).join(Run).where(Submission.team_id == team_id, may_be_rerun)
    return session.exec(query).all()


def _find_unreachable_digests(
    session: Session, store: BlobStore, team_id: int, root_digests: Iterable[str | None]
) -> set[str]:
    owned_blobs_query = select(Blob.digest, Blob.manifest_type).where(Blob.team_id == team_id)
    unvisited_blobs = dict(session.exec(owned_blobs_query).all())
    pending_digests = list(filter(None, root_digests))
    while pending_digests:
        digest = pending_digests.pop()
        if media_type := unvisited_blobs.pop(digest, None):
            try:
                pending_digests += images.parse_referenced_digests(
                    store.read_document(digest), media_type
                )
            except OSError, InputError:
                # The references of a damaged manifest are unknown, so every blob is kept.
                return set()
    return set(unvisited_blobs)


def _delete_blob_rows(session: Session, team_id: int, digests: set[str]) -> None:
    for model in (Tag, Blob):
        session.exec(delete(model).filter_by(team_id=team_id).where(col(model.digest).in_(digests)))


def _delete_orphaned_files(database: Database, store: BlobStore) -> None:
    owned_blobs_query = select(Blob).where(
        Blob.team_id == BlobUpload.team_id, Blob.digest == BlobUpload.digest
    )
    with store.try_acquire_exclusive_lock() as is_lock_acquired:
        if not is_lock_acquired:
            # A backup is in progress. The BlobUpload rows remain for the next collection.
            return
        with database.open_write_session() as session:
            orphaned_uploads = session.exec(
                select(BlobUpload).where(~owned_blobs_query.exists())
            ).all()
            referenced_digests = get_referenced_digests(session) if orphaned_uploads else set()
            for upload in orphaned_uploads:
                if upload.digest not in referenced_digests:
                    store.move_to_trash(upload.digest)
                session.delete(upload)
    store.empty_trash()


def get_referenced_digests(session: Session) -> set[str]:
    """Return the digest of every blob that the database references."""
    downloads = session.exec(select(DataVersion.download))
    return {*session.exec(select(Blob.digest)), *filter(None, downloads)}
