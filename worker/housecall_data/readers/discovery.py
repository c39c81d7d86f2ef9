"""Assign the files of an export to tables.

A table is one file named after it, numbered files such as `person_1.csv`, or a directory named
after it. If a table has several files, each file is called a part.
"""

import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path, PurePath

from housecall_core.errors import InputError
from housecall_core.omop import ALL_TABLE_COLUMNS
from housecall_data.readers.file_listing import list_files
from housecall_data.readers.schema import COHORT_TABLE, get_table_columns
from housecall_data.readers.table_source import TableSource, remove_table_extension
from housecall_data.readers.transaction_logs import COMMIT_MARKER_PATTERN, check_no_superseded_files

_NAME_TEMPLATE = (
    r"(?:\w+\.|cdm_|omop_)?(?P<table>{})(?P<part_number>[_. -]?(?:[\d_.-]|part)*[\d_.-])?"
)
_TABLE_NAME_PATTERN = re.compile(_NAME_TEMPLATE.format("|".join(ALL_TABLE_COLUMNS)))
_COHORT_NAME_PATTERN = re.compile(_NAME_TEMPLATE.format(COHORT_TABLE))
# Inside a table's directory, such a name indicates a hidden file, a copy or an unfinished write.
_NOT_A_PART_PATTERN = re.compile(
    r"^[._]|\(\d+\)|(?<![a-z0-9])(copy|old|bak|backup|archive|te?mp|readme|license)(?![a-z0-9])"
)
# Redshift and Athena list the parts of a table in such a file.
_MANIFEST_PATTERN = re.compile(r"(.*[_-])?manifest(\.csv|\.json)?")


@dataclass(frozen=True)
class ExportContents:
    table_sources: dict[str, list[TableSource]]
    # The files that belong to no table.
    other_files: list[TableSource]


@dataclass(frozen=True)
class TableLocation:
    """The file or directory whose name assigns a file to a table."""

    table: str
    relative_path: PurePath
    is_numbered: bool


def find_tables(source_path: Path, scratch_directory: Path) -> ExportContents:
    """Group the files under `source_path` by table. Raise InputError if that is ambiguous."""
    files = list_files(source_path, scratch_directory)
    check_no_superseded_files(files, lambda file: locate_table(file) is not None)
    locations_by_table: dict[str, list[tuple[TableSource, TableLocation]]] = defaultdict(list)
    other_files = []
    for file in files:
        location = locate_table(file)
        if COMMIT_MARKER_PATTERN.fullmatch(file.relative_path.name) or (
            location and _MANIFEST_PATTERN.fullmatch(file.relative_path.name)
        ):
            continue
        if location and _is_readable_part(file, location):
            locations_by_table[location.table].append((file, location))
        else:
            other_files.append(file)
    for locations in locations_by_table.values():
        _check_no_duplicate_files(locations)
    table_sources = {
        table: [file for file, _ in locations] for table, locations in locations_by_table.items()
    }
    return ExportContents(table_sources, other_files)


def find_cohort_parts(contents: ExportContents) -> list[TableSource]:
    """Return the files of the `cohort` table. Raise InputError if there are two copies of it."""
    locations = [
        (file, location)
        for file in contents.other_files
        if is_cohort_part(file) and (location := locate_table(file, _COHORT_NAME_PATTERN))
    ]
    check_no_superseded_files(
        contents.other_files, lambda file: locate_table(file, _COHORT_NAME_PATTERN) is not None
    )
    _check_no_duplicate_files(locations)
    return [file for file, _ in locations]


def is_cohort_part(file: TableSource) -> bool:
    location = locate_table(file, _COHORT_NAME_PATTERN)
    return location is not None and _is_readable_part(file, location)


def match_table_name(name: str) -> str | None:
    """Return the table that `name` denotes. `name` must be in lower case, with no extension."""
    name_match = _TABLE_NAME_PATTERN.fullmatch(name)
    return name_match["table"] if name_match else None


def locate_table(
    file: TableSource, name_pattern: re.Pattern[str] = _TABLE_NAME_PATTERN
) -> TableLocation | None:
    """Return the table named by the file or, failing that, by its nearest directory.

    A directory may have an extension, as in Spark's `person.parquet/part-0.parquet`.
    """
    for path in (file.relative_path, *file.relative_path.parents):
        stem = remove_table_extension(path.name.lower().removesuffix(".zip"))
        if name_match := name_pattern.fullmatch(stem):
            return TableLocation(name_match["table"], path, bool(name_match["part_number"]))
    return None


def _is_readable_part(file: TableSource, location: TableLocation) -> bool:
    if location.relative_path == file.relative_path:
        return file.has_readable_extension
    names = file.relative_path.relative_to(location.relative_path).parts
    return file.has_readable_extension and not any(
        "=" not in name and _NOT_A_PART_PATTERN.search(name.lower()) for name in names
    )


def _check_no_duplicate_files(locations: list[tuple[TableSource, TableLocation]]) -> None:
    """Raise InputError unless the files are distinct parts of one table.

    Two copies of a table would duplicate its rows.
    """
    seen_files: dict[object, TableSource] = {}
    for file, location in locations:
        # Two links to one file, or one name with two extensions, are copies.
        for key in ((file.path.resolve(), file.zip_member), file.relative_path.parent / file.stem):
            if key in seen_files:
                raise _build_duplicate_error(seen_files[key], file, location.table)
            seen_files[key] = file
    for first, second in pairwise(locations):
        if _get_layout(*first) != _get_layout(*second):
            raise _build_duplicate_error(first[0], second[0], first[1].table)


def _get_layout(file: TableSource, location: TableLocation) -> object:
    """Return a value that is equal for all parts of one copy of a table.

    Parts have the same format and depth. Their paths may differ only in part numbers, in the value
    of a `column=value` directory for one of the table's own columns, and in the names below the
    table's directory.
    """
    columns = [column.name for column in get_table_columns(location.table)]
    # A name without a part number denotes the whole table.
    path = location.relative_path.parent if location.is_numbered else location.relative_path
    names = []
    is_in_table_directory = False
    for name in path.parts:
        column, equals_sign, _ = name.lower().partition("=")
        is_variable = equals_sign and (is_in_table_directory or column in columns)
        names.append(column if is_variable else name)
        is_in_table_directory |= match_table_name(remove_table_extension(name)) == location.table
    return file.is_parquet, len(file.relative_path.parts), location.is_numbered, names


def _build_duplicate_error(first: TableSource, second: TableSource, table: str) -> InputError:
    return InputError(
        f"Both {first.name} and {second.name} contain the table {table}. "
        f"Remove one or, if they are parts of the table, name them "
        f"{table}_1, {table}_2 and so on, in one directory and one format."
    )
