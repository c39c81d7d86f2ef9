"""Validate an export, on its own or for a question."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from housecall_core.errors import InputError
from housecall_core.omop import ALL_TABLE_COLUMNS, PRIMARY_TABLE_COLUMNS
from housecall_core.text_encoding import Encoding
from housecall_data.cohorts.attrition import AttritionStep
from housecall_data.questions.loading import resolve_labels_path
from housecall_data.questions.schema import Question
from housecall_data.readers.omop_export import OmopExport
from housecall_data.validation.files import find_omitted_data, find_part_errors, find_unread_files
from housecall_data.validation.findings import (
    Finding,
    FindingsError,
    build_error,
    build_warning,
    list_errors,
    reaches_error_threshold,
    resolve_findings,
)
from housecall_data.validation.question import QuestionValidator
from housecall_data.validation.tables import TableInspector
from housecall_data.workspace import ProgressLogger, open_workspace

# Inspecting a table takes two more passes over it. So a split inspects a table larger than this
# only if there may be an error to report. No error is missed, because the pass that writes the
# split detects every possible error in that table.
_MAX_INSPECTED_BYTES = 50_000_000
# The average row of a real table is at most this long, so a table's size divided by this number is
# a lower bound on its row count.
_MAX_ROW_BYTES = 2000


@dataclass(frozen=True)
class ValidationReport:
    # Only tables that can be read have a row count.
    row_counts: dict[str, int]
    issues: tuple[Finding, ...]
    as_of: date | None = None
    attrition: tuple[AttritionStep, ...] = ()

    @property
    def error_count(self) -> int:
        return len(list_errors(self.issues))


def validate_export(
    source_path: Path,
    scratch_directory: Path,
    *,
    question: Question | None = None,
    as_of: date | None = None,
    encoding: Encoding = "utf-8",
    log_progress: ProgressLogger = lambda _: None,
) -> ValidationReport:
    """Check every table, and `question` if given. `scratch_directory` will hold patient data."""
    with open_workspace(scratch_directory, log_progress=log_progress) as workspace:
        export = OmopExport(source_path, workspace, encoding=encoding)
        question_validator = QuestionValidator(export, question, as_of=as_of) if question else None
        validator = ExportValidator(export, question_validator)
        validator.run_checks()
        validator.inspect_all_tables()
        findings = validator.list_findings()
    if question_validator is None or list_errors(findings):
        return ValidationReport(validator.row_counts, findings)
    attrition = tuple(question_validator.cohort.attrition)
    return ValidationReport(validator.row_counts, findings, question_validator.as_of, attrition)


class ExportValidator:
    """Collects the findings about an export's files and tables, and about a question."""

    def __init__(self, export: OmopExport, question_validator: QuestionValidator | None) -> None:
        self._export = export
        self._question_validator = question_validator
        self._question = question_validator.question if question_validator else None
        self._inspector = TableInspector(export)
        self._tables = [table for table in ALL_TABLE_COLUMNS if table in export.table_sources]
        self._file_findings: list[Finding] = []

    @property
    def row_counts(self) -> dict[str, int]:
        row_counts = self._inspector.row_counts
        return {table: row_counts[table] for table in self._tables if table in row_counts}

    def run_checks(self) -> None:
        """Run every check, except the inspection of large tables."""
        export = self._export
        if "person" in export.table_sources:
            self._inspector.inspect_table("person")
        else:
            message = f"{export.source_path} has no person table. Add the table to the export."
            self._file_findings.append(
                build_error("table-absent:person", message, "person", acceptable=False)
            )
        labels_path = (
            resolve_labels_path(self._question, export.source_path) if self._question else None
        )
        self._file_findings += find_unread_files(export, [labels_path] if labels_path else [])
        self._file_findings += find_part_errors(export)
        self._file_findings += find_omitted_data(export)
        if self._question_validator:
            self._question_validator.run_checks(has_people="person" in self._inspector.row_counts)

    def inspect_all_tables(self) -> None:
        self._inspect_tables(self._tables)

    def inspect_small_tables(self) -> None:
        """Inspect the small tables. Always inspect `death`, because most splits do not read it."""
        self._inspect_tables(
            table
            for table in self._tables
            if table == "death" or self._get_size_bytes(table) <= _MAX_INSPECTED_BYTES
        )

    def list_uninspected_tables(self) -> list[str]:
        """Return the tables that a split reads, but whose rows were not checked for warnings."""
        return [
            table
            for table in self._tables
            if table in PRIMARY_TABLE_COLUMNS and table not in self._inspector.findings_by_table
        ]

    def search_for_concepts(self, tables: Iterable[str]) -> None:
        """Search each of `tables` for the concepts that a criterion selects in another table."""
        if self._question_validator:
            for table in tables:
                self._question_validator.other_tables.search_table(table)

    def inspect_tables_with_unknown_people(self, row_counts: Mapping[str, int]) -> None:
        """Inspect each table that may have enough rows of unknown people for an error.

        `row_counts` gives each table's number of rows whose person_id is not in `person`.
        """
        self._inspect_tables(
            table
            for table, row_count in row_counts.items()
            if reaches_error_threshold(row_count, self._get_size_bytes(table) // _MAX_ROW_BYTES)
        )

    def enforce_findings(self) -> tuple[Finding, ...]:
        """Return the findings. If any is an error, inspect all tables and raise FindingsError."""
        findings = self.list_findings()
        if list_errors(findings):
            self.inspect_all_tables()
            raise FindingsError(self.list_findings())
        return findings

    def list_findings(self) -> tuple[Finding, ...]:
        """Return the findings so far, as they are reported."""
        findings = list(self._file_findings)
        for table in self._tables:
            findings += self._inspector.findings_by_table.get(table, ())
        if self._question_validator:
            reported_messages = {finding.message for finding in list_errors(findings)}
            findings += self._question_validator.findings
            for table in self._tables:
                findings += self._question_validator.other_tables.findings_by_table.get(table, ())
            findings += [
                build_error("unreadable", message, acceptable=False)
                for message in self._question_validator.read_errors
                if message not in reported_messages
            ]
        return resolve_findings(
            [*findings, *self._find_unused_acceptances(findings)], self._question
        )

    def _inspect_tables(self, tables: Iterable[str]) -> None:
        for table in tables:
            self._inspector.inspect_table(table)
            if table in self._inspector.row_counts:
                self.search_for_concepts([table])

    def _find_unused_acceptances(self, findings: Sequence[Finding]) -> list[Finding]:
        accepted_ids = self._question.accepted_finding_ids if self._question else set()
        return [
            build_warning(
                f"acceptance-unused:{finding_id}",
                f"The question accepts the finding {finding_id}, which this export does not have.",
            )
            for finding_id in sorted(accepted_ids)
            if not any(finding.is_covered_by(finding_id) for finding in findings)
        ]

    def _get_size_bytes(self, table: str) -> int:
        """Return the size of `table` as CSV or, if a split omits `table`, its size on disk."""
        if table not in PRIMARY_TABLE_COLUMNS:
            paths = {source.path for source in self._export.table_sources[table]}
            return sum(path.stat().st_size for path in paths)
        try:
            return sum(reader.csv_size_bytes for reader in self._export.open_readers(table))
        except InputError:
            # With a size of 0, the table counts as small. Its inspection reports the error.
            return 0
