"""The use cases of the image registry, and of a team's storage for images."""

import hashlib
import re
from contextlib import AbstractContextManager
from dataclasses import dataclass

from sqlmodel import Session, select

from housecall_core import oci
from housecall_core.errors import InputError
from housecall_core.identifiers import DIGEST_PATTERN, get_digest_hex
from housecall_core.schemas.teams import StorageUsagePublic
from housecall_core.units import BYTES_PER_MB
from housecall_server.accounts.authorization import require_team_id
from housecall_server.accounts.principal import Principal
from housecall_server.errors import ContentTooLargeError, ForbiddenError, HttpError
from housecall_server.infrastructure.unit_of_work import UnitOfWork
from housecall_server.models.registry import Tag
from housecall_server.models.teams import Team
from housecall_server.registry import garbage_collection, images, storage_quota
from housecall_server.registry.blob_store import DUPLICATE_PREFIX_BYTES, BlobStore, Upload
from housecall_server.settings import ServerSettings

# The ID of a layer's upload starts with this many digits of the layer's diff ID.
_DIFF_ID_PREFIX_LENGTH = 16


@dataclass(frozen=True)
class RepositoryAccess:
    """A team's permission to use a repository, as granted by `submissions.authorization`.

    The registry's use cases take a RepositoryAccess instead of a principal, so that a streamed
    upload is authorized once and not for each chunk.
    """

    team_id: int
    repository_name: str


@dataclass(frozen=True)
class StoredManifest:
    digest: str
    media_type: str


def begin_upload(
    unit_of_work: UnitOfWork,
    access: RepositoryAccess,
    blob_store: BlobStore,
    settings: ServerSettings,
    *,
    diff_id: str | None = None,
) -> str:
    """Create an empty upload, and return its ID.

    If the team has an unfinished upload that was begun with `diff_id`, return that upload's ID.
    """
    id_prefix = get_digest_hex(diff_id)[:_DIFF_ID_PREFIX_LENGTH] if diff_id else ""
    if id_prefix and (upload_id := blob_store.find_upload(access.team_id, id_prefix)):
        return upload_id
    storage_quota.require_free_disk_space(blob_store, settings, additional_bytes=0)
    with unit_of_work.begin_read() as transaction:
        storage_quota.require_storage_quota(
            transaction.session, blob_store, settings, access.team_id, additional_bytes=1
        )
    return blob_store.begin_upload(access.team_id, id_prefix)


def get_upload_size(access: RepositoryAccess, blob_store: BlobStore, upload_id: str) -> int:
    return blob_store.get_upload_path(access.team_id, upload_id).stat().st_size


def open_upload(
    access: RepositoryAccess, blob_store: BlobStore, upload_id: str
) -> AbstractContextManager[Upload]:
    """Lock one of the team's uploads for the duration of a `with` block."""
    return blob_store.open_upload(access.team_id, upload_id)


def cancel_upload(access: RepositoryAccess, blob_store: BlobStore, upload_id: str) -> None:
    with open_upload(access, blob_store, upload_id) as upload:
        upload.discard()


def append_to_upload(
    unit_of_work: UnitOfWork,
    blob_store: BlobStore,
    settings: ServerSettings,
    upload: Upload,
    content: bytes,
    *,
    team_id: int | None,
    announced_bytes: int = 0,
) -> None:
    """Append `content`, or discard the upload if it would exceed a storage limit.

    The limit checks also count `announced_bytes`, which the client has declared but not yet sent. A
    site's upload has no `team_id`, and counts against no quota.
    """
    replaceable_bytes = 0
    if team_id and upload.size_bytes < DUPLICATE_PREFIX_BYTES:
        blob_store.remove_abandoned_duplicates(team_id, upload, content)
        # The announced bytes may replace an abandoned upload, which only their content can show.
        # The quota is checked again when they arrive.
        replaceable_bytes = min(announced_bytes, sum(blob_store.list_upload_sizes(team_id)))
    with storage_quota.discard_upload_on_error(upload):
        if additional_bytes := len(content) + announced_bytes:
            if upload.size_bytes + additional_bytes > blob_store.max_bytes:
                raise ContentTooLargeError(
                    f"The upload is over the limit of {blob_store.max_bytes // BYTES_PER_MB} MB."
                )
            storage_quota.require_free_disk_space(
                blob_store, settings, additional_bytes=additional_bytes
            )
            if team_id:
                with unit_of_work.begin_read() as transaction:
                    storage_quota.require_storage_quota(
                        transaction.session,
                        blob_store,
                        settings,
                        team_id,
                        additional_bytes=additional_bytes - replaceable_bytes,
                    )
        upload.append(content, max_unpacked_bytes=settings.max_unpacked_image_mb * BYTES_PER_MB)


def finish_upload(
    unit_of_work: UnitOfWork,
    access: RepositoryAccess,
    blob_store: BlobStore,
    settings: ServerSettings,
    upload: Upload,
    *,
    digest: str,
    diff_id: str | None,
) -> None:
    """Verify the upload's digest, and store the upload as one of the team's blobs."""
    digester = upload.verify_digest(digest)
    blob_store.remove_abandoned_duplicates(access.team_id, upload)
    with storage_quota.discard_upload_on_error(upload), unit_of_work.begin_write() as transaction:
        session = transaction.session
        _require_team_still_eligible(session, access)
        storage_quota.require_storage_quota(
            session, blob_store, settings, access.team_id, additional_bytes=0
        )
        blob = images.record_blob_upload(session, access.team_id, digester, transaction.now)
        blob.diff_id = diff_id or blob.diff_id
        blob_store.commit_upload(upload, digest)


def authorize_blob_download(
    unit_of_work: UnitOfWork, access: RepositoryAccess, digest: str
) -> None:
    """Raise NotFoundError unless the team has pushed the blob itself."""
    with unit_of_work.begin_read() as transaction:
        images.get_team_blob(transaction.session, access.team_id, digest)


def get_manifest(
    unit_of_work: UnitOfWork, access: RepositoryAccess, reference: str
) -> StoredManifest:
    """Return the team's manifest whose tag or digest is `reference`."""
    with unit_of_work.begin_read() as transaction:
        blob = images.get_manifest_blob(
            transaction.session, access.team_id, access.repository_name, reference
        )
        return StoredManifest(blob.digest, str(blob.manifest_type))


def store_manifest(
    unit_of_work: UnitOfWork,
    access: RepositoryAccess,
    blob_store: BlobStore,
    settings: ServerSettings,
    *,
    reference: str,
    content: bytes,
    content_type: str,
) -> str:
    """Validate and store a manifest or index under a tag or digest, and return its digest."""
    team_id = access.team_id
    is_tag = re.fullmatch(DIGEST_PATTERN, reference) is None
    digest = f"sha256:{hashlib.sha256(content).hexdigest()}" if is_tag else reference
    max_unpacked_bytes = settings.max_unpacked_image_mb * BYTES_PER_MB
    try:
        media_type = images.parse_manifest_media_type(content, content_type)
        with unit_of_work.begin_read() as transaction:
            diff_ids = images.validate_manifest(
                transaction.session,
                blob_store,
                team_id,
                content,
                media_type,
                max_unpacked_bytes=max_unpacked_bytes,
            )
        is_image = media_type in oci.MANIFEST_MEDIA_TYPES
        blob_digests = images.parse_referenced_digests(content, media_type) if is_image else set()
    except InputError as error:
        raise HttpError(str(error), registry_code="MANIFEST_INVALID") from None
    storage_quota.require_free_disk_space(blob_store, settings, additional_bytes=len(content))
    with (
        open_upload(access, blob_store, blob_store.begin_upload(team_id)) as upload,
        storage_quota.discard_upload_on_error(upload),
    ):
        upload.append(content, max_unpacked_bytes=max_unpacked_bytes)
        digester = upload.verify_digest(digest)
        with unit_of_work.begin_write() as transaction:
            session = transaction.session
            _require_team_still_eligible(session, access)
            storage_quota.require_storage_quota(
                session, blob_store, settings, team_id, additional_bytes=0
            )
            for blob_digest in blob_digests:
                # This raises if garbage collection has deleted the blob since the validation.
                blob = images.get_team_blob(session, team_id, blob_digest)
                blob.diff_id = diff_ids.get(blob_digest, blob.diff_id)
            manifest_blob = images.record_blob_upload(session, team_id, digester, transaction.now)
            manifest_blob.manifest_type = media_type
            if is_tag:
                repository = access.repository_name
                session.merge(
                    Tag(team_id=team_id, repository=repository, name=reference, digest=digest)
                )
            blob_store.commit_upload(upload, digest)
    return digest


def find_layers(
    unit_of_work: UnitOfWork, principal: Principal, blob_store: BlobStore, diff_ids: list[str]
) -> dict[str, oci.ContentDescriptor]:
    """Return the team's stored layers that have one of `diff_ids`, by diff ID."""
    team_id = require_team_id(principal)
    with unit_of_work.begin_read() as transaction:
        layers = images.list_layers_by_diff_id(transaction.session, team_id, diff_ids)
    return {
        str(layer.diff_id): images.build_layer_descriptor(blob_store, layer) for layer in layers
    }


def list_image_names(unit_of_work: UnitOfWork, principal: Principal) -> list[str]:
    """Return the team's tagged images as `repository:tag`."""
    query = select(Tag).filter_by(team_id=require_team_id(principal))
    with unit_of_work.begin_read() as transaction:
        return [f"{tag.repository}:{tag.name}" for tag in transaction.session.exec(query)]


def list_tags(unit_of_work: UnitOfWork, access: RepositoryAccess) -> list[str]:
    """Return the repository's tags in lexical order."""
    query = select(Tag.name).filter_by(team_id=access.team_id, repository=access.repository_name)
    with unit_of_work.begin_read() as transaction:
        return sorted(transaction.session.exec(query))


def get_storage_usage(
    unit_of_work: UnitOfWork, principal: Principal, blob_store: BlobStore, settings: ServerSettings
) -> StorageUsagePublic:
    team_id = require_team_id(principal)
    with unit_of_work.begin_read() as transaction:
        used_bytes = storage_quota.get_used_bytes(transaction.session, blob_store, team_id)
    limit_bytes = settings.max_team_storage_mb * BYTES_PER_MB
    return StorageUsagePublic(used_bytes=used_bytes, limit_bytes=limit_bytes)


def prune_storage(
    unit_of_work: UnitOfWork, principal: Principal, blob_store: BlobStore, settings: ServerSettings
) -> StorageUsagePublic:
    """Delete the team's images, except those of submissions that may have to run again."""
    team_id = require_team_id(principal)
    previous_usage = get_storage_usage(unit_of_work, principal, blob_store, settings)
    garbage_collection.prune_team_images(unit_of_work.database, blob_store, team_id)
    usage = get_storage_usage(unit_of_work, principal, blob_store, settings)
    usage.freed_bytes = max(previous_usage.used_bytes - usage.used_bytes, 0)
    return usage


def _require_team_still_eligible(session: Session, access: RepositoryAccess) -> None:
    if not session.get_one(Team, access.team_id).can_make_dry_runs:
        raise ForbiddenError("Your team's approval was withdrawn during the upload.")
