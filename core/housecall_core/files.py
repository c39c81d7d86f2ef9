"""File operations that several packages share."""

import errno
import os
import stat
import tempfile
from pathlib import Path

from housecall_core.errors import InputError


def _get_file_mode(path: Path) -> int | None:
    """Return the mode of `path`, or None if no such file exists.

    This function raises I/O and permission errors. `Path.exists`, `is_file` and `is_dir` return
    False after any OSError, so with those methods an unreadable file (such as a salt file, a marker
    file or a table) would appear to be absent.
    """
    try:
        return path.stat().st_mode
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            return None
        raise
    except ValueError:  # The path contains a NUL character.
        return None


def path_exists(path: Path) -> bool:
    """Return whether `path` exists. Raise OSError if that cannot be determined."""
    return _get_file_mode(path) is not None


def is_regular_file(path: Path) -> bool:
    """Return whether `path` is a regular file. Raise OSError if that cannot be determined."""
    return stat.S_ISREG(_get_file_mode(path) or 0)


def is_directory(path: Path) -> bool:
    """Return whether `path` is a directory. Raise OSError if that cannot be determined."""
    return stat.S_ISDIR(_get_file_mode(path) or 0)


def write_atomically(path: Path, content: bytes, *, mode: int = 0o600) -> None:
    """Replace `path` with `content`, so that a crash leaves either the old file or the new one.

    The file and its directory entry are on disk when this returns.
    """
    with tempfile.NamedTemporaryFile(
        dir=path.parent, prefix=".", suffix=".part", delete_on_close=False
    ) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
        file.close()
        temporary_path = Path(file.name)
        temporary_path.chmod(mode)
        temporary_path.replace(path)
    sync_directory(path.parent)


def sync_directory(directory: Path) -> None:
    """Write the entries of `directory` to disk."""
    if os.name == "posix":  # Windows cannot open a directory.
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def create_directory_durably(directory: Path) -> None:
    """Create `directory` and its missing parents, and write each new directory's entry to disk."""
    if not is_directory(directory):
        create_directory_durably(directory.parent)
        directory.mkdir(exist_ok=True)
        sync_directory(directory.parent)


def is_absent_or_empty(directory: Path) -> bool:
    """Return whether `directory` does not exist, or is a directory with no entries."""
    return not path_exists(directory) or (is_directory(directory) and not any(directory.iterdir()))


def check_absent_or_empty(directory: Path) -> None:
    """Raise InputError unless output can be written to `directory` without replacing anything."""
    if not is_absent_or_empty(directory):
        raise InputError(
            f"{directory} already exists and is not empty. Choose a new or empty directory."
        )
