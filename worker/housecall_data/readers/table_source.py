"""One file of an export, on disk or inside a zip."""

import gzip
import lzma
import os
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from compression import zstd
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath
from typing import IO

from housecall_core.errors import InputError
from housecall_core.files import is_regular_file, path_exists
from housecall_data.readers.csv_dialect import normalize_column_name
from housecall_data.workspace import is_literal_path

DECOMPRESSION_ERRORS = (
    zipfile.BadZipFile,
    gzip.BadGzipFile,
    zlib.error,
    lzma.LZMAError,
    zstd.ZstdError,
    EOFError,
    RuntimeError,
)
# A Parquet file is compressed internally, and its name may give the codec.
_CODEC_PATTERN = r"(?:\.(?:snappy|zstd?|gz|gzip|lz4|lz4raw|lz4hadoop|br|brotli))?"
_PARQUET_EXTENSION_PATTERN = re.compile(rf"{_CODEC_PATTERN}\.(?:parquet|parq|pq){_CODEC_PATTERN}$")
_EXTENSION_PATTERN = re.compile(
    rf"{_PARQUET_EXTENSION_PATTERN.pattern}|(?:\.(?:csv|tsv|txt))?(?:\.gz)?$"
)
_PARQUET_SIGNATURE = b"PAR1"
_GZIP_SIGNATURE = b"\x1f\x8b"
_HIVE_NULL_VALUE = "__HIVE_DEFAULT_PARTITION__"


def remove_table_extension(name: str) -> str:
    """Return `name` in lower case, without the extension of a format that Housecall reads."""
    return _EXTENSION_PATTERN.sub("", name.lower())


def decode_percent_escapes(text: str) -> str:
    # urllib has this function, but it can also open network connections, so the worker's packages
    # must not import it.
    decoded_bytes = re.sub(
        rb"%([0-9A-Fa-f]{2})", lambda match: bytes([int(match[1], 16)]), os.fsencode(text)
    )
    return decoded_bytes.decode(errors="surrogateescape")


@dataclass(frozen=True)
class TableSource:
    """A file of an export, on disk or inside a zip."""

    # The display name for messages. For a zip member, it is the path of the zip and of the member.
    name: str
    path: Path
    # The path below the export's root. A nested zip counts as a directory.
    relative_path: PurePath
    # The name of the file within `path`, if `path` is a zip.
    zip_member: str | None = None
    # Whether Housecall wrote the file, in UTF-8, as the copy of a table in a database.
    is_database_copy: bool = False

    @property
    def stem(self) -> str:
        return remove_table_extension(self.relative_path.name)

    @property
    def has_readable_extension(self) -> bool:
        """Whether the name has a CSV or Parquet extension, or no extension at all."""
        file_name = self.relative_path.name.lower()
        # Spark ends the names of some parts in a counter such as .c000.
        has_other_extension = "." in re.sub(r"\.c\d{3}$", "", self.stem)
        return not has_other_extension or self.stem != file_name.removesuffix(".gz")

    @property
    def is_parquet(self) -> bool:
        return (
            bool(_PARQUET_EXTENSION_PATTERN.search(self.name.lower()))
            or self._signature == _PARQUET_SIGNATURE
        )

    @property
    def is_gzipped(self) -> bool:
        return self._signature.startswith(_GZIP_SIGNATURE)

    @property
    def directory_columns(self) -> list[tuple[str, str]]:
        """The name and value of each directory such as `value_as_concept_id=9191` above the file.

        Warehouses call these Hive partitions. A missing value is the empty string.
        """
        pairs = (name.partition("=") for name in self.relative_path.parent.parts)
        return [
            (
                normalize_column_name(decode_percent_escapes(name)),
                "" if value == _HIVE_NULL_VALUE else decode_percent_escapes(value),
            )
            for name, equals_sign, value in pairs
            if equals_sign
        ]

    @contextmanager
    def open_uncompressed(self) -> Iterator[IO[bytes] | gzip.GzipFile]:
        """Open the file's uncompressed contents. Raise InputError if they cannot be read."""
        with self._open_stored_bytes() as file:
            yield gzip.GzipFile(fileobj=file) if self.is_gzipped else file

    def extract_file(self, scratch_directory: Path) -> Path:
        """Return the path of an uncompressed file that DuckDB can read.

        A compressed file is extracted into `scratch_directory`. If DuckDB would treat the path as a
        glob pattern, the result is a symbolic link in `scratch_directory`.
        """
        is_compressed = self.zip_member or self.is_gzipped
        if not is_compressed and is_literal_path(self.path):
            return self.path
        extracted_path = Path(tempfile.mkdtemp(dir=scratch_directory)) / "table"
        if is_compressed:
            with self.open_uncompressed() as source_file, extracted_path.open("wb") as target_file:
                shutil.copyfileobj(source_file, target_file)
        else:
            extracted_path.symlink_to(self.path.absolute())
        return extracted_path

    @cached_property
    def _signature(self) -> bytes:
        with self._open_stored_bytes() as file:
            return file.read(len(_PARQUET_SIGNATURE))

    @contextmanager
    def _open_stored_bytes(self) -> Iterator[IO[bytes]]:
        try:
            try:
                # Opening a named pipe would block.
                if path_exists(self.path) and not is_regular_file(self.path):
                    raise InputError(f"{self.name} is not a regular file.")
                path = zipfile.Path(self.path, self.zip_member) if self.zip_member else self.path
                file = path.open("rb")
            except OSError as error:
                raise InputError(f"{self.name} cannot be read: {error.strerror}.") from None
            with file:
                yield file
        except DECOMPRESSION_ERRORS as error:
            raise InputError(f"{self.name} cannot be extracted: {error}.") from None
