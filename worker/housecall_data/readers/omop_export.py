"""Query the tables of an OMOP export."""

from collections.abc import Callable, Collection, Mapping
from functools import cached_property, partial
from pathlib import Path

from housecall_core.errors import InputError
from housecall_core.omop import CONCEPT_COLUMN_BY_TABLE
from housecall_core.text_encoding import Encoding
from housecall_data.readers.base import TableReader, query_files
from housecall_data.readers.csv_reader import CsvReader
from housecall_data.readers.discovery import find_cohort_parts, find_tables, is_cohort_part
from housecall_data.readers.export_path import ExportPath
from housecall_data.readers.parquet_reader import ParquetReader
from housecall_data.readers.schema import COHORT_TABLE, VOCABULARY_TABLES, get_table_columns
from housecall_data.readers.table_source import TableSource
from housecall_data.readers.unread_files import (
    UnreadFile,
    check_table_formats,
    classify_unread_files,
)
from housecall_data.workspace import Connection, Workspace


class OmopExport:
    """A directory or zip of OMOP tables. Each table may consist of several files.

    `encoding` applies to every CSV file. If `source_path` is an ExportPath with a vocabulary, the
    vocabulary's tables replace the export's.
    """

    def __init__(
        self, source_path: Path, workspace: Workspace, *, encoding: Encoding = "utf-8"
    ) -> None:
        self.source_path = source_path
        self.workspace = workspace
        self.encoding = encoding
        self._contents = find_tables(source_path, workspace.directory)
        check_table_formats(self._contents)
        self.table_sources: dict[str, list[TableSource]] = dict(self._contents.table_sources)
        self._readers: dict[TableSource, TableReader] = {}
        if isinstance(source_path, ExportPath) and source_path.vocabulary_path:
            self._add_vocabulary(source_path.vocabulary_path)

    def _add_vocabulary(self, vocabulary_path: Path) -> None:
        vocabulary = OmopExport(vocabulary_path, self.workspace, encoding=self.encoding)
        for file in vocabulary.unread_files:
            if file.resembled_table in VOCABULARY_TABLES:
                raise InputError(file.error_message)
        tables = [table for table in VOCABULARY_TABLES if table in vocabulary.table_sources]
        if not tables:
            raise InputError(
                f"--vocabulary: {vocabulary_path} has none of the tables "
                f"{', '.join(VOCABULARY_TABLES)}."
            )
        self.table_sources |= {table: vocabulary.table_sources[table] for table in tables}

    @property
    def cohort_files(self) -> list[TableSource]:
        """The files that `add_cohort_table` would read."""
        return list(filter(is_cohort_part, self._contents.other_files))

    def add_cohort_table(self) -> None:
        """Make `cohort` one of the export's tables, if the export has files for it.

        The table is read only on request, since an unrelated file may well be named cohort.csv.
        """
        if parts := find_cohort_parts(self._contents):
            self.table_sources[COHORT_TABLE] = parts

    @cached_property
    def unread_files(self) -> list[UnreadFile]:
        """The files that belong to no table, each with the table that it resembles, if any."""
        return classify_unread_files(self._contents, self.workspace, self.encoding)

    def check_unread_files(self) -> None:
        """Raise InputError for the first unread file that resembles a table."""
        for file in self.unread_files:
            if file.error_message:
                raise InputError(file.error_message)

    def require_table(self, table: str, message_suffix: str = "") -> None:
        """Raise InputError, ending in `message_suffix`, if the export has no file for `table`."""
        if table not in self.table_sources:
            raise InputError(f"{self.source_path} has no {table} table{message_suffix}.")

    def open_reader(self, table: str, table_source: TableSource) -> TableReader:
        """Return the cached reader of one file, extracting the file on first use."""
        if table_source not in self._readers:
            path = table_source.extract_file(self.workspace.directory)
            columns = get_table_columns(table)
            encoding = "utf-8" if table_source.is_database_copy else self.encoding
            open_file = (
                ParquetReader if table_source.is_parquet else partial(CsvReader, encoding=encoding)
            )
            reader: TableReader = open_file(
                self.workspace.db,
                path,
                columns,
                name=table_source.name,
                directory_columns=table_source.directory_columns,
            )
            # The concept column must exist, although its values may be empty.
            concept_column = CONCEPT_COLUMN_BY_TABLE.get(table) if table != "death" else None
            if any(
                column.name == concept_column and not reader.has_column(column)
                for column in columns
            ):
                raise InputError(f"{table_source.name}: there is no column {concept_column}.")
            self._readers[table_source] = reader
        return self._readers[table_source]

    def open_readers(self, table: str) -> list[TableReader]:
        return [self.open_reader(table, source) for source in self.table_sources.get(table, [])]

    def list_present_columns(self, table: str) -> list[str]:
        """Return the columns that at least one file has, or all columns if there is no file."""
        readers = self.open_readers(table)
        return [
            column.name
            for column in get_table_columns(table)
            if not readers or any(reader.has_column(column) for reader in readers)
        ]

    def list_ignored_columns(self, table: str) -> list[str]:
        """Return the sorted names of the columns that the table's files have but CDM 5.3 lacks."""
        readers = self.open_readers(table)
        return sorted({name for reader in readers for name in reader.ignored_columns})

    def query_table(
        self,
        table: str,
        query: str,
        parameters: Mapping[str, object] | None = None,
        *,
        columns: Collection[str] | None = None,
    ) -> Connection:
        """Run `query`, in which `@rows` stands for `columns` of `table` (by default, all).

        An absent table has no rows. `query` should aggregate or create a table, so that all rows
        are read before this method returns. Otherwise some rows are read only when the caller
        fetches the result, and an invalid value in those rows raises a DuckDB error, not
        InputError.
        """
        db = self.workspace.db
        return self.scan_table(
            table,
            lambda rows_sql: db.execute(query.replace("@rows", rows_sql), parameters),
            columns,
        )

    def scan_table[Result](
        self, table: str, run_query: Callable[[str], Result], columns: Collection[str] | None
    ) -> Result:
        """Call `run_query`, once or twice, with a subquery for the rows: see `query_files`."""
        selected_columns = [
            column
            for column in get_table_columns(table)
            if columns is None or column.name in columns
        ]
        return query_files(self.open_readers(table), selected_columns, run_query)

    def load_table(self, table: str) -> None:
        """Copy `table` into a temporary table of the same name in the workspace."""
        self.query_table(table, f"CREATE OR REPLACE TEMP TABLE {table} AS FROM @rows")
