"""List the files under a directory or inside a zip, including those of nested zips."""

import os
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePath

from housecall_core.errors import InputError
from housecall_core.files import is_regular_file, path_exists
from housecall_data.readers.export_path import ExportPath
from housecall_data.readers.table_source import DECOMPRESSION_ERRORS, TableSource

_MAX_ZIP_DEPTH = 3
# Hidden directories belong to tools such as Git and Jupyter. The exception is `.hoodie`: its files
# are listed, so that `transaction_logs` can detect a Hudi table.
_IGNORED_DIRECTORY_PATTERN = re.compile(r"__MACOSX|\.(?!hoodie$|\.?$).*")
# Files that operating systems, editors and warehouses write beside the data, and that hold no rows.
_IGNORED_FILE_PATTERN = re.compile(
    r"(\._|~\$|\.~lock\.).*|.*(\.crc|\.sw[op]|_\$folder\$|:Zone\.Identifier)"
    r"|\.DS_Store|\.git\w*|\.keep|Thumbs\.db|desktop\.ini|_SUCCESS|_(common_)?metadata"
)


def list_files(source_path: Path, scratch_directory: Path) -> list[TableSource]:
    """Return the files of the export, sorted by name. Nested zips are extracted to find them."""
    if not path_exists(source_path):
        raise InputError(f"{source_path} does not exist.")
    if isinstance(source_path, ExportPath) and source_path.database_url:
        return [
            TableSource(
                f"The table {table_name}",
                source_path / file_name,
                PurePath(file_name),
                is_database_copy=True,
            )
            for file_name, table_name in sorted(source_path.table_names.items())
        ]
    if not is_regular_file(source_path):
        files = [
            member
            for path in _iterate_paths(source_path)
            for member in _expand_zip(
                TableSource(str(path), path, path.relative_to(source_path)), scratch_directory
            )
        ]
    elif _is_zip(source_path.name):
        root_zip = TableSource(str(source_path), source_path, PurePath())
        files = list(_expand_zip(root_zip, scratch_directory))
    else:
        raise InputError(
            f"{source_path} is not an export: give a directory or a zip of OMOP tables."
        )
    return sorted(files, key=lambda file: file.name)


def _is_zip(name: str) -> bool:
    return name.lower().endswith(".zip")


def _iterate_paths(root: Path) -> Iterator[Path]:
    """Yield the files under `root`. Symbolic links are followed, unless they form a cycle."""

    def raise_read_error(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.")

    for parent_name, directory_names, file_names in os.walk(
        root, onerror=raise_read_error, followlinks=True
    ):
        parent = Path(parent_name)
        ancestors = {path.resolve() for path in (parent, *parent.parents)}
        directory_names[:] = [
            name
            for name in directory_names
            if not _IGNORED_DIRECTORY_PATTERN.fullmatch(name)
            and (parent / name).resolve() not in ancestors
        ]
        yield from (
            parent / name for name in file_names if not _IGNORED_FILE_PATTERN.fullmatch(name)
        )


def _expand_zip(
    file: TableSource, scratch_directory: Path, depth: int = 1
) -> Iterator[TableSource]:
    """Yield the members of a zip, recursively. Any other file is yielded unchanged."""
    if not _is_zip(file.name):
        yield file
        return
    if depth > _MAX_ZIP_DEPTH:
        raise InputError(
            f"{file.name}: zips are nested more than {_MAX_ZIP_DEPTH} deep. Extract them first."
        )
    path = file.extract_file(scratch_directory)
    try:
        with zipfile.ZipFile(path) as archive:
            member_names = archive.namelist()
    except DECOMPRESSION_ERRORS as error:
        raise InputError(f"{file.name} cannot be extracted: {error}.") from None
    for member_name in member_names:
        # Some Windows tools separate the directories of a member with backslashes.
        segments = re.split(r"[/\\]", member_name)
        *directory_names, file_name = segments
        if (
            file_name
            and not _IGNORED_FILE_PATTERN.fullmatch(file_name)
            and not any(map(_IGNORED_DIRECTORY_PATTERN.fullmatch, directory_names))
        ):
            relative_path = file.relative_path.joinpath(*segments)
            member = TableSource(f"{file.name}/{member_name}", path, relative_path, member_name)
            yield from _expand_zip(member, scratch_directory, depth + 1)
