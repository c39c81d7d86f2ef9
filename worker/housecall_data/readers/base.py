"""Expose a table file as a typed SQL query, and describe the errors in it.

Reading has two paths. DuckDB first reads the file directly, and fails on any irregular row or
value. Only after such a failure are the rows numbered and checked, which is much slower. The
check either locates the errors, or leaves the rows in a temporary table for a second attempt.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence

import duckdb

from housecall_core.errors import InputError
from housecall_data.readers.advice import find_advice
from housecall_data.readers.column_types import AMBIGUOUS_NUMBER_PATTERN, ID, NUMBER, Column
from housecall_data.readers.csv_dialect import quote_value
from housecall_data.workspace import Connection, quote_sql_literal

_RAISE_ERROR_SQL = "error('invalid value')"


class DirectReadUnsupportedError(Exception):
    """DuckDB would misread the file, so `TableReader.collect_errors` must load its rows first."""


# DuckDB can truncate its error message inside a character, which raises UnicodeDecodeError.
_DIRECT_READ_ERRORS = (DirectReadUnsupportedError, duckdb.Error, UnicodeDecodeError)


class TableReader(ABC):
    """One file of a table. Subclasses supply the raw values; this class parses and checks them."""

    delimiter = ","
    # Set to False once it is known that no value in the file contains a NUL byte or a line feed.
    _may_have_control_characters = True

    def __init__(
        self,
        db: Connection,
        name: str,
        header_names: list[str],
        columns: Sequence[Column],
        header_location: str,
        directory_columns: Sequence[tuple[str, str]] = (),
    ) -> None:
        """Match `columns` to `header_names`. Errors in the header cite `header_location`.

        `directory_columns` are (name, value) pairs from directory names such as `year=2020`. Each
        pair adds a column with that value in every row, unless the file has a column of the same
        name.
        """
        self.name = name
        self._db = db
        self._columns = columns
        self._column_count = len(header_names)
        directory_columns = [pair for pair in directory_columns if pair[0] not in header_names]
        # Directory columns are numbered after the file's own columns.
        self._directory_values = {
            index: value
            for index, (_, value) in enumerate(directory_columns, start=len(header_names))
        }
        header_names = [*header_names, *(name for name, _ in directory_columns)]
        self._column_indexes: dict[str, int] = {}
        # The SQL type of each column that the raw query returns already typed, not as text.
        self._native_types: dict[str, str] = {}
        self._errors: list[str] | None = None
        self._decimal_mark: str | None = None

        fallback_columns = [column.fallback_column for column in columns if column.fallback_column]
        known_columns = [*columns, *fallback_columns]
        for column in known_columns:
            matching_indexes = [
                index
                for index, header_name in enumerate(header_names)
                if header_name in (column.name, *column.aliases)
            ]
            if len(matching_indexes) > 1:
                raise InputError(f"{header_location}: two columns are named {column.name}.")
            if matching_indexes:
                self._column_indexes[column.name] = matching_indexes[0]
        for column in columns:
            if column.required and not self.has_column(column):
                raise InputError(f"{header_location}: there is no column {column.name}.")
        # A name can be in `known_columns` twice: as a column, and as another column's fallback. The
        # list is reversed, so that the definition from `columns` takes precedence.
        columns_by_name = {column.name: column for column in reversed(known_columns)}
        self._present_columns = [
            column for column in columns_by_name.values() if column.name in self._column_indexes
        ]
        self.ignored_columns = [
            header_name
            for index, header_name in enumerate(header_names)
            if header_name and index not in self._column_indexes.values()
        ]

    @property
    @abstractmethod
    def csv_size_bytes(self) -> int:
        """The approximate size of the file's contents as CSV."""

    @abstractmethod
    def build_raw_query(self) -> str:
        """Return a query for the unparsed values, with each column under its CDM name.

        Raise DirectReadUnsupportedError if `collect_errors` must be called first.
        """

    @abstractmethod
    def _build_numbered_query(self) -> tuple[str, list[str]]:
        """Return the raw query with a `line_number` column, and errors for the rows it omits."""

    def skip_merged_row_check(self) -> None:
        """Skip the check for rows that stray quotes have merged into one text value.

        This also skips the check for NUL bytes, so use it only on files that Housecall wrote.
        """
        self._may_have_control_characters = False

    def has_column(self, column: Column) -> bool:
        """Return whether the file has `column` or its fallback column."""
        return any(
            candidate and candidate.name in self._column_indexes
            for candidate in (column, column.fallback_column)
        )

    def build_typed_query(self, columns: Sequence[Column]) -> str:
        """Return a query that parses `columns` from the placeholder `@raw_rows`."""
        value_sql_by_name = {
            column.name: self._build_value_sql(column, _RAISE_ERROR_SQL) for column in columns
        }
        # One pattern match on all of a row's optional ids is faster than parsing each id.
        id_names = [
            column.name
            for column in columns
            if column.column_type is ID and self._is_text_column(column) and not column.required
        ]
        for name in id_names:
            value_sql_by_name[name] = (
                f"if(ids_are_digits, nullif({name}, '')::BIGINT, {value_sql_by_name[name]})"
            )
        digits_sql = (
            f"regexp_full_match(concat({', '.join(id_names)}), '[0-9]*')" if id_names else "NULL"
        )
        select_list = ", ".join(f'{sql} AS "{name}"' for name, sql in value_sql_by_name.items())
        return f"""SELECT {select_list}
            FROM (SELECT *, {digits_sql} AS ids_are_digits FROM (@raw_rows))"""

    def collect_errors(self) -> list[str]:
        """Check the whole file, once, and return its error messages.

        If there are no errors, the query from `build_raw_query` succeeds afterwards, even for a
        file whose direct read failed.
        """
        if self._errors is None:
            try:
                rows_sql = _build_union_query([self], self._columns)
                self._db.execute(f"SELECT count(COLUMNS(*)) FROM {rows_sql}").fetchall()
                self._errors = []
            except _DIRECT_READ_ERRORS:
                numbered_query, row_errors = self._build_numbered_query()
                self._errors = row_errors + self._collect_value_errors(numbered_query)
        return self._errors

    def _is_text_column(self, column: Column) -> bool:
        return column.name in self._column_indexes and column.name not in self._native_types

    def _build_parse_sql(self, column: Column) -> str:
        decimal_mark = "."
        if column.name in self._list_text_number_columns():
            if self._decimal_mark is None:
                self._decimal_mark = self._find_decimal_mark()
            decimal_mark = self._decimal_mark
        return column.column_type.parse_sql.format(
            text=f'"{column.name}"',
            delimiter=self.delimiter,
            column_count=self._column_count,
            decimal_mark=decimal_mark,
            may_have_control_characters=self._may_have_control_characters,
        )

    def _build_directory_value_sql(self, index: int) -> str | None:
        """Return the SQL value of the directory column at `index`, or None for a file column."""
        if index not in self._directory_values:
            return None
        # A directory's name can contain bytes that are not UTF-8, and SQL cannot contain NUL.
        value = self._directory_values[index].encode(errors="replace").decode()
        return f"concat({', chr(0), '.join(map(quote_sql_literal, value.split(chr(0))))})"

    def _list_text_number_columns(self) -> list[str]:
        """Return the names of the decimal number columns that the raw query returns as text."""
        return [
            column.name
            for column in self._present_columns
            if _is_number_column(column) and self._is_text_column(column)
        ]

    def _find_decimal_mark(self) -> str:
        """Return the file's decimal mark, "." or ",", or the empty string if it is ambiguous.

        The default mark is "," if the delimiter is a semicolon, and "." otherwise. The default mark
        is a candidate if any number contains it. The other mark is a candidate only if a number
        uses it where it cannot separate thousands, as in "5,25". The result is ambiguous unless
        there is exactly one candidate.
        """
        usual_mark = "," if self.delimiter == ";" else "."
        values_sql = ", ".join(f'"{name}"' for name in self._list_text_number_columns())
        is_unambiguous_by_mark = dict(
            self._db.execute(
                f"""SELECT if(contains(value, ','), ',', '.') AS mark, bool_or(
                    mark = '{usual_mark}'
                    OR NOT regexp_full_match(value, '{AMBIGUOUS_NUMBER_PATTERN}')
                )
                FROM (SELECT unnest([{values_sql}]) AS value FROM ({self.build_raw_query()}))
                WHERE contains(value, ',') OR (contains(value, '.') AND trim(value) <> '.')
                GROUP BY mark"""
            ).fetchall()
        )
        marks = [mark for mark, is_unambiguous in is_unambiguous_by_mark.items() if is_unambiguous]
        return str(marks[0]) if len(marks) == 1 else ""

    def _build_value_sql(self, column: Column, on_invalid_sql: str) -> str:
        """Return SQL for the column's typed value. An invalid value yields `on_invalid_sql`."""
        quoted_name = f'"{column.name}"'
        sql_type = column.column_type.sql_type
        if column.name not in self._column_indexes:
            value_sql = f"NULL::{sql_type}"
        elif column.name in self._native_types:
            value_sql = f"{quoted_name}::{sql_type}"
        elif column.required and not column.fallback_column:
            # A missing value and an invalid one are both errors, so one test is enough.
            value_sql = self._build_parse_sql(column)
        else:
            is_missing_sql = column.column_type.build_is_missing_sql(quoted_name)
            value_sql = f"""CASE WHEN {column.column_type.build_may_be_present_sql(quoted_name)}
            THEN coalesce(
                {self._build_parse_sql(column)},
                CASE WHEN NOT {is_missing_sql} THEN {on_invalid_sql} END
            ) END"""
        alternatives = [value_sql]
        if column.fallback_column and column.fallback_column.name in self._column_indexes:
            sql_function = "date" if sql_type == "DATE" else "year"
            fallback_sql = self._build_value_sql(column.fallback_column, on_invalid_sql)
            alternatives.append(f"{sql_function}({fallback_sql})")
        if column.required:
            alternatives.append(on_invalid_sql)
        return f"coalesce({', '.join(alternatives)})" if len(alternatives) > 1 else value_sql

    def _build_required_value_missing_sql(self, column: Column) -> str:
        """Return a SQL predicate: `column` is empty, so the row lacks a required value."""
        for candidate in self._columns:
            # If a file lacks a required date column, the datetime column is the date's only source.
            is_only_source = (
                column == candidate.fallback_column and candidate.name not in self._column_indexes
            )
            if candidate.required and (candidate is column or is_only_source):
                return f"{self._build_value_sql(candidate, 'NULL')} IS NULL"
        return "false"

    def _collect_value_errors(self, numbered_query: str) -> list[str]:
        """Return a message for the first invalid value of each column, in file order."""
        errors = []
        for column in self._present_columns:
            text_sql = f"""coalesce(trim("{column.name}"::VARCHAR), '')"""
            is_invalid_sql = (
                "false"
                if column.name in self._native_types
                else f"{self._build_parse_sql(column)} IS NULL"
            )
            [(line_number, value, row_count)] = self._db.execute(
                f"""SELECT min(line_number), arg_min({text_sql}, line_number), count(*)
                FROM ({numbered_query})
                WHERE CASE WHEN {column.column_type.build_is_missing_sql(text_sql)}
                    THEN {self._build_required_value_missing_sql(column)}
                    ELSE {is_invalid_sql} END"""
            ).fetchall()
            if row_count:
                actual = quote_value(value) if value else "an empty value"
                advice = find_advice(column.column_type.advice_rules, value)
                message = (
                    f"{self.name}, row {line_number}, column {column.name}: {actual} is not "
                    f"{column.column_type.expected_description}. {advice}"
                ).rstrip() + format_error_count(row_count)
                errors.append((line_number, self._column_indexes[column.name], message))
        return [message for _, _, message in sorted(errors)]


def _is_number_column(column: Column) -> bool:
    return column.column_type.parse_sql == NUMBER.parse_sql


def query_files[Result](
    readers: Sequence[TableReader], columns: Sequence[Column], run_query: Callable[[str], Result]
) -> Result:
    """Call `run_query` with a subquery for the typed rows of all `readers`.

    If the direct read fails, check the files and raise InputError for the first error. If the files
    have no error, call `run_query` again. `run_query` must therefore be safe to repeat after a
    failure.
    """
    try:
        return run_query(_build_union_query(readers, columns))
    except _DIRECT_READ_ERRORS:
        if errors := [error for reader in readers for error in reader.collect_errors()]:
            raise InputError(errors[0]) from None
    return run_query(_build_union_query(readers, columns))


def _build_union_query(readers: Sequence[TableReader], columns: Sequence[Column]) -> str:
    if not readers:
        select_list = ", ".join(
            f'NULL::{column.column_type.sql_type} AS "{column.name}"' for column in columns
        )
        return f"(SELECT {select_list} WHERE false)"
    # Files with the same typed query share it, so a table in many files is planned only once.
    raw_queries_by_typed_query = defaultdict(list)
    for reader in readers:
        typed_query = reader.build_typed_query(columns)
        raw_queries_by_typed_query[typed_query].append(f"({reader.build_raw_query()})")
    queries = [
        typed_query.replace("@raw_rows", " UNION ALL BY NAME ".join(raw_queries))
        for typed_query, raw_queries in raw_queries_by_typed_query.items()
    ]
    return f"({' UNION ALL '.join(queries)})"


def format_error_count(row_count: int) -> str:
    """Return a sentence to append to an error message if several rows have that error."""
    return f" {row_count:,} rows have this error." if row_count > 1 else ""
