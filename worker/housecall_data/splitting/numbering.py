"""Assign the ids and the order of the samples and rows of a split.

A source id is an id in the input. The output is independent of the input's row order and of the
source ids of rows. With pseudonyms, the output is ordered by pseudonym and not by source id.
"""

from collections import defaultdict
from dataclasses import dataclass

import polars as pl

from housecall_core.omop import ALL_TABLE_COLUMNS, DATE_COLUMN_BY_TABLE
from housecall_data.splitting.keyed_ids import Pseudonymizer, assign_public_sample_ids
from housecall_data.splitting.open_visits import VISIT_ID_COLUMN, VISIT_TABLE
from housecall_data.workspace import Workspace

PRECEDING_VISIT_ID_COLUMN = "preceding_visit_occurrence_id"
# The columns of a mapping from each sample's source visit ids to the visit ids of the split.
VISIT_ID_MAPPING_SCHEMA = {"person_index": pl.UInt32, "source_id": pl.Int64, "new_id": pl.Int64}
# The value of `batch` for the samples of the training partition.
TRAINING_BATCH = 0


@dataclass(frozen=True)
class NumberingOptions:
    pseudonymize: Pseudonymizer | None = None
    # Whether a patient can have several samples. The value must not depend on whether any patient
    # does, because the form of the ids would then reveal that later samples exist.
    has_batches: bool = False
    # With `has_batches`, ensures that some batch has exactly one sample. Hidden data often has such
    # a batch, and only a dry run's log can show a team that their model fails on it.
    for_dry_runs: bool = False


def get_source_id_column(workspace: Workspace) -> str:
    """Return the column of the workspace table `cohort` that identifies the patient.

    In a ready split with `samples.csv`, `person_id` identifies a sample, and `source_person_id`
    identifies the patient.
    """
    is_present = "source_person_id" in workspace.db.sql("FROM cohort").columns
    return "source_person_id" if is_present else "person_id"


def create_numbered_cohort(workspace: Workspace, options: NumberingOptions) -> None:
    """Create `numbered_cohort`, which is the workspace table `cohort` with more columns.

    - `source_person_id` is the patient's source id.
    - `output_id` is the sample's `person_id` in the split: a keyed hash or, without pseudonyms and
      batches, the source id.
    - `batch` is TRAINING_BATCH or, in the evaluation partition, the sample's `sample_number`.
    - `person_index` numbers the samples by `batch`, and then by `output_id`.
    """
    samples = workspace.fetch_dataframe(
        f"""SELECT person_id, {get_source_id_column(workspace)} AS source_person_id,
            index_date, sample_number, if(evaluation, sample_number, {TRAINING_BATCH}) AS batch
        FROM cohort"""
    )
    if options.has_batches:
        assign_ids = options.pseudonymize or assign_public_sample_ids
        output_ids = assign_ids(samples.select("source_person_id", "index_date", "sample_number"))
    elif options.pseudonymize:
        output_ids = options.pseudonymize(samples.select("source_person_id"))
    else:
        output_ids = samples["source_person_id"].to_numpy()
    samples = samples.with_columns(output_id=output_ids).sort("batch", "output_id")
    if options.has_batches and options.for_dry_runs:
        samples = _ensure_single_sample_batch(samples)
    workspace.db.execute(
        """CREATE OR REPLACE TEMP TABLE sample_numbering (person_id BIGINT, sample_number INTEGER,
            source_person_id BIGINT, output_id BIGINT, batch INTEGER, person_index UINTEGER)"""
    )
    workspace.insert_rows(
        "sample_numbering",
        samples.drop("index_date").with_row_index("person_index"),
    )
    workspace.db.execute(
        """CREATE OR REPLACE TEMP TABLE numbered_cohort AS
        FROM cohort NATURAL JOIN sample_numbering;
        DROP TABLE sample_numbering"""
    )


def _ensure_single_sample_batch(samples: pl.DataFrame) -> pl.DataFrame:
    """Move the last of the sorted `samples` to a new batch, unless a batch has only one sample."""
    batches = samples["batch"].filter(samples["batch"] != TRAINING_BATCH)
    if batches.is_empty() or batches.is_unique().any():
        return samples
    return samples.with_columns(batch=pl.col("batch") + (pl.row_index() == len(samples) - 1))


class BatchRenumberer:
    """Makes row ids, which are consecutive across the split, start at 1 in each batch."""

    def __init__(self) -> None:
        # For each table and batch, the number of rows in all earlier batches.
        self._offsets: defaultdict[str, dict[int, int]] = defaultdict(dict)

    def renumber_rows(self, table: str, rows: pl.DataFrame) -> pl.DataFrame:
        """Return `rows` with new row ids and visit references. Pass all chunks, in output order."""
        id_column = f"{table}_id"
        if table == "person" or rows.is_empty():
            return rows
        for batch, first_id in rows.group_by("batch").agg(pl.min(id_column)).iter_rows():
            self._offsets[table].setdefault(batch, first_id - 1)
        table_by_column = {
            id_column: table,
            VISIT_ID_COLUMN: VISIT_TABLE,
            PRECEDING_VISIT_ID_COLUMN: VISIT_TABLE,
        }
        # A batch without visits has no offset, and all of its visit references are NULL.
        return rows.with_columns(
            pl.col(column)
            - pl.col("batch").replace_strict(
                self._offsets[referenced_table], default=0, return_dtype=pl.Int64
            )
            for column, referenced_table in table_by_column.items()
            if column in rows.columns
        )


def sort_rows(table: str, rows: pl.DataFrame) -> pl.DataFrame:
    """Sort by person, date and datetime, and then by every other column.

    The source ids of a visit and of its preceding visit are ignored. In any table other than
    `visit_occurrence`, `rows` must already refer to the new visit ids.
    """
    date_column = DATE_COLUMN_BY_TABLE.get(table)
    ignored_columns = (date_column, f"{table}_id", PRECEDING_VISIT_ID_COLUMN)
    tie_breakers = [
        name
        for name in dict.fromkeys([f"{date_column}time", *ALL_TABLE_COLUMNS[table]])
        if name in rows.columns and name not in ignored_columns
    ]
    # One 64-bit key holds both `person_index` and the 32-bit date.
    key = pl.col("person_index").cast(pl.Int64) * 2**32
    if date_column:
        key += pl.col(date_column).to_physical()
    # Of a person's duplicate rows in `person`, a row with a value sorts before a row without.
    order = pl.arg_sort_by(key, *tie_breakers, nulls_last=table == "person")
    return rows[rows.select(order).to_series()]


def map_visit_ids(visits: pl.DataFrame, first_id: int) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the sorted `visits` with new ids of preceding visits, and the mapping of visit ids.

    The visits are numbered from `first_id`. Source ids must not affect the output. So if several
    visits differ only in their source ids, a reference to any of them maps to the first of them.
    """
    source_id_columns = (VISIT_ID_COLUMN, PRECEDING_VISIT_ID_COLUMN)
    contents = pl.exclude(source_id_columns)
    is_first = pl.any_horizontal(contents.ne_missing(contents.shift()))
    new_id = pl.int_range(first_id, first_id + pl.len())
    group_ids = visits.select(pl.when(is_first).then(new_id).forward_fill()).to_series()
    mapping = pl.DataFrame(schema=VISIT_ID_MAPPING_SCHEMA)
    if VISIT_ID_COLUMN in visits.columns:
        mapping = visits.select(
            "person_index", source_id=pl.col(VISIT_ID_COLUMN).cast(pl.Int64), new_id=group_ids
        ).unique(["person_index", "source_id"], keep="first", maintain_order=True)
    if PRECEDING_VISIT_ID_COLUMN in visits.columns:
        preceding_ids = look_up_visits(visits, PRECEDING_VISIT_ID_COLUMN, mapping)["new_id"]
        sorted_ids = pl.lit(preceding_ids).sort_by(group_ids, preceding_ids)
        visits = visits.with_columns(sorted_ids.alias(PRECEDING_VISIT_ID_COLUMN))
    return visits, mapping


def look_up_visits(rows: pl.DataFrame, column: str, visits: pl.DataFrame) -> pl.DataFrame:
    """Return the row of `visits` to which `column` refers in each of `rows`, or a row of NULLs.

    `visits` is sorted by `person_index`, and is unique in `person_index` and `source_id`.
    """
    references = rows.select("person_index", source_id=pl.col(column).cast(pl.Int64))
    return references.join(
        slice_by_people(visits, rows),
        on=["person_index", "source_id"],
        how="left",
        maintain_order="left",
    )


def slice_by_people(sorted_rows: pl.DataFrame, rows: pl.DataFrame) -> pl.DataFrame:
    """Return the part of `sorted_rows` that is within the range of `person_index` in `rows`."""
    person_indexes = sorted_rows["person_index"]
    start = person_indexes.search_sorted(rows.select(pl.min("person_index")).to_series(), "left")
    stop = person_indexes.search_sorted(rows.select(pl.max("person_index")).to_series(), "right")
    return sorted_rows[start.item() : stop.item()]
