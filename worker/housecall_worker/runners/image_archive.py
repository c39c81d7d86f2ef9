"""Reads an image from a file in the format of `docker save`, or in the OCI archive format."""

import hashlib
import io
import json
import tarfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, cast

from housecall_core import oci
from housecall_core.errors import InputError
from housecall_core.identifiers import get_digest_hex
from housecall_core.units import BYTES_PER_MB
from housecall_worker.runners.base import PushedImage

_MAX_INDEX_DEPTH = 4


@contextmanager
def open_image_archive(path: Path, *, platform: str) -> Iterator[PushedImage]:
    """Yield the archive's image, which the runner verifies as it does a team's image.

    If the archive has images for several platforms, the image for `platform` is selected.
    """
    with ExitStack() as stack:
        try:
            archive = stack.enter_context(tarfile.open(path))
            if "manifest.json" in archive.getnames():
                image = _read_docker_archive(archive)
            else:
                image = _read_oci_archive(archive, platform)
        except OSError as error:
            raise InputError(f"Cannot read the image archive {path}: {error.strerror}") from None
        except tarfile.TarError, EOFError, LookupError, TypeError, ValueError:
            raise InputError(
                f"{path} is not an image archive. Create one with `docker save` or `podman save`."
            ) from None
        yield image


def _read_docker_archive(archive: tarfile.TarFile) -> PushedImage:
    """Return the image that manifest.json lists. That format has no OCI manifest of its own."""
    entries = json.loads(_read_document(archive, "manifest.json"))
    if len(entries) != 1:
        raise InputError(f"Expected 1 image in the archive, but found {len(entries)}.")
    config = _read_document(archive, entries[0]["Config"])
    diff_ids = oci.parse_oci_document(oci.ImageConfig, config).rootfs.diff_ids
    names_by_digest = {_compute_digest(config): entries[0]["Config"]}
    descriptors = []
    for name, diff_id in zip(entries[0]["Layers"], diff_ids, strict=True):
        layer = _open_member(archive, name)
        digest = diff_id  # An uncompressed layer's digest, which the runner will verify.
        if oci.detect_layer_compression(layer.read(4)):
            layer.seek(0)
            hasher = hashlib.file_digest(cast(io.BufferedReader, layer), "sha256")
            digest = f"sha256:{hasher.hexdigest()}"
        names_by_digest[digest] = name
        descriptors.append({"digest": digest, "size": archive.getmember(name).size})
    manifest = json.dumps(
        {"config": {"digest": _compute_digest(config), "size": len(config)}, "layers": descriptors}
    ).encode()
    manifest_digest = _compute_digest(manifest)
    return PushedImage(
        manifest_digest,
        lambda digest: (
            [manifest]
            if digest == manifest_digest
            else _read_chunks(archive, names_by_digest[digest])
        ),
    )


def _read_oci_archive(archive: tarfile.TarFile, platform: str) -> PushedImage:
    name = "index.json"
    for _ in range(_MAX_INDEX_DEPTH):
        index = oci.parse_oci_document(oci.ImageIndex, _read_document(archive, name))
        entries = [
            entry
            for entry in index.manifests
            if entry.platform is None or str(entry.platform) == platform
        ]
        if len(entries) != 1:
            raise InputError(
                f"Expected 1 image for {platform} in the archive, but found {len(entries)}."
            )
        if entries[0].media_type not in oci.INDEX_MEDIA_TYPES:
            return PushedImage(
                entries[0].digest, lambda digest: _read_chunks(archive, _get_blob_name(digest))
            )
        name = _get_blob_name(entries[0].digest)
    raise InputError(f"The archive's indexes are nested over {_MAX_INDEX_DEPTH} levels deep.")


def _get_blob_name(digest: str) -> str:
    return f"blobs/sha256/{get_digest_hex(digest)}"


def _compute_digest(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def _open_member(archive: tarfile.TarFile, name: str) -> IO[bytes]:
    if name not in archive.getnames() or not (file := archive.extractfile(name)):
        raise InputError(f"The image archive has no file {name}. Save the image again.")
    return file


def _read_document(archive: tarfile.TarFile, name: str) -> bytes:
    return _open_member(archive, name).read(oci.MAX_DOCUMENT_BYTES + 1)


def _read_chunks(archive: tarfile.TarFile, name: str) -> Iterator[bytes]:
    file = _open_member(archive, name)
    while chunk := file.read(BYTES_PER_MB):
        yield chunk
