"""Loads a pushed image into the engine. The worker itself creates the image's archive and tag."""

import hashlib
import json
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from docker import APIClient
from docker.errors import APIError, ImageNotFound

from housecall_core import oci
from housecall_core.errors import InputError
from housecall_core.files import path_exists
from housecall_core.identifiers import get_digest_hex
from housecall_core.units import BYTES_PER_MB
from housecall_worker.errors import PlatformError
from housecall_worker.run_log import LogSink, format_log_line
from housecall_worker.runners.base import PushedImage
from housecall_worker.runners.image_cache import ImageCache
from housecall_worker.runners.layers import fetch_image_documents, fetch_layers

SUBMISSION_REPOSITORY = "housecall-entry"

# All other keys of the image's configuration are dropped. `Volumes` must be dropped, because a
# volume is a writable host directory that the disk limit does not cover. The runner has no use for
# the remaining keys.
_ALLOWED_CONFIG_KEYS = ("Env", "Labels", "User", "WorkingDir")

# Docker's containerd image store reports a failure to unpack as an ordinary line of output.
_UNPACK_ERROR_PREFIX = "Error unpacking image"
_DISK_FULL_ERRORS = ("no space left on device", "disk quota exceeded")
_DISK_FAILURE_ERRORS = ("input/output error", "read-only file system")


def get_image_tag(digest: str) -> str:
    return f"{SUBMISSION_REPOSITORY}:{get_digest_hex(digest)}"


def load_image(
    api: APIClient,
    image: PushedImage,
    *,
    platform: str,
    cache: ImageCache,
    max_bytes: int,
    log_sink: LogSink,
    layer_copy_count: int = 1,
) -> str:
    """Fetch, verify and load `image` unless the engine already has it, and return its image ID.

    `layer_copy_count` is the number of copies that the engine keeps of each layer. Raise InputError
    if the image is invalid, or its uncompressed size is over `max_bytes`.
    """
    tag = get_image_tag(image.digest)
    with suppress(ImageNotFound):
        image_info = api.inspect_image(tag)
        if not cache.has_image(image.digest):
            cache.add_image(image.digest, {image_info["Id"]: image_info["Size"]})
        return str(image_info["Id"])
    manifest, config = fetch_image_documents(image, platform=platform)
    log_sink(format_log_line("Fetching the image."))
    with cache.pin_layers():
        # Every layer is verified, even if the engine has it. Otherwise an image could name the diff
        # ID of another team's layer, and run with that team's files.
        layers = fetch_layers(
            image, manifest, config, cache_directory=cache.directory, max_bytes=max_bytes
        )
        omitted_count = _count_loaded_layers(api, cache, config.rootfs.diff_ids)
        cache.add_image(
            image.digest, {path.stem: path.stat().st_size * layer_copy_count for path in layers}
        )
        error = _load_archive(api, tag, stream_image_archive(tag, config, layers, omitted_count))
        if error and omitted_count:
            # The omitted layers may have been removed from the engine since they were counted.
            error = _load_archive(api, tag, stream_image_archive(tag, config, layers))
        if error:
            raise InputError(f"Docker could not load the image: {error}")
    return str(api.inspect_image(tag)["Id"])


def find_cached_layers(cache: ImageCache, diff_ids: Sequence[str]) -> list[Path]:
    """Return the cached file of each layer in `diff_ids`, or [] if any layer is not cached."""
    paths = [cache.directory / f"{get_digest_hex(diff_id)}.tar" for diff_id in diff_ids]
    return paths if all(map(path_exists, paths)) else []


def _count_loaded_layers(api: APIClient, cache: ImageCache, diff_ids: list[str]) -> int:
    """Return how many of the lowest layers in `diff_ids` the engine has, in the same order."""
    hex_ids = list(map(get_digest_hex, diff_ids))
    # The cache does not record the order of layers, so it gives only an upper bound for each image.
    upper_bounds = {
        digest: len(list(takewhile(image_layers.__contains__, hex_ids)))
        for digest, image_layers in cache.list_image_layers().items()
    }
    loaded_count = 0
    for digest, upper_bound in sorted(upper_bounds.items(), key=lambda item: -item[1]):
        if upper_bound <= loaded_count:
            break
        with suppress(ImageNotFound):
            loaded_ids = api.inspect_image(get_image_tag(digest))["RootFS"].get("Layers") or []
            pairs = zip(diff_ids, loaded_ids, strict=False)
            equal_pairs = takewhile(lambda pair: pair[0] == pair[1], pairs)
            loaded_count = max(loaded_count, len(list(equal_pairs)))
    return loaded_count


def _load_archive(api: APIClient, tag: str, archive: Iterator[bytes]) -> str | None:
    """Load `archive`, and return the engine's error message, or None if there is no error.

    Raise PlatformError if the error comes from the engine's disk.
    """
    messages = [
        event.get("error") or event["stream"]
        for event in api.load_image(archive, quiet=True) or []
        if "error" in event or event.get("stream", "").startswith(_UNPACK_ERROR_PREFIX)
    ]
    if not messages:
        return None
    # An image that could not be unpacked keeps its tag, and would later appear to be loaded.
    with suppress(APIError):
        api.remove_image(tag)
    message = str(messages[0]).strip()
    if any(text in message for text in _DISK_FULL_ERRORS):
        raise PlatformError("The Docker engine's disk is full.")
    if any(text in message for text in _DISK_FAILURE_ERRORS):
        raise PlatformError("The Docker engine cannot write to its disk.")
    return message


def stream_image_archive(
    tag: str, config: oci.ImageConfig, layers: list[Path], omitted_count: int = 0
) -> Iterator[bytes]:
    """Yield an archive in the format of `docker save`, with only the allowed config keys.

    The content of the lowest `omitted_count` layers is left out, so the engine must have them.
    Docker's classic image store reads manifest.json, and its containerd image store index.json.
    """
    documents: dict[str, bytes] = {}

    def add_blob(document: object, media_type: str) -> dict[str, object]:
        content = json.dumps(document).encode()
        hex_digest = hashlib.sha256(content).hexdigest()
        documents[_get_blob_name(hex_digest)] = content
        return _build_descriptor(media_type, hex_digest, len(content))

    container_config = config.config or {}
    filtered_config = {
        "os": config.os,
        "architecture": config.architecture,
        "config": {
            key: container_config[key] for key in _ALLOWED_CONFIG_KEYS if key in container_config
        },
        "rootfs": {"type": "layers", "diff_ids": config.rootfs.diff_ids},
    }
    config_descriptor = add_blob(filtered_config, oci.CONFIG_MEDIA_TYPE)
    manifest = {
        "schemaVersion": 2,
        "mediaType": oci.MANIFEST_MEDIA_TYPE,
        "config": config_descriptor,
        "layers": [
            _build_descriptor(oci.LAYER_MEDIA_TYPE, path.stem, path.stat().st_size)
            for path in layers
        ],
    }
    manifest_descriptor = add_blob(manifest, oci.MANIFEST_MEDIA_TYPE) | {
        "annotations": {"io.containerd.image.name": f"docker.io/library/{tag}"}
    }
    classic_manifest = {
        "Config": _get_blob_name(get_digest_hex(str(config_descriptor["digest"]))),
        "RepoTags": [tag],
        "Layers": [_get_blob_name(path.stem) for path in layers],
    }
    for name, document in (
        ("manifest.json", [classic_manifest]),
        ("index.json", {"schemaVersion": 2, "manifests": [manifest_descriptor]}),
        ("oci-layout", {"imageLayoutVersion": "1.0.0"}),
    ):
        documents[name] = json.dumps(document).encode()
    for name, content in documents.items():
        yield from _stream_tar_member(name, len(content), iter([content]))
    for path in dict.fromkeys(layers[omitted_count:]):
        name = _get_blob_name(path.stem)
        yield from _stream_tar_member(name, path.stat().st_size, _read_chunks(path))
    yield bytes(2 * tarfile.BLOCKSIZE)


def _get_blob_name(hex_digest: str) -> str:
    return f"blobs/sha256/{hex_digest}"


def _build_descriptor(media_type: str, hex_digest: str, size: int) -> dict[str, object]:
    return {"mediaType": media_type, "digest": f"sha256:{hex_digest}", "size": size}


def _stream_tar_member(name: str, size: int, chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Yield the header, content and padding of one tar member.

    The tarfile module can only write to a file, and an image is too large for an extra copy on
    disk.
    """
    header = tarfile.TarInfo(name)
    header.size = size
    yield header.tobuf()
    yield from chunks
    if padding := -size % tarfile.BLOCKSIZE:
        yield bytes(padding)


def _read_chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(BYTES_PER_MB):
            yield chunk
