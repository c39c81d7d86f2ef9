"""Refuse a table that needs a transaction log to distinguish current from superseded files.

Reading every file of such a table would bring back its deleted and overwritten rows.
"""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import PurePath

from housecall_core.errors import InputError
from housecall_data.readers.table_source import TableSource

# Each pattern matches the relative path of a file. Its first group is the table's directory.
_PATH_PATTERN_BY_FORMAT = {
    "a Delta table": re.compile(r"(.*/|)_delta_log/.*"),
    "an Iceberg table": re.compile(r"(.*/|)metadata/[^/]*\.metadata\.json(\.gz)?"),
    "a Hudi table": re.compile(r"(.*?/|)\.hoodie(/.*|_partition_metadata[^/]*)"),
    "a Hive ACID table": re.compile(r"(.*/|)(delete_)?delta_\d{7,}_\d{7,}[^/]*/.*"),
    "a Spark streaming table": re.compile(r"(.*/|)_spark_metadata/.*"),
}
# Databricks writes these beside plain CSV and Parquet parts.
COMMIT_MARKER_PATTERN = re.compile(r"_(started|committed)_(\w+)")
_REMEDY = (
    "Query the table with the tool that wrote it, and save the result in a new directory as plain "
    "Parquet or CSV."
)


def check_no_superseded_files(
    files: Sequence[TableSource], is_table_file: Callable[[TableSource], bool]
) -> None:
    """Raise InputError if a transaction log governs a file for which `is_table_file` is true."""
    table_files = [file for file in files if is_table_file(file)]
    format_by_directory = {
        PurePath(match[1]): table_format
        for file in files
        for table_format, pattern in _PATH_PATTERN_BY_FORMAT.items()
        if (match := pattern.fullmatch(file.relative_path.as_posix()))
    }
    for file in table_files:
        for directory in reversed(file.relative_path.parents):
            if table_format := format_by_directory.get(directory):
                root = file.name[: -len(file.relative_path.as_posix())]
                raise InputError(
                    f"{PurePath(root, directory)} is {table_format}, whose files can include "
                    f"deleted and superseded rows. {_REMEDY}"
                )
    _check_commit_markers(table_files)


def _check_commit_markers(files: Sequence[TableSource]) -> None:
    """Raise InputError for a part that Databricks' commit markers show to be obsolete."""
    paths = {file.relative_path for file in files}
    for file in files:
        if not (marker := COMMIT_MARKER_PATTERN.fullmatch(file.relative_path.name)):
            continue
        directory = file.relative_path.parent
        if marker[1] == "started":
            has_obsolete_part = directory / f"_committed_{marker[2]}" not in paths and any(
                path.parent == directory and f"-tid-{marker[2]}-" in path.name for path in paths
            )
        else:
            has_obsolete_part = any(directory / name in paths for name in _read_removed_names(file))
        if has_obsolete_part:
            raise InputError(
                f"{file.name} shows that its directory has superseded or uncommitted parts. "
                f"{_REMEDY}"
            )


def _read_removed_names(commit_marker: TableSource) -> list[str]:
    with commit_marker.open_uncompressed() as file:
        try:
            return [str(name) for name in json.loads(file.read() or "{}").get("removed", [])]
        except ValueError, AttributeError, TypeError:
            raise InputError(
                f"{commit_marker.name} is not a valid commit marker. {_REMEDY}"
            ) from None
