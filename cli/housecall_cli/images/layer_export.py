"""Exports chosen layers of a local image, in time proportional to the size of those layers.

A diff ID is the digest of a layer's uncompressed content.
"""

import json
import subprocess
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from housecall_cli import docker_cli
from housecall_cli.images.layer_receiver import LayerReceiver
from housecall_core import oci
from housecall_core.errors import InputError
from housecall_core.units import BYTES_PER_MB

# A push compresses with gzip, so `docker save` is faster for a layer that is a large part of the
# image. A push is abandoned when a blob exceeds both _SMALL_BLOB_BYTES and the image's size divided
# by _PUSHED_SIZE_DIVISOR.
_PUSHED_SIZE_DIVISOR = 8
_SMALL_BLOB_BYTES = 16 * BYTES_PER_MB
# An engine in a virtual machine or on another host cannot reach this machine's loopback address.
_CONNECT_TIMEOUT_SECONDS = 5


@dataclass(frozen=True)
class PlatformImage:
    """The variant of a local image for one platform."""

    id: str
    metadata: dict[str, Any]  # The variant's output of `docker image inspect`.
    platform_flags: list[str]  # The options with which `docker` commands select the variant.

    @property
    def diff_ids(self) -> list[str]:
        return list(self.metadata["RootFS"].get("Layers") or [])

    def build_config(self) -> bytes:
        """Return the image's OCI configuration, without the history of its build."""
        keys = ("Architecture", "Variant", "Os", "Created", "Config")
        config = {key.lower(): value for key in keys if (value := self.metadata.get(key))}
        config["rootfs"] = {"type": "layers", "diff_ids": self.diff_ids}
        return json.dumps(config, sort_keys=True).encode()


@dataclass(frozen=True)
class ExportedLayer:
    size_bytes: int
    read_chunks: Callable[[], Iterator[bytes]]  # The content may be compressed.


def select_platform(image_metadata: dict[str, Any], platform: str) -> PlatformImage:
    """Return the image's variant for `platform`. Raise InputError if the image has none."""
    image_id = image_metadata["Id"]
    if (default_platform := _get_platform(image_metadata)) == platform:
        return PlatformImage(image_id, image_metadata, [])
    # By default, Docker describes a multi-platform image by the variant for the host's platform.
    flags = [f"--platform={platform}"]
    with suppress(InputError):
        metadata = docker_cli.inspect_local_image(image_id, *flags)
        if _get_platform(metadata) == platform:
            return PlatformImage(image_id, metadata, flags)
    raise oci.build_platform_mismatch_error(
        actual_platform=default_platform, expected_platform=platform
    )


def _get_platform(image_metadata: dict[str, Any]) -> str:
    return f"{image_metadata['Os']}/{image_metadata['Architecture']}"


@contextmanager
def export_layers(
    image: PlatformImage, *, uploaded_layers: Mapping[str, oci.ContentDescriptor]
) -> Iterator[dict[str, ExportedLayer]]:
    """Yield the image's layers that are not in `uploaded_layers`. Both are keyed by diff ID."""
    diff_ids = [diff_id for diff_id in image.diff_ids if diff_id not in uploaded_layers]
    if not diff_ids:
        yield {}
        return
    # A push needs a temporary tag. Removing that tag would delete an image that has no other tag.
    if uploaded_layers and image.metadata.get("RepoTags"):
        with _receive_pushed_layers(image, diff_ids, uploaded_layers) as paths:
            if paths.keys() == set(diff_ids):
                yield {
                    diff_id: ExportedLayer(path.stat().st_size, partial(_read_file_chunks, path))
                    for diff_id, path in paths.items()
                }
                return
    with docker_cli.open_image_archive(image.id, *image.platform_flags) as archive:
        member_names = dict(archive.layers)
        if not member_names.keys() >= set(diff_ids):
            raise InputError(
                f"`docker save` omitted layers of {image.id}. Build or pull the image again."
            )
        yield {
            diff_id: ExportedLayer(
                archive.get_member_size(member_names[diff_id]),
                partial(archive.read_member, member_names[diff_id]),
            )
            for diff_id in diff_ids
        }


@contextmanager
def _receive_pushed_layers(
    image: PlatformImage,
    diff_ids: Collection[str],
    uploaded_layers: Mapping[str, oci.ContentDescriptor],
) -> Iterator[dict[str, Path]]:
    """Yield the file of each layer in `diff_ids` that a push to loopback delivers."""
    max_blob_bytes = max(image.metadata["Size"] // _PUSHED_SIZE_DIVISOR, _SMALL_BLOB_BYTES)
    with ExitStack() as stack:
        with LayerReceiver(
            Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="housecall-"))),
            diff_ids,
            present_blob_sizes={layer.digest: layer.size for layer in uploaded_layers.values()},
            max_blob_bytes=max_blob_bytes,
        ) as receiver:
            docker_cli.run_docker("tag", image.id, receiver.image_name)
            try:
                _push_until_done(image, receiver)
            finally:
                # The tag is removed while the caller uploads the layers.
                stack.enter_context(_start_docker("rmi", "--no-prune", receiver.image_name))
        yield receiver.layer_paths


def _start_docker(*arguments: str) -> subprocess.Popen[bytes]:
    command = ["docker", *arguments]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def _push_until_done(image: PlatformImage, receiver: LayerReceiver) -> None:
    with _start_docker("push", *image.platform_flags, receiver.image_name) as process:

        def wait_for_exit() -> None:
            process.wait()
            receiver.done_event.set()

        threading.Thread(target=wait_for_exit).start()
        try:
            while not receiver.done_event.wait(_CONNECT_TIMEOUT_SECONDS):
                if not receiver.connected_event.is_set():
                    break
        finally:
            process.kill()


def _read_file_chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(partial(file.read, BYTES_PER_MB), b"")
