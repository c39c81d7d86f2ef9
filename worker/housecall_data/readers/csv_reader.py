"""Read a CSV file with DuckDB if DuckDB parses it correctly, and otherwise row by row in Python."""

import codecs
import json
import re
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from itertools import count, islice
from pathlib import Path

from housecall_core.errors import InputError
from housecall_core.text_encoding import Encoding
from housecall_data.readers.base import DirectReadUnsupportedError, TableReader, format_error_count
from housecall_data.readers.column_types import Column
from housecall_data.readers.csv_dialect import ENCODING_ADVICE, MAX_LINE_BYTES
from housecall_data.readers.csv_fast_path import is_canonical_csv
from housecall_data.readers.csv_scanner import CsvScanner
from housecall_data.workspace import Connection, is_literal_path, quote_sql_literal

_BATCH_ROW_COUNT = 20_000
_SEARCH_BLOCK_BYTES = 2**20
# CsvScanner decodes each byte that is invalid in the encoding as one of these surrogates.
_UNDECODABLE_BYTE_PATTERN = re.compile("[\udc80-\udcff]")


class _RowErrorType(Enum):
    TOO_FEW_VALUES = auto()
    TOO_MANY_VALUES = auto()
    UNDECODABLE_TEXT = auto()


@dataclass(frozen=True)
class _InvalidRows:
    """The rows that have one type of error: the first of them, and how many there are."""

    first_line_number: int
    first_value_count: int
    row_count: int = 1

    def merge(self, other: _InvalidRows | None) -> _InvalidRows:
        if other is None:
            return self
        first = self if self.first_line_number < other.first_line_number else other
        return _InvalidRows(
            first.first_line_number, first.first_value_count, self.row_count + other.row_count
        )


class CsvReader(TableReader):
    """A delimited text file.

    With `allow_ragged_rows`, a row may omit its last values or end in extra delimiters.
    `max_row_count` bounds the number of rows that the row-by-row path loads.
    """

    def __init__(
        self,
        db: Connection,
        path: Path,
        columns: Sequence[Column],
        *,
        name: str,
        encoding: Encoding = "utf-8",
        directory_columns: Sequence[tuple[str, str]] = (),
        allow_ragged_rows: bool = False,
        max_row_count: int | None = None,
    ) -> None:
        required_names = [
            column.name
            for column in columns
            if column.required
            and not column.fallback_column
            and column.name not in dict(directory_columns)
        ]
        self.scanner = CsvScanner(path, required_names, name=name, encoding=encoding)
        header_location = f"{name}, row {self.scanner.header_line_number}"
        super().__init__(
            db, name, self.scanner.column_names, columns, header_location, directory_columns
        )
        self.delimiter = self.scanner.delimiter
        self._path = path
        # In a file with R's row names, a short row could lack either its name or its last value.
        self._allow_ragged_rows = allow_ragged_rows and not self.scanner.has_row_names
        self._max_row_count = max_row_count
        self._loaded_table: str | None = None
        if self._can_use_fast_path():
            self._may_have_control_characters = bool(self._directory_values)
            self._native_types = {
                column.name: column.column_type.sql_type
                for column in self._present_columns
                if column.column_type.canonical_pattern
                and self._column_indexes[column.name] not in self._directory_values
                # With a semicolon delimiter, 2.500 may mean 2.5 or 2500. Such a column stays text,
                # so that `_find_decimal_mark` can decide from the file's other numbers.
                and not (self.delimiter == ";" and column.column_type.sql_type == "DOUBLE")
            }

    @property
    def csv_size_bytes(self) -> int:
        return self._path.stat().st_size

    def build_raw_query(self) -> str:
        if self._loaded_table:
            return f"SELECT * EXCLUDE (line_number) FROM {self._loaded_table}"
        if not self._can_read_with_duckdb():
            raise DirectReadUnsupportedError(self.name)
        types_by_index = {
            self._column_indexes[name]: sql_type for name, sql_type in self._native_types.items()
        }
        column_definitions = ", ".join(
            f"column_{index}: '{types_by_index.get(index, 'VARCHAR')}'"
            for index in range(self._column_count)
        )
        select_list = ", ".join(
            f'{self._build_directory_value_sql(index) or f"column_{index}"} AS "{name}"'
            for name, index in self._column_indexes.items()
        )
        # DuckDB accepts extra values at the end of a row if they are NULL. If the empty string
        # meant NULL, extra empty values would go unnoticed. So it means NULL only on the fast path,
        # where `is_canonical_csv` has already verified the length of every row.
        null_options = "''" if types_by_index else "'\n', allow_quoted_nulls = false"
        buffer_size_bytes = (10 if self._allow_ragged_rows else 80) * MAX_LINE_BYTES
        # Without strict_mode, a stray quote merges rows. null_padding would hide an unclosed quote.
        return f"""SELECT {select_list} FROM read_csv({quote_sql_literal(self._path.absolute())},
            columns = {{{column_definitions}}}, auto_detect = false, header = true,
            delim = '{self.delimiter}', quote = '"', escape = '"', strict_mode = true,
            nullstr = {null_options}, encoding = '{self.scanner.encoding}',
            compression = 'none', hive_partitioning = false,
            max_line_size = {MAX_LINE_BYTES}, buffer_size = {buffer_size_bytes})
            WHERE {self._build_merged_rows_guard_sql()}"""

    def _build_merged_rows_guard_sql(self) -> str:
        """Return a predicate that raises an error if two stray quotes may have merged rows.

        The predicate covers every text column, including those that a query does not select.
        After the error, `CsvScanner` decides whether the rows are merged.
        """
        if self._native_types or not self._has_quotes:
            return "true"
        typed_indexes = {
            self._column_indexes[column.name]
            for column in self._present_columns
            if column.column_type.sql_type != "VARCHAR"
        }
        conditions = [
            f"""if(contains(column_{index}, chr(10)),
                len(split(column_{index}, '{self.delimiter}')) - 1
                    = {self._column_count - 1} * (len(split(column_{index}, chr(10))) - 1),
                false)"""
            for index in range(self._column_count)
            if index not in typed_indexes
        ]
        return f"if({' OR '.join(conditions) or 'false'}, error('merged rows'), true)"

    @cached_property
    def _has_quotes(self) -> bool:
        return self._contains_byte(b'"')

    def _contains_byte(self, byte: bytes) -> bool:
        with self._path.open("rb") as file:
            return any(byte in block for block in iter(lambda: file.read(_SEARCH_BLOCK_BYTES), b""))

    def _can_read_with_duckdb(self) -> bool:
        # DuckDB silently drops rows if the lines above the header contain a quote. It also drops a
        # last row that is longer than MAX_LINE_BYTES.
        return (
            self.scanner.header_line_number == 1
            and not self.scanner.has_header_rule
            and not self.scanner.has_oversized_last_line()
            and is_literal_path(self._path)
            and not self._is_big_endian()
        )

    def _is_big_endian(self) -> bool:
        """Return whether the file is big-endian UTF-16, which DuckDB reads as little-endian."""
        with self._path.open("rb") as file:
            return file.read(len(codecs.BOM_UTF16_BE)) == codecs.BOM_UTF16_BE

    def _can_use_fast_path(self) -> bool:
        """Return whether DuckDB's own casts read every value correctly."""
        if (
            self._allow_ragged_rows
            or self.scanner.encoding != "utf-8"
            or not self._can_read_with_duckdb()
        ):
            return False
        patterns_by_index = {
            self._column_indexes[column.name]: column.column_type.canonical_pattern
            for column in self._present_columns
        }
        column_patterns = [patterns_by_index.get(index) for index in range(self._column_count)]
        return is_canonical_csv(self._path, self.delimiter, column_patterns)

    def _find_decimal_mark(self) -> str:
        # A search for one byte is much faster than a query. If the delimiter is a comma, a number
        # with a decimal comma must be quoted, so a file without quotes has no such number.
        if self.delimiter != ";" and not self._directory_values:
            may_have_decimal_comma = (
                self._has_quotes if self.delimiter == "," else self._contains_byte(b",")
            )
            if not may_have_decimal_comma:
                return "."
        return super()._find_decimal_mark()

    def _build_numbered_query(self) -> tuple[str, list[str]]:
        self._native_types = {}
        self._may_have_control_characters = True
        self._decimal_mark = None
        errors = self._load_rows()
        # Standard CSV is tried before Spark's escapes, because a value may end in a backslash.
        if errors and self.scanner.has_seen_backslash_quote:
            self._db.execute(f"DROP TABLE {self._loaded_table}")
            self.scanner.uses_backslash_escapes = True
            # If neither dialect fits, either one may be the intended one, so both are reported.
            backslash_errors = self._load_rows()
            errors = list(dict.fromkeys(errors + backslash_errors)) if backslash_errors else []
        return f"FROM {self._loaded_table}", errors

    def _load_rows(self) -> list[str]:
        """Load the valid rows, as text, into a temporary table. Return the other rows' errors."""
        table = f"rows_{secrets.token_hex(8)}"
        column_definitions = ", ".join(f'"{name}" VARCHAR' for name in self._column_indexes)
        self._db.execute(f"CREATE TEMP TABLE {table} (line_number BIGINT, {column_definitions})")
        # Each row of a batch is its line number, and then the values that come from the file.
        cell_sql = (f"cells[{number}]" for number in count(2))
        select_list = "cells[1], " + ", ".join(
            self._build_directory_value_sql(index) or next(cell_sql)
            for index in self._column_indexes.values()
        )
        invalid_rows: dict[_RowErrorType, _InvalidRows] = {}
        valid_rows = self._iterate_valid_rows(invalid_rows)
        fatal_errors = []
        try:
            while batch := list(islice(valid_rows, _BATCH_ROW_COUNT)):
                self._db.execute(
                    f"""INSERT INTO {table} SELECT {select_list}
                    FROM (SELECT unnest(from_json($1, '[["VARCHAR"]]')) AS cells)""",
                    [json.dumps(batch)],
                )
        except InputError as error:
            fatal_errors.append(str(error))
        self._loaded_table = table
        row_errors = [
            self._format_row_error(error_type, rows) for error_type, rows in invalid_rows.items()
        ]
        return row_errors + fatal_errors

    def _iterate_valid_rows(
        self, invalid_rows: dict[_RowErrorType, _InvalidRows]
    ) -> Iterator[list[str]]:
        """Yield each valid row's line number and values, and add the others to `invalid_rows`."""

        def record_error(error_type: _RowErrorType, rows: _InvalidRows) -> None:
            invalid_rows[error_type] = rows.merge(invalid_rows.get(error_type))

        column_count = self._column_count
        column_indexes = [index for index in self._column_indexes.values() if index < column_count]
        first_padded_row: _InvalidRows | None = None
        padded_row_count = 0
        has_unpadded_row = False
        for row_count, (line_number, cells) in enumerate(self.scanner.iterate_rows(), start=1):
            if self._max_row_count is not None and row_count > self._max_row_count:
                raise build_row_limit_error(self.name, self._max_row_count)
            if len(cells) == column_count:
                has_unpadded_row = True
            elif len(cells) < column_count and not self._allow_ragged_rows:
                record_error(_RowErrorType.TOO_FEW_VALUES, _InvalidRows(line_number, len(cells)))
                continue
            elif any(map(str.strip, cells[column_count:])):
                record_error(_RowErrorType.TOO_MANY_VALUES, _InvalidRows(line_number, len(cells)))
                continue
            elif self._allow_ragged_rows:
                cells += [""] * (column_count - len(cells))
            else:
                first_padded_row = first_padded_row or _InvalidRows(line_number, len(cells))
                padded_row_count += 1
            row = [str(line_number), *[cells[index] for index in column_indexes]]
            row_text = "".join(row)
            if row_text.isascii() or not _UNDECODABLE_BYTE_PATTERN.search(row_text):
                yield row
            else:
                record_error(_RowErrorType.UNDECODABLE_TEXT, _InvalidRows(line_number, len(cells)))
        # A trailing delimiter on every row is harmless. If only some rows have one, an unquoted
        # delimiter has shifted their values into the wrong columns.
        if first_padded_row and has_unpadded_row:
            padded_rows = replace(first_padded_row, row_count=padded_row_count)
            record_error(_RowErrorType.TOO_MANY_VALUES, padded_rows)

    def _format_row_error(self, error_type: _RowErrorType, rows: _InvalidRows) -> str:
        counts = f"expected {self._column_count:,}, got {rows.first_value_count:,}"
        match error_type:
            case _RowErrorType.TOO_FEW_VALUES:
                cause = (
                    f"there are fewer values than header columns: {counts}. "
                    "The file may be truncated, or a value with a line break may lack quotes"
                )
            case _RowErrorType.TOO_MANY_VALUES:
                cause = (
                    f"there are more values than header columns: {counts}. "
                    "Quote any value that contains the delimiter. "
                    "In R, write with row.names = FALSE"
                )
            case _RowErrorType.UNDECODABLE_TEXT:
                cause = f"the text is not {self.scanner.encoding.upper()}. {ENCODING_ADVICE}"
        error = self.scanner.build_row_error(rows.first_line_number, cause)
        return f"{error}{format_error_count(rows.row_count)}"


def build_row_limit_error(name: str, max_row_count: int) -> InputError:
    return InputError(f"{name} has over {max_row_count:,} rows.")
