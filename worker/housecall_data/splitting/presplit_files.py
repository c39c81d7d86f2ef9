"""Decide which files of a ready split are released, and find file errors that could lose rows."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from housecall_core.contract import TRAINING_PARTITION
from housecall_core.omop import PATIENT_TABLES
from housecall_data.readers.omop_export import OmopExport
from housecall_data.splitting.column_availability import COLUMN_AVAILABILITY
from housecall_data.validation.files import find_part_errors, find_unread_files
from housecall_data.validation.findings import Finding, build_error, list_errors

# These tables repeat the records of other tables, in a form that neither `[hide]` nor the leakage
# checks cover.
_DERIVED_TABLES = tuple(table for table in PATIENT_TABLES if table not in COLUMN_AVAILABILITY)


def exclude_files(directory_name: str, export: OmopExport, person_files: Collection[Path]) -> None:
    """Remove from `export` the tables that a container must not receive, and log each omission.

    `directory_name` is the path of a partition or a batch, relative to the split.
    """
    log_progress = export.workspace.log_progress
    excluded_files = [
        file.source for file in export.unread_files if file.source.path not in person_files
    ]
    for table in _DERIVED_TABLES:
        excluded_files += export.table_sources.pop(table, [])
    if directory_name != TRAINING_PARTITION:
        # Under the mortality contract, the deaths are the labels.
        excluded_files += export.table_sources.pop("death", [])
    for file in excluded_files:
        log_progress(
            f"Left out {directory_name}/{file.relative_path}: containers do not receive this file."
        )
    for table in export.table_sources:
        if ignored_columns := export.list_ignored_columns(table):
            log_progress(
                f"Left out columns of {directory_name}/{table} that are not in CDM 5.3: "
                f"{', '.join(ignored_columns)}."
            )


def find_file_errors(
    exports: Mapping[str, OmopExport], person_files: Collection[Path]
) -> Iterator[Finding]:
    """Yield the errors about files: unread tables, missing or duplicated parts, and absent tables.

    `exports` is keyed by the path of a partition or a batch, relative to the split.
    """
    for directory_name, export in exports.items():
        yield from list_errors(find_unread_files(export, person_files))
        yield from find_part_errors(export)
        for table in COLUMN_AVAILABILITY.keys() - export.table_sources.keys() - {"death"}:
            if any(table in other.table_sources for other in exports.values()):
                yield build_error(
                    f"table-in-one-partition:{table}",
                    f"{export.source_path} has no {table} table, but the other partition has one. "
                    f"Add the table to {directory_name}, or remove it from the other partition.",
                    table,
                )
