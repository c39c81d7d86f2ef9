"""The backup format: a private directory of large files, and a manifest with their hashes.

Files are archived by GNU tar, since a stored model may contain links, pipes and sparse files.
"""

import hashlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import IO, Annotated, Literal

from pydantic import BaseModel, Field, ValidationError

from housecall_core import temporary_directories
from housecall_core.errors import InputError
from housecall_core.files import (
    create_directory_durably,
    is_regular_file,
    path_exists,
    sync_directory,
)
from housecall_core.units import BYTES_PER_MB

BACKUP_FORMAT_VERSION = 1
BACKUP_MANIFEST_FILE = "backup.json"
BACKUP_TAR_FILE = "files.tar"

_CHUNK_BYTES = BYTES_PER_MB
_TAR_FILE_CHANGED_EXIT_CODE = 1
# Matches the staging directories of Housecall 0.3.0, which a killed backup left behind.
_UNLOCKED_STAGING_PATTERN = f".*.partial-{'[0-9a-f]' * 8}"

BackupKind = Literal["server", "site"]
# Receives the description of a step, the bytes processed so far, and the total bytes if known.
ProgressCallback = Callable[[str, int, int | None], None]


def ignore_progress(_description: str, _completed_bytes: int, _total_bytes: int | None) -> None:
    """Do nothing. This is the default `ProgressCallback`."""


class _FormatHeader(BaseModel):
    format: int = BACKUP_FORMAT_VERSION


class BackupPart(BaseModel):
    """The size and hash of one file in the backup directory."""

    size: int
    sha256: str


class BackupManifest(_FormatHeader):
    """The contents of backup.json."""

    kind: BackupKind
    made_at: datetime
    parts: dict[Annotated[str, Field(pattern=r"^[a-z]+\.[a-z]+$")], BackupPart] = {}
    # Missing or corrupt files that were found while the backup was created.
    warnings: list[str] = []


def _hash_chunks(
    chunks: Iterable[bytes],
    on_progress: ProgressCallback,
    *,
    description: str,
    total_bytes: int | None = None,
) -> BackupPart:
    hasher, byte_count = hashlib.sha256(), 0
    for chunk in chunks:
        hasher.update(chunk)
        byte_count += len(chunk)
        on_progress(description, byte_count, total_bytes)
    return BackupPart(size=byte_count, sha256=hasher.hexdigest())


def _read_chunks(file: IO[bytes]) -> Iterator[bytes]:
    return iter(partial(file.read, _CHUNK_BYTES), b"")


def _write_and_yield_chunks(chunks: Iterable[bytes], file: IO[bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        file.write(chunk)
        yield chunk


@contextmanager
def create_private_directory(parent_directory: Path) -> Iterator[Path]:
    """Yield a temporary directory, or raise InputError if other users could read it."""
    with temporary_directories.create_temporary_directory(parent_directory) as directory:
        if directory.stat().st_mode & 0o077:
            raise InputError(
                f"The file system of {parent_directory} does not support private directories "
                "(mode 0700)."
            )
        yield directory


@contextmanager
def _run_tar(
    *arguments: str | Path, allow_changed_files: bool = False
) -> Iterator[subprocess.Popen[bytes]]:
    """Start tar with pipes for its standard input and output. Raise InputError if tar fails."""
    command = ["tar", "--numeric-owner", "--force-local", *arguments]
    accepted_exit_codes = {0, _TAR_FILE_CHANGED_EXIT_CODE} if allow_changed_files else {0}
    with tempfile.TemporaryFile() as stderr_file:
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=stderr_file
        ) as process:
            try:
                yield process
                process.wait()
            finally:
                # If the block raised an error, tar would otherwise keep writing into a directory
                # that is being deleted.
                process.kill()
                process.wait()
        if process.returncode not in accepted_exit_codes:
            stderr_file.seek(0)
            # The message omits the file name, in which a hidden run can put patient data.
            cause = stderr_file.readline().decode(errors="replace").rpartition(": ")[2].strip()
            raise InputError(f"tar could not copy a file: {cause}.")


class BackupWriter:
    """Writes the files of a backup, and records their hashes in `manifest`."""

    def __init__(self, directory: Path, kind: BackupKind, on_progress: ProgressCallback) -> None:
        self.directory = directory
        self.manifest = BackupManifest(kind=kind, made_at=datetime.now(UTC))
        self._on_progress = on_progress

    def add_part(self, name: str, chunks: Iterable[bytes]) -> None:
        """Write `chunks` to the file `name` in the backup directory."""
        with self._create_file(name) as file:
            self.manifest.parts[name] = _hash_chunks(
                _write_and_yield_chunks(chunks, file),
                self._on_progress,
                description=f"Writing {name}",
            )

    def add_files(self, root_directory: Path, names: list[str]) -> None:
        """Archive the entries `names` of `root_directory`, recursively, as the tar file.

        A file that a run is still writing is copied up to its current length.
        """
        options = ["--create", "--sparse", "--file=-", "--files-from=/dev/null"]
        with _run_tar(
            *options, "--directory", root_directory, "--", *names, allow_changed_files=True
        ) as process:
            assert process.stdout
            self.add_part(BACKUP_TAR_FILE, _read_chunks(process.stdout))

    def write_manifest(self) -> None:
        with self._create_file(BACKUP_MANIFEST_FILE) as file:
            file.write(self.manifest.model_dump_json(indent=2).encode())

    @contextmanager
    def _create_file(self, name: str) -> Iterator[IO[bytes]]:
        (self.directory / name).touch(mode=0o600, exist_ok=False)
        with (self.directory / name).open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())


@contextmanager
def create_backup(
    backup_directory: Path,
    kind: BackupKind,
    *,
    source_directory: Path,
    on_progress: ProgressCallback = ignore_progress,
) -> Iterator[BackupWriter]:
    """Yield a writer whose files become `backup_directory` only if the block succeeds."""
    if path_exists(backup_directory):
        raise InputError(f"{backup_directory} exists. Choose a new directory for the backup.")
    if backup_directory.resolve().is_relative_to(source_directory.resolve()):
        raise InputError(
            f"{backup_directory} is inside {source_directory}, the directory being backed up. "
            "Choose a directory outside it."
        )
    parent_directory = backup_directory.parent
    create_directory_durably(parent_directory)
    for path in temporary_directories.list_owned_directories(
        parent_directory, _UNLOCKED_STAGING_PATTERN
    ):
        if path_exists(path / BACKUP_TAR_FILE):
            temporary_directories.remove_directory(path)
    with create_private_directory(parent_directory) as staging_directory:
        writer = BackupWriter(staging_directory, kind, on_progress)
        yield writer
        writer.write_manifest()
        sync_directory(staging_directory)
        staging_directory.rename(backup_directory)
        sync_directory(parent_directory)


def _read_manifest(backup_directory: Path) -> BackupManifest:
    manifest_path = backup_directory / BACKUP_MANIFEST_FILE
    try:
        content = manifest_path.read_bytes()
        format_version = _FormatHeader.model_validate_json(content).format
        if format_version != BACKUP_FORMAT_VERSION:
            raise InputError(
                f"{backup_directory} has backup format {format_version}, which needs a newer "
                f"Housecall. This release reads format {BACKUP_FORMAT_VERSION}."
            )
        return BackupManifest.model_validate_json(content)
    except FileNotFoundError, NotADirectoryError:
        raise InputError(
            f"{backup_directory} is not a backup: it has no {BACKUP_MANIFEST_FILE}."
        ) from None
    except ValidationError:
        raise InputError(f"The backup is damaged: {manifest_path} cannot be read.") from None


def verify_backup(
    backup_directory: Path, *, on_progress: ProgressCallback = ignore_progress
) -> BackupManifest:
    """Return the manifest, or raise InputError if a file is missing or differs from its hash."""
    manifest = _read_manifest(backup_directory)
    for name in sorted({BACKUP_TAR_FILE, *manifest.parts}):
        if name not in manifest.parts or not is_regular_file(backup_directory / name):
            raise InputError(f"The backup is damaged: {name} is missing.")
        expected_part = manifest.parts[name]
        with (backup_directory / name).open("rb") as file:
            actual_part = _hash_chunks(
                _read_chunks(file),
                on_progress,
                description=f"Checking {name}",
                total_bytes=expected_part.size,
            )
        if actual_part != expected_part:
            raise InputError(f"The backup is damaged: {name} has changed.")
    return manifest


def extract_tar_file(backup_directory: Path, output_directory: Path) -> None:
    """Extract the backup's tar file into `output_directory`."""
    options = ["--extract", "--preserve-permissions", "--file=-"]
    # tar reads from a pipe, so that it stops writing patient data if this process is killed.
    with (
        (backup_directory / BACKUP_TAR_FILE).open("rb") as tar_file,
        _run_tar(*options, "--directory", output_directory) as process,
        # tar closes the pipe early if it fails, or if only the archive's final padding is unread.
        suppress(BrokenPipeError),
    ):
        assert process.stdin
        with process.stdin:
            shutil.copyfileobj(tar_file, process.stdin, _CHUNK_BYTES)
