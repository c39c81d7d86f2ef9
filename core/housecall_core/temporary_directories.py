"""Temporary directories for patient data, which are deleted even if the process is killed.

Each directory has a cleanup process, which deletes the directory as soon as the owning process
ends. If both processes die, as in a power failure, the directory is abandoned. The owning process
locks a file in the directory while it runs, so a free lock identifies an abandoned directory.
Before a temporary directory is created, every abandoned directory with the same parent is deleted.
"""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from housecall_core.file_locks import acquire_file_lock, lock_open_file
from housecall_core.files import path_exists

TEMPORARY_DIRECTORY_PREFIX = ".housecall-tmp-"

_LOCK_FILE = "lock"

# `read` returns at a newline, or when the owning process dies and the pipe closes. chmod and rm
# handle a tree of any depth and permissions. The loop retries if a child process still writes.
_CLEANUP_SCRIPT = """
trap '' HUP INT TERM
read -r line
for attempt in 1 2 3 4 5; do
  rm -rf -- "$1" && exit
  chmod -R u+rwX "$1"
  rm -rf -- "$1" && exit
  sleep 1
done
"""


@contextmanager
def _remove_on_exit(directory: Path) -> Iterator[None]:
    """Delete `directory` when the block exits or this process dies."""
    with subprocess.Popen(
        ["/bin/sh", "-c", _CLEANUP_SCRIPT, "housecall-cleanup", directory.absolute()],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        # Error output would quote file names, in which a hidden run can put patient data.
        stderr=subprocess.DEVNULL,
        # A signal to this process's group must not reach the cleanup process.
        start_new_session=True,
    ) as cleanup_process:
        try:
            yield
        finally:
            cleanup_process.communicate(b"\n")


def remove_directory(directory: Path) -> None:
    """Delete `directory`, whatever its depth and permissions, or raise OSError."""
    with _remove_on_exit(directory):
        pass
    if path_exists(directory):
        raise OSError(f"Cannot delete the temporary directory {directory}. Delete it by hand.")


@contextmanager
def create_temporary_directory(parent_directory: Path | None = None) -> Iterator[Path]:
    """Yield a new directory with mode 0700, and delete it afterwards unless it was renamed.

    `parent_directory` must exist, and defaults to the system's directory for temporary files.
    """
    parent_directory = (parent_directory or Path(tempfile.gettempdir())).resolve()
    remove_abandoned_directories(parent_directory)
    root = Path(tempfile.mkdtemp(prefix=TEMPORARY_DIRECTORY_PREFIX, dir=parent_directory))
    try:
        with _remove_on_exit(root), acquire_file_lock(root / _LOCK_FILE):
            (root / "contents").mkdir(mode=0o700)
            yield root / "contents"
    finally:
        if path_exists(root):
            remove_directory(root)


def list_owned_directories(parent_directory: Path, pattern: str) -> list[Path]:
    """List this user's directories that match the glob `pattern`, without symbolic links."""
    directories = []
    for path in parent_directory.glob(pattern):
        with suppress(FileNotFoundError):
            if path.info.is_dir(follow_symlinks=False) and path.lstat().st_uid == os.geteuid():
                directories.append(path)
    return directories


def has_contents(root: Path) -> bool:
    """Return whether the temporary directory `root` has any entry besides its lock file."""
    return any(path.name != _LOCK_FILE for path in root.glob("*"))


def _is_abandoned(root: Path) -> bool:
    # The owning process takes the lock before it creates any contents. So a directory without
    # contents may be new, with an owning process that is about to take the lock.
    if not has_contents(root):
        return False
    try:
        with (root / _LOCK_FILE).open("r+") as lock_file:
            return lock_open_file(lock_file, blocking=False)
    except FileNotFoundError:
        return True  # A deletion was interrupted.


def remove_abandoned_directories(parent_directory: Path) -> None:
    """Delete the temporary directories in `parent_directory` whose owning process has ended."""
    for root in list_owned_directories(parent_directory, f"{TEMPORARY_DIRECTORY_PREFIX}*"):
        if _is_abandoned(root):
            remove_directory(root)
