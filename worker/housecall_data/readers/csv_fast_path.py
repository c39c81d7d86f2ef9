"""Verify that every value of a CSV file is canonical: spelled so that DuckDB casts it exactly.

A canonical file takes the fast path: DuckDB casts its values directly. Matching one regular
expression against the whole text takes half as long as checking each value after it is read.
"""

import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import polars as pl

from housecall_data.readers.csv_dialect import MAX_LINE_BYTES

_BLOCK_BYTES = 2 * 2**20
# The size of the regular expression grows with the number of columns.
_MAX_COLUMN_COUNT = 100


def is_canonical_csv(path: Path, delimiter: str, column_patterns: Sequence[str | None]) -> bool:
    """Return whether each line after the first is one row that matches `column_patterns`.

    Each value must be empty or match the pattern of its column. A pattern of None matches any text
    that has no line ending and no NUL byte.
    """
    if len(column_patterns) > _MAX_COLUMN_COUNT:
        return False
    escaped_delimiter = f"\\x{ord(delimiter):02x}"
    text_pattern = f'[^"\\r\\n\\x00{escaped_delimiter}]*|"(?:[^"\\r\\n\\x00]|"")*"'
    row_pattern = escaped_delimiter.join(
        f'(?:{pattern}|"(?:{pattern})?")?' if pattern else f"(?:{text_pattern})"
        for pattern in column_patterns
    )
    block_pattern = f"^(?:{row_pattern}(?:\\r?\\n|$))*$"
    with ThreadPoolExecutor(pl.thread_pool_size()) as pool:

        def is_canonical_block(offsets: tuple[int, int]) -> bool:
            start, end = offsets
            block = pl.Series([_read_range(path, start, end - start)], dtype=pl.Binary)
            try:
                # The cast validates the UTF-8 without the copy that `bytes.decode` makes.
                block_text = block.cast(pl.String)
            except pl.exceptions.ComputeError:
                return False
            return bool(block_text.str.contains(block_pattern).item())

        try:
            return all(pool.map(is_canonical_block, pairwise(_iterate_block_offsets(path))))
        except _IrregularLineError:
            return False
        finally:
            pool.shutdown(cancel_futures=True)


class _IrregularLineError(Exception):
    """A line exceeds MAX_LINE_BYTES, or ends in a carriage return with no line feed."""


def _read_range(path: Path, offset: int, size_bytes: int) -> bytes:
    # Windows has no os.pread.
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size_bytes)


def _iterate_block_offsets(path: Path) -> Iterator[int]:
    """Yield the offsets of line starts about _BLOCK_BYTES apart, and then the file size.

    The first offset is that of the second line.
    """
    size_bytes = path.stat().st_size
    for search_offset in range(0, max(size_bytes - MAX_LINE_BYTES, 1), _BLOCK_BYTES):
        end_of_line = re.search(rb"\r\n?|\n", _read_range(path, search_offset, MAX_LINE_BYTES))
        if not end_of_line or end_of_line[0] == b"\r":
            raise _IrregularLineError
        yield search_offset + end_of_line.end()
    yield size_bytes
