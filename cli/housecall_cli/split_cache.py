"""Keeps the synthetic data versions that `housecall test` has prepared, for its next run.

Only synthetic data may be stored here. A split from `--data` may be real, and is never cached.
"""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import metadata, util
from pathlib import Path

from housecall_core.errors import InputError
from housecall_core.file_locks import acquire_file_lock
from housecall_core.files import is_directory
from housecall_core.temporary_directories import create_temporary_directory
from housecall_worker.errors import PlatformError
from housecall_worker.filesystem import remove_tree
from housecall_worker.store.data_version import DataVersion

MAX_ENTRY_COUNT = 4

# The code and the libraries that determine the bytes of a prepared data version.
_PACKAGE_NAMES = (
    "housecall_cli",
    "housecall_core",
    "housecall_data",
    "housecall_synth",
    "housecall_worker",
)
_LIBRARY_NAMES = ("duckdb", "numpy", "polars", "scipy")
_ENTRY_PATTERN = "version-*"


@contextmanager
def open_cached_version(
    cache_directory: Path, source_description: str, write_version: Callable[[Path], object]
) -> Iterator[DataVersion]:
    """Yield the data version of the split that `source_description` identifies.

    If the version is absent or damaged, `write_version` is called to create it at a given path.
    """
    key = hashlib.sha256(f"{source_description}\n{compute_code_digest()}".encode()).hexdigest()
    version_directory = cache_directory / _ENTRY_PATTERN.replace("*", key[:32])
    lock_path = cache_directory / "lock"
    with acquire_file_lock(lock_path, shared=True):
        version = _read_intact_version(version_directory)
        if version is None:
            with create_temporary_directory(cache_directory) as staging_directory:
                write_version(staging_directory / "version")
                try:
                    (staging_directory / "version").rename(version_directory)
                except OSError:
                    # A concurrent command may have stored the same version first.
                    if not is_directory(version_directory):
                        raise
            version = DataVersion.from_directory(version_directory)
        os.utime(version_directory)  # The cache evicts by mtime.
        yield version
    with acquire_file_lock(lock_path, blocking=False) as is_unused:
        if is_unused:
            entries = sorted(cache_directory.glob(_ENTRY_PATTERN), key=os.path.getmtime)
            for entry in entries[:-MAX_ENTRY_COUNT]:
                remove_tree(entry)


def compute_code_digest() -> str:
    """Return a hash of the source files of _PACKAGE_NAMES and the versions of _LIBRARY_NAMES."""
    hasher = hashlib.sha256(repr([metadata.version(name) for name in _LIBRARY_NAMES]).encode())
    for package_name in _PACKAGE_NAMES:
        spec = util.find_spec(package_name)
        assert spec and spec.origin
        for directory, subdirectories, file_names in os.walk(Path(spec.origin).parent):
            subdirectories[:] = sorted(set(subdirectories) - {"__pycache__"})
            for file_name in sorted(file_names):
                hasher.update(file_name.encode() + Path(directory, file_name).read_bytes())
    return hasher.hexdigest()


def _read_intact_version(version_directory: Path) -> DataVersion | None:
    """Return the version if its files match their hashes. Otherwise delete it, and return None."""
    if not is_directory(version_directory):
        return None
    # Without a sandbox, a model's scripts can change the data.
    with suppress(FileNotFoundError, InputError, PlatformError):
        version = DataVersion.from_directory(version_directory)
        version.verify_integrity()
        return version
    remove_tree(version_directory)
    return None
