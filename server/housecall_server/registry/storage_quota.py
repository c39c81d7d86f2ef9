"""Limits on each team's image storage, and on the server's disk usage."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from sqlmodel import Session, col, func, select

from housecall_core.schemas.teams import TeamStatus
from housecall_core.units import BYTES_PER_MB
from housecall_server.errors import ContentTooLargeError, HttpError
from housecall_server.models.registry import Blob, Tag
from housecall_server.models.teams import Team
from housecall_server.registry.blob_store import BlobStore, Upload
from housecall_server.settings import ServerSettings

MAX_BLOB_AND_TAG_COUNT = 20_000  # per team, since even empty blobs and tags use disk space

_PRUNE_HINT = "`housecall storage --prune` removes the images that no result needs."


class DiskFullError(HttpError):
    status_code = 507

    def __init__(self) -> None:
        super().__init__("The server's disk is nearly full. Tell its operator, and try again.")


def get_used_bytes(session: Session, store: BlobStore, *team_ids: int) -> int:
    stored_bytes_query = select(func.coalesce(func.sum(Blob.size), 0)).where(
        col(Blob.team_id).in_(team_ids)
    )
    return int(session.exec(stored_bytes_query).one()) + sum(store.list_upload_sizes(*team_ids))


def require_storage_quota(
    session: Session,
    store: BlobStore,
    settings: ServerSettings,
    team_id: int,
    *,
    additional_bytes: int,
) -> None:
    max_used_bytes = settings.max_team_storage_mb * BYTES_PER_MB - additional_bytes
    if get_used_bytes(session, store, team_id) > max_used_bytes:
        raise ContentTooLargeError(
            f"Your team's images would be over its limit of {settings.max_team_storage_mb} MB. "
            + _PRUNE_HINT
        )
    # Anyone can register teams, so all pending teams share a single team's quota.
    pending_team_ids = session.exec(
        select(Team.id).where(Team.standing == TeamStatus.PENDING)
    ).all()
    if (
        team_id in pending_team_ids
        and get_used_bytes(session, store, *pending_team_ids) > max_used_bytes
    ):
        raise ContentTooLargeError(
            "The teams that wait for approval have used the space that they share. "
            "Ask an organizer to approve yours."
        )
    blob_count, tag_count = (
        select(func.count()).where(model.team_id == team_id).scalar_subquery()
        for model in (Blob, Tag)
    )
    if session.exec(select(blob_count + tag_count)).one() >= MAX_BLOB_AND_TAG_COUNT:
        raise ContentTooLargeError(
            f"Your team has {MAX_BLOB_AND_TAG_COUNT:,} layers, manifests and tags. {_PRUNE_HINT}"
        )


def require_free_disk_space(
    store: BlobStore, settings: ServerSettings, *, additional_bytes: int
) -> None:
    """Raise DiskFullError if the write would use the space that is reserved for the database."""
    if store.get_free_bytes() - additional_bytes < settings.min_free_disk_mb * BYTES_PER_MB:
        raise DiskFullError


@contextmanager
def discard_upload_on_error(upload: Upload) -> Iterator[None]:
    try:
        yield
    except HttpError:
        upload.discard()
        raise
    except OSError as error:
        upload.discard()
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise DiskFullError from None
        raise
