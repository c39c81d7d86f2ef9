"""Reads one partition of a split. A missing table has no rows, and a missing column is null.

A value that cannot be parsed raises a Polars error when the table is collected.

A code is one integer that identifies both a table and a concept (see `encode_concept`).
"""

import csv
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

# Polars reads ahead several chunks of every table. Its default chunk size of 8 MB would use twice
# as much peak memory as the size below. The variable is undocumented, and affects no result.
_CSV_CHUNK_BYTES = 2**21
os.environ.setdefault("POLARS_CSV_CHUNK_SIZE", str(_CSV_CHUNK_BYTES))

_SURPLUS_COLUMN = "value beyond the last column of the header"

FEMALE_CONCEPT_ID = 8532

# The concept column and the date column of each clinical table.
RECORD_TABLES = {
    "visit_occurrence": ("visit_concept_id", "visit_start_date"),
    "condition_occurrence": ("condition_concept_id", "condition_start_date"),
    "drug_exposure": ("drug_concept_id", "drug_exposure_start_date"),
    "procedure_occurrence": ("procedure_concept_id", "procedure_date"),
    "measurement": ("measurement_concept_id", "measurement_date"),
    "observation": ("observation_concept_id", "observation_date"),
    "device_exposure": ("device_concept_id", "device_exposure_start_date"),
}

Labels = NDArray[np.bool_]


@dataclass(frozen=True)
class Cohort:
    """The patients of a partition and their records. `row` is a patient's index in any matrix."""

    # Sorted by id. Columns: row, person_id, year_of_birth, female, last_year (of any record).
    people: pl.DataFrame
    # Columns: row, code, date, and `visit` if the cohort was read with `with_visits`.
    records: pl.DataFrame


def read_cohort(
    data_directory: Path,
    *,
    with_visits: bool = False,
    visit_share: float = 1.0,
    person_ids: pl.Series | None = None,
) -> Cohort:
    """Read the patients in person.csv, with the first `visit_share` of their visits.

    If `person_ids` is given, other patients are left out.
    """
    people = (
        scan_table(data_directory, "person", "gender_concept_id", "year_of_birth")
        .select(
            parse_integer("person_id"),
            parse_integer("year_of_birth"),
            female=parse_integer("gender_concept_id").eq_missing(FEMALE_CONCEPT_ID),
        )
        .filter(person_ids is None or pl.col("person_id").is_in(person_ids.implode()))
        .sort("person_id")
        .with_row_index("row")
        .collect()
    )
    scanned = pl.concat(scan_records(data_directory, table) for table in RECORD_TABLES).join(
        people.lazy().select("person_id", "row"), on="person_id", build_side="force_right"
    )
    if with_visits or visit_share < 1:
        records = _number_visits(scanned.select("row", "code", "date", "visit_id").collect())
        visit_count = ((pl.col("visit").max().over("row") + 1) * visit_share).round(6).ceil()
        records = records.filter(pl.col("visit") < visit_count)
    else:
        records = scanned.select("row", "code", "date").collect()
    last_years = records.lazy().group_by("row").agg(last_year=pl.col("date").max().dt.year())
    people = people.join(last_years.collect(), on="row", how="left", maintain_order="left")
    return Cohort(people, records)


def read_labelled_cohort(
    data_directory: Path, *, with_visits: bool = False, min_class_size: int = 1
) -> tuple[Cohort, Labels]:
    """Read the cohort and its labels. A patient absent from goldstandard.csv is left out.

    Exit with a message if either class has fewer than `min_class_size` patients.
    """
    gold_standard = (
        scan_table(data_directory, "goldstandard", "status")
        .select(parse_integer("person_id"), parse_integer("status"))
        .collect()
    )
    if not gold_standard["status"].is_in([0, 1]).fill_null(False).all():
        raise SystemExit("goldstandard.csv must give each patient a status of 0 or 1.")
    cohort = read_cohort(
        data_directory, with_visits=with_visits, person_ids=gold_standard["person_id"]
    )
    case_ids = gold_standard.filter(status=1)["person_id"]
    labels = cohort.people["person_id"].is_in(case_ids.implode()).to_numpy()
    case_count, non_case_count = int(labels.sum()), int((~labels).sum())
    if min(case_count, non_case_count) < min_class_size:
        raise SystemExit(
            f"Training needs cases and non-cases, at least {min_class_size} of each, "
            f"and goldstandard.csv gives {case_count:,} and {non_case_count:,}."
        )
    return cohort, labels


def scan_records(data_directory: Path, table: str, *extra_columns: str) -> pl.LazyFrame:
    """Scan a clinical table as person_id, visit_id, code, date, and `extra_columns` as text."""
    concept_column, date_column = RECORD_TABLES[table]
    return scan_table(
        data_directory, table, "visit_occurrence_id", concept_column, date_column, *extra_columns
    ).select(
        parse_integer("person_id"),
        parse_integer("visit_occurrence_id").replace(0, None).alias("visit_id"),
        encode_concept(table, parse_integer(concept_column).fill_null(0)).alias("code"),
        parse_date(date_column).alias("date"),
        *extra_columns,
    )


def encode_concept(table: str, concept_id: pl.Expr) -> pl.Expr:
    """Combine a table and a concept id into one code, which joins and sorts faster than a pair."""
    return concept_id * len(RECORD_TABLES) + list(RECORD_TABLES).index(table)


def decode_concept_id(code: pl.Expr) -> pl.Expr:
    return code // len(RECORD_TABLES)


def scan_table(data_directory: Path, table: str, *columns: str) -> pl.LazyFrame:
    """Scan person_id and `columns` of a table as text."""
    path = data_directory / f"{table}.csv"
    schema = dict.fromkeys(("person_id", *columns), pl.String)
    try:
        path.stat()  # Path.exists would report an I/O error as an absent table.
    except FileNotFoundError:
        return pl.LazyFrame(schema=schema)
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        header = next(csv.reader(file), None)
    if header is None:
        return pl.LazyFrame(schema=schema)
    key_column = "concept_id" if table == "data_dictionary" else "person_id"
    if key_column not in header:
        raise SystemExit(
            f"{path} has no column {key_column}, so it does not follow the contract. "
            "`housecall test --data` and `housecall data split` convert other formats."
        )
    rows = pl.scan_csv(
        path,
        has_header=False,
        skip_lines=1,
        schema=dict.fromkeys([*header, _SURPLUS_COLUMN], pl.String),
        missing_columns="insert",
        null_values="",
        raise_if_empty=False,
        glob=False,
    )
    # Polars does not check the width of a row. A row with too many values fills `_SURPLUS_COLUMN`,
    # and the cast to an empty enum raises an error for any value in that column.
    return rows.filter(pl.col(_SURPLUS_COLUMN).cast(pl.Enum([])).is_null()).select(
        name if name in header else pl.lit(None, pl.String).alias(name) for name in schema
    )


def parse_integer(column: str) -> pl.Expr:
    """Parse a text column as integers. Only an empty value becomes null."""
    # Exports made with pandas write 3 as 3.0. The suffix is removed as text, because parsing the
    # value as a float would round long ids.
    text = pl.col(column)
    plain = text.cast(pl.Int64, strict=False)
    # `trimmed` is rarely needed, and Polars computes it only if `plain` has a null.
    trimmed = text.str.strip_suffix(".0").cast(pl.Int64)
    return pl.when(plain.is_null()).then(trimmed).otherwise(plain)


def parse_date(column: str) -> pl.Expr:
    """Parse a text column as ISO dates. Only an empty value becomes null."""
    # Without the padding, Polars would read 20-03-01 as a date in the year 20.
    return pl.col(column).str.pad_end(len("2020-03-01"), "?").str.to_date("%Y-%m-%d", cache=False)


def _number_visits(records: pl.DataFrame) -> pl.DataFrame:
    """Assign each patient's visits an index from 0, in order of their first day.

    The records of one day that have no visit id form a separate visit.
    """
    visit_day = pl.col("date").min().over("row", "visit_id")
    first_day = pl.when(pl.col("visit_id").is_null()).then("date").otherwise(visit_day)
    visit = pl.struct("row", "first_day", "visit_id").rle_id()
    return (
        records.with_columns(first_day=first_day)
        .sort("row", "first_day", "visit_id")
        .with_columns(visit=visit)
        .select("row", "code", "date", pl.col("visit") - pl.col("visit").first().over("row"))
    )
