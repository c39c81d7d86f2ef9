"""The SQL queries that compute the counts of a profile."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from housecall_core.disclosure import MIN_CELL_COUNT
from housecall_core.omop import CONCEPT_COLUMN_BY_TABLE, DATE_COLUMN_BY_TABLE, PRIMARY_TABLE_COLUMNS
from housecall_core.profile import (
    MAX_ROWS_PER_PERSON,
    MAX_SAMPLES_PER_PERSON,
    MAX_YEAR,
    MIN_YEAR,
    PROFILED_TABLES,
    HistogramBin,
)
from housecall_data.profiling.counts import (
    CONCEPT_PERSON_COUNT_THRESHOLD,
    ConceptCounts,
    CountsByConcept,
    DatasetCounts,
    HistogramBins,
    TableCounts,
)
from housecall_data.readers.omop_export import OmopExport
from housecall_data.workspace import Connection, Workspace

# SQL for the width of the histogram bin that contains `value`. The grid (the set of possible bin
# edges) is fixed in advance, so that no bin edge reveals a patient's value.
_TWO_DIGIT_BIN_WIDTH_SQL = (
    "CASE WHEN value = 0 THEN 0 ELSE pow(10, floor(log10(abs(value))) - 1) END"
)
_INTEGER_BIN_WIDTH_SQL = f"greatest(1, {_TWO_DIGIT_BIN_WIDTH_SQL})"
_QUARTER_BIN_WIDTH_SQL = "0.25"
_FIVE_YEAR_BIN_WIDTH_SQL = "5"
_VALID_YEAR_SQL = f"value >= {MIN_YEAR} AND value < {MAX_YEAR}"
_CAPPED_ROW_COUNT_SQL = f"least(sum(row_count), {MAX_ROWS_PER_PERSON - 1})"


def count_tables(
    workspace: Workspace, exports: Sequence[OmopExport], *, has_samples: bool
) -> DatasetCounts:
    """Count `exports` as one data set. Rows of people who are not in `person` are ignored.

    The workspace must have the table `id_mapping`. With `has_samples`, it must also have
    `profile_samples`, and only each patient's last sample is counted.
    """
    db = workspace.db
    _load_combined_table(exports, "person", output_table="person", query="FROM @rows")
    if has_samples:
        db.execute(
            """DELETE FROM person
            WHERE person_id NOT IN (SELECT person_id FROM profile_samples WHERE is_last)"""
        )
    db.execute(
        """CREATE TEMP TABLE profile_people AS
        SELECT DISTINCT person_id, coalesce(source_person_id, person_id) AS source_person_id
        FROM person LEFT JOIN id_mapping USING (person_id)"""
    )
    # Each person starts with a count of 0, so that people without records are in the histograms.
    db.execute(
        "CREATE TEMP TABLE profile_row_counts AS "
        "SELECT person_id, '' AS table_name, 0::BIGINT AS row_count FROM profile_people"
    )
    table_counts = {}
    for table in PROFILED_TABLES:
        if any(table in export.table_sources for export in exports):
            with workspace.track_step(f"Counting {table}"):
                table_counts[table] = _count_table(db, exports, table)
    birth_years_query = "SELECT 0, min(year_of_birth) FROM person GROUP BY person_id"
    return DatasetCounts(
        person_count=_fetch_rows(db, "SELECT count(*) FROM profile_people")[0][0],
        death_count=None,
        partitions={},
        birth_year_histogram=_compute_histograms(
            db, birth_years_query, _FIVE_YEAR_BIN_WIDTH_SQL, where=_VALID_YEAR_SQL
        )[0],
        gender_counts=_count_patients_by_concept(db, "person", "gender_concept_id")[0],
        race_counts=_count_patients_by_concept(db, "person", "race_concept_id")[0],
        ethnicity_counts=_count_patients_by_concept(db, "person", "ethnicity_concept_id")[0],
        non_null_counts=_count_non_null_values(db, "person", PRIMARY_TABLE_COLUMNS["person"][1:]),
        rows_per_person=_compute_row_count_histogram(db, "true"),
        tables=table_counts,
    )


def compute_sample_count_histogram(db: Connection) -> HistogramBins:
    """Count the patients in `profile_samples` by their number of samples."""
    query = f"""SELECT 0, least(count(*), {MAX_SAMPLES_PER_PERSON - 1}) FROM profile_samples
        GROUP BY source_person_id"""
    return _compute_histograms(db, query, _INTEGER_BIN_WIDTH_SQL)[0]


def _load_combined_table(
    exports: Sequence[OmopExport], table: str, *, output_table: str, query: str
) -> None:
    exports[0].query_table(table, f"CREATE OR REPLACE TEMP TABLE {output_table} AS {query}")
    for export in exports[1:]:
        export.query_table(table, f"INSERT INTO {output_table} {query}")


def _count_table(db: Connection, exports: Sequence[OmopExport], table: str) -> TableCounts:
    concept_column, date_column = CONCEPT_COLUMN_BY_TABLE[table], DATE_COLUMN_BY_TABLE[table]
    type_column = f"{table.partition('_')[0]}_type_concept_id"
    value_columns = {
        concept_column,
        date_column,
        type_column,
        "value_as_number",
        "value_as_concept_id",
        "unit_concept_id",
    }
    # The file is read once. Each column outside `value_columns`, including all text, is reduced to
    # whether it is NULL.
    select_list = ", ".join(
        name if name in value_columns else f"nullif({name} IS NULL, true) AS {name}"
        for name in PRIMARY_TABLE_COLUMNS[table][2:]
    )
    query = f"""SELECT person_id, source_person_id, {select_list}
        FROM @rows JOIN profile_people USING (person_id)"""
    _load_combined_table(exports, table, output_table="records", query=query)
    db.execute(
        "INSERT INTO profile_row_counts "
        f"SELECT person_id, '{table}', count(*) FROM records GROUP BY ALL"
    )
    year_sql = f"year({date_column}) + (month({date_column}) - 1) / 12"
    # The hash selects one record of each person, pseudo-randomly but reproducibly.
    years_query = f"""SELECT 0, arg_min({year_sql}, hash(source_person_id, {date_column}))
        FROM records GROUP BY person_id"""
    return TableCounts(
        person_count=_fetch_rows(db, "SELECT count(DISTINCT person_id) FROM records")[0][0],
        rows_per_person=_compute_row_count_histogram(db, f"table_name IN ('', '{table}')"),
        year_histogram=_compute_histograms(
            db, years_query, _QUARTER_BIN_WIDTH_SQL, where=_VALID_YEAR_SQL
        )[0],
        type_counts=_count_patients_by_concept(db, "records", type_column)[0],
        non_null_counts=_count_non_null_values(db, "records", PRIMARY_TABLE_COLUMNS[table][2:]),
        concepts=_count_concepts(
            db, concept_column, has_values="value_as_number" in PRIMARY_TABLE_COLUMNS[table]
        ),
    )


def _count_concepts(db: Connection, concept_column: str, has_values: bool) -> list[ConceptCounts]:
    db.execute(
        f"""CREATE OR REPLACE TEMP TABLE person_concepts AS
        SELECT {concept_column} AS id, count(*) AS record_count
        FROM records WHERE {concept_column} IS NOT NULL GROUP BY {concept_column}, person_id"""
    )
    rows = _fetch_rows(
        db,
        f"""WITH common_concepts AS (
            SELECT id, count(*) AS person_count,
                max(record_count, {MIN_CELL_COUNT})[-1] AS max_records_per_person
            FROM person_concepts GROUP BY id HAVING person_count > {CONCEPT_PERSON_COUNT_THRESHOLD})
        SELECT id, person_count, max_records_per_person,
            sum(least(record_count, max_records_per_person))
        FROM person_concepts JOIN common_concepts USING (id) GROUP BY ALL ORDER BY id""",
    )
    concepts = {row[0]: ConceptCounts(*row) for row in rows}
    if not has_values:
        return list(concepts.values())

    values_query = f"""SELECT {concept_column},
            arg_min(round(value_as_number, 6), hash(source_person_id, value_as_number))
        FROM records WHERE abs(value_as_number) < 1e15 GROUP BY {concept_column}, person_id"""
    value_histograms = _compute_histograms(db, values_query, _TWO_DIGIT_BIN_WIDTH_SQL)
    unit_counts = _count_patients_by_concept(
        db, "records", "unit_concept_id", group_by=concept_column
    )
    value_concept_counts = _count_patients_by_concept(
        db, "records", "value_as_concept_id", group_by=concept_column
    )
    non_null_counts = _sum_non_null_fractions(
        db, "records", ("value_as_number", "value_as_concept_id"), group_by=concept_column
    )
    for concept_id, counts in concepts.items():
        counts.value_histogram = value_histograms[concept_id]
        counts.unit_counts = unit_counts[concept_id]
        counts.counts_by_value_concept = value_concept_counts[concept_id]
        counts.numeric_value_count, counts.value_concept_count = non_null_counts[concept_id]
    return list(concepts.values())


def _fetch_rows(db: Connection, query: str) -> list[tuple[Any, ...]]:
    return db.execute(query).fetchall()


def _compute_row_count_histogram(db: Connection, where: str) -> HistogramBins:
    query = f"""SELECT 0, {_CAPPED_ROW_COUNT_SQL} FROM profile_row_counts
        WHERE {where} GROUP BY person_id"""
    return _compute_histograms(db, query, _INTEGER_BIN_WIDTH_SQL)[0]


def _compute_histograms(
    db: Connection, values_query: str, width_sql: str, *, where: str = "true"
) -> dict[int, HistogramBins]:
    """Count people in the bins of a fixed grid, and return one histogram for each key.

    `values_query` returns a key and a value, with at most one row for each person and key.
    """

    def normalize_edge(number: float) -> float:
        return int(number) if number.is_integer() else number

    histograms = defaultdict(list)
    for key, low, high, person_count in _fetch_rows(
        db,
        f"""WITH binned AS (
            SELECT key, ({width_sql})::DOUBLE AS width,
                CASE WHEN value = 0 THEN 0
                    ELSE round(floor(round(value / width, 6)) * width, 9) END AS low
            FROM ({values_query}) AS person_values(key, value) WHERE {where})
        SELECT key, low,
            least(round(low + min(width), 9), lead(low) OVER (PARTITION BY key ORDER BY low)),
            count(*)
        FROM binned GROUP BY key, low ORDER BY key, low""",
    ):
        histograms[key].append(
            HistogramBin(normalize_edge(low), normalize_edge(high), person_count)
        )
    return histograms


def _count_patients_by_concept(
    db: Connection, table: str, column: str, *, group_by: str = "0"
) -> dict[int, CountsByConcept]:
    """Count the people with each concept in `column`, for each value of `group_by`."""
    counts_by_group: dict[int, CountsByConcept] = defaultdict(dict)
    for group, concept_id, person_count in _fetch_rows(
        db,
        f"SELECT {group_by} AS key, {column}, count(DISTINCT person_id) FROM {table} "
        f"WHERE {column} IS NOT NULL GROUP BY 1, 2 ORDER BY 1, 2",
    ):
        counts_by_group[group][concept_id] = person_count
    return counts_by_group


def _sum_non_null_fractions(
    db: Connection, table: str, columns: Collection[str], *, group_by: str = "0"
) -> dict[int, list[int]]:
    """Sum each person's fraction of non-NULL rows in `columns`, for each value of `group_by`."""
    # DECIMAL is used because a sum of floats depends on the order in which threads finish.
    fractions_sql = ", ".join(
        f"(count({name}) / count(*))::DECIMAL(9, 6) AS {name}" for name in columns
    )
    sums_sql = ", ".join(f"round(sum({name}))::BIGINT" for name in columns)
    per_person_query = (
        f"SELECT {group_by} AS key, {fractions_sql} FROM {table} GROUP BY 1, person_id"
    )
    rows = _fetch_rows(db, f"SELECT key, {sums_sql} FROM ({per_person_query}) GROUP BY 1")
    return {group: totals for group, *totals in rows}


def _count_non_null_values(db: Connection, table: str, columns: Collection[str]) -> dict[str, int]:
    return dict(zip(columns, _sum_non_null_fractions(db, table, columns).get(0, []), strict=False))
