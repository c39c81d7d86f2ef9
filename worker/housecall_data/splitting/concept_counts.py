"""Count concepts while a split is written, for its data dictionary and `data release`'s checks.

`ConceptCounter` creates three workspace tables:

- `concept_counts`: the number of samples (`people`) and cases with each concept, and with each
  coded value (`value_as_concept_id`). `is_in_first_sample` says whether any of those samples is a
  patient's first.
- `sampled_people`: a random subset of the samples, with the ids that the split gives them. The
  subset is drawn by source id, so that the checks do not depend on the pseudonyms.
- `sampled_values`: for each of `sampled_people` and each concept, the distinct values of the text
  columns and the latest `value_as_number`.
"""

import polars as pl

from housecall_core.omop import CONCEPT_COLUMN_BY_TABLE, DATE_COLUMN_BY_TABLE
from housecall_data.workspace import Workspace

# The number of cases, and of non-cases, that are sampled from each partition.
SCREENING_SAMPLE_SIZE = 500
_GROUP_BY_COLUMNS = ("concept_id", "value_id", "evaluation")


class ConceptCounter:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        workspace.db.execute(
            f"""CREATE OR REPLACE TEMP TABLE concept_counts ("table" VARCHAR, concept_id BIGINT,
                value_id BIGINT, evaluation BOOLEAN, people BIGINT, cases BIGINT,
                is_in_first_sample BOOLEAN);
            CREATE OR REPLACE TEMP TABLE sampled_values ("table" VARCHAR, concept_id BIGINT,
                person_id BIGINT, field VARCHAR, text VARCHAR, number DOUBLE);
            CREATE OR REPLACE TEMP TABLE sampled_people AS
            SELECT output_id AS person_id, status, evaluation FROM numbered_cohort
            WHERE status NOTNULL QUALIFY row_number() OVER (
                PARTITION BY evaluation, status
                ORDER BY hash(source_person_id), source_person_id, index_date
            ) <= {SCREENING_SAMPLE_SIZE}"""
        )
        self._screened_person_ids = (
            workspace.fetch_dataframe("SELECT person_id FROM sampled_people").to_series().implode()
        )
        self._count_chunks: list[pl.DataFrame] = []
        self._sample_chunks: list[pl.DataFrame] = []

    def add_chunk(self, table: str, rows: pl.DataFrame) -> None:
        """Count a chunk of `table`. All rows of a sample must be in the same chunk.

        The rows have the columns `evaluation`, `status` and `is_first_sample` of their sample.
        """
        if (
            table == "death"
            or CONCEPT_COLUMN_BY_TABLE.get(table) not in rows.columns
            or rows.is_empty()
        ):
            return
        person_id = pl.col("person_id")
        records = (
            rows.lazy()
            .rename({CONCEPT_COLUMN_BY_TABLE[table]: "concept_id"})
            .drop_nulls("concept_id")
        )
        labelled_records = records.drop_nulls("status")
        key_columns = ("concept_id", "evaluation", "status")
        groups = [labelled_records.group_by(key_columns)]
        if "value_as_concept_id" in rows.columns:
            records_with_values = labelled_records.filter(pl.col("value_as_concept_id") != 0)
            groups.append(
                records_with_values.group_by(*key_columns, value_id="value_as_concept_id")
            )
        self._count_chunks += pl.collect_all(
            group.agg(
                people=person_id.n_unique(), is_in_first_sample=pl.col("is_first_sample").any()
            )
            for group in groups
        )
        self._sample_chunks.append(
            records.filter(person_id.is_in(self._screened_person_ids)).collect()
        )

    def flush_table(self, table: str) -> None:
        """Sum the chunks that were added for `table`, and insert the totals into the workspace."""
        if not self._count_chunks:
            return
        # A table without coded values has no chunk with the column `value_id`.
        empty_counts = pl.DataFrame(schema={"value_id": pl.Int64})
        counts = pl.concat([empty_counts, *self._count_chunks], how="diagonal_relaxed")
        sample = pl.concat(self._sample_chunks, how="diagonal_relaxed")
        self._count_chunks, self._sample_chunks = [], []
        people = pl.col("people")
        totals = counts.group_by(_GROUP_BY_COLUMNS).agg(
            people.sum(),
            pl.col("is_in_first_sample").any(),
            cases=(people * pl.col("status")).sum(),
        )
        self._insert_rows("concept_counts", table, totals)
        key_columns = ("concept_id", "person_id")
        for column in sample.select(pl.col(pl.String)).columns:
            texts = sample.select(*key_columns, text=column).drop_nulls().unique()
            self._insert_rows("sampled_values", table, texts.with_columns(field=pl.lit(column)))
        if "value_as_number" in sample.columns:
            numbers = sample.select(
                *key_columns, DATE_COLUMN_BY_TABLE[table], number="value_as_number"
            )
            latest_numbers = (
                numbers.drop_nulls()
                .sort(DATE_COLUMN_BY_TABLE[table], "number")
                .group_by(key_columns)
                .last()
            )
            self._insert_rows(
                "sampled_values", table, latest_numbers.drop(DATE_COLUMN_BY_TABLE[table])
            )

    def _insert_rows(self, output_table: str, table: str, rows: pl.DataFrame) -> None:
        if not rows.is_empty():
            self._workspace.insert_rows(output_table, rows.with_columns(table=pl.lit(table)))
