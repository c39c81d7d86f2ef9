"""Pushes an image with the OCI distribution protocol.

Layers that are already on the server are skipped, and an interrupted upload is resumed. A diff ID
is the digest of a layer's uncompressed content.
"""

import hashlib
import os
import time
from collections.abc import Callable, Iterable, Iterator
from compression import zstd
from http import HTTPStatus
from itertools import chain

from housecall_cli import docker_cli
from housecall_cli.client.api import ApiClient
from housecall_cli.client.transport import RequestRejectedError
from housecall_cli.images.layer_export import ExportedLayer, PlatformImage, export_layers
from housecall_cli.output.console import open_progress_bar, print_stderr
from housecall_core import oci
from housecall_core.errors import TransientError

# The server locks an upload for 120 s after the last byte from a broken connection.
_RETRY_TIMEOUT_SECONDS = 150
_RETRY_INTERVAL_SECONDS = 2
# In order: the upload timed out, another request finished it, or another request is writing it.
_RETRYABLE_STATUS_CODES = (
    HTTPStatus.REQUEST_TIMEOUT,
    HTTPStatus.NOT_FOUND,
    HTTPStatus.RANGE_NOT_SATISFIABLE,
)


def push_image(client: ApiClient, image: PlatformImage, *, repository: str) -> str:
    """Upload a local image to `repository`, and return the digest of its manifest."""
    print_stderr("Reading the image.")
    descriptors = client.search_layers(image.diff_ids)
    with export_layers(image, uploaded_layers=descriptors) as layers:
        total_bytes = sum(layer.size_bytes for layer in layers.values())
        print_stderr(
            f"Sending {len(layers)} of {len(set(image.diff_ids))} layers "
            f"({total_bytes / 1e6:,.1f} MB)."
        )
        for layer_number, (diff_id, layer) in enumerate(layers.items(), start=1):
            with open_progress_bar(f"Layer {layer_number}", layer.size_bytes) as set_progress:
                descriptors[diff_id] = upload_layer(
                    client, repository, diff_id, layer, set_progress=set_progress
                )
    config = image.build_config()
    config_digest = docker_cli.compute_descriptor([config], oci.CONFIG_MEDIA_TYPE).digest
    upload_path, _ = client.start_blob_upload(repository)
    client.finish_blob_upload(upload_path, config_digest, content=config)
    manifest = docker_cli.build_image_manifest(
        config, [descriptors[diff_id] for diff_id in image.diff_ids]
    )
    digest = docker_cli.compute_descriptor([manifest], oci.MANIFEST_MEDIA_TYPE).digest
    client.upload_manifest(repository, digest, manifest)
    return digest


def upload_layer(
    client: ApiClient,
    repository: str,
    diff_id: str,
    layer: ExportedLayer,
    *,
    set_progress: Callable[[int], None],
) -> oci.ContentDescriptor:
    """Upload the part of `layer` that the server lacks, and return the layer's descriptor.

    A failed upload is retried until it has made no progress for _RETRY_TIMEOUT_SECONDS.
    """
    max_offset = 0
    deadline: float | None = None
    is_retry = False
    while True:
        offset, started_at = 0, time.monotonic()
        try:
            if is_retry and (descriptor := client.search_layers([diff_id]).get(diff_id)):
                return descriptor
            upload_path, offset = client.start_blob_upload(repository, diff_id=diff_id)
            if offset > max_offset:
                print_stderr(f"Resuming an upload after {offset / 1e6:,.1f} MB.")
                max_offset, deadline = offset, None
            return _send_layer(client, upload_path, offset, diff_id, layer, set_progress)
        except (TransientError, RequestRejectedError) as error:
            if isinstance(error, RequestRejectedError):
                # The first part may come from a compressor that produced different bytes. The
                # server then reports a wrong digest and discards the upload.
                is_mismatch = offset > 0 and error.status_code == HTTPStatus.BAD_REQUEST
                if not is_mismatch and error.status_code not in _RETRYABLE_STATUS_CODES:
                    raise
            if deadline is None:
                print_stderr(f"The upload was interrupted, and will be retried. {error}")
                deadline = time.monotonic() + _RETRY_TIMEOUT_SECONDS
            # Only the next attempt's offset shows whether this attempt made progress. An attempt
            # that started before the deadline is therefore retried, however long it lasted.
            if started_at >= deadline:
                raise TransientError(
                    f"{error} Run the command again to resume the upload."
                ) from None
        is_retry = True
        time.sleep(_RETRY_INTERVAL_SECONDS)


def _send_layer(
    client: ApiClient,
    upload_path: str,
    offset: int,
    diff_id: str,
    layer: ExportedLayer,
    set_progress: Callable[[int], None],
) -> oci.ContentDescriptor:
    """Compress the layer, send its bytes from `offset` on, and finish the upload."""
    compression = oci.detect_layer_compression(next(layer.read_chunks(), b""))
    chunks = _track_progress(layer.read_chunks(), set_progress)
    hasher, size_bytes = hashlib.sha256(), 0

    def iterate_unsent_chunks() -> Iterator[bytes]:
        nonlocal size_bytes
        for chunk in chunks if compression else _compress_chunks(chunks):
            hasher.update(chunk)
            unsent_chunk = chunk[max(offset - size_bytes, 0) :]
            size_bytes += len(chunk)
            if unsent_chunk:
                yield unsent_chunk

    unsent_chunks = iterate_unsent_chunks()
    # Hashing the first `offset` bytes during the request could make the request time out.
    if first_chunk := next(unsent_chunks, None):
        client.append_to_blob_upload(
            upload_path, chain([first_chunk], unsent_chunks), offset=offset
        )
    digest = f"sha256:{hasher.hexdigest()}"
    client.finish_blob_upload(upload_path, digest, diff_id=diff_id)
    media_type = f"{oci.LAYER_MEDIA_TYPE}+{compression or 'zstd'}"
    return oci.ContentDescriptor(mediaType=media_type, digest=digest, size=size_bytes)


def _track_progress(
    chunks: Iterable[bytes], set_progress: Callable[[int], None]
) -> Iterator[bytes]:
    completed_bytes = 0
    for chunk in chunks:
        yield chunk
        completed_bytes += len(chunk)
        set_progress(completed_bytes)


def _compress_chunks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Compress with zstd. The output is deterministic, which lets an upload be resumed."""
    thread_parameter = zstd.CompressionParameter.nb_workers
    # If libzstd was built without thread support, the upper bound of `thread_parameter` is 0.
    thread_count = min(os.process_cpu_count() or 1, thread_parameter.bounds()[1])
    compressor = zstd.ZstdCompressor(options={thread_parameter: thread_count})
    yield from filter(None, map(compressor.compress, chunks))
    yield compressor.flush()
