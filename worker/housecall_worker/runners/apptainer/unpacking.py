"""Unpacks layers, and merges them into an image's root file system, without any privilege.

Apptainer's own conversion unpacks every layer again for each image. Here each layer is unpacked
once, and an image's root file system is a tree of hard links to the files of its layers.

An image is untrusted, and can contain a symbolic link to any path on the host. No function here
lets the kernel follow an image's symbolic link.
"""

import errno
import os
import posixpath
import shutil
import stat
import tarfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from housecall_core.contract import MOUNT_POINTS
from housecall_core.errors import InputError
from housecall_core.units import BYTES_PER_MB
from housecall_worker.filesystem import remove_tree
from housecall_worker.runners.sandbox import get_sandbox_user

# A layer deletes NAME from the layers below it with a file named .wh.NAME. The opaque marker
# deletes every entry that the lower layers have in the marker's directory.
_WHITEOUT_PREFIX = ".wh."
_OPAQUE_MARKER = ".wh..wh..opq"
_MAX_LINK_COUNT = 40  # As in Linux.
# The errors that an image's own paths can cause. Any other error is a fault of the host.
_PATH_ERROR_NUMBERS = (
    errno.EEXIST,
    errno.EISDIR,
    errno.ELOOP,
    errno.EMLINK,
    errno.ENAMETOOLONG,
    errno.ENOENT,
    errno.ENOTDIR,
)
# Apptainer reads these paths, or mounts on them, before it enters the container. A symbolic link
# at /etc/passwd, for example, would make Apptainer copy a file of the host into the container.
_ENGINE_DIRECTORIES = (
    "dev",
    "proc",
    "sys",
    ".singularity.d",
    ".singularity.d/env",
    ".singularity.d/libs",
)
_ENGINE_FILES = ("group", "hostname", "hosts", "passwd", "resolv.conf")  # In /etc.


def resolve_in_root(root: Path, path: str) -> Path:
    """Return the host's path for `path`, following symbolic links as if `root` were "/"."""
    resolved_path, link_count = root, 0
    pending_names = path.split("/")[::-1]
    while pending_names:
        name = pending_names.pop()
        if name == "..":
            resolved_path = resolved_path.parent if resolved_path != root else root
        elif name and stat.S_ISLNK(_get_mode(resolved_path / name)):
            link_count += 1
            if link_count > _MAX_LINK_COUNT:
                raise InputError(f"The image has a loop of symbolic links at {path}.")
            target = os.readlink(resolved_path / name)  # noqa: PTH115
            pending_names += target.split("/")[::-1]
            resolved_path = root if target.startswith("/") else resolved_path
        else:
            resolved_path /= name
    return resolved_path


def unpack_layer(layer_path: Path, directory: Path) -> None:
    """Extract the tar file `layer_path` into the new `directory`. Whiteouts remain as files.

    The sandbox's user owns every file. Devices, pipes and set-user-ID bits are omitted.
    """
    _create_directory(directory)
    if not layer_path.stat().st_size:
        return
    resolved_parents: dict[str, Path] = {}
    with _report_path_errors(), tarfile.open(layer_path, "r:") as archive:
        for member in archive:
            parent_name, name = posixpath.split(posixpath.normpath(f"/{member.name}"))
            if not name:
                continue
            if parent_name not in resolved_parents:
                resolved_parents[parent_name] = ensure_directory(directory, parent_name)
            path = resolved_parents[parent_name] / name
            if mode := _get_mode(path):
                if member.isdir() and stat.S_ISDIR(mode):
                    continue
                _remove_entry(path)
                resolved_parents.clear()  # A resolved path may have led through `path`.
            _extract_member(archive, member, path, root=directory)


def merge_layers(layer_directories: Iterable[Path], root: Path, *, working_directory: str) -> None:
    """Create the root file system `root` from unpacked layers, the lowest layer first."""
    _create_directory(root)
    with _report_path_errors():
        for layer_directory in layer_directories:
            pending_directories = [(layer_directory, root)]
            while pending_directories:
                pending_directories += _merge_directory(*pending_directories.pop())
        _prepare_engine_paths(root)
        ensure_directory(root, "/tmp")
        ensure_directory(root, working_directory)


@contextmanager
def _report_path_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, OverflowError, tarfile.TarError) as error:
        # The causes are a NUL in a name, an impossible timestamp, and a truncated file.
        raise InputError(f"The image cannot be unpacked: {error}.") from None
    except OSError as error:
        if error.errno not in _PATH_ERROR_NUMBERS:
            raise
        name = PurePosixPath(error.filename or "").name[:100]
        raise InputError(f"The image cannot be unpacked: {error.strerror}: {name!r}.") from None


def _extract_member(
    archive: tarfile.TarFile, member: tarfile.TarInfo, path: Path, *, root: Path
) -> None:
    if member.isdir():
        _create_directory(path)
    elif member.issym():
        path.symlink_to(member.linkname)
    elif member.islnk():
        parent_name, name = posixpath.split(posixpath.normpath(f"/{member.linkname}"))
        target = resolve_in_root(root, parent_name) / name
        if stat.S_ISDIR(_get_mode(target)):  # `os.link` would give EPERM, like a fault of the host.
            raise IsADirectoryError(errno.EISDIR, "A hard link's target is a directory", path)
        os.link(target, path, follow_symlinks=False)
    elif member.isreg() and (content := archive.extractfile(member)):
        with path.open("xb") as file:
            shutil.copyfileobj(content, file, BYTES_PER_MB)
        _assign_to_sandbox_user(path, mode=member.mode & 0o777 | 0o600)
        # Python discards a .pyc file if the time of its source file has changed.
        os.utime(path, (member.mtime, member.mtime))
    elif path.name.startswith(_WHITEOUT_PREFIX):
        path.touch(exist_ok=False)


def _merge_directory(source: Path, destination: Path) -> list[tuple[Path, Path]]:
    """Apply the entries of `source` to `destination`, and return the subdirectories to merge."""
    with os.scandir(source) as iterator:
        is_directory_by_name = {
            entry.name: entry.is_dir(follow_symlinks=False) for entry in iterator
        }
    existing_names = {path.name for path in destination.iterdir()}
    subdirectories = []
    for name in existing_names.copy():
        is_replaced = name in is_directory_by_name and not (
            is_directory_by_name[name] and stat.S_ISDIR(_get_mode(destination / name))
        )
        if is_replaced or {_OPAQUE_MARKER, _WHITEOUT_PREFIX + name} & is_directory_by_name.keys():
            _remove_entry(destination / name)
            existing_names.remove(name)
    for name, is_directory in is_directory_by_name.items():
        if name.startswith(_WHITEOUT_PREFIX):
            continue
        if not is_directory:
            os.link(f"{source}/{name}", f"{destination}/{name}", follow_symlinks=False)
            continue
        if name not in existing_names:
            _create_directory(destination / name)
        subdirectories.append((source / name, destination / name))
    return subdirectories


def _prepare_engine_paths(root: Path) -> None:
    """Replace whatever the image has at the paths that Apptainer uses."""
    for name in _ENGINE_DIRECTORIES:
        _remove_entry(root / name)
        _create_directory(root / name)
    # A stage has only some of the mounts, so an image may keep a directory at a mount point.
    for mount_point in (*MOUNT_POINTS, "/gpu"):
        if not stat.S_ISDIR(_get_mode(path := root / mount_point.lstrip("/"))):
            _remove_entry(path)
    if stat.S_ISLNK(_get_mode(root / "etc")):
        raise InputError("The image's /etc is a symbolic link, but must be a directory.")
    configuration_directory = ensure_directory(root, "/etc")
    for name in _ENGINE_FILES:
        if not stat.S_ISREG(_get_mode(path := configuration_directory / name)):
            _remove_entry(path)
            path.touch(exist_ok=False)
            _assign_to_sandbox_user(path, mode=0o644)


def ensure_directory(root: Path, path: str) -> Path:
    """Create the image's directory `path` and its parents if absent, and return the host's path."""
    directory = root
    for name in resolve_in_root(root, path).relative_to(root).parts:
        directory /= name
        if not stat.S_ISDIR(_get_mode(directory)):
            _create_directory(directory)
    return directory


def _create_directory(path: Path) -> None:
    path.mkdir()
    _assign_to_sandbox_user(path, mode=0o755)


def _assign_to_sandbox_user(path: Path, *, mode: int) -> None:
    if not os.getuid():
        os.chown(path, *get_sandbox_user())
    path.chmod(mode)


def _get_mode(path: Path) -> int:
    """Return the mode of `path` itself, or 0 if `path` does not exist."""
    with suppress(FileNotFoundError, NotADirectoryError):
        return path.lstat().st_mode
    return 0


def _remove_entry(path: Path) -> None:
    if stat.S_ISDIR(_get_mode(path)):
        remove_tree(path)
    else:
        path.unlink(missing_ok=True)
