"""Lets a supervisor that runs as root start Apptainer as the sandbox's unprivileged user.

That user cannot enter the site store. The container's directories are therefore mounted at paths
that the user can reach, in a mount namespace that other processes of the host cannot see.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from housecall_core.files import is_directory
from housecall_worker.runners.apptainer.node.protocol import ContainerRequest

_MOUNT_DIRECTORY = Path("/dev/shm")  # Exists on every host. Only this namespace loses its content.
_MS_BIND, _MS_REC, _MS_SLAVE = 0x1000, 0x4000, 0x80000  # From <sys/mount.h>.


@contextmanager
def become_sandbox_user(request: ContainerRequest) -> Iterator[ContainerRequest]:
    """Act as the user of `request` during the block, and yield the request for that user."""
    request = _expose_sources(request)
    # The saved IDs stay 0, so that root can be restored. A child process loses them at exec.
    os.setgroups([])
    os.setresgid(request.group_id, request.group_id, 0)
    os.setresuid(request.user_id, request.user_id, 0)
    try:
        yield request
    finally:
        os.setresuid(0, 0, 0)
        os.setresgid(0, 0, 0)


def _expose_sources(request: ContainerRequest) -> ContainerRequest:
    """Enter a new mount namespace, and return `request` with paths that its user can reach."""
    os.unshare(os.CLONE_NEWNS)
    _mount("none", Path("/"), flags=_MS_REC | _MS_SLAVE)
    sources = {request.root_directory, request.sandbox_directory}
    sources |= {mount.source for mount in request.mounts}
    # A source may itself be under _MOUNT_DIRECTORY, so all are opened before that is replaced.
    descriptors = {source: os.open(source, os.O_PATH) for source in sources}
    _mount("tmpfs", _MOUNT_DIRECTORY, flags=0, file_system="tmpfs")
    exposed_paths = {}
    for index, (source, descriptor) in enumerate(descriptors.items()):
        descriptor_path, target = Path(f"/proc/self/fd/{descriptor}"), _MOUNT_DIRECTORY / str(index)
        if is_directory(descriptor_path):
            target.mkdir()
        else:
            target.touch()
        _mount(str(descriptor_path), target, flags=_MS_BIND)
        os.close(descriptor)
        exposed_paths[source] = str(target)
    return replace(
        request,
        root_directory=exposed_paths[request.root_directory],
        sandbox_directory=exposed_paths[request.sandbox_directory],
        mounts=[replace(mount, source=exposed_paths[mount.source]) for mount in request.mounts],
    )


def _mount(source: str, target: Path, *, flags: int, file_system: str = "") -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.mount(source.encode(), bytes(target), file_system.encode(), flags, None):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(target))
