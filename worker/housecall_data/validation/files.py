"""Report which of an export's files, tables and columns a split omits."""

from collections.abc import Collection, Iterator
from pathlib import Path

from housecall_core.errors import InputError
from housecall_core.omop import PATIENT_TABLES, PRIMARY_TABLE_COLUMNS
from housecall_data.readers.omop_export import OmopExport
from housecall_data.readers.part_checks import find_part_problems
from housecall_data.validation.findings import Finding, build_error, build_warning

_MAX_LISTED_FILE_COUNT = 50


def find_unread_files(export: OmopExport, ignored_paths: Collection[Path] = ()) -> list[Finding]:
    """Return an error for each unread file that resembles a table, and a warning for the rest."""
    resolved_paths = {path.resolve() for path in ignored_paths}
    cohort_files = set(export.cohort_files)
    findings, other_names = [], []
    for file in export.unread_files:
        if file.source.path.resolve() in resolved_paths:
            continue
        if file.error_message:
            finding_id = f"unread-file:{file.relative_path}"
            findings.append(build_error(finding_id, file.error_message, file.resembled_table))
        elif file.source not in cohort_files:
            other_names.append(file.relative_path)
    if other_names:
        names_text = ", ".join(other_names[:_MAX_LISTED_FILE_COUNT])
        if unlisted_count := len(other_names[_MAX_LISTED_FILE_COUNT:]):
            names_text += f", and {unlisted_count:,} more"
        message = f"These files are not tables that Housecall reads: {names_text}."
        findings.append(build_warning("other-files", message))
    return findings


def find_part_errors(export: OmopExport) -> list[Finding]:
    """Return an error for each table that lacks a part, or has two copies of a part."""
    return [
        build_error(problem.finding_id, problem.message, problem.table)
        for problem in find_part_problems(export)
    ]


def find_omitted_data(export: OmopExport) -> Iterator[Finding]:
    """Yield a warning for the patient tables, and for the columns, that a split omits."""
    omitted_tables = [
        table
        for table in PATIENT_TABLES
        if table in export.table_sources and table not in PRIMARY_TABLE_COLUMNS
    ]
    if omitted_tables:
        message = f"A split omits these tables: {', '.join(omitted_tables)}."
        yield build_warning("omitted-tables", message)
    for table in PRIMARY_TABLE_COLUMNS:
        try:
            column_names = export.list_ignored_columns(table)
        except InputError:
            # `TableInspector` reports a table that cannot be opened.
            continue
        if column_names:
            yield build_warning(
                f"unread-columns:{table}",
                f"{table}: columns that are not in CDM 5.3, and are not read: "
                f"{', '.join(column_names)}.",
                table,
            )
