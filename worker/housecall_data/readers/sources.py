"""Open a source, which is the path of an export or the URL of a PostgreSQL database."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from housecall_core.errors import InputError, build_missing_extra_error
from housecall_core.temporary_directories import create_temporary_directory
from housecall_data.readers.export_path import ExportPath
from housecall_data.readers.schema import VOCABULARY_TABLES
from housecall_data.workspace import ProgressLogger

# Any URL or connection string. Such text may hold a password, so it is never quoted as a path.
_CONNECTION_STRING_PATTERN = re.compile(r"://|(^|[\s;])(password|pwd)\s*=", re.IGNORECASE)


def is_connection_string(text: str) -> bool:
    return bool(_CONNECTION_STRING_PATTERN.search(text))


@contextmanager
def open_source(
    source: str,
    scratch_directory: Path,
    *,
    vocabulary_path: Path | None = None,
    log_progress: ProgressLogger = lambda _: None,
) -> Iterator[Path]:
    """Yield the path of the export that `source` names, for `OmopExport`.

    A database is copied to a private directory in `scratch_directory`, which is deleted on exit.
    `vocabulary_path` is a directory or zip whose vocabulary tables replace the export's.
    """
    if not is_connection_string(source):
        yield ExportPath(Path(source), vocabulary_path=vocabulary_path)
        return
    if not source.startswith(("postgresql://", "postgres://")):
        raise InputError(
            "SOURCE must be a directory, a zip, or a URL that begins with postgresql://. "
            "Export the tables of any other database to CSV or Parquet files."
        )
    with create_temporary_directory(scratch_directory) as directory:
        excluded_tables = VOCABULARY_TABLES if vocabulary_path else ()
        database_url, table_names = _copy_database(source, directory, excluded_tables, log_progress)
        yield ExportPath(
            directory,
            database_url=database_url,
            table_names=table_names,
            vocabulary_path=vocabulary_path,
        )


def _copy_database(
    source: str, directory: Path, excluded_tables: Collection[str], log_progress: ProgressLogger
) -> tuple[str, dict[str, str]]:
    """Return the database's URL without credentials, and the result of `copy_snapshot`."""
    try:
        from housecall_data.readers.database_snapshot import copy_snapshot
        from housecall_data.readers.database_url import parse_database_url
    except ModuleNotFoundError as error:
        raise build_missing_extra_error("A postgresql:// source", error, "postgresql") from None
    url = parse_database_url(source)
    table_names = copy_snapshot(url, directory, log_progress, excluded_tables=excluded_tables)
    return url.public_url, table_names
