"""Extracts a backup into a directory, so that a restore that is killed at any point can be retried.

The files are extracted to a staging directory, and then published: moved into the target directory
one entry at a time. An entry is a top-level file or directory of the backup.

The journal is a file in the target directory, and holds a fingerprint of each entry. It exists from
before the first move until the restore ends. A retry replaces the entries that still match the
journal, since those entries hold only a copy of a backup.
"""

import hashlib
import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from housecall_core import backup_archive, temporary_directories
from housecall_core.backup_archive import ProgressCallback, ignore_progress
from housecall_core.errors import InputError
from housecall_core.files import is_directory, path_exists, sync_directory, write_atomically

RESTORE_JOURNAL_FILE = ".restore-journal"

# Matches the staging directories of Housecall 0.3.0, which a killed restore left behind.
_UNLOCKED_STAGING_PATTERN = f".restoring-{'[0-9a-f]' * 8}"


def _compute_fingerprint(entry: Path) -> str:
    """Return a hash of the name, size and modification time of each file in `entry`."""
    paths = [entry]
    for directory, directory_names, file_names in entry.walk():
        paths += (directory / name for name in directory_names + file_names)
    hasher = hashlib.sha256()
    for path in sorted(paths):
        name = str(path.relative_to(entry))
        if path.info.is_file(follow_symlinks=False):
            file_stat = path.lstat()
            name += f" {file_stat.st_size} {file_stat.st_mtime_ns}"
        hasher.update(ascii(name).encode())
    return hasher.hexdigest()


def _has_data(path: Path) -> bool:
    """Return False for a lock file, an empty directory, lost+found and a restore's own files."""
    if path.name.startswith(temporary_directories.TEMPORARY_DIRECTORY_PREFIX):
        return temporary_directories.has_contents(path)
    if is_directory(path):
        return path.name != "lost+found" and any(path.iterdir())
    return (
        path.suffix != ".lock" and path.name != RESTORE_JOURNAL_FILE and not path.match(".*.part")
    )


def _list_replaceable_entries(
    target_directory: Path, *, ignored_name: str | None = None
) -> list[Path]:
    """Return the entries of an interrupted restore. Raise InputError if there is other data."""
    journal_path = target_directory / RESTORE_JOURNAL_FILE
    fingerprints = json.loads(journal_path.read_bytes()) if path_exists(journal_path) else {}
    entries = [
        path
        for path in sorted(target_directory.iterdir())
        if path.name != ignored_name and _has_data(path)
    ]
    for entry in entries:
        if entry.name.startswith(temporary_directories.TEMPORARY_DIRECTORY_PREFIX):
            raise InputError(
                f"Another command is writing to {target_directory}. Wait until that command ends."
            )
        if entry.name not in fingerprints or fingerprints[entry.name] != _compute_fingerprint(
            entry
        ):
            raise InputError(
                f"{target_directory} already holds {entry.name}. "
                "A backup is restored only into an empty directory."
            )
    return entries


class StagedRestore:
    """The extracted files of a backup, in the staging directory `directory`."""

    def __init__(self, directory: Path, target_directory: Path) -> None:
        self.directory = directory
        self._target_directory = target_directory
        self._is_published = False

    def publish_files(self) -> None:
        """Move the staged files into the target directory. A second call does nothing."""
        if self._is_published:
            return
        # A site's `versions` directory is published last, and removed first. Otherwise an
        # interrupted restore could leave data versions without the audit log or `hidden-runs.txt`.
        # Runs could start on those versions, unaudited or beyond the site's daily limit.
        entries = sorted(self.directory.iterdir(), key=lambda path: path.name == "versions")
        fingerprints = {entry.name: _compute_fingerprint(entry) for entry in entries}
        subprocess.run(["sync", "--file-system", self.directory], check=False)
        # A server or a worker may have written to the target directory during the extraction.
        replaced_entries = _list_replaceable_entries(
            self._target_directory, ignored_name=self.directory.parent.name
        )
        for entry in sorted(replaced_entries, key=lambda path: path.name != "versions"):
            entry.rename(self.directory / f".replaced-{entry.name}")
        write_atomically(
            self._target_directory / RESTORE_JOURNAL_FILE, json.dumps(fingerprints).encode()
        )
        for entry in entries:
            entry.rename(self._target_directory / entry.name)
        sync_directory(self._target_directory)
        self._is_published = True


@contextmanager
def extract_backup(
    backup_directory: Path,
    target_directory: Path,
    *,
    on_progress: ProgressCallback = ignore_progress,
) -> Iterator[StagedRestore]:
    """Extract the tar file to a staging directory, and publish the files if the block succeeds.

    `target_directory` may be a mount point, and a rename cannot cross file systems. So the staging
    directory is inside `target_directory`.
    """
    target_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    temporary_directories.remove_abandoned_directories(target_directory)
    for path in temporary_directories.list_owned_directories(
        target_directory, _UNLOCKED_STAGING_PATTERN
    ):
        temporary_directories.remove_directory(path)
    _list_replaceable_entries(target_directory)  # Refuse other data before the slow extraction.
    target_directory.chmod(0o700)
    with backup_archive.create_private_directory(target_directory) as staging_directory:
        on_progress("Extracting", 0, None)
        backup_archive.extract_tar_file(backup_directory, staging_directory)
        restore = StagedRestore(staging_directory, target_directory)
        yield restore
        restore.publish_files()
        (target_directory / RESTORE_JOURNAL_FILE).unlink()
