"""Measures, moves, copies and removes files that a container has written.

A container can create symbolic links, named pipes, unreadable directories and very deep nesting.
No function here follows a symbolic link.
"""

import math
import os
import shutil
import stat
import subprocess
from contextlib import suppress
from pathlib import Path

from housecall_core.errors import InputError
from housecall_core.files import path_exists
from housecall_core.units import BYTES_PER_MB, BYTES_PER_STAT_BLOCK

MAX_FILE_COUNT = 200_000
# Work in progress is aborted when a disk has less free space than this.
DISK_RESERVE_MB = 256
_MIN_FILE_BYTES = 4096


def measure_tree_bytes(root: Path) -> float:
    """Return the disk space that the files under `root` use.

    The result is infinite if the tree has more than MAX_FILE_COUNT files or cannot be traversed. In
    both cases, the part that was not measured could hold any amount of data.
    """
    total_bytes, file_count, pending_directories = 0, 0, [str(root)]
    while pending_directories:
        try:
            with os.scandir(pending_directories.pop()) as entries:
                for entry in entries:
                    with suppress(FileNotFoundError):
                        block_count = entry.stat(follow_symlinks=False).st_blocks
                        total_bytes += max(block_count * BYTES_PER_STAT_BLOCK, _MIN_FILE_BYTES)
                    file_count += 1
                    if file_count > MAX_FILE_COUNT:
                        return math.inf
                    if entry.is_dir(follow_symlinks=False):
                        pending_directories.append(entry.path)
        except FileNotFoundError, NotADirectoryError:
            continue  # The running container has removed or replaced the directory.
        except OSError:
            return math.inf
    return total_bytes


def is_disk_nearly_full(directory: Path, *, extra_bytes: int = 0) -> bool:
    """Return whether the disk is nearly full, or would be with `extra_bytes` more."""
    return shutil.disk_usage(directory).free - extra_bytes < DISK_RESERVE_MB * BYTES_PER_MB


def move_regular_file(path: Path, *, destination: Path, max_bytes: int, display_name: str) -> None:
    """Move a regular file out of a directory that a container has written.

    The container must already be removed, because a running container could replace the file after
    this function has checked it. Error messages refer to the file as `display_name`.
    """
    path.parent.chmod(0o700)
    try:
        file_stat = path.lstat()
    except FileNotFoundError:
        raise InputError(f"{display_name} was not written.") from None
    if not stat.S_ISREG(file_stat.st_mode) or file_stat.st_nlink != 1:
        raise InputError(
            f"{display_name} must be a regular file, not a link, a pipe or a directory."
        )
    if file_stat.st_size > max_bytes:
        raise InputError(
            f"{display_name} has {file_stat.st_size:,} bytes; the limit is {max_bytes:,}."
        )
    path.rename(destination)
    # Under rootless Docker, chmod fails because the file belongs to another user. In that case the
    # file is already readable.
    with suppress(PermissionError):
        destination.chmod(0o600)


def copy_tree(source: Path, destination: Path) -> None:
    """Copy `source` to `destination`.

    Symbolic links, hard links, pipes and sparse files are preserved, so the copy uses no more disk
    space than `source`.
    """
    command: list[str | Path] = ["cp", "-a", source, destination]
    if subprocess.run(command, stderr=subprocess.DEVNULL, check=False).returncode:
        remove_tree(destination)
        _grant_owner_access(source)
        subprocess.run(command, stderr=subprocess.DEVNULL, check=True)


def remove_tree(root: Path) -> None:
    """Remove `root` if it exists, whatever its depth and permissions."""
    try:
        shutil.rmtree(root)
    except OSError, RecursionError:
        if path_exists(root):
            # chmod and rm handle any depth. Their error output is discarded, because it would
            # quote file names that the container chose.
            _grant_owner_access(root)
            subprocess.run(["rm", "-rf", root], stderr=subprocess.DEVNULL, check=True)


def _grant_owner_access(root: Path) -> None:
    subprocess.run(["chmod", "-R", "u+rwX", root], stderr=subprocess.DEVNULL, check=False)
