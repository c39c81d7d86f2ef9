"""Read CSV files with one row per person: gold standards, predictions, weights and attributes.

Any error in a file raises an InputError with its location and cause.
"""

from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import polars as pl
from numpy.typing import NDArray

from housecall_core.errors import InputError
from housecall_core.files import is_regular_file
from housecall_core.gold_standard import GoldStandard
from housecall_core.text_encoding import Encoding
from housecall_data import workspace
from housecall_data.readers import column_types
from housecall_data.readers.base import query_files
from housecall_data.readers.column_types import PERSON_ID, Column
from housecall_data.readers.csv_reader import CsvReader, build_row_limit_error
from housecall_data.readers.csv_scanner import CsvScanner

# These limits bound the memory that reading one file can use.
MAX_FILE_BYTES = 900_000_000
MAX_PERSON_COUNT = 100_000_000
MAX_EXTRA_PERSON_COUNT = 5_000_000

_SCORE_COLUMN = Column("score", column_types.SCORE, required=True)
_STATUS_COLUMN = Column("status", column_types.STATUS, required=True)
_PATIENT_ID_COLUMN = Column("patient_id", column_types.ID)
_INDEX_DATE_COLUMN = Column(
    "index_date",
    column_types.DATE,
    required=True,
    fallback_column=Column("index_datetime", column_types.DATETIME),
)
_WEIGHT_COLUMN = Column(
    "weight",
    replace(column_types.NUMBER, expected_description="a number without thousands separators"),
    required=True,
)
_MIN_WEIGHT = 1e-9
_MAX_WEIGHT = 1e9


class _PersonTable:
    """The selected columns of a file, as arrays in file order."""

    def __init__(
        self,
        path: Path,
        columns: list[Column],
        *,
        name: str | None,
        encoding: Encoding,
        max_row_count: int,
    ) -> None:
        self.name = str(path) if name is None else name
        size_bytes = path.stat().st_size if is_regular_file(path) else 0
        if size_bytes > MAX_FILE_BYTES:
            raise InputError(
                f"{self.name} is over {MAX_FILE_BYTES / 1e6:.0f} MB: got {size_bytes:,} bytes."
            )
        with workspace.connect_in_memory(csv_size_bytes=size_bytes) as db:
            reader = CsvReader(
                db,
                path,
                columns,
                name=self.name,
                encoding=encoding,
                allow_ragged_rows=True,
                max_row_count=max_row_count,
            )
            try:
                self._column_arrays: dict[str, Any] = query_files(
                    [reader],
                    columns,
                    lambda rows_sql: db.execute(
                        f"FROM {rows_sql} LIMIT {max_row_count + 1}"
                    ).fetchnumpy(),
                )
            except duckdb.OutOfMemoryException:
                raise InputError(f"{self.name} is too large to read.") from None
        if len(self["person_id"]) > max_row_count:
            raise build_row_limit_error(self.name, max_row_count)
        self._scanner = reader.scanner

    def __getitem__(self, column: str) -> NDArray[Any]:
        return np.asarray(self._column_arrays[column])

    def get_missing_mask(self, column: str) -> NDArray[np.bool_]:
        return np.ma.getmaskarray(self._column_arrays[column])

    def get_text_column(self, column: str) -> NDArray[Any]:
        return np.asarray(np.ma.filled(self._column_arrays[column].astype(object), ""))

    def get_line_number(self, row_index: int) -> int:
        """Return the line number of a row, by scanning the file again."""
        return next(islice(self._scanner.iterate_rows(), row_index, None))[0]


def read_gold_standard(
    path: Path,
    *,
    name: str | None = None,
    encoding: Encoding = "utf-8",
    reads_patient_ids: bool = True,
) -> GoldStandard:
    """Return the labels, sorted by person_id. `name` replaces the path in error messages.

    With `reads_patient_ids`, the optional column patient_id says which rows share a patient.
    """
    table = _PersonTable(
        path,
        [PERSON_ID, _STATUS_COLUMN, *([_PATIENT_ID_COLUMN] if reads_patient_ids else [])],
        name=name,
        encoding=encoding,
        max_row_count=MAX_PERSON_COUNT,
    )
    order = _argsort_by_person_id(table)
    _check_both_classes(table)
    patient_ids = _get_patient_ids(table) if reads_patient_ids else None
    return GoldStandard(
        table["person_id"][order],
        table["status"][order],
        None if patient_ids is None else patient_ids[order],
    )


def read_dated_labels(path: Path, *, encoding: Encoding = "utf-8") -> pl.DataFrame:
    """Return `person_id`, `index_date` and `status`. A person may have one row for each date."""
    columns = [PERSON_ID, _INDEX_DATE_COLUMN, _STATUS_COLUMN]
    table = _PersonTable(
        path, columns, name=None, encoding=encoding, max_row_count=MAX_PERSON_COUNT
    )
    rows = pl.DataFrame({column.name: table[column.name] for column in columns}).cast(
        {"index_date": pl.Date}
    )
    is_repeat = ~rows.select(pl.struct("person_id", "index_date").is_first_distinct()).to_series()
    if is_repeat.any():
        row_index = is_repeat.arg_true()[0]
        person_id, index_date, _ = rows.row(row_index)
        raise InputError(
            f"{table.name}, row {table.get_line_number(row_index)}: an earlier row already has "
            f"person_id {person_id} and index_date {index_date}. Each person needs at most one row "
            "for each date."
        )
    _check_both_classes(table)
    return rows


def _get_patient_ids(table: _PersonTable) -> NDArray[np.int64] | None:
    """Return the column patient_id, or None if it is absent or empty."""
    is_missing = table.get_missing_mask("patient_id")
    if is_missing.all():
        return None
    if is_missing.any():
        raise InputError(
            f"{table.name}, row {table.get_line_number(int(is_missing.argmax()))}, column "
            "patient_id: the value is missing. Give every row a patient_id, or remove the column."
        )
    return table["patient_id"]


def _check_both_classes(table: _PersonTable) -> None:
    labels = table["status"]
    case_count = int(labels.sum())
    if case_count in (0, len(labels)):
        raise InputError(
            f"{table.name}, column status: {case_count:,} of {len(labels):,} people have status 1. "
            "Scoring needs both cases and non-cases."
        )


def read_predictions(
    path: Path,
    person_ids: NDArray[np.int64],
    *,
    name: str | None = None,
    encoding: Encoding = "utf-8",
) -> NDArray[np.float64]:
    """Return the score of each of `person_ids`, in that order. Other people are ignored."""
    table, row_indexes = _read_aligned_rows(
        person_ids, path, [_SCORE_COLUMN], name=name, encoding=encoding, requirement="a score"
    )
    return table["score"][row_indexes]


def read_weights(
    path: Path, person_ids: NDArray[np.int64], *, encoding: Encoding = "utf-8"
) -> NDArray[np.float64]:
    """Return the sampling weight of each of `person_ids`, in that order.

    A weight is the number of people in the population that the person represents.
    """
    table, row_indexes = _read_aligned_rows(
        person_ids, path, [_WEIGHT_COLUMN], name=None, encoding=encoding, requirement="a weight"
    )
    weights = table["weight"]
    is_out_of_range = ~((weights >= _MIN_WEIGHT) & (weights <= _MAX_WEIGHT))
    if is_out_of_range.any():
        row_index = int(is_out_of_range.argmax())
        raise InputError(
            f"{table.name}, row {table.get_line_number(row_index)}, column weight: expected a "
            f"positive number from {_MIN_WEIGHT:g} to {_MAX_WEIGHT:g}, got {weights[row_index]:g}."
        )
    return weights[row_indexes]


def read_text_columns(
    path: Path, person_ids: NDArray[np.int64], *, max_column_count: int
) -> dict[str, NDArray[Any]]:
    """Return each named column except person_id, in the order of `person_ids`.

    A missing value is the empty string.
    """
    header_names = CsvScanner(path, [PERSON_ID.name], name=str(path)).column_names
    names = [name for name in header_names if name not in ("", PERSON_ID.name)]
    if not 0 < len(names) <= max_column_count:
        raise InputError(
            f"{path} needs 1 to {max_column_count} columns besides person_id, but has {len(names)}."
        )
    if duplicate_names := [name for name in names if names.count(name) > 1]:
        raise InputError(f"{path}: two columns are named {duplicate_names[0]}.")
    # Column names are interpolated into SQL, so untrusted header names are used only as aliases.
    columns = [
        Column(f"column_{index}_", column_types.TEXT, aliases=(name,))
        for index, name in enumerate(names)
    ]
    table, row_indexes = _read_aligned_rows(
        person_ids, path, columns, name=None, encoding="utf-8", requirement="a row"
    )
    return {
        column.aliases[0]: table.get_text_column(column.name)[row_indexes] for column in columns
    }


def _read_aligned_rows(
    person_ids: NDArray[np.int64],
    path: Path,
    columns: list[Column],
    *,
    name: str | None,
    encoding: Encoding,
    requirement: str,
) -> tuple[_PersonTable, NDArray[np.intp]]:
    """Read the file, and return it with the row index of each of `person_ids`.

    `requirement` completes the error message "Each person needs ...".
    """
    table = _PersonTable(
        path,
        [PERSON_ID, *columns],
        name=name,
        encoding=encoding,
        max_row_count=len(person_ids) + MAX_EXTRA_PERSON_COUNT,
    )
    order = _argsort_by_person_id(table)
    sorted_ids = table["person_id"][order]
    if np.array_equal(sorted_ids, person_ids):
        return table, order
    sorted_indexes = np.searchsorted(sorted_ids, person_ids)
    is_present = sorted_indexes < len(sorted_ids)
    is_present[is_present] = sorted_ids[sorted_indexes[is_present]] == person_ids[is_present]
    if not is_present.all():
        missing_ids = person_ids[~is_present]
        examples = ", ".join(map(str, missing_ids[:3])) + (", ..." if len(missing_ids) > 3 else "")
        raise InputError(
            f"{table.name}, column person_id: no row for {len(missing_ids):,} of "
            f"{len(person_ids):,} people ({examples}). Each person needs {requirement}."
        )
    return table, order[sorted_indexes]


def _argsort_by_person_id(table: _PersonTable) -> NDArray[np.intp]:
    """Return the row indexes in order of person_id. Raise InputError for a duplicate."""
    person_ids = table["person_id"]
    if (person_ids[1:] > person_ids[:-1]).all():
        return np.arange(len(person_ids))
    order = np.argsort(person_ids)
    sorted_ids = person_ids[order]
    duplicate_ids = sorted_ids[1:][sorted_ids[1:] == sorted_ids[:-1]]
    if len(duplicate_ids):
        first_index, second_index = np.flatnonzero(person_ids == duplicate_ids[0])[:2]
        raise InputError(
            f"{table.name}, row {table.get_line_number(second_index)}, column person_id: "
            f"{duplicate_ids[0]} is already in row {table.get_line_number(first_index)}. "
            "Each person needs exactly one row."
        )
    return order
