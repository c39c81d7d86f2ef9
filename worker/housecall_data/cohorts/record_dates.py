"""Load the dates of the records that a criterion selects into a workspace table.

Each function creates `output_table (person_id, record_date, end_date, concept_id,
excluded_concept_id, value_id, record_count)`.
"""

from housecall_core.omop import DATE_COLUMN_BY_TABLE
from housecall_data.cohorts.predicates import PredicateBuilder, build_in_sql
from housecall_data.questions.schema import CountedFilter, RecordFilter
from housecall_data.questions.tables import CRITERION_CONCEPT_COLUMNS, END_DATE_COLUMN_BY_TABLE
from housecall_data.readers.omop_export import OmopExport
from housecall_data.workspace import Workspace

# The narrowest type saves memory, since the table can have a row for every record.
_UNUSED_VALUE_SQL = "NULL::TINYINT"
# OMOP requires an end date. For a visit that had not ended, an export gives the date of the export,
# and this concept ("Still patient") as the visit's type or discharge destination.
_STILL_PATIENT_CONCEPT_ID = 32220
_STILL_PATIENT_COLUMNS = ("visit_type_concept_id", "discharge_to_concept_id")


def create_record_dates_table(
    export: OmopExport,
    predicate_builder: PredicateBuilder,
    table: str,
    record_filter: RecordFilter,
    *,
    output_table: str,
    includes_end_dates: bool = False,
) -> None:
    """Create `output_table` from the OMOP table `table`.

    `output_table` counts all records of `table`, so it also shows the date range of `table`.
    `person_id` is NULL for the records that do not match `record_filter`. `concept_id`,
    `excluded_concept_id` and `value_id` are NULL unless the filter lists those ids, so the three
    columns show which of the filter's concepts occur. `end_date` is NULL unless
    `includes_end_dates`, and is NULL for a visit that had not ended.
    """
    date_column, concept_column = DATE_COLUMN_BY_TABLE[table], CRITERION_CONCEPT_COLUMNS[table]
    columns = ["person_id", date_column, concept_column, "value_as_concept_id", "value_as_number"]
    is_match_sql = predicate_builder.build_record_predicate(table, record_filter)
    has_concept_sql = predicate_builder.build_concept_predicate(table, record_filter)
    end_sql = concept_sql = excluded_concept_sql = value_sql = _UNUSED_VALUE_SQL
    if record_filter.concepts:
        concept_sql = f"CASE WHEN {has_concept_sql} THEN {concept_column} END"
    if record_filter.excluded_concepts:
        is_listed_sql = predicate_builder.build_listed_concept_predicate(table, record_filter)
        excluded_concept_sql = (
            f"CASE WHEN {is_listed_sql} AND NOT {has_concept_sql} THEN {concept_column} END"
        )
    if record_filter.value_concepts:
        has_value_sql = build_in_sql("value_as_concept_id", record_filter.value_concepts)
        value_sql = f"CASE WHEN {has_concept_sql} AND {has_value_sql} THEN value_as_concept_id END"
    if includes_end_dates:
        status_columns = _STILL_PATIENT_COLUMNS if table == "visit_occurrence" else ()
        has_ended_sql = "".join(
            f" AND {column} IS DISTINCT FROM {_STILL_PATIENT_CONCEPT_ID}"
            for column in status_columns
        )
        end_column = END_DATE_COLUMN_BY_TABLE[table]
        end_sql = f"CASE WHEN {is_match_sql}{has_ended_sql} THEN {end_column} END"
        columns += [end_column, *status_columns]
    count_sql = "count(*)"
    if isinstance(record_filter, CountedFilter) and record_filter.min_records > 1:
        # Matching rows that repeat a primary key are copies of one record, and count once.
        key_sql = f"CASE WHEN {is_match_sql} THEN nullif({table}_id, 0) END"
        count_sql = f"count(*) - count({key_sql}) + count(DISTINCT {key_sql})"
        columns.append(f"{table}_id")
    export.query_table(
        table,
        f"""CREATE OR REPLACE TEMP TABLE {output_table} AS SELECT
            CASE WHEN {is_match_sql} THEN person_id END AS person_id,
            {date_column} AS record_date, {end_sql} AS end_date, {concept_sql} AS concept_id,
            {excluded_concept_sql} AS excluded_concept_id, {value_sql} AS value_id,
            {count_sql} AS record_count
        FROM @rows GROUP BY ALL""",
        columns=columns,
    )


def create_entry_dates_table(workspace: Workspace, entries_sql: str, *, output_table: str) -> None:
    """Create `output_table` from `entries_sql`, a query for `(person_id, start_date, end_date)`.

    Every entry is a matching record. Identical entries count once.
    """
    workspace.db.execute(
        f"""CREATE OR REPLACE TEMP TABLE {output_table} AS
        SELECT DISTINCT person_id, start_date AS record_date, end_date,
            {_UNUSED_VALUE_SQL} AS concept_id, {_UNUSED_VALUE_SQL} AS excluded_concept_id,
            {_UNUSED_VALUE_SQL} AS value_id, 1 AS record_count
        FROM ({entries_sql})"""
    )
