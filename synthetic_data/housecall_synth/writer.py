"""Writes a data set in chunks, so that memory use does not grow with the number of patients."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

from housecall_core.errors import InputError
from housecall_core.files import check_absent_or_empty
from housecall_synth.sampling import Rng

# This limit keeps row ids within the CDM's 32-bit integers.
MAX_PATIENT_COUNT = 10_000_000
DATETIME_FORMAT = "%Y-%m-%d %H:%M:%S"
_PARQUET_ROW_GROUP_SIZE = 250_000

# Data frames by table name. A name that ends in .csv is an auxiliary file, which is always CSV.
Tables = dict[str, pl.DataFrame]
# Called with the number of patients in each chunk.
ProgressCallback = Callable[[int], None]


class FileFormat(StrEnum):
    CSV = "csv"
    PARQUET = "parquet"


def plan_chunks(
    patient_count: int, chunk_size: int, *, seed: int, stream: int = 0
) -> list[tuple[Rng, int]]:
    """Return an independent random generator and a patient count for each chunk."""
    if not 1 <= patient_count <= MAX_PATIENT_COUNT:
        raise InputError(
            f"A data set must have 1 to {MAX_PATIENT_COUNT:,} patients, not {patient_count:,}."
        )
    if seed < 0:
        raise InputError(f"The seed must be 0 or more, not {seed}.")
    chunk_sizes = [
        min(chunk_size, patient_count - start) for start in range(0, patient_count, chunk_size)
    ]
    seeds = np.random.SeedSequence(seed, spawn_key=[stream]).spawn(len(chunk_sizes))
    return list(zip(map(np.random.default_rng, seeds), chunk_sizes, strict=True))


@contextmanager
def stage_directory(output_directory: Path) -> Iterator[Path]:
    """Yield a temporary directory, and rename it to `output_directory` if the block succeeds."""
    check_absent_or_empty(output_directory)
    output_directory = output_directory.resolve()
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(
        prefix=f".{output_directory.name}.", dir=output_directory.parent
    ) as staging:
        directory = Path(staging) / "data"
        directory.mkdir()
        yield directory
        directory.replace(output_directory)


def write_tables(
    directory: Path,
    chunks: Iterable[Tables],
    *,
    reference_tables: Tables,
    file_format: FileFormat,
    advance_progress: ProgressCallback | None = None,
    first_person_id: int = 1,
) -> dict[str, int]:
    """Assign ids to the rows of `chunks` and write them. Return each table's row count.

    Each chunk is written in a thread while the next one is generated.
    """
    row_counts: Counter[str] = Counter()
    with ThreadPoolExecutor(1) as pool:
        pending_write: Future[None] | None = None
        for chunk in chunks:
            tables_with_ids = {
                name: _assign_ids(name, table, row_counts, first_person_id)
                for name, table in chunk.items()
            }
            if pending_write:
                pending_write.result()
            pending_write = pool.submit(_append_tables, directory, tables_with_ids, file_format)
            row_counts.update({name: len(table) for name, table in chunk.items()})
            if advance_progress:
                advance_progress(len(chunk["person"]))
        if pending_write:
            pending_write.result()
    _append_tables(directory, reference_tables, file_format)
    for pieces_directory in sorted(directory.glob("*.pieces")):
        pl.scan_ipc(sorted(pieces_directory.iterdir())).sink_parquet(
            pieces_directory.with_suffix(".parquet"), row_group_size=_PARQUET_ROW_GROUP_SIZE
        )
        shutil.rmtree(pieces_directory)
    row_counts.update({name: len(table) for name, table in reference_tables.items()})
    return {name: count for name, count in row_counts.items() if not name.endswith(".csv")}


def _assign_ids(
    name: str, table: pl.DataFrame, previous_row_counts: Counter[str], first_person_id: int
) -> pl.DataFrame:
    ids = {"person_id": pl.col("person_id") + first_person_id + previous_row_counts["person"]}
    if "visit_occurrence_id" in table:
        ids["visit_occurrence_id"] = (
            pl.col("visit_occurrence_id") + 1 + previous_row_counts["visit_occurrence"]
        )
    if name != "person" and f"{name}_id" in table:
        ids[f"{name}_id"] = pl.int_range(pl.len(), dtype=pl.Int64) + 1 + previous_row_counts[name]
    return table.with_columns(**ids)


def _append_tables(directory: Path, tables: Tables, file_format: FileFormat) -> None:
    for name, table in tables.items():
        if file_format is FileFormat.CSV or name.endswith(".csv"):
            with (directory / name).with_suffix(".csv").open("ab") as file:
                table.write_csv(
                    file, include_header=file.tell() == 0, datetime_format=DATETIME_FORMAT
                )
        else:
            # Parquet does not support appending, so `write_tables` merges the pieces at the end.
            pieces_directory = directory / f"{name}.pieces"
            pieces_directory.mkdir(exist_ok=True)
            table.write_ipc(
                pieces_directory / f"{len(list(pieces_directory.iterdir())):06}", compression="lz4"
            )
