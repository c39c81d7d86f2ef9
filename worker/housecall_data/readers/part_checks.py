"""Check that the parts of a table are complete, and that no part is a copy of another."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath

from housecall_core.errors import InputError
from housecall_core.omop import (
    ALL_TABLE_COLUMNS,
    CONCEPT_COLUMN_BY_TABLE,
    DATE_COLUMN_BY_TABLE,
    PRIMARY_TABLE_COLUMNS,
)
from housecall_data.readers.base import query_files
from housecall_data.readers.omop_export import OmopExport
from housecall_data.readers.schema import get_table_columns
from housecall_data.readers.table_source import TableSource

# Matches a stem with one number, or with a number and the part count, as in `part-0-of-5`.
_NUMBERED_STEM_PATTERN = re.compile(r"(\D*)(\d{1,12})(?:[_ -]?of[_ -]?(\d{1,5}))?(\D*)")
# Hadoop and Spark use such names, and write no file for a part that has no rows.
_SPARSE_STEM_PATTERN = re.compile(r"part-([mr]-)?\d{5}")
_YEARS = range(1900, 2100)
_DATE_PATTERN = re.compile(r"(?<!\d)20\d\d[-_.]?(?:0[1-9]|1[0-2])[-_.]?[0-3]\d")

# These limits keep the comparison of parts much faster than the rest of `data release`.
_MAX_COMPARED_GROUP_COUNT = 16
_SAMPLE_ROW_COUNT = 50_000
_SAMPLE_BYTES = 50_000_000
# If two parts share fewer rows than this, the rows count as ordinary duplicates, even if they are
# most of a very small part.
_MIN_SHARED_ROW_COUNT = 3


@dataclass(frozen=True)
class PartProblem:
    """A missing or duplicated part of `table`. `message` gives the cause and the remedy."""

    finding_id: str
    table: str
    message: str


def find_part_problems(export: OmopExport) -> Iterator[PartProblem]:
    """Yield the gaps in the part numbers, and the parts that repeat the rows of other parts."""
    for table, files in export.table_sources.items():
        if table in (*PRIMARY_TABLE_COLUMNS, "concept_ancestor"):
            yield from find_missing_parts(table, files)
        if table in PRIMARY_TABLE_COLUMNS and len(files) > 1:
            try:
                problem = _compare_snapshots(export, table) or _compare_parts(export, table)
            except InputError:
                # The table is invalid. Any later read of the table reports the error.
                continue
            if problem:
                yield problem


def find_missing_parts(table: str, files: Sequence[TableSource]) -> Iterator[PartProblem]:
    """Yield a problem for each series of numbered `files` that has a gap."""
    # A series is the files of one directory whose names differ only in their number.
    files_by_series: dict[tuple[PurePath, str, str, int], dict[int, TableSource]]
    files_by_series = defaultdict(dict)
    for file in files:
        stem_match = _NUMBERED_STEM_PATTERN.fullmatch(file.stem)
        # A writer may spread one sequence of numbers across the directories of Hive partitions, so
        # a gap within one directory is normal.
        is_sparse = _SPARSE_STEM_PATTERN.fullmatch(file.stem) or file.directory_columns
        if stem_match and not is_sparse:
            prefix, number, stated_count, suffix = stem_match.groups()
            series = (file.relative_path.parent, prefix, suffix, int(stated_count or 0))
            files_by_series[series][int(number)] = file
    for (_, _, _, stated_count), files_by_number in files_by_series.items():
        numbers = sorted(files_by_number)
        expected_numbers = _get_expected_numbers(numbers, stated_count)
        if missing_numbers := [
            number for number in expected_numbers if number not in files_by_number
        ]:
            file = files_by_number[numbers[-1]]
            yield PartProblem(
                f"part-missing:{file.relative_path.as_posix()}:"
                f"{missing_numbers[0]}:{len(missing_numbers)}",
                table,
                f"{file.name} is a numbered part of {table}, but part {missing_numbers[0]} is "
                f"missing ({len(missing_numbers):,} of {len(expected_numbers):,} parts in all). "
                "Add the missing parts to the export.",
            )


def _get_expected_numbers(numbers: Sequence[int], stated_count: int) -> range:
    """Return the whole sequence to which the sorted part `numbers` belong.

    `stated_count` is the part count from a name such as `part-0-of-5`, or 0. Without that count,
    the range is empty if more than half of the parts would be missing, because such numbers are not
    a sequence. They may be site ids, row offsets or dates.
    """
    first_number = numbers[0] if numbers[0] in _YEARS else min(numbers[0], 1)
    if stated_count:
        return range(first_number, first_number + stated_count)
    sequence = range(first_number, numbers[-1] + 1)
    return sequence if len(sequence) <= 2 * len(numbers) else range(0)


def _compare_snapshots(export: OmopExport, table: str) -> PartProblem | None:
    """Compare the parts that have different dates in their paths, for a sample of the people.

    Row ids and row order are ignored, because both can change between two snapshots of a table.
    """
    files_by_date = defaultdict(list)
    for file in export.table_sources[table]:
        if not (path_date := _find_path_date(table, file.relative_path)):
            return None
        files_by_date[path_date].append(file)
    if len(files_by_date) == 1:
        return None
    size_bytes = sum(reader.csv_size_bytes for reader in export.open_readers(table))
    sample_sql = f"WHERE hash(person_id) % {size_bytes // _SAMPLE_BYTES + 1} = 0"
    groups = list(files_by_date.values())[-_MAX_COMPARED_GROUP_COUNT:]
    return _find_overlap(export, table, groups, _list_record_columns(table), sample_sql)


def _compare_parts(export: OmopExport, table: str) -> PartProblem | None:
    """Compare the first rows of each part, in every column.

    Every column is needed, because distinct records in two parts can have the same person, date and
    concept, or the same row id.
    """
    files = export.table_sources[table][-_MAX_COMPARED_GROUP_COUNT:]
    column_names = export.list_present_columns(table)
    sample_sql = f"LIMIT {_SAMPLE_ROW_COUNT // len(files)}"
    return _find_overlap(export, table, [[file] for file in files], column_names, sample_sql)


def _find_path_date(table: str, relative_path: PurePath) -> str | None:
    """Return the first date in the path, unless the date is the value of a column of `table`."""
    for name in relative_path.parts:
        is_column = name.lower().partition("=")[0] in ALL_TABLE_COLUMNS[table]
        if not is_column and (date_match := _DATE_PATTERN.search(name)):
            return date_match[0]
    return None


def _list_record_columns(table: str) -> list[str]:
    """Return the person, date and concept columns that `table` has."""
    names = ("person_id", DATE_COLUMN_BY_TABLE.get(table), CONCEPT_COLUMN_BY_TABLE.get(table))
    return [name for name in names if name]


def _find_overlap(
    export: OmopExport,
    table: str,
    groups: Sequence[Sequence[TableSource]],
    column_names: Sequence[str],
    sample_sql: str,
) -> PartProblem | None:
    """Return a problem if one group of files has at least half of its rows in another group.

    `sample_sql` is the clause that selects the compared rows of each group.
    """
    db = export.workspace.db
    columns = [column for column in get_table_columns(table) if column.name in column_names]
    db.execute("CREATE OR REPLACE TEMP TABLE part_rows (group_index INTEGER, row_hash UBIGINT)")

    def insert_row_hashes(group_index: int, rows_sql: str) -> None:
        db.execute(
            f"""INSERT INTO part_rows SELECT DISTINCT {group_index}, hash(row(*COLUMNS(*)))
            FROM (FROM {rows_sql} {sample_sql})"""
        )

    for group_index, files in enumerate(groups):
        readers = [export.open_reader(table, file) for file in files]
        query_files(readers, columns, partial(insert_row_hashes, group_index))
    overlaps = db.execute(
        f"""SELECT own.group_index, other.group_index, count(*) AS shared_count, row_count
        FROM (SELECT *, count(*) OVER (PARTITION BY group_index) AS row_count FROM part_rows) own
        JOIN part_rows other
            ON own.row_hash = other.row_hash AND own.group_index <> other.group_index
        GROUP BY ALL
        HAVING shared_count >= {_MIN_SHARED_ROW_COUNT} AND 2 * shared_count >= row_count
        ORDER BY ALL LIMIT 1"""
    ).fetchall()
    db.execute("DROP TABLE part_rows")
    if not overlaps:
        return None
    [(group_index, other_index, shared_count, row_count)] = overlaps
    file, other_file = groups[group_index][0], groups[other_index][0]
    return PartProblem(
        f"parts-overlap:{file.relative_path.as_posix()}:{other_file.relative_path.as_posix()}",
        table,
        f"{file.name} and {other_file.name} appear to be two copies or snapshots of {table}, not "
        f"two parts: they share {shared_count:,} of {row_count:,} compared rows. Reading both "
        "would duplicate rows and restore deleted rows. Keep only the current copy in the export.",
    )
