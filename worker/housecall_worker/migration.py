"""Migrates stored real data versions from the source's person ids to pseudonyms.

A migration has three steps, and can safely be killed during any of them:

1. The new files are built in a temporary directory. The version is still unchanged.
2. One rename moves the new files into the version's subdirectory `.migrated`.
3. The new files replace the old files, `version.json` last. If this step is interrupted, the
   next migration repeats the step. No container may mount the version until `version.json` is
   replaced.

Workers log this module's messages, so a message must not contain a value from the data.
"""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from housecall_core.errors import InputError
from housecall_core.files import is_directory, path_exists, sync_directory
from housecall_data.splitting.stored_split import rewrite_stored_split
from housecall_data.workspace import ProgressLogger, Workspace, open_workspace
from housecall_worker.egress.audit_log import AuditLog
from housecall_worker.errors import PlatformError
from housecall_worker.filesystem import remove_tree
from housecall_worker.store import version_files
from housecall_worker.store.data_version import (
    FORMAT_WITHOUT_BATCHES,
    PENDING_MIGRATION_DIRECTORY,
    VERSION_METADATA_FILE,
    DataVersion,
    compute_file_sha256,
)
from housecall_worker.store.pseudonyms import PseudonymAssigner
from housecall_worker.store.site_store import SiteStore
from housecall_worker.store.source_ids import read_evaluation_labels

# Keeps a purge and a migration from changing the same version at once.
MIGRATION_LOCK = "migration"


def migrate_versions(store: SiteStore, log_progress: ProgressLogger) -> None:
    """Migrate every version in `store` that needs it.

    If a version cannot be migrated, log the error and continue. One damaged version must not block
    the other versions or the next release.
    """
    versions = [version for version in store.list_versions() if version.needs_migration]
    for number, version in enumerate(versions, start=1):
        log_progress(
            f"Replacing the person ids of {version.challenge}/{version.name} with pseudonyms "
            f"({number} of {len(versions)})."
        )
        try:
            ensure_version_migrated(store, version, log_progress)
        except PlatformError as error:
            log_progress(str(error))


def ensure_version_migrated(
    store: SiteStore, version: DataVersion, log_progress: ProgressLogger
) -> DataVersion:
    """Migrate `version` if it needs it, and return it with its current metadata.

    Raise PlatformError, and leave the version unchanged, if it cannot be migrated.
    """
    if not version.needs_migration:
        return version
    with _acquire_release_lock(store, log_progress):
        try:
            finish_interrupted_migrations(store)
            with store.acquire_lock(MIGRATION_LOCK, blocking=True):
                # Another process may have migrated or purged the version in the meantime.
                if DataVersion.from_directory(version.directory).needs_migration:
                    _migrate_version(store, version, log_progress)
        except (PlatformError, InputError, OSError) as error:
            raise PlatformError(
                f"{version.challenge}/{version.name} cannot be migrated to pseudonyms, so no "
                f"submission can run on it. {error}"
            ) from None
        return DataVersion.from_directory(version.directory)


def finish_interrupted_migrations(store: SiteStore) -> None:
    """Finish each migration that was killed in step 3. The caller must hold the lock "release"."""
    for version in store.list_versions():
        if path_exists(version.directory / PENDING_MIGRATION_DIRECTORY):
            with store.acquire_lock(MIGRATION_LOCK, blocking=True):
                _replace_files(store, version)


@contextmanager
def _acquire_release_lock(store: SiteStore, log_progress: ProgressLogger) -> Iterator[None]:
    """Exclude releases, backups and other migrations, waiting for any that is in progress."""
    with ExitStack() as stack:
        if not stack.enter_context(store.acquire_lock("release")):
            log_progress("Waiting for a release, a backup or another migration to end.")
            stack.enter_context(store.acquire_lock("release", blocking=True))
        yield


def _migrate_version(store: SiteStore, version: DataVersion, log_progress: ProgressLogger) -> None:
    # The migration records new hashes, so any damage that is not detected now would stay hidden.
    log_progress("Verifying the files")
    version.verify_integrity()
    assigner = PseudonymAssigner(store, version.challenge)
    try:
        with open_workspace(store.root, log_progress=log_progress) as workspace:
            staged_directory = workspace.directory / "version"
            _build_migrated_version(version, staged_directory, assigner, workspace)
            assigner.save_key_and_ledger()
            staged_directory.rename(version.directory / PENDING_MIGRATION_DIRECTORY)
    except PlatformError, OSError:
        raise
    except Exception as error:
        # The text of `error` is omitted, because it could quote patient data from the tables.
        raise PlatformError(
            f"Rewriting its tables raised {type(error).__name__}. Check that the disk has space "
            "for a second copy of the version, or release its data again."
        ) from None
    sync_directory(version.directory)
    _replace_files(store, version)


def _build_migrated_version(
    version: DataVersion,
    output_directory: Path,
    assigner: PseudonymAssigner,
    workspace: Workspace,
) -> None:
    rewrite_stored_split(version.directory, output_directory, workspace, assigner.assign_pseudonyms)
    version_files.move_evaluation_labels(output_directory)
    pseudonymization = assigner.write_id_mapping(output_directory)
    for name in version.metadata.files:
        # The top-level files that were not rewritten above hold no person id, so they are copied.
        if "/" not in name and not path_exists(output_directory / name):
            shutil.copyfile(version.directory / name, output_directory / name)
    workspace.log_progress("Hashing the files")
    metadata = version.metadata.model_copy(
        update={
            "format": FORMAT_WITHOUT_BATCHES,
            "files": version_files.finalize_files(output_directory),
            "pseudonymization": pseudonymization,
            "released_files": version.metadata.files,
        }
    )
    version_files.write_metadata(output_directory, metadata)
    _check_labels_unchanged(version, DataVersion(output_directory, metadata))


def _check_labels_unchanged(version: DataVersion, migrated_version: DataVersion) -> None:
    """Raise PlatformError if the migration changed the evaluation patients or their labels.

    The plan of resamples and the stored predictions are valid only for the original patients and
    labels, in the original order.
    """
    expected = read_evaluation_labels(version).gold_standard
    actual = read_evaluation_labels(migrated_version).gold_standard
    if not (
        np.array_equal(actual.person_ids, expected.person_ids)
        and np.array_equal(actual.labels, expected.labels)
    ):
        raise PlatformError("The rewritten evaluation labels differ from the stored labels.")


def _replace_files(store: SiteStore, version: DataVersion) -> None:
    """Replace the version's files with those in its `.migrated` directory. This is idempotent."""
    pending_directory = version.directory / PENDING_MIGRATION_DIRECTORY
    metadata_path = pending_directory / VERSION_METADATA_FILE
    if path_exists(metadata_path):
        for path in set(pending_directory.iterdir()) - {metadata_path}:
            if is_directory(path):
                remove_tree(version.directory / path.name)
            path.replace(version.directory / path.name)
        sync_directory(version.directory)
        AuditLog(store).append_record(
            "migrated a data version",
            {
                "challenge": version.challenge,
                "version": version.name,
                "digest": version.metadata.digest,
                "metadata_sha256": compute_file_sha256(metadata_path),
            },
        )
        metadata_path.replace(version.directory / VERSION_METADATA_FILE)
        sync_directory(version.directory)
    remove_tree(pending_directory)
