"""A run's log: the platform's own lines, and a bounded amount of each stage's output."""

import codecs
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from housecall_core.units import BYTES_PER_KB

LogSink = Callable[[str], None]

# When output is truncated, this many bytes at its end are kept, because the end usually contains
# the error message.
_TAIL_BYTES = 64 * BYTES_PER_KB


@contextmanager
def open_bounded_writer(log_sink: LogSink, *, max_bytes: int) -> Iterator[Callable[[bytes], None]]:
    """Yield a function that forwards at most `max_bytes` of output to `log_sink`.

    The start of the output is forwarded as it arrives. The last _TAIL_BYTES are forwarded when the
    block exits. If the output exceeds `max_bytes`, its middle is omitted.
    """
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    remaining_head_bytes = max_bytes - _TAIL_BYTES
    omitted_bytes = 0
    tail = bytearray()
    last_character = "\n"

    def forward_text(text: str) -> None:
        nonlocal last_character
        if text:
            last_character = text[-1]
            log_sink(text)

    def write_chunk(chunk: bytes) -> None:
        nonlocal remaining_head_bytes, omitted_bytes
        head = chunk[:remaining_head_bytes]
        remaining_head_bytes -= len(head)
        forward_text(decoder.decode(head))
        tail.extend(chunk[len(head) :])
        omitted_bytes += max(len(tail) - _TAIL_BYTES, 0)
        del tail[:-_TAIL_BYTES]

    try:
        yield write_chunk
    finally:
        if omitted_bytes:
            forward_text("\n" + format_log_line(f"{omitted_bytes:,} bytes of output are omitted."))
        forward_text(decoder.decode(bytes(tail), final=True))
        if last_character != "\n":
            log_sink("\n")


def format_log_line(text: str) -> str:
    """Format `text` as a line from the platform, as opposed to output of the model."""
    return f"[housecall] {text}\n"


@contextmanager
def open_file_sink(path: Path) -> Iterator[LogSink]:
    """Yield a sink that appends to `path`, and flushes each line."""
    with path.open("a", encoding="utf-8", errors="replace", buffering=1) as file:

        def write_text(text: str) -> None:
            file.write(text)

        yield write_text
