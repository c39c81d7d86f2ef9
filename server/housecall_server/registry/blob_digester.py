"""Computes a blob's digest, size and decompressed size while it is uploaded."""

import hashlib
import zlib
from collections.abc import Buffer, Callable
from compression import zstd
from functools import partial

from housecall_core import oci
from housecall_core.units import BYTES_PER_MB
from housecall_server.errors import ContentTooLargeError

# Each call that hashes or decompresses a chunk releases the GIL, and must then wait to reacquire
# it. Large chunks mean fewer such waits.
CHUNK_BYTES = 4 * BYTES_PER_MB
_MAX_ZSTD_WINDOW_LOG = 25
_MAX_FRAME_COUNT = 1_048_576


class _GzipDecompressor:
    """Decompresses one gzip member, with the interface of `zstd.ZstdDecompressor`."""

    def __init__(self) -> None:
        self._inflater = zlib.decompressobj(16 + zlib.MAX_WBITS)
        self.needs_input = True
        self.eof = False
        self.unused_data = b""

    def decompress(self, data: Buffer, max_length: int) -> bytes:
        output = self._inflater.decompress(self._inflater.unconsumed_tail or data, max_length)
        self.needs_input = len(output) < max_length
        self.eof, self.unused_data = self._inflater.eof, self._inflater.unused_data
        return output


type _Decompressor = _GzipDecompressor | zstd.ZstdDecompressor


def _create_zstd_decompressor() -> zstd.ZstdDecompressor:
    options = {zstd.DecompressionParameter.window_log_max.value: _MAX_ZSTD_WINDOW_LOG}
    return zstd.ZstdDecompressor(options=options)


class BlobDigester:
    """Incrementally hashes and measures one blob.

    If compressed data is corrupt, the unpacked size counts only the bytes before the error. That is
    safe, because a worker that loads the layer either rejects the corrupt data or applies its own
    limit to the uncompressed size.
    """

    def __init__(self, *, max_unpacked_bytes: int) -> None:
        self.size_bytes = 0
        self._unpacked_bytes = 0
        self._max_unpacked_bytes = max_unpacked_bytes
        self._hash = hashlib.sha256()
        self._magic_bytes = b""
        self._decompress: Callable[[bytes], object] | None = None
        self._decompressor: _Decompressor
        self._frame_count = 0

    @property
    def digest(self) -> str:
        return f"sha256:{self._hash.hexdigest()}"

    @property
    def unpacked_size_bytes(self) -> int:
        return max(self._unpacked_bytes, self.size_bytes)

    def update(self, content: bytes) -> None:
        self._hash.update(content)
        self.size_bytes += len(content)
        if len(self._magic_bytes) < 4:
            content = self._magic_bytes + content
            self._magic_bytes = content[:4]
            self._decompress = self._create_decompressor() if len(self._magic_bytes) == 4 else None
        try:
            if self._decompress:
                self._decompress(content)
        except zlib.error, zstd.ZstdError:
            self._decompress = None

    def _count_unpacked(self, byte_count: int) -> None:
        self._unpacked_bytes += byte_count
        if self._unpacked_bytes > self._max_unpacked_bytes:
            limit_mb = self._max_unpacked_bytes // BYTES_PER_MB
            raise ContentTooLargeError(f"The layer unpacks to over the limit of {limit_mb} MB.")

    def _create_decompressor(self) -> Callable[[bytes], None] | None:
        compression = oci.detect_layer_compression(self._magic_bytes)
        if compression is None:
            return None
        decompressor_factory = (
            _create_zstd_decompressor if compression == "zstd" else _GzipDecompressor
        )
        self._decompressor = decompressor_factory()
        return partial(self._count_decompressed, decompressor_factory)

    def _count_decompressed(
        self, decompressor_factory: Callable[[], _Decompressor], content: bytes
    ) -> None:
        """Count the decompressed bytes of `content`, across gzip members or zstd frames.

        A layer may have one frame for each file. At the end of a frame, a decompressor copies the
        rest of its input to `unused_data`, so large input slices would make the cost quadratic.
        `step_bytes` is therefore reset to a small value after each frame.
        """
        remaining, step_bytes = memoryview(content), CHUNK_BYTES
        while remaining:
            chunk = remaining[:step_bytes]
            self._count_unpacked(len(self._decompressor.decompress(chunk, CHUNK_BYTES)))
            while not (self._decompressor.eof or self._decompressor.needs_input):
                self._count_unpacked(len(self._decompressor.decompress(b"", CHUNK_BYTES)))
            remaining = remaining[len(chunk) - len(self._decompressor.unused_data) :]
            step_bytes = min(step_bytes * 4, CHUNK_BYTES)
            if self._decompressor.eof:
                self._decompressor, step_bytes = decompressor_factory(), 1024
                self._frame_count += 1
                if self._frame_count > _MAX_FRAME_COUNT:
                    raise ContentTooLargeError(
                        f"The layer has over {_MAX_FRAME_COUNT:,} gzip members or zstd frames."
                    )
