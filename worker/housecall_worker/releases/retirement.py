"""Retires a data version: withdrawal stops its runs, and a purge deletes its data."""

from housecall_core.files import is_directory
from housecall_worker.egress.client import ServerClient
from housecall_worker.filesystem import remove_tree
from housecall_worker.migration import MIGRATION_LOCK
from housecall_worker.store import run_results, workspaces
from housecall_worker.store.data_version import VERSION_METADATA_FILE, DataVersion
from housecall_worker.store.site_store import SiteStore


def withdraw_version(server_client: ServerClient, challenge: str, version: DataVersion) -> None:
    """Permanently stop using `version`. Its data stays in the site store.

    The file at `version.withdrawal_marker_path` is written only after the server has accepted the
    withdrawal. This function is idempotent.
    """
    server_client.withdraw_version(challenge, version)
    version.withdrawal_marker_path.touch()


def purge_version(
    store: SiteStore, server_client: ServerClient, challenge: str, version: DataVersion
) -> None:
    """Delete the patient data of `version` from the site. Its scores stay on the server.

    The version's metadata file stays too, so that the version's name is never reused for other
    data. This function is idempotent.
    """
    server_client.request_purge(challenge, version)
    workspaces.remove_stale_workspaces(store)
    run_results.delete_version_results(store, version)
    with store.acquire_lock(MIGRATION_LOCK, blocking=True):
        _delete_version_files(version)


def _delete_version_files(version: DataVersion) -> None:
    # The gold standard is deleted last, because its absence marks the version as purged.
    paths = sorted(version.directory.iterdir(), key=lambda path: path == version.gold_standard_path)
    for path in paths:
        if is_directory(path):
            remove_tree(path)
        elif path.name != VERSION_METADATA_FILE:
            path.unlink()
