"""Read the patient tables through a `Censor`, and yield their rows as a split contains them."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import polars as pl

from housecall_core.omop import CONCEPT_COLUMN_BY_TABLE, DATE_COLUMN_BY_TABLE
from housecall_data.cohorts.predicates import build_in_sql
from housecall_data.readers.omop_export import OmopExport
from housecall_data.splitting.censoring import Censor
from housecall_data.splitting.column_availability import COLUMN_AVAILABILITY
from housecall_data.splitting.external_sort import PatientBuckets
from housecall_data.splitting.numbering import (
    VISIT_ID_MAPPING_SCHEMA,
    BatchRenumberer,
    look_up_visits,
    map_visit_ids,
    slice_by_people,
    sort_rows,
)
from housecall_data.splitting.open_visits import VISIT_ID_COLUMN, VISIT_TABLE

# The tables in the order in which they must be read. Reading `visit_occurrence` assigns the new
# visit ids, to which the later tables refer.
ORDERED_PATIENT_TABLES = tuple(dict.fromkeys(["person", VISIT_TABLE, *COLUMN_AVAILABILITY]))

_BUCKET_CSV_SIZE_BYTES = 64_000_000
_OPEN_VISIT_SCHEMA = {"person_index": pl.UInt32, "source_id": pl.Int64, "start_date": pl.Date}


@dataclass
class _ScanResult:
    """What a scan of a table finds besides the retained rows."""

    unknown_row_count: int = 0
    has_watched_concept: bool = False
    open_visit_chunks: list[pl.DataFrame] = field(default_factory=list)


class PatientRowReader:
    """Reads the rows of the samples in the workspace table `numbered_cohort`.

    `exports` is one export, or the training and the evaluation partition of a split.
    `watched_concept_ids` has, for each table, concept ids to look for in all of its input rows.
    With `has_batches`, row ids restart at 1 in each batch. Otherwise the evaluation partition's ids
    continue from the training partition's.
    """

    def __init__(
        self,
        exports: Sequence[OmopExport],
        censor: Censor,
        watched_concept_ids: Mapping[str, Collection[int]] | None = None,
        *,
        has_batches: bool,
    ) -> None:
        self._renumberer = BatchRenumberer() if has_batches else None
        self._watched_concept_ids = watched_concept_ids or {}
        self.tables_with_watched_concepts: set[str] = set()
        self._exports = exports
        self._censor = censor
        self._workspace = exports[0].workspace
        # The number of rows whose person_id is not in `person`, by table.
        self.unknown_row_counts: Counter[str] = Counter()
        samples = self._workspace.fetch_dataframe(
            """SELECT output_id AS person_id, batch, evaluation, status,
                sample_number = 1 AS is_first_sample, sample_number
            FROM numbered_cohort ORDER BY person_index"""
        ).rechunk()
        self._samples = samples.drop("sample_number")
        self._sample_numbers = samples["sample_number"].cast(pl.Int64)
        self._input_person_count = self._workspace.count_rows(
            "(SELECT DISTINCT person_id FROM numbered_cohort)"
        )
        self._visit_id_mapping = pl.DataFrame(schema=VISIT_ID_MAPPING_SCHEMA)
        # The visits that end after the cutoff date, including those that the split omits.
        self._open_visits = pl.DataFrame(schema=_OPEN_VISIT_SCHEMA)
        self._open_visit_chunks: list[pl.DataFrame] = []
        self._create_known_people()

    def iterate_chunks(
        self, table: str, *, one_row_per_person: bool = False
    ) -> Iterator[pl.DataFrame]:
        """Yield the retained rows of `table` in output order, with new consecutive row ids.

        All rows of a sample are in one chunk. A chunk has the columns `batch`, `evaluation`,
        `status` and `is_first_sample`, and may omit the columns in which it has no value.
        """
        next_id = 1
        visit_id_mappings = [self._visit_id_mapping]
        for export in self._exports:
            if table not in export.table_sources:
                continue
            for bucket in self._build_buckets(export, table).drain_buckets():
                if table == VISIT_TABLE:
                    rows, mapping = map_visit_ids(sort_rows(table, bucket), next_id)
                    visit_id_mappings.append(mapping)
                else:
                    rows = sort_rows(table, self._resolve_visit_references(table, bucket))
                if one_row_per_person:
                    rows = rows.unique("person_index", keep="first", maintain_order=True)
                new_ids = pl.int_range(next_id, next_id + len(rows), eager=True)
                next_id += len(rows)
                if table != "person":
                    rows = rows.with_columns(new_ids.alias(f"{table}_id"))
                rows = rows.with_columns(*self._samples[rows["person_index"]])
                yield self._renumberer.renumber_rows(table, rows) if self._renumberer else rows
        self._visit_id_mapping = pl.concat(visit_id_mappings, rechunk=True)

    def _create_known_people(self) -> None:
        """Create `known_people`: everyone in `person`, with their rows of `numbered_cohort`.

        A join with this table repeats a patient's record once for each of their samples.
        """
        db = self._workspace.db
        db.execute("CREATE OR REPLACE TEMP TABLE known_people (person_id BIGINT)")
        for export in self._exports:
            export.query_table(
                "person", "INSERT INTO known_people FROM @rows", columns=["person_id"]
            )
        db.execute(
            """CREATE OR REPLACE TEMP TABLE known_people AS
            SELECT *, true AS is_known
            FROM (SELECT DISTINCT * FROM known_people)
            LEFT JOIN numbered_cohort USING (person_id)"""
        )

    def _assign_buckets(self, table: str) -> pl.Series:
        """Return the bucket of each `person_index`."""
        size_bytes = sum(
            reader.csv_size_bytes for each in self._exports for reader in each.open_readers(table)
        )
        bucket_count = 1 + size_bytes // _BUCKET_CSV_SIZE_BYTES
        people_per_bucket = math.ceil(self._input_person_count / bucket_count)
        # A history grows from one sample to the next, so sample N is weighted as N patients.
        return (self._sample_numbers.cum_sum() - 1) // people_per_bucket

    def _build_buckets(self, export: OmopExport, table: str) -> PatientBuckets:
        censor = self._censor
        # Each row gets a new id, so its source id is selected only if other rows refer to that id.
        unused_ids = {"person_id", f"{table}_id", "visit_detail_id"} - {VISIT_ID_COLUMN}
        present_columns = export.list_present_columns(table)
        value_sql_by_name = {
            name: value_sql
            for name in present_columns
            if name not in unused_ids and (value_sql := censor.build_value_sql(table, name))
        }
        select_items = [f"{value_sql} AS {name}" for name, value_sql in value_sql_by_name.items()]
        # DuckDB parses only the columns that a query uses. This predicate is always true, but it
        # uses the omitted columns. So an invalid value in those columns is an error here, as it is
        # in `data check`.
        omitted_columns = [name for name in present_columns if name not in value_sql_by_name]
        is_parsed_sql = f"hash({', '.join(omitted_columns)}) NOTNULL"
        is_needed_sql = is_retained_sql = censor.build_is_retained_sql(table)
        if table == VISIT_TABLE:
            is_open_sql = censor.build_is_open_visit_sql()
            select_items += [f"{is_retained_sql} AS is_retained", f"{is_open_sql} AS is_open"]
            is_needed_sql = f"({is_retained_sql}) OR {is_open_sql}"
        elif is_retrospective_sql := censor.build_is_retrospective_sql(table):
            # NULL stands for false, so that a chunk without such a record omits the column.
            select_items.append(f"if({is_retrospective_sql}, true, NULL) AS is_retrospective")
        where_sql = f"is_known ISNULL OR (person_index NOTNULL AND ({is_needed_sql}))"
        if watched_ids := self._watched_concept_ids.get(table):
            is_watched_sql = build_in_sql(CONCEPT_COLUMN_BY_TABLE[table], watched_ids)
            # The query also returns every row with a watched concept. For those rows, `is_needed`
            # is the result of `where_sql` as defined above. For all other rows, it is NULL.
            select_items.append(f"if({is_watched_sql}, ({where_sql}) IS TRUE, NULL) AS is_needed")
            where_sql += f" OR {is_watched_sql}"
        bucket_indexes = self._assign_buckets(table)

        def fill_buckets(rows_sql: str) -> tuple[PatientBuckets, _ScanResult]:
            chunks = self._workspace.stream_batches(
                f"""SELECT {", ".join(["person_index", *select_items])}
                FROM (FROM {rows_sql} WHERE {is_parsed_sql}) source_row
                LEFT JOIN known_people USING (person_id) WHERE {where_sql}"""
            )
            result = _ScanResult()
            buckets = PatientBuckets(
                (_filter_chunk(chunk, result) for chunk in chunks),
                bucket_indexes=bucket_indexes,
                spill_directory=self._workspace.directory,
            )
            return buckets, result

        buckets, result = export.scan_table(table, fill_buckets, None)
        if result.has_watched_concept:
            self.tables_with_watched_concepts.add(table)
        if result.unknown_row_count:
            self.unknown_row_counts[table] += result.unknown_row_count
        self._open_visit_chunks += result.open_visit_chunks
        return buckets

    def _resolve_visit_references(self, table: str, rows: pl.DataFrame) -> pl.DataFrame:
        """Replace the source visit ids, and remove the retrospective records of open visits.

        A reference to a later, hidden or unknown visit becomes NULL, so that a model cannot
        distinguish the three cases.
        """
        if VISIT_ID_COLUMN not in rows.columns and "is_retrospective" not in rows.columns:
            return rows
        if VISIT_ID_COLUMN not in rows.columns:
            rows = rows.with_columns(pl.lit(None, pl.Int64).alias(VISIT_ID_COLUMN))
        new_ids = look_up_visits(rows, VISIT_ID_COLUMN, self._visit_id_mapping)["new_id"]
        resolved_rows = rows.with_columns(new_ids.alias(VISIT_ID_COLUMN))
        if "is_retrospective" not in rows.columns:
            return resolved_rows
        candidates = (
            rows.select("person_index", "is_retrospective")
            .with_columns(
                source_id=rows[VISIT_ID_COLUMN].cast(pl.Int64),
                new_id=new_ids,
                record_date=rows[DATE_COLUMN_BY_TABLE[table]],
            )
            .with_row_index()
            .filter("is_retrospective")
        )
        is_removed = pl.zeros(len(rows), pl.Boolean, eager=True)
        is_removed.scatter(self._filter_by_open_visit(candidates)["index"].sort(), True)
        return resolved_rows.drop("is_retrospective").filter(~is_removed)

    def _filter_by_open_visit(self, records: pl.DataFrame) -> pl.DataFrame:
        """Return the records that belong to an open visit.

        A record that refers to no visit of the split belongs to an open visit if the record is
        dated on or after the open visit's start.
        """
        if self._open_visit_chunks:
            self._open_visits = pl.concat(self._open_visit_chunks).sort("person_index")
            self._open_visit_chunks = []
        open_visits = slice_by_people(self._open_visits, records)
        first_starts = open_visits.group_by("person_index").agg(pl.min("start_date"))
        unlinked_records = records.filter(pl.col("new_id").is_null()).join(
            first_starts, on="person_index"
        )
        return pl.concat(
            [
                records.join(open_visits, on=["person_index", "source_id"], how="semi"),
                unlinked_records.filter(pl.col("record_date") >= pl.col("start_date")).drop(
                    "start_date"
                ),
            ]
        )


def _filter_chunk(chunk: pl.DataFrame, result: _ScanResult) -> pl.DataFrame:
    """Return the retained rows of `chunk`.

    Record in `result` the chunk's open visits, its count of rows of unknown people, and whether it
    has a watched concept.
    """
    if "is_needed" in chunk.columns:
        if chunk["is_needed"].null_count() < len(chunk):
            result.has_watched_concept = True
            chunk = chunk.filter(pl.col("is_needed").fill_null(True))
        chunk = chunk.drop("is_needed")
    if unknown_row_count := chunk["person_index"].null_count():
        result.unknown_row_count += unknown_row_count
        chunk = chunk.drop_nulls("person_index")
    if "is_open" not in chunk.columns:
        return chunk
    source_id = pl.col(VISIT_ID_COLUMN) if VISIT_ID_COLUMN in chunk.columns else pl.lit(None)
    result.open_visit_chunks.append(
        chunk.select(
            "person_index",
            "is_open",
            source_id=source_id.cast(pl.Int64),
            start_date=DATE_COLUMN_BY_TABLE[VISIT_TABLE],
        )
        .filter("is_open")
        .drop("is_open")
    )
    return chunk.filter("is_retained").drop("is_retained", "is_open")
