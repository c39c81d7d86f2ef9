"""Advisory file locks between processes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any


def lock_open_file(file: IO[Any], *, shared: bool = False, blocking: bool = True) -> bool:
    """Lock `file` until it is closed, and return whether the lock was acquired."""
    import fcntl  # Windows lacks this module, and must be able to import code that never locks.

    operation = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    try:
        fcntl.flock(file, operation if blocking else operation | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def acquire_file_lock(path: Path, *, shared: bool = False, blocking: bool = True) -> Iterator[bool]:
    """Lock `path`, creating the file if necessary, and yield whether the lock was acquired.

    The lock is released when the block exits or the process ends.
    """
    with path.open("a") as file:
        yield lock_open_file(file, shared=shared, blocking=blocking)
