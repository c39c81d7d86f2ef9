"""Read a Parquet file. A column that does not have its CDM type is parsed as text."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import duckdb

from housecall_core.errors import InputError
from housecall_data.readers.base import TableReader
from housecall_data.readers.column_types import Column
from housecall_data.readers.csv_dialect import normalize_column_name, quote_value
from housecall_data.readers.parquet_time_zones import find_time_zone
from housecall_data.workspace import Connection, quote_sql_literal

_ESTIMATED_CSV_BYTES_PER_VALUE = 8
# `column_types.TEXT` uses the column count to detect rows that a stray quote has merged. Parquet
# rows cannot merge, so this very high count disables that check.
_UNLIMITED_COLUMN_COUNT = 2**30
# A floating-point type with n significand bits cannot represent every integer above 2**n.
_MAX_EXACT_INTEGER_BY_TYPE = {"FLOAT": 2**24, "DOUBLE": 2**53}
# DuckDB converts a decimal whose precision exceeds _MAX_DECIMAL_PRECISION to DOUBLE, with an error
# in the last digits: 5 is read as 5.000000000000001. Rounding to _WIDE_DECIMAL_DIGIT_COUNT digits
# removes that error.
_MAX_DECIMAL_PRECISION = 38
_WIDE_DECIMAL_DIGIT_COUNT = 14
_UTC_OFFSET_PATTERN = re.compile(r"(?:UTC)?([+-])([01][0-9]):?([0-5][0-9])")


class ParquetReader(TableReader):
    def __init__(
        self,
        db: Connection,
        path: Path,
        columns: Sequence[Column],
        *,
        name: str,
        directory_columns: Sequence[tuple[str, str]] = (),
    ) -> None:
        self._path = path
        self._source_sql = _build_source_sql(path)
        column_types = read_column_types(db, path, name)
        header_names = [header_name for header_name, _ in column_types]
        super().__init__(db, name, header_names, columns, name, directory_columns)
        self._column_count = _UNLIMITED_COLUMN_COUNT
        # The columns whose text is DuckDB's own formatting of a number, with a decimal point.
        self._formatted_number_columns: set[str] = set()
        select_items = []
        for column in self._present_columns:
            index = self._column_indexes[column.name]
            value_sql = self._build_directory_value_sql(index) or self._build_raw_value_sql(
                column, index, *column_types[index]
            )
            select_items.append(f'{value_sql} AS "{column.name}"')
        self._select_list = ", ".join(select_items)

    def _build_raw_value_sql(
        self, column: Column, index: int, header_name: str, parquet_type: str
    ) -> str:
        """Return SQL for the column at `index`: typed if it has its CDM type, else as text."""
        value_sql = f"#{index + 1}"
        if parquet_type in column.column_type.native_parquet_types:
            self._native_types[column.name] = parquet_type
            return value_sql
        if parquet_type == "BLOB":
            # Some writers, such as Impala, do not mark their strings as text.
            return f"decode({value_sql})"
        if parquet_type.startswith("TIMESTAMP") and parquet_type.endswith(("ZONE", "TZ_NS")):
            return f"({self._build_local_time_sql(value_sql, index, header_name)})::VARCHAR"
        if parquet_type != "VARCHAR":
            self._formatted_number_columns.add(column.name)
        if parquet_type not in _MAX_EXACT_INTEGER_BY_TYPE:
            return f"{value_sql}::VARCHAR"
        max_exact_integer = _MAX_EXACT_INTEGER_BY_TYPE[parquet_type]
        if header_name in self._wide_decimal_columns:
            max_exact_integer = 10**_WIDE_DECIMAL_DIGIT_COUNT
            text_sql = f"printf('%.{_WIDE_DECIMAL_DIGIT_COUNT}g', {value_sql})"
        elif column.column_type.sql_type == "BIGINT":
            text_sql = f"{value_sql}::DOUBLE::VARCHAR"
        else:
            text_sql = f"{value_sql}::VARCHAR"
        if column.column_type.sql_type != "BIGINT":
            return text_sql
        # An id that may have been rounded gets a "?" suffix, so that parsing rejects it.
        return f"""if(abs({value_sql}) < {max_exact_integer} OR isnan({value_sql}),
            {text_sql}, printf('%.9E', {value_sql}) || '?')"""

    @cached_property
    def _wide_decimal_columns(self) -> set[str]:
        """The decimal columns, such as BigQuery's BIGNUMERIC, that DuckDB converts to DOUBLE."""
        rows = self._db.execute(
            f"""SELECT name FROM parquet_schema({quote_sql_literal(self._path.absolute())})
            WHERE precision > {_MAX_DECIMAL_PRECISION}"""
        ).fetchall()
        return {normalize_column_name(name) for (name,) in rows}

    def _build_local_time_sql(self, value_sql: str, index: int, header_name: str) -> str:
        """Return SQL for the clock time of a zoned timestamp, in the zone that the file names.

        A file that names no zone is read in UTC.
        """
        metadata = self._db.execute(
            "SELECT key, value FROM parquet_kv_metadata(?)", [str(self._path.absolute())]
        ).fetchall()
        try:
            time_zone = find_time_zone(dict(metadata), index, header_name) or "UTC"
        except ValueError as error:
            raise InputError(_format_read_error(self.name, error)) from None
        instant_sql = f"{value_sql}::TIMESTAMPTZ"
        if offset := _UTC_OFFSET_PATTERN.fullmatch(time_zone):
            sign, hours, minutes = offset.groups()
            return f"timezone('UTC', {instant_sql}) {sign} INTERVAL '{hours}:{minutes}:00'"
        zone_sql = quote_sql_literal(time_zone)
        try:
            self._db.execute(f"SELECT timezone({zone_sql}, now())::VARCHAR").fetchall()
        except duckdb.Error:
            raise InputError(
                f"{self.name}: {quote_value(time_zone)} is not a known time zone. Convert the "
                "timestamps to a zone such as America/New_York, or save them without a zone."
            ) from None
        return f"timezone({zone_sql}, {instant_sql})"

    def _list_text_number_columns(self) -> list[str]:
        names = super()._list_text_number_columns()
        return [name for name in names if name not in self._formatted_number_columns]

    @property
    def csv_size_bytes(self) -> int:
        [(row_count,)] = self._db.execute(f"SELECT count(*) FROM {self._source_sql}").fetchall()
        return int(row_count) * len(self._present_columns) * _ESTIMATED_CSV_BYTES_PER_VALUE

    def build_raw_query(self) -> str:
        return f"SELECT {self._select_list} FROM {self._source_sql}"

    def _build_numbered_query(self) -> tuple[str, list[str]]:
        return f"SELECT row_number() OVER () AS line_number, * FROM ({self.build_raw_query()})", []

    def _collect_value_errors(self, numbered_query: str) -> list[str]:
        try:
            return super()._collect_value_errors(numbered_query)
        except duckdb.Error as error:
            return [_format_read_error(self.name, error)]


def read_column_types(db: Connection, path: Path, name: str) -> list[tuple[str, str]]:
    """Return the normalized name and the DuckDB type of each column. Errors cite `name`."""
    try:
        rows = db.execute(f"DESCRIBE FROM {_build_source_sql(path)}").fetchall()
    except duckdb.Error as error:
        raise InputError(_format_read_error(name, error)) from None
    return [(normalize_column_name(row[0]), row[1]) for row in rows]


def _build_source_sql(path: Path) -> str:
    return f"read_parquet({quote_sql_literal(path.absolute())}, hive_partitioning = false)"


def _format_read_error(name: str, error: Exception) -> str:
    return f"{name} cannot be read as Parquet: {quote_value(str(error).splitlines()[0], 120)}."
