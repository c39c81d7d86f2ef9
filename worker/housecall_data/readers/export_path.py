"""The path of an export, with the facts about the export that its files do not hold."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any


class ExportPath(Path):
    """The path of an export that is a copy of a database, or that has an outside vocabulary.

    `OmopExport` reads the attributes. A path derived from an ExportPath is a plain Path. In a
    formatted string, the copy of a database appears as the database's URL.
    """

    def __init__(
        self,
        path: Path,
        *,
        database_url: str | None = None,
        table_names: Mapping[str, str] | None = None,
        vocabulary_path: Path | None = None,
    ) -> None:
        super().__init__(path)
        # The URL without credentials, if the directory is a copy of a database.
        self.database_url = database_url
        # Each copied table's qualified name in the database, by the name of the table's file.
        self.table_names = table_names or {}
        self.vocabulary_path = vocabulary_path

    def with_segments(self, *segments: str | PathLike[str]) -> Any:
        return Path(*segments)

    def __format__(self, format_spec: str) -> str:
        return format(self.database_url or str(self), format_spec)


def describe_source(source_path: Path) -> str:
    """Return the absolute path of an export, or the URL of its database without credentials."""
    database_url = source_path.database_url if isinstance(source_path, ExportPath) else None
    return database_url or str(source_path.absolute())
