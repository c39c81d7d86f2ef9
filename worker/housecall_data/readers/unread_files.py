"""Decide whether an unread file resembles a table, and so may hold rows that the table lacks."""

import difflib
import re
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import PurePath

from housecall_core.errors import InputError
from housecall_core.omop import ALL_TABLE_COLUMNS, DATE_COLUMN_BY_TABLE, PRIMARY_TABLE_COLUMNS
from housecall_core.text_encoding import Encoding
from housecall_data.readers.csv_dialect import MAX_LINE_BYTES
from housecall_data.readers.csv_header import list_candidate_headers
from housecall_data.readers.discovery import ExportContents, locate_table, match_table_name
from housecall_data.readers.parquet_reader import read_column_types
from housecall_data.readers.table_source import TableSource
from housecall_data.workspace import Workspace

# Tables that Housecall does not read. They come from the CDM, its vocabulary downloads and OHDSI's
# tools.
_OTHER_TABLE_PATTERN = re.compile(
    r"(?:\w+\.|cdm_|omop_)?(attribute_definition|cdm_source|cohort\w*|cost|\w+_cost|domain"
    r"|concept_(class|synonym|cpt4|recommended)|drug_strength|episode(_event)?|fact_relationship"
    r"|location_history|metadata|note_nlp|relationship|source_to_\w+_map|survey_conduct|vocabulary"
    r"|achilles_\w+|\w+_ext)[\d_.-]*"
)
# Documents, programs and checksums hold no rows, whatever their names.
_NOT_DATA_PATTERN = re.compile(
    r"\.(pdf|docx?|pptx?|md|rst|html?|png|jpe?g|svg|log|py|ipynb|r|rmd|sas|sh|bat|jar|toml|ya?ml"
    r"|md5|sha\d*|sig|asc)$"
)
_BINARY_FORMAT_PATTERN = re.compile(
    r"\.(xls[xmb]?|ods|sas7bdat|xpt|dta|sav|rds|rdata|avro|orc|feather|arrow|bz2|xz|zst|7z|rar)$"
)
_TAR_PATTERN = re.compile(r"\.(tar(\.\w+)?|tgz)$")
# Words that can be added to the name of a table without changing what the file holds.
_FILLER_WORDS = {
    *("cdm", "omop", "dbo", "public", "table", "data", "export", "part", "copy", "of", "new"),
    *("old", "final", "backup", "bak", "v", "csv", "tsv", "txt", "parquet"),
}
# Only these tables are recognized by a similar name. The remaining tables have names, such as
# "note" and "location", that many unrelated files also have.
_DISTINCTIVE_TABLES = (*PRIMARY_TABLE_COLUMNS, "concept_ancestor")
_TABLE_BY_SPELLING = (
    {table.replace("_", ""): table for table in ALL_TABLE_COLUMNS}
    | {re.sub("_occurrence|_exposure|_", "", table): table for table in ALL_TABLE_COLUMNS}
    | {"people": "person", "patient": "person", "encounter": "visit_occurrence"}
)
_MIN_NAME_SIMILARITY = 0.88
# A column that only one table has, such as `death_date`, identifies that table. The three columns
# listed below also identify a table, even if other tables have them too.
_TABLE_BY_IDENTIFYING_COLUMN = {
    column: table
    for table, columns in ALL_TABLE_COLUMNS.items()
    for column in columns
    if sum(column in other_columns for other_columns in ALL_TABLE_COLUMNS.values()) == 1
} | {
    "year_of_birth": "person",
    "condition_concept_id": "condition_occurrence",
    "drug_concept_id": "drug_exposure",
}
_MIN_SHARED_COLUMN_COUNT = 3


@dataclass(frozen=True)
class UnreadFile:
    """A file of an export that is not read. It is an error if it resembles a table."""

    source: TableSource
    resembled_table: str | None = None
    # Completes "<file> is not read, but ...". It is None if `resembled_table` is None.
    reason: str | None = None

    @property
    def relative_path(self) -> str:
        return self.source.relative_path.as_posix()

    @property
    def error_message(self) -> str | None:
        if not (table := self.resembled_table):
            return None
        return (
            f"{self.source.name} is not read, but {self.reason}. If it holds rows of {table}, "
            f"rename it so that the table is one file, {table}.csv, or numbered parts, "
            f"{table}_1.csv, {table}_2.csv and so on, in CSV or Parquet. Otherwise move it out of "
            "the export."
        )


def check_table_formats(contents: ExportContents) -> None:
    """Raise InputError if a table exists only in a format that Housecall does not read."""
    for file in contents.other_files:
        file_name = file.relative_path.name.lower()
        table = match_table_name(file_name.partition(".")[0])
        if (
            table in _DISTINCTIVE_TABLES
            and table not in contents.table_sources
            and not (file.has_readable_extension or _NOT_DATA_PATTERN.search(file_name))
        ):
            raise InputError(
                f"{file.name}: unsupported file format. "
                "Save the table as CSV, gzipped CSV or Parquet."
            )


def classify_unread_files(
    contents: ExportContents, workspace: Workspace, encoding: Encoding
) -> list[UnreadFile]:
    """Return each file that belongs to no table, with the table that it resembles, if any."""
    read_paths = {
        file.path.resolve()
        for files in contents.table_sources.values()
        for file in files
        if not file.zip_member
    }
    return [
        # This file is a link to a file that is read, so skipping it loses no rows.
        UnreadFile(file)
        if file.path.resolve() in read_paths
        else _classify_file(file, workspace, encoding)
        for file in contents.other_files
    ]


def _classify_file(file: TableSource, workspace: Workspace, encoding: Encoding) -> UnreadFile:
    location = locate_table(file)
    if location and location.relative_path != file.relative_path:
        return UnreadFile(file, location.table, f"it is in the directory of {location.table}")
    names = file.relative_path.parts
    if _NOT_DATA_PATTERN.search(names[-1].lower()):
        return UnreadFile(file)
    if _TAR_PATTERN.search(names[-1].lower()):
        for member_name in _iterate_tar_member_names(file):
            for name in PurePath(member_name).parts:
                if (table := _find_table_with_similar_name(name)) in _DISTINCTIVE_TABLES:
                    return UnreadFile(file, table, f"it is an archive that contains {name}")
    headers = _read_headers(file, workspace, encoding)
    if any(_is_labels_file(names[-1], header) for header in headers):
        return UnreadFile(file)
    is_other_table = any(_is_other_table_name(name) for name in names[-2:])
    for header in headers:
        table = _find_table_with_columns(header)
        if table and (table in _DISTINCTIVE_TABLES or not is_other_table):
            return UnreadFile(file, table, f"it has the columns of {table}")
    if _is_other_table_name(names[-1]):
        return UnreadFile(file)
    if file.path.is_symlink() and not file.zip_member:
        names = (file.path.readlink().name, *names)
    # A name that only mentions a table, such as person_weights.csv, resembles that table only if
    # the file may hold dated records.
    for name in reversed(names):
        table = _find_table_with_similar_name(name)
        if not table and name == names[-1] and _may_hold_records(headers):
            table = _find_table_mentioned_in(name)
        if table in _DISTINCTIVE_TABLES:
            return UnreadFile(file, table, f"the name {name} resembles {table}")
    return UnreadFile(file)


def _is_labels_file(name: str, header: set[str]) -> bool:
    """Return whether the file has labels, and is not a table with an extra `status` column."""
    if not {"person_id", "status"} <= header or _is_record_header(header):
        return False
    table = _find_table_with_columns(header)
    return table is None or table != _find_table_with_similar_name(name)


def _is_other_table_name(name: str) -> bool:
    return any(
        _OTHER_TABLE_PATTERN.fullmatch(stem)
        for stem in (name.lower().partition(".")[0], name.lower().rpartition(".")[0])
    )


def _split_words(name: str) -> list[str]:
    """Return the singular words of a file's name, without its extension and filler words."""
    stem = re.sub(r"(?<=.)\.[a-zA-Z]\w{0,7}(\.(gz|bz2|xz|zst))?$", "", name)
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", stem).lower())
    return [word.removesuffix("s") for word in words if word not in _FILLER_WORDS]


def _find_table_with_similar_name(name: str) -> str | None:
    """Return the table whose name differs from `name` only by a plural, a number or a typo."""
    spellings = difflib.get_close_matches(
        "".join(_split_words(name)), _TABLE_BY_SPELLING, n=1, cutoff=_MIN_NAME_SIMILARITY
    )
    return _TABLE_BY_SPELLING[spellings[0]] if spellings else None


def _find_table_mentioned_in(name: str) -> str | None:
    words = _split_words(name)
    phrases = [*map("".join, pairwise(words)), *words]
    return next(filter(None, map(_TABLE_BY_SPELLING.get, phrases)), None)


def _find_table_with_columns(header: set[str]) -> str | None:
    """Return the table with which `header` shares most columns, if they identify that table."""
    candidates = [
        (len(header.intersection(columns)), table)
        for table, columns in ALL_TABLE_COLUMNS.items()
        if columns[0] in header and table in map(_TABLE_BY_IDENTIFYING_COLUMN.get, header)
    ]
    shared_count, table = max(candidates, default=(0, ""))
    # Two shared columns are enough if the file has no other columns, or if one of the two is the
    # table's date or datetime column.
    date_column = DATE_COLUMN_BY_TABLE.get(table)
    is_pair_enough = shared_count == len(header) or bool(
        header & {date_column, f"{date_column}time"}
    )
    return table if shared_count >= (2 if is_pair_enough else _MIN_SHARED_COLUMN_COUNT) else None


def _is_record_header(header: set[str]) -> bool:
    """Return whether `header` has both a concept column and a date column of one table."""
    return any(
        any(name.endswith("_concept_id") for name in shared_names)
        and any(name.endswith(("_date", "_datetime")) for name in shared_names)
        for shared_names in map(header.intersection, PRIMARY_TABLE_COLUMNS.values())
    )


def _may_hold_records(headers: list[set[str]]) -> bool:
    """Return whether the file is unreadable, begins with values, or has a date column."""
    return (
        not headers
        or any(name.isdigit() for name in headers[0])
        or any(re.search("date|time|_dt$", name) for header in headers for name in header)
    )


def _read_headers(file: TableSource, workspace: Workspace, encoding: Encoding) -> list[set[str]]:
    """Return the sets of names that may be the file's header. An unreadable file has none."""
    try:
        if file.is_parquet:
            path = file.extract_file(workspace.directory)
            headers = [[name for name, _ in read_column_types(workspace.db, path, file.name)]]
        elif _BINARY_FORMAT_PATTERN.search(file.name.lower()):
            return []
        else:
            with file.open_uncompressed() as contents:
                headers = list_candidate_headers(contents.read(MAX_LINE_BYTES), encoding)
    except InputError:
        return []
    directory_names = {name for name, _ in file.directory_columns}
    return [{*header, *directory_names} - {""} for header in headers]


def _iterate_tar_member_names(file: TableSource) -> Iterator[str]:
    try:
        with file.open_uncompressed() as contents, tarfile.open(fileobj=contents) as archive:
            yield from (member.name for member in archive)
    except InputError, tarfile.TarError:
        return
