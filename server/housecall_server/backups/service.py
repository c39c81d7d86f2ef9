"""Backs up and restores a server: a snapshot of its database, and the files that it references."""

from contextlib import closing
from pathlib import Path

from housecall_core import backup_archive, backup_restore
from housecall_core.backup_archive import BackupManifest, ProgressCallback, ignore_progress
from housecall_core.errors import InputError
from housecall_core.files import path_exists
from housecall_core.temporary_directories import TEMPORARY_DIRECTORY_PREFIX
from housecall_server.backups import dump
from housecall_server.infrastructure.database import Database
from housecall_server.registry import garbage_collection
from housecall_server.registry.blob_store import BlobStore
from housecall_server.settings import ServerSettings

_DATABASE_DUMP_FILE = "database.jsonl"
_EXCLUDED_PREFIXES = (
    "housecall.db",
    "uploads",
    "blobs.lock",
    "lost+found",
    backup_restore.RESTORE_JOURNAL_FILE,
    TEMPORARY_DIRECTORY_PREFIX,
)


def back_up_server(
    settings: ServerSettings,
    backup_directory: Path,
    *,
    on_progress: ProgressCallback = ignore_progress,
) -> BackupManifest:
    """Write a backup to the new `backup_directory`. The server may be running.

    Blobs that the database references but the disk lacks are reported in the manifest's warnings.
    """
    server_directory = settings.server_directory
    with (
        Database.open_existing(settings.resolved_database_url) as database,
        backup_archive.create_backup(
            backup_directory, "server", source_directory=server_directory, on_progress=on_progress
        ) as writer,
    ):
        blob_store = BlobStore(server_directory, max_bytes=0)
        # The lock stops garbage collection from deleting a blob that the snapshot references.
        with blob_store.acquire_shared_lock():
            with dump.open_snapshot_session(
                database, scratch_directory=writer.directory
            ) as session:
                writer.add_part(_DATABASE_DUMP_FILE, dump.iterate_dump_lines(session))
                referenced_digests = garbage_collection.get_referenced_digests(session)
            missing_digests = sorted(
                digest
                for digest in referenced_digests
                if not path_exists(blob_store.get_blob_path(digest))
            )
            if missing_digests:
                writer.manifest.warnings.append(
                    f"{len(missing_digests)} of the {len(referenced_digests)} blobs that the "
                    f"database references are missing from {server_directory}, such as "
                    f"{missing_digests[0]}."
                )
            writer.add_files(server_directory, _list_included_names(server_directory, database))
    return writer.manifest


def _list_included_names(server_directory: Path, database: Database) -> list[str]:
    """Return the entries of `server_directory`, except for database files and temporary files."""
    excluded_prefixes: tuple[str, ...] = _EXCLUDED_PREFIXES
    if database.sqlite_path:
        excluded_prefixes += (database.sqlite_path.name,)
    names = (path.name for path in server_directory.iterdir())
    return sorted(name for name in names if not name.startswith(excluded_prefixes))


def restore_server(
    settings: ServerSettings,
    backup_directory: Path,
    manifest: BackupManifest,
    *,
    on_progress: ProgressCallback = ignore_progress,
) -> Path:
    """Restore a verified backup into an empty server directory and database.

    `manifest` is the result of `verify_backup`. The return value is the server directory.
    """
    if _DATABASE_DUMP_FILE not in manifest.parts:
        raise InputError(f"The backup is damaged: {_DATABASE_DUMP_FILE} is missing.")
    with backup_restore.extract_backup(
        backup_directory, settings.server_directory, on_progress=on_progress
    ) as restore:
        # If the database is a SQLite file in the server directory, the file is created in the
        # staging directory, so that a failed restore leaves no database behind.
        database_url = settings.resolved_database_url.replace(
            f"///{settings.server_directory}/", f"///{restore.directory}/"
        )
        with (
            (backup_directory / _DATABASE_DUMP_FILE).open("rb") as dump_file,
            closing(Database(database_url)) as database,
            database.open_schema_transaction() as connection,
        ):
            dump.load_dump(connection, dump_file)
            if database_url == settings.resolved_database_url:
                # This database is outside the staging directory, and a retry needs it to be empty.
                # So the files are published first, and the transaction commits last.
                restore.publish_files()
    return settings.server_directory
