"""Write small exports from literal file contents, and read them back."""

import io
import zipfile
from pathlib import Path

import polars as pl

from housecall_data.readers.omop_export import OmopExport


def write_files(directory: Path, files: dict) -> Path:
    """Write each text or bytes value under its relative path. A Path becomes a symbolic link."""
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            path.symlink_to(content)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return directory


def build_parquet(rows: str | pl.DataFrame) -> bytes:
    """Return a Parquet file with `rows`, which is a data frame or CSV text."""
    if isinstance(rows, str):
        rows = pl.read_csv(rows.encode(), try_parse_dates=True)
    buffer = io.BytesIO()
    rows.write_parquet(buffer)
    return buffer.getvalue()


def build_zip(files: dict) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def read_columns(export: OmopExport, *columns: str, table: str = "measurement") -> list[tuple]:
    """Return the sorted values of `columns`."""
    query = f"SELECT {', '.join(columns)} FROM @rows ORDER BY ALL"
    return export.query_table(table, query, columns=columns).fetchall()
