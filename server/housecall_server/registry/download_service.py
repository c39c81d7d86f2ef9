"""The use cases of the synthetic data archive, which a site uploads and anyone may download."""

from contextlib import AbstractContextManager

from sqlmodel import Session

from housecall_server.accounts.principal import Principal
from housecall_server.challenges import data_versions
from housecall_server.challenges import repository as challenge_repository
from housecall_server.challenges.authorization import authorize_version_change
from housecall_server.errors import ForbiddenError, NotFoundError
from housecall_server.infrastructure.unit_of_work import UnitOfWork
from housecall_server.models.challenges import DataVersion
from housecall_server.registry.blob_store import BlobStore, Upload


def get_archive_digest(unit_of_work: UnitOfWork, challenge_name: str) -> str:
    """Return the digest of the blob that holds the challenge's synthetic data."""
    with unit_of_work.begin_read() as transaction:
        challenge = challenge_repository.get_challenge(transaction.session, challenge_name)
        version = data_versions.find_downloadable_version(transaction.session, challenge)
    if version is None or version.download is None:
        raise NotFoundError(f"{challenge_name} offers no synthetic data yet.")
    return version.download


def begin_archive_upload(
    unit_of_work: UnitOfWork,
    principal: Principal,
    blob_store: BlobStore,
    challenge_name: str,
    version_name: str,
) -> AbstractContextManager[Upload]:
    """Authorize the upload before any byte is stored, and return its context manager."""
    with unit_of_work.begin_read() as transaction:
        _get_dry_run_version(transaction.session, principal, challenge_name, version_name)
    owner = f"site{principal.site_id}"
    return blob_store.open_upload(owner, blob_store.begin_upload(owner))


def finish_archive_upload(
    unit_of_work: UnitOfWork,
    principal: Principal,
    blob_store: BlobStore,
    upload: Upload,
    *,
    challenge_name: str,
    version_name: str,
    digest: str,
) -> None:
    """Verify the upload's digest, and offer the upload as the data version's download."""
    upload.verify_digest(digest)
    with unit_of_work.begin_write() as transaction:
        version = _get_dry_run_version(transaction.session, principal, challenge_name, version_name)
        version.download = digest
        blob_store.commit_upload(upload, digest)


def _get_dry_run_version(
    session: Session, principal: Principal, challenge_name: str, version_name: str
) -> DataVersion:
    challenge, site_id = authorize_version_change(session, principal, challenge_name, version_name)
    version = data_versions.get_data_version(session, challenge, site_id, version_name)
    if not version.for_dry_runs:
        raise ForbiddenError("Only the synthetic data of dry runs may be offered.")
    return version
