"""Streams request bodies that are too large to load into memory.

The request's token is checked again before any part of the body is stored.
"""

import asyncio
import time
from collections.abc import AsyncIterator

from anyio import CapacityLimiter, to_thread
from fastapi import Request

from housecall_server.api.authentication import reauthenticate_request
from housecall_server.errors import ContentTooLargeError, UploadRangeError, UploadTimeoutError
from housecall_server.http.app_context import get_app_context
from housecall_server.registry import service as registry_service
from housecall_server.registry.blob_digester import CHUNK_BYTES
from housecall_server.registry.blob_store import Upload

# Each upload stream buffers several MB of memory, so a team's uploads beyond this count must wait.
_MAX_STREAM_COUNT_PER_TEAM = 4
_READ_TIMEOUT_SECONDS = 120
# The maximum time for which chunks are collected into one batch. The token is checked once per
# batch, so without this limit a slow client with a revoked token could occupy one of its team's
# streams indefinitely.
_MAX_BATCH_SECONDS = 2


async def read_request_body(request: Request, *, max_bytes: int, error_message: str) -> bytearray:
    """Return the body, or raise ContentTooLargeError as soon as it exceeds `max_bytes`."""
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        if len(content) > max_bytes:
            raise ContentTooLargeError(error_message)
    await reauthenticate_request(request)
    return content


async def append_request_body(request: Request, upload: Upload, *, team_id: int | None) -> None:
    """Stream the body to the end of `upload`, within the storage quota of `team_id`, if given.

    The event loop only collects chunks. A worker thread copies, hashes and writes them.
    """
    _validate_content_range(request, upload)
    context = get_app_context(request)

    def append_batch(chunks: list[bytes], announced_bytes: int = 0) -> None:
        registry_service.append_to_upload(
            context.unit_of_work,
            context.blob_store,
            context.settings,
            upload,
            b"".join(chunks),
            team_id=team_id,
            announced_bytes=announced_bytes,
        )

    # With its own limiter, an upload does not count against the thread limit of other requests.
    thread_limiter = CapacityLimiter(1)
    content_length = int(request.headers.get("content-length", 0))
    async with context.upload_semaphores.setdefault(
        team_id, asyncio.Semaphore(_MAX_STREAM_COUNT_PER_TEAM)
    ):
        # Appending an empty batch checks Content-Length against the limits before the body is read.
        await to_thread.run_sync(lambda: append_batch([], content_length), limiter=thread_limiter)
        async for batch in _iterate_chunk_batches(request):
            await reauthenticate_request(request)
            await to_thread.run_sync(append_batch, batch, limiter=thread_limiter)


def _validate_content_range(request: Request, upload: Upload) -> None:
    expected_prefix = f"{upload.size_bytes}-"
    content_range = request.headers.get("content-range", expected_prefix).removeprefix("bytes ")
    if not content_range.startswith(expected_prefix):
        raise UploadRangeError(
            f"The upload has {upload.size_bytes} bytes, so Content-Range must start at that offset."
        )


async def _iterate_chunk_batches(request: Request) -> AsyncIterator[list[bytes]]:
    chunks = request.stream()
    batch: list[bytes] = []
    batch_bytes, batch_started_at = 0, time.monotonic()
    while True:
        try:
            async with asyncio.timeout(_READ_TIMEOUT_SECONDS):
                chunk = await anext(chunks, None)
        except TimeoutError:
            raise UploadTimeoutError(
                f"Upload timed out: no data received for {_READ_TIMEOUT_SECONDS} s. "
                "Retry the upload."
            ) from None
        if chunk is None:
            yield batch
            return
        batch.append(chunk)
        batch_bytes += len(chunk)
        batch_seconds = time.monotonic() - batch_started_at
        if batch_bytes >= 2 * CHUNK_BYTES or batch_seconds >= _MAX_BATCH_SECONDS:
            yield batch
            batch, batch_bytes, batch_started_at = [], 0, time.monotonic()
