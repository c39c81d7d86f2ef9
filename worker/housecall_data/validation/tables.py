"""Inspect a table on its own: read every value, count its rows, and count its blemishes.

A blemish is an irregularity that real exports have, and that changes no label.
"""

from collections.abc import Iterator

from housecall_core.errors import InputError
from housecall_core.omop import (
    ALL_TABLE_COLUMNS,
    CONCEPT_COLUMN_BY_TABLE,
    DATE_COLUMN_BY_TABLE,
    PATIENT_TABLES,
    PRIMARY_TABLE_COLUMNS,
)
from housecall_data.cohorts.birth_dates import build_birth_dates_query
from housecall_data.readers.omop_export import OmopExport
from housecall_data.validation.findings import (
    Finding,
    build_error,
    build_warning,
    reaches_error_threshold,
)
from housecall_data.validation.people import check_conflicting_people

_VISIT_TABLE = "visit_occurrence"
_VISIT_ID_COLUMN = "visit_occurrence_id"


class TableInspector:
    """Inspects each table at most once.

    Inspect `person` first, and `visit_occurrence` before the tables that refer to visits.
    Inspecting a valid `person` table creates the workspace tables `person` and `birth_dates`.
    """

    def __init__(self, export: OmopExport) -> None:
        self._export = export
        self._workspace = export.workspace
        # Only tables that can be read have a row count.
        self.row_counts: dict[str, int] = {}
        self.findings_by_table: dict[str, list[Finding]] = {}

    def inspect_table(self, table: str) -> None:
        if table in self.findings_by_table:
            return
        with self._workspace.track_step(f"Checking {table}"):
            try:
                row_count = self._load_keys(table)
                # Loading `person` has already read all of its values.
                has_unread_values = row_count and table != "person"
                messages = list(self._collect_read_errors(table)) if has_unread_values else []
            except InputError as error:
                messages = list(self._collect_read_errors(table)) or [str(error)]
            if messages:
                findings = self._build_read_findings(table, messages)
            else:
                self.row_counts[table] = row_count
                findings = list(self._check_rows(table))
        self.findings_by_table[table] = findings

    def _build_read_findings(self, table: str, messages: list[str]) -> list[Finding]:
        finding_id = f"unreadable:{table}"
        if self._is_split_affected(table):
            return [build_error(finding_id, text, table, acceptable=False) for text in messages]
        return [
            build_warning(finding_id, f"{text} A split does not need these values.", table)
            for text in messages
        ]

    def _collect_read_errors(self, table: str) -> Iterator[str]:
        for table_source in self._export.table_sources[table]:
            try:
                yield from self._export.open_reader(table, table_source).collect_errors()
            except InputError as error:
                yield str(error)

    def _is_split_affected(self, table: str) -> bool:
        """Return whether every split would fail on the errors of `table`."""
        if table != "concept":
            return table in PRIMARY_TABLE_COLUMNS
        # The data dictionary needs only two columns.
        try:
            self._export.query_table(
                table, "SELECT count(COLUMNS(*)) FROM @rows", columns=("concept_id", "concept_name")
            )
        except InputError:
            return True
        return False

    def _load_keys(self, table: str) -> int:
        """Load the key and date columns of `table` into the workspace, and return its row count."""
        keys_table = _get_keys_table_name(table)
        if table == "person":
            self._export.load_table(table)
            self._workspace.db.execute(
                f"CREATE OR REPLACE TEMP TABLE birth_dates AS {build_birth_dates_query(table)}"
            )
        else:
            date_column = DATE_COLUMN_BY_TABLE.get(table)
            column_names = (
                ALL_TABLE_COLUMNS[table][0],
                _get_primary_key(table),
                _VISIT_ID_COLUMN,
                date_column,
                f"{date_column}time",
                _get_end_date_column(table),
            )
            self._export.query_table(
                table,
                f"CREATE OR REPLACE TEMP TABLE {keys_table} AS FROM @rows",
                columns=[name for name in column_names if name],
            )
        return self._workspace.count_rows(keys_table)

    def _check_rows(self, table: str) -> Iterator[Finding]:
        total_count = self.row_counts[table]
        for kind, description, from_clause in self._list_blemishes(table) if total_count else ():
            row_count = self._workspace.count_rows(f"(FROM {from_clause})")
            finding_id = f"{kind}:{table}"
            if kind == "unknown-people" and (
                error := find_unknown_people_error(table, row_count, total_count)
            ):
                yield error
            elif row_count:
                message = f"{table}: {description}: {row_count:,}."
                yield build_warning(f"{finding_id}:{row_count}", message, table)
        if table == "person":
            yield from check_conflicting_people(self._workspace)

    def _list_blemishes(self, table: str) -> Iterator[tuple[str, str, str]]:
        """Yield the kind, the description and the FROM clause of each blemish of `table`."""
        keys_table = _get_keys_table_name(table)
        if key := _get_primary_key(table):
            yield (
                "duplicate-keys",
                f"rows with a repeated {key} (duplicate keys)",
                f"""{keys_table} WHERE {key} NOTNULL
                QUALIFY row_number() OVER (PARTITION BY {key}) > 1""",
            )
        date_column = DATE_COLUMN_BY_TABLE.get(table)
        if table not in PATIENT_TABLES or date_column is None:
            return
        if "person" in self.row_counts:
            yield (
                "unknown-people",
                "rows whose person_id is not in person (unknown people)",
                f"{keys_table} ANTI JOIN birth_dates USING (person_id)",
            )
            yield (
                "before-birth",
                "rows dated before the person's birth",
                f"{keys_table} JOIN birth_dates USING (person_id) WHERE {date_column} < birth_date",
            )
        # An orphan is a visit id that matches no visit of the row's person. Without a visit table,
        # every visit id is an orphan. If that table is invalid or uninspected, skip the check.
        has_visits = _VISIT_TABLE in self.row_counts
        can_check_visits = has_visits or _VISIT_TABLE not in self._export.table_sources
        has_references = _VISIT_ID_COLUMN in ALL_TABLE_COLUMNS[table] and table != _VISIT_TABLE
        if has_references and can_check_visits:
            anti_join = f"ANTI JOIN {_VISIT_TABLE}_keys USING (person_id, {_VISIT_ID_COLUMN})"
            yield (
                "orphan-visit-ids",
                f"rows whose {_VISIT_ID_COLUMN} is not a visit of that person (orphan visit ids)",
                f"""{keys_table} records {anti_join if has_visits else ""}
                WHERE records.{_VISIT_ID_COLUMN} NOTNULL""",
            )
        if end_column := _get_end_date_column(table):
            yield (
                "end-before-start",
                "rows that end before they start",
                f"{keys_table} WHERE {end_column} < {date_column}",
            )
        if f"{date_column}time" in ALL_TABLE_COLUMNS[table]:
            yield (
                "datetime-on-other-day",
                f"rows whose {date_column}time is on another day than their {date_column}",
                f"{keys_table} WHERE {date_column}time::DATE <> {date_column}",
            )


def find_unknown_people_error(table: str, row_count: int, total_count: int) -> Finding | None:
    """Return an error if `row_count` rows of unknown people are too many for a warning."""
    # Only clinical records count as lost data. An observation period does not.
    if table not in CONCEPT_COLUMN_BY_TABLE or not reaches_error_threshold(row_count, total_count):
        return None
    return build_error(
        f"unknown-people:{table}",
        f"{row_count:,} of the {total_count:,} rows of {table} have a person_id that is not in "
        "person, and would be left out. Export the whole person table, with the same ids as the "
        "other tables.",
        table,
        count=row_count,
    )


def _get_primary_key(table: str) -> str | None:
    key = "person_id" if table == "death" else f"{table}_id"
    return key if key in ALL_TABLE_COLUMNS[table] else None


def _get_end_date_column(table: str) -> str | None:
    start_column = DATE_COLUMN_BY_TABLE.get(table, "")
    return start_column.replace("_start_", "_end_") if "_start_" in start_column else None


def _get_keys_table_name(table: str) -> str:
    """Return the workspace table that has the keys of `table`.

    `person` and `visit_occurrence` each have their own workspace table, since other tables refer to
    them. Each remaining OMOP table overwrites the workspace table `keys`.
    """
    return {"person": "person", _VISIT_TABLE: f"{_VISIT_TABLE}_keys"}.get(table, "keys")
