"""Distribute unordered rows by sample into buckets that are small enough to sort in memory.

Memory use is bounded. A row is spilled to disk at most once, in Arrow format, which needs no
conversion.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import polars as pl

_SPILL_THRESHOLD_BYTES = 800_000_000


class PatientBuckets:
    """Buckets of rows. `bucket_indexes` has the bucket of each `person_index`."""

    def __init__(
        self,
        input_chunks: Iterable[pl.DataFrame],
        *,
        bucket_indexes: pl.Series,
        spill_directory: Path,
    ) -> None:
        self._chunks: dict[int, list[pl.DataFrame | Path]] = defaultdict(list)
        total_bytes = 0.0
        for input_index, input_chunk in enumerate(input_chunks):
            if input_chunk.is_empty():
                continue
            rows = _compact_dataframe(input_chunk).with_columns(
                bucket=bucket_indexes.gather(input_chunk["person_index"])
            )
            total_bytes += rows.estimated_size()
            chunks = rows.partition_by("bucket", as_dict=True, include_key=False)
            for (bucket_index,), chunk in chunks.items():
                if total_bytes <= _SPILL_THRESHOLD_BYTES:
                    self._chunks[bucket_index].append(chunk)
                else:
                    path = spill_directory / f"bucket-{bucket_index}-{input_index}"
                    with path.open("wb") as file:
                        chunk.write_ipc_stream(file)
                    self._chunks[bucket_index].append(path)

    def drain_buckets(self) -> Iterator[pl.DataFrame]:
        """Yield and free each bucket, in order. A bucket omits its all-NULL columns."""
        for bucket_index in sorted(self._chunks):
            chunks = [_load_chunk(chunk) for chunk in self._chunks.pop(bucket_index)]
            yield pl.concat(chunks, how="diagonal_relaxed", rechunk=True)


def _compact_dataframe(rows: pl.DataFrame) -> pl.DataFrame:
    """Drop all-NULL columns and downcast integer columns, which about halves the size."""
    non_empty_columns = (column for column in rows if column.null_count() < len(rows))
    return pl.DataFrame(
        [
            column.shrink_dtype() if column.dtype == pl.Int64 else column
            for column in non_empty_columns
        ]
    )


def _load_chunk(chunk: pl.DataFrame | Path) -> pl.DataFrame:
    """Return the rows of `chunk`. If it is a spill file, delete the file."""
    if isinstance(chunk, pl.DataFrame):
        return chunk
    with chunk.open("rb") as file:
        chunk.unlink()
        return pl.read_ipc_stream(file)
