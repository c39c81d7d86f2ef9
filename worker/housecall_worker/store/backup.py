"""Backs up and restores a site store, except caches and runs in progress.

A backup contains patient data.
"""

from pathlib import Path

from housecall_core import backup_archive, backup_restore
from housecall_core.backup_archive import BackupManifest, ProgressCallback, ignore_progress
from housecall_core.errors import InputError
from housecall_core.files import is_directory
from housecall_worker.errors import PlatformError
from housecall_worker.store.site_store import SiteStore

_EXCLUDED_PATTERNS = (
    "work",
    "layers",
    "lost+found",
    "*.lock",
    "*.alive",
    # These are temporary, and may disappear while the backup is being written.
    "releasing",
    ".housecall-*",
    ".audit.anchor",
    ".*.part",
    backup_restore.RESTORE_JOURNAL_FILE,
)


def open_existing_store(store_directory: Path) -> SiteStore:
    """Return the store at `store_directory`, or raise InputError instead of creating one."""
    if not is_directory(store_directory):
        raise InputError(
            f"There is no site store at {store_directory}. Check the setting site_store."
        )
    return SiteStore(store_directory)


def back_up_site(
    store_directory: Path,
    backup_directory: Path,
    *,
    on_progress: ProgressCallback = ignore_progress,
) -> BackupManifest:
    """Write a backup to the new `backup_directory`. Workers may be running.

    Data versions whose files differ from their hashes are reported in the manifest's warnings.
    """
    store = open_existing_store(store_directory)
    with (
        backup_archive.create_backup(
            backup_directory, "site", source_directory=store_directory, on_progress=on_progress
        ) as writer,
        store.acquire_lock("release", blocking=True),
    ):
        version_directories = _list_unpurged_version_directories(store)
        included_names = [
            path.name
            for path in sorted(store_directory.iterdir())
            if not any(map(path.match, _EXCLUDED_PATTERNS))
        ]
        writer.add_files(store_directory, included_names)
        for version in store.list_versions():
            if version.directory in version_directories:
                try:
                    version.verify_integrity()
                except PlatformError as error:
                    writer.manifest.warnings.append(str(error))
        if _list_unpurged_version_directories(store) != version_directories:
            raise InputError("A data version was purged during the backup. Run the backup again.")
    return writer.manifest


def _list_unpurged_version_directories(store: SiteStore) -> list[Path]:
    return [version.directory for version in store.list_versions() if not version.is_purged]


def restore_site(
    store_directory: Path,
    backup_directory: Path,
    *,
    on_progress: ProgressCallback = ignore_progress,
) -> Path:
    """Restore a verified backup into the empty `store_directory`, and return that directory."""
    with backup_restore.extract_backup(backup_directory, store_directory, on_progress=on_progress):
        return store_directory
