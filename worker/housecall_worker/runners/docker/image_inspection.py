"""Inspects an image's files without running it.

Real submissions assume that they run as root, and so they write into /app and their working
directory. The sandbox's user is not root, so the inspection builds an ownership archive: a tar copy
of those directories, with the sandbox's user as the owner. Extracting the archive into a container
gives that user the directories.
"""

import io
import posixpath
import tarfile
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from docker import APIClient
from docker.errors import APIError
from docker.utils import decode_json_header

from housecall_core.contract import MOUNT_POINTS, Stage, get_script_name
from housecall_core.units import BYTES_PER_MB
from housecall_worker.runners.docker.sandbox import KIND_LABEL, OWNER_LABEL
from housecall_worker.runners.layer_index import ImageFile, index_tar_file, list_image_files
from housecall_worker.runners.layers import iterate_with_disk_check
from housecall_worker.runners.line_endings import is_crlf_script
from housecall_worker.runners.sandbox import get_sandbox_user

# The working directory that replaces "/" if the engine cannot give "/" to the sandbox's user. It
# has a symbolic link to each entry of "/", so that relative paths refer to the same files.
ROOT_SUBSTITUTE = "/.workdir"

# The ownership archive is copied into every container, so it includes only small files. A file over
# _MAX_FILE_BYTES keeps its original owner, but the sandbox's user can still read, rename or delete
# it.
_MAX_FILE_BYTES = BYTES_PER_MB
_MAX_ARCHIVE_BYTES = 16 * BYTES_PER_MB
_MAX_MEMBER_COUNT = 5000
_SYSTEM_DIRECTORIES = ("/dev", "/etc", "/proc", "/sys")  # These contain mount points.
_UNUSUAL_MODE = 0o715
_TRAIN_SCRIPT_PATH = f"/app/{get_script_name(Stage.TRAIN)}"


@dataclass(frozen=True)
class ImageInspection:
    has_train_script: bool
    ownership_archive: bytes
    # If set, a container with the ownership archive must start here and not in the image's WORKDIR.
    working_directory: str | None
    crlf_scripts: list[str]  # The paths of the shell scripts that have Windows line ends.


def inspect_image(
    api: APIClient,
    image: str,
    *,
    working_directory: str,
    owner: str,
    temporary_directory: Path,
    layer_paths: Sequence[Path] = (),
) -> ImageInspection:
    """Inspect `image`. `layer_paths` has all of its uncompressed layers, or is empty.

    Without the layers, the engine must send /app and the working directory whole.
    """
    labels = {OWNER_LABEL: owner, KIND_LABEL: "survey"}
    container = api.create_container(
        image, entrypoint=["never-started"], network_disabled=True, labels=labels
    )["Id"]
    try:
        paths = {"/app", working_directory or "/"}
        resolved_paths = {_resolve_container_path(api, container, path) for path in paths}
        directories = _select_owned_directories(filter(None, resolved_paths))
        layer_files = list_image_files(layer_paths, directories)
        archive = _OwnershipArchive()
        for directory in directories:
            if directory in layer_files and layer_files[directory].kind == "directory":
                archive.add_tree(directory, layer_files)
                continue
            with tempfile.TemporaryDirectory(dir=temporary_directory) as download_directory:
                files = _download_files(api, container, directory, Path(download_directory))
                archive.add_tree(directory, files)
        needs_substitute = "/" in resolved_paths and not _can_change_root(api, container)
        if needs_substitute:
            with tempfile.TemporaryDirectory(dir=temporary_directory) as download_directory:
                archive.add_root_substitute(
                    layer_files or _download_files(api, container, "/", Path(download_directory))
                )
        elif "/" in resolved_paths:
            archive.add_directory("/")
        return ImageInspection(
            has_train_script=_stat_container_path(api, container, _TRAIN_SCRIPT_PATH) is not None,
            ownership_archive=archive.to_bytes(),
            working_directory=ROOT_SUBSTITUTE if needs_substitute else None,
            crlf_scripts=archive.crlf_scripts,
        )
    finally:
        api.remove_container(container, v=True, force=True)


def inspect_layers(layer_paths: Sequence[Path], *, working_directory: str) -> ImageInspection:
    """Inspect an image from its uncompressed layers, with no engine.

    If /app or the working directory is a symbolic link, its target keeps its owner.
    """
    working_directory = posixpath.normpath(f"/{working_directory.lstrip('/')}")
    directories = _select_owned_directories({"/app", working_directory})
    files = list_image_files(layer_paths, directories)
    archive = _OwnershipArchive()
    for directory in directories:
        archive.add_tree(directory, files)
    if working_directory == "/":
        archive.add_root_substitute(files)
    return ImageInspection(
        has_train_script=_TRAIN_SCRIPT_PATH in files,
        ownership_archive=archive.to_bytes(),
        working_directory=ROOT_SUBSTITUTE if working_directory == "/" else None,
        crlf_scripts=archive.crlf_scripts,
    )


def _select_owned_directories(paths: Iterable[str]) -> list[str]:
    """Return the `paths` other than "/" that are outside the mounts and outside each other."""
    directories: list[str] = []
    for path in sorted(paths):
        if path != "/" and not any(
            f"{path}/".startswith(f"{ancestor}/")
            for ancestor in (*MOUNT_POINTS, *_SYSTEM_DIRECTORIES, *directories)
        ):
            directories.append(path)
    return directories


def _stat_container_path(api: APIClient, container: str, path: str) -> dict[str, Any] | None:
    """Return the engine's description of `path`, or None if `path` does not exist."""
    # The SDK has no call for this request, which describes a path without sending its content.
    url = f"{api.base_url}/containers/{container}/archive"
    response = api.head(url, params={"path": path})
    if response.status_code >= 500:
        # The engine gives this status both for its own failure and for a path that cannot exist,
        # such as a path below a regular file. "/" always exists, so it tells the two apart.
        if not api.head(url, params={"path": "/"}).ok:
            raise APIError("The engine cannot read the image's files.")
        response = api.head(url, params={"path": path})
    if response.status_code == 404 or "X-Docker-Container-Path-Stat" not in response.headers:
        return None
    return dict(decode_json_header(response.headers["X-Docker-Container-Path-Stat"]))


def _resolve_container_path(api: APIClient, container: str, path: str) -> str | None:
    """Return the target of `path` after resolving links, or None if `path` does not exist."""
    if path == "/":
        return path
    path_stat = _stat_container_path(api, container, path)
    return str(path_stat.get("linkTarget") or posixpath.normpath(path)) if path_stat else None


def _can_change_root(api: APIClient, container: str) -> bool:
    """Return whether the engine applies a tar member named "/". Docker 29.10 ignores the member.

    The engine does not report a file's owner, so this function changes the mode and reads it back.
    """
    archive = _OwnershipArchive()
    archive.add_directory("/", mode=_UNUSUAL_MODE)
    api.put_archive(container, "/", archive.to_bytes())
    path_stat = _stat_container_path(api, container, "/")
    return bool(path_stat and path_stat["mode"] & 0o777 == _UNUSUAL_MODE)


def _download_files(
    api: APIClient, container: str, path: str, download_directory: Path
) -> dict[str, ImageFile]:
    """Copy `path` from the container into `download_directory`, and return its files by path."""
    tar_path = download_directory / "files.tar"
    with tar_path.open("wb") as file:
        chunks, _ = api.get_archive(container, path)
        file.writelines(iterate_with_disk_check(chunks, download_directory))
    return index_tar_file(tar_path, root=posixpath.dirname(path))


class _OwnershipArchive:
    """Builds a tar file in which the sandbox's user owns every member."""

    def __init__(self) -> None:
        self.crlf_scripts: list[str] = []
        self._buffer = io.BytesIO()
        self._archive = tarfile.TarFile(fileobj=self._buffer, mode="w")

    def to_bytes(self) -> bytes:
        self._archive.close()
        return self._buffer.getvalue()

    def add_directory(self, path: str, *, mode: int = 0o755, mtime: float = 0) -> None:
        self._archive.addfile(_build_member(path, tarfile.DIRTYPE, mode=mode, mtime=mtime))

    def add_tree(self, root: str, files: Mapping[str, ImageFile]) -> None:
        """Add the directories and the small regular files in `files` that are under `root`."""
        paths = [path for path in files if f"{path}/".startswith(f"{root}/")]
        added_directories = {posixpath.dirname(root)}
        # The shallowest files come first, so that deeply nested vendored packages cannot use up
        # the archive's limits before the submission's own files are added.
        for path in sorted(paths, key=lambda path: (path.count("/"), path))[:_MAX_MEMBER_COUNT]:
            if posixpath.dirname(path) not in added_directories:
                continue  # The parent is a symbolic link, which must not be followed.
            file = files[path]
            max_file_bytes = min(_MAX_FILE_BYTES, _MAX_ARCHIVE_BYTES - self._archive.offset)
            if file.kind == "directory":
                self.add_directory(path, mode=file.mode | 0o700, mtime=file.mtime)
                added_directories.add(path)
            elif file.kind == "regular" and file.size <= max_file_bytes:
                content = file.read_content()
                member = _build_member(
                    path, tarfile.REGTYPE, mode=file.mode | 0o600, mtime=file.mtime
                )
                member.size = len(content)
                self._archive.addfile(member, io.BytesIO(content))
                if is_crlf_script(path, content):
                    self.crlf_scripts.append(path)

    def add_root_substitute(self, image_paths: Iterable[str]) -> None:
        self.add_directory(ROOT_SUBSTITUTE)
        top_level_paths = {path for path in image_paths if path.count("/") == 1}
        linked_paths = top_level_paths.union(MOUNT_POINTS, _SYSTEM_DIRECTORIES) - {ROOT_SUBSTITUTE}
        for path in sorted(linked_paths)[:_MAX_MEMBER_COUNT]:
            member = _build_member(ROOT_SUBSTITUTE + path, tarfile.SYMTYPE, mode=0o777, mtime=0)
            member.linkname = f"..{path}"
            self._archive.addfile(member)


def _build_member(path: str, member_type: bytes, *, mode: int, mtime: float) -> tarfile.TarInfo:
    member = tarfile.TarInfo(path.lstrip("/") or "/")
    member.type, member.mode, member.mtime = member_type, mode & 0o777, mtime
    member.uid, member.gid = get_sandbox_user()
    return member
