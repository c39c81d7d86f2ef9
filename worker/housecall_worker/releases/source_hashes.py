"""Hashes the files of a release's source in a background thread, while the release reads them."""

import hashlib
import threading
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

from housecall_core.errors import InputError
from housecall_core.files import is_directory, is_regular_file
from housecall_data.readers.omop_export import OmopExport

_CHUNK_BYTES = 4 * 2**20


def list_export_files(export: OmopExport) -> list[Path]:
    """Return the file of each table of `export`. For a member of a zip, that is the zip itself."""
    paths = (
        source.path if source.is_database_copy else Path(source.name)
        for sources in (*export.table_sources.values(), export.cohort_files)
        for source in sources
    )
    return [next(filter(is_regular_file, (path, *path.parents))) for path in paths]


class SourceHasher:
    """A context manager that hashes files. Leaving its block cancels any unfinished hashing."""

    def __init__(self, source_path: Path) -> None:
        self._root = (source_path if is_directory(source_path) else source_path.parent).absolute()
        self._pool = ThreadPoolExecutor(1)
        self._cancel_event = threading.Event()
        self._hashes: dict[Path, Future[str]] = {}
        self._initial_stats: dict[Path, tuple[int, int]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception_info: object) -> None:
        self._cancel_event.set()
        self._pool.shutdown(cancel_futures=True)

    def add_files(self, paths: Iterable[Path]) -> None:
        """Start to hash `paths`. Skip a missing file: the code that parses it reports the error."""
        for path in map(Path.absolute, paths):
            if path not in self._hashes and is_regular_file(path):
                self._initial_stats[path] = _get_size_and_mtime(path)
                self._hashes[path] = self._pool.submit(self._hash_file, path)

    def collect_hashes(self) -> dict[str, str]:
        """Wait for each file's SHA-256, and return the hashes by path.

        A file inside the source's directory is keyed by its path relative to that directory. Raise
        InputError if a file was modified since `add_files`, because the release may have read a
        mixture of two exports.
        """
        hashes = {}
        for path, future in sorted(self._hashes.items()):
            name = path.relative_to(self._root) if path.is_relative_to(self._root) else path
            # A file name need not be valid UTF-8, but JSON must be.
            hashes[bytes(name).decode(errors="backslashreplace")] = future.result()
            if _get_size_and_mtime(path) != self._initial_stats[path]:
                raise InputError(
                    f"{path} was modified during the release. Wait until the export is complete, "
                    "and run the release again."
                )
        return hashes

    def _hash_file(self, path: Path) -> str:
        digest, buffer = hashlib.sha256(), memoryview(bytearray(_CHUNK_BYTES))
        with path.open("rb", buffering=0) as file:
            while not self._cancel_event.is_set() and (size := file.readinto(buffer)):
                digest.update(buffer[:size])
        return digest.hexdigest()


def _get_size_and_mtime(path: Path) -> tuple[int, int]:
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns
