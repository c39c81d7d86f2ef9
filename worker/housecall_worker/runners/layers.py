"""Fetches an image's blobs, and verifies their digests, sizes and formats."""

import gzip
import hashlib
import tarfile
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from compression import zstd
from pathlib import Path
from typing import IO, cast

from housecall_core import oci
from housecall_core.errors import InputError
from housecall_core.files import path_exists
from housecall_core.identifiers import get_digest_hex
from housecall_core.units import BYTES_PER_MB
from housecall_worker.errors import PlatformError
from housecall_worker.filesystem import is_disk_nearly_full
from housecall_worker.runners.base import PushedImage

BlobFetcher = Callable[[str], Iterable[bytes]]

_MAX_LAYER_FILE_COUNT = 1_000_000
_CHUNK_BYTES = BYTES_PER_MB


def _download_blob(
    fetch_blob: BlobFetcher, digest: str, file: IO[bytes], *, max_bytes: int
) -> None:
    hasher = hashlib.sha256()
    for chunk in fetch_blob(digest):
        hasher.update(chunk)
        file.write(chunk)
        if file.tell() > max_bytes:
            raise InputError(f"The blob {digest} is over {max_bytes:,} bytes.")
    if hasher.hexdigest() != get_digest_hex(digest):
        raise PlatformError(
            f"Blob digest mismatch: expected {digest}, got sha256:{hasher.hexdigest()}."
        )
    file.seek(0)


def iterate_with_disk_check(chunks: Iterable[bytes], directory: Path) -> Iterator[bytes]:
    """Yield `chunks`, but raise PlatformError once the disk of `directory` is nearly full."""
    for chunk in chunks:
        if is_disk_nearly_full(directory):
            raise PlatformError("The site store's disk is too full for this image.")
        yield chunk


def fetch_document(fetch_blob: BlobFetcher, digest: str) -> bytes:
    """Return the verified content of a manifest or an image configuration."""
    with tempfile.SpooledTemporaryFile() as file:
        _download_blob(fetch_blob, digest, file, max_bytes=oci.MAX_DOCUMENT_BYTES)
        return file.read()


def fetch_image_documents(
    image: PushedImage, *, platform: str
) -> tuple[oci.ImageManifest, oci.ImageConfig]:
    """Return the verified manifest and configuration of `image`, which must be for `platform`."""
    manifest = oci.parse_oci_document(
        oci.ImageManifest, fetch_document(image.fetch_blob, image.digest)
    )
    config = oci.parse_oci_document(
        oci.ImageConfig, fetch_document(image.fetch_blob, manifest.config.digest)
    )
    if str(config) != platform:
        raise oci.build_platform_mismatch_error(
            actual_platform=str(config), expected_platform=platform
        )
    if len(manifest.layers) != len(config.rootfs.diff_ids):
        raise InputError(
            f"The image's manifest lists {len(manifest.layers)} layers, but its configuration "
            f"lists {len(config.rootfs.diff_ids)}."
        )
    return manifest, config


def fetch_layers(
    image: PushedImage,
    manifest: oci.ImageManifest,
    config: oci.ImageConfig,
    *,
    cache_directory: Path,
    max_bytes: int,
) -> list[Path]:
    """Return the path of each uncompressed layer. Their total size is at most `max_bytes`."""
    layers = []
    remaining_bytes = max_bytes
    for layer, diff_id in zip(manifest.layers, config.rootfs.diff_ids, strict=True):
        path = fetch_layer(
            image.fetch_blob,
            layer.digest,
            diff_id,
            cache_directory=cache_directory,
            max_bytes=remaining_bytes,
        )
        remaining_bytes -= path.stat().st_size
        if remaining_bytes < 0:
            raise InputError("The image unpacks to more than this site allows.")
        layers.append(path)
    return layers


def fetch_layer(
    fetch_blob: BlobFetcher, digest: str, diff_id: str, *, cache_directory: Path, max_bytes: int
) -> Path:
    """Return the path of the verified, uncompressed layer, fetching it unless it is cached.

    A diff ID is the digest of the uncompressed layer, and an engine skips loading a layer whose
    diff ID it already has. This function therefore verifies that the blob with `digest`
    decompresses to content with `diff_id`. Otherwise an image could claim the diff ID of another
    team's layer, and run with that team's files.
    """
    path = cache_directory / f"{get_digest_hex(diff_id)}.tar"
    verified_marker = path.with_suffix(f".from-{get_digest_hex(digest)}")
    if path_exists(verified_marker) and path_exists(path):
        path.touch()  # The cache evicts by mtime.
        return path
    with (
        tempfile.TemporaryFile(dir=cache_directory) as compressed_file,
        tempfile.TemporaryDirectory(dir=cache_directory) as temporary_directory,
    ):
        _download_blob(
            lambda blob_digest: iterate_with_disk_check(fetch_blob(blob_digest), cache_directory),
            digest,
            compressed_file,
            max_bytes=max_bytes,
        )
        uncompressed_path = Path(temporary_directory) / "layer.tar"
        try:
            actual_hash = _decompress_layer(compressed_file, uncompressed_path, max_bytes=max_bytes)
            _check_members(uncompressed_path)
        except tarfile.TarError, gzip.BadGzipFile, zlib.error, zstd.ZstdError, EOFError:
            raise InputError(f"The layer {digest} is not a plain, gzip or zstd tar file.") from None
        if actual_hash != get_digest_hex(diff_id):
            raise InputError(
                f"Diff ID mismatch for the layer {digest}: the image's configuration has "
                f"{diff_id}, but the content has sha256:{actual_hash}."
            )
        uncompressed_path.replace(path)
    verified_marker.touch()
    return path


def _decompress_layer(compressed_file: IO[bytes], path: Path, *, max_bytes: int) -> str:
    """Write the uncompressed layer to `path`, and return its SHA-256 in hexadecimal."""
    compression = oci.detect_layer_compression(compressed_file.read(4))
    compressed_file.seek(0)
    if compression == "gzip":
        compressed_file = cast(IO[bytes], gzip.GzipFile(fileobj=compressed_file, mode="rb"))
    elif compression == "zstd":
        compressed_file = cast(IO[bytes], zstd.ZstdFile(compressed_file))
    hasher = hashlib.sha256()
    with path.open("wb") as file:
        for chunk in iterate_with_disk_check(
            iter(lambda: compressed_file.read(_CHUNK_BYTES), b""), path.parent
        ):
            hasher.update(chunk)
            file.write(chunk)
            if file.tell() > max_bytes:
                raise InputError("The image unpacks to more than this site allows.")
    return hasher.hexdigest()


class _BoundedTarInfo(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        # tarfile reads a long name or an extended header entirely into memory, so reject a huge one
        # before it is read.
        if not self.isreg() and self.size > _CHUNK_BYTES:
            raise tarfile.ReadError
        return cast(tarfile.TarInfo, super()._proc_member(archive))  # type: ignore[misc]


def _check_members(path: Path) -> None:
    """Reject a layer with sparse files or too many files.

    Sparse files and empty files use more disk space when extracted than they do in a tar file.
    """
    remaining_bytes = path.stat().st_size
    if not remaining_bytes:
        return
    with tarfile.open(path, "r:", tarinfo=_BoundedTarInfo) as archive:
        for member_index, member in enumerate(archive):
            remaining_bytes -= member.size
            # An extended header can state a negative size, which would offset a sparse file's size.
            if member.size < 0 or remaining_bytes < 0 or member_index >= _MAX_LAYER_FILE_COUNT:
                raise InputError(
                    f"A layer has sparse files, or over {_MAX_LAYER_FILE_COUNT:,} files."
                )
