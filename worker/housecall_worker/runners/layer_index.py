"""Lists the files under chosen directories of an image, from the image's uncompressed layers.

Each layer's listing is stored beside the layer. Listing an image therefore reads only its new
layers, and never the content of a file.
"""

import hashlib
import json
import posixpath
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from housecall_core.files import write_atomically

# In a layer, the file `.wh.NAME` deletes NAME from the lower layers, and _OPAQUE_WHITEOUT deletes
# all of the lower layers' files in its directory.
_WHITEOUT_PREFIX = ".wh."
_OPAQUE_WHITEOUT = ".wh..wh..opq"


class ImageFile(NamedTuple):
    """A file of an image. A regular file's content is at `offset` in the tar file `tar_path`."""

    kind: Literal["directory", "regular", "other"]
    mode: int
    mtime: float
    size: int
    offset: int
    tar_path: Path

    def read_content(self) -> bytes:
        with self.tar_path.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.size)


def list_image_files(
    layer_paths: Sequence[Path], directories: Sequence[str]
) -> dict[str, ImageFile]:
    """Return the files in the root directory and under `directories`, by absolute path.

    `layer_paths` lists the lowest layer first.
    """
    files: dict[str, ImageFile] = {}
    for layer_path in layer_paths:
        added_files: dict[str, ImageFile] = {}
        deleted_paths, emptied_directories = set(), set()
        for path, file in _read_or_create_index(layer_path, directories).items():
            parent, name = posixpath.split(path)
            if name == _OPAQUE_WHITEOUT:
                emptied_directories.add(parent)
            elif name.startswith(_WHITEOUT_PREFIX):
                deleted_paths.add(posixpath.join(parent, name.removeprefix(_WHITEOUT_PREFIX)))
            else:
                added_files[path] = file
                if file.kind != "directory" and path in files and files[path].kind == "directory":
                    emptied_directories.add(path)
        if emptied_directories := emptied_directories | deleted_paths:
            files = {
                path: file
                for path, file in files.items()
                if path not in deleted_paths
                and emptied_directories.isdisjoint(iterate_ancestors(path))
            }
        files |= added_files
    return files


def iterate_ancestors(path: str) -> Iterator[str]:
    """Yield the parent of the absolute `path`, and so on up to the root directory."""
    while path != "/":
        path = path.rpartition("/")[0] or "/"
        yield path


def index_tar_file(tar_path: Path, *, root: str = "/") -> dict[str, ImageFile]:
    """Return the members of a tar file, by their absolute path when extracted into `root`."""
    files: dict[str, ImageFile] = {}
    if not tar_path.stat().st_size:
        return files

    def get_absolute_path(name: str) -> str:
        return posixpath.normpath(posixpath.join(root, name.lstrip("/")))

    with tarfile.open(tar_path, "r:") as archive:
        for member in archive:
            path = get_absolute_path(member.name)
            kind: Literal["directory", "regular", "other"] = "other"
            if member.isdir():
                kind = "directory"
            elif member.isreg() and not member.issparse():
                kind = "regular"
            files[path] = ImageFile(
                kind, member.mode, member.mtime, member.size, member.offset_data, tar_path
            )
            if member.islnk():
                files[path] = files.get(get_absolute_path(member.linkname), files[path])
            # A tar file need not have a member for each directory.
            for ancestor in iterate_ancestors(path):
                if ancestor in files:
                    break
                files[ancestor] = ImageFile("directory", 0o755, member.mtime, 0, 0, tar_path)
    files.pop("/", None)
    return files


def _read_or_create_index(layer_path: Path, directories: Sequence[str]) -> dict[str, ImageFile]:
    """Return the layer's members that can affect the root directory's entries or `directories`."""
    key = hashlib.sha256(json.dumps(sorted(directories)).encode()).hexdigest()[:32]
    index_path = layer_path.with_suffix(f".index-{key}")
    with suppress(FileNotFoundError):
        rows = json.loads(index_path.read_bytes())
        return {path: ImageFile._make([*fields, layer_path]) for path, fields in rows.items()}
    prefixes = tuple(f"{directory}/" for directory in directories)
    ancestors = {"/"}.union(*map(iterate_ancestors, directories))
    files = {
        path: file
        for path, file in index_tar_file(layer_path).items()
        if path.startswith(prefixes) or posixpath.dirname(path) in ancestors
    }
    rows = {path: file[:-1] for path, file in files.items()}
    write_atomically(index_path, json.dumps(rows).encode())
    return files
