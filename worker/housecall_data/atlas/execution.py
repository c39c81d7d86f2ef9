"""Run a compiled ATLAS definition on an export."""

from collections.abc import Iterator
from contextlib import contextmanager

import duckdb

from housecall_core.errors import InputError
from housecall_core.omop import ALL_TABLE_COLUMNS, CONCEPT_COLUMN_BY_TABLE
from housecall_data.atlas.compiler import SCHEMA, CompiledDefinition
from housecall_data.atlas.definition import (
    CohortDefinition,
    ConceptSetItem,
    EventQuery,
    iterate_models,
)
from housecall_data.cohorts.predicates import build_in_sql
from housecall_data.readers.omop_export import OmopExport
from housecall_data.readers.schema import VOCABULARY_TABLES

# A table of every concept that a concept set can contain: the listed concepts, their descendants,
# and the concepts that map to any of those.
RELATED_CONCEPTS_TABLE = f"{SCHEMA}.related_concepts"
_RELATED_IDS_SQL = f"(SELECT concept_id FROM {RELATED_CONCEPTS_TABLE})"

# ATLAS's end date for a drug exposure. Circe omits these defaults if there is a DateAdjustment.
_DRUG_END_DATE_SQL = """coalesce(drug_exposure_end_date,
    drug_exposure_start_date + coalesce(days_supply, 1)::INTEGER)"""


def list_concept_columns(table: str) -> list[str]:
    """Return the table's concept column and source concept column, where each exists."""
    columns = ALL_TABLE_COLUMNS[table]
    concept_column = CONCEPT_COLUMN_BY_TABLE.get(table, columns[2])
    source_column = concept_column.replace("_concept_id", "_source_concept_id")
    return [
        name for name in (concept_column, source_column) if name.endswith("_id") and name in columns
    ]


@contextmanager
def run_definition(
    export: OmopExport, definition: CohortDefinition, compiled: CompiledDefinition, *, name: str
) -> Iterator[None]:
    """Create the workspace schema SCHEMA with the result of `definition`, and drop it on exit.

    The schema has `cohort`, `concept_sets (set_id, concept_id)`, RELATED_CONCEPTS_TABLE, and a copy
    of those rows and columns of each OMOP table that the definition can select.
    """
    db = export.workspace.db
    db.execute(f"CREATE SCHEMA {SCHEMA}")
    try:
        _load_vocabulary(export, list(iterate_models(definition, ConceptSetItem)))
        for table, columns in compiled.columns_by_table.items():
            if table not in VOCABULARY_TABLES:
                _load_records(export, definition, table, columns)
        # A new cursor has its own temporary tables, so Circe's cannot replace the workspace's.
        with db.cursor() as cursor:
            cursor.execute(
                f"""CREATE TABLE {SCHEMA}.cohort (cohort_definition_id BIGINT, subject_id BIGINT,
                cohort_start_date DATE, cohort_end_date DATE)"""
            )
            try:
                for statement in compiled.statements:
                    cursor.execute(statement)
            except (duckdb.ProgrammingError, duckdb.DataError) as error:
                raise InputError(
                    f"{name}: the SQL that Circe compiled from the definition failed: "
                    f"{str(error).splitlines()[0]}. Generate the cohort in ATLAS, and use "
                    "cohort_id."
                ) from None
            # The subtraction restores the ids that `ConceptSetId` increased.
            cursor.execute(
                f"""CREATE TABLE {SCHEMA}.concept_sets AS
                SELECT codeset_id - 1 AS set_id, concept_id FROM Codesets"""
            )
        yield
    finally:
        db.execute(f"DROP SCHEMA {SCHEMA} CASCADE")


def _load_table(
    export: OmopExport,
    table: str,
    columns: list[str],
    condition_sql: str,
    expressions: dict[str, str] | None = None,
) -> None:
    """Copy the rows that meet `condition_sql`. `expressions` gives the SQL of changed columns."""
    replacements_sql = ", ".join(f"{sql} AS {name}" for name, sql in (expressions or {}).items())
    export.query_table(
        table,
        f"""CREATE OR REPLACE TABLE {SCHEMA}.{table} AS
        SELECT * {f"REPLACE ({replacements_sql})" if expressions else ""}
        FROM @rows WHERE {condition_sql}""",
        columns=columns,
    )


def _load_vocabulary(export: OmopExport, items: list[ConceptSetItem]) -> None:
    """Load the rows of the vocabulary that `items` can reach. A whole vocabulary has gigabytes."""
    db = export.workspace.db
    ancestor_ids = [item.concept.concept_id for item in items if item.include_descendants]
    _load_table(
        export,
        "concept_ancestor",
        ["ancestor_concept_id", "descendant_concept_id"],
        build_in_sql("ancestor_concept_id", ancestor_ids),
    )
    db.execute(
        f"""CREATE TABLE {RELATED_CONCEPTS_TABLE} AS SELECT unnest($ids::BIGINT[]) AS concept_id
        UNION SELECT descendant_concept_id FROM {SCHEMA}.concept_ancestor""",
        {"ids": [item.concept.concept_id for item in items]},
    )
    if any(item.include_mapped for item in items):
        _load_table(
            export,
            "concept_relationship",
            ["concept_id_1", "concept_id_2", "relationship_id", "invalid_reason"],
            f"relationship_id = 'Maps to' AND concept_id_2 IN {_RELATED_IDS_SQL}",
        )
        db.execute(
            f"""INSERT INTO {RELATED_CONCEPTS_TABLE}
            SELECT concept_id_1 FROM {SCHEMA}.concept_relationship"""
        )
    _load_table(
        export, "concept", ["concept_id", "invalid_reason"], f"concept_id IN {_RELATED_IDS_SQL}"
    )


def _load_records(
    export: OmopExport, definition: CohortDefinition, table: str, columns: list[str]
) -> None:
    queries = [query for query in iterate_models(definition, EventQuery) if query.table == table]
    concept_columns = list_concept_columns(table) if queries or table == "drug_exposure" else []
    # Every visit is needed, because other tables are joined to their visits. A CustomEra exit rule
    # reads drug_exposure without a query, and only by a concept set.
    is_filtered = (
        concept_columns
        and table != "visit_occurrence"
        and all(query.concept_set_ids for query in queries)
    )
    condition_sql = " OR ".join(f"{column} IN {_RELATED_IDS_SQL}" for column in concept_columns)
    columns = columns + concept_columns
    expressions = {}
    if table == "drug_exposure" and any(query.date_adjustment for query in queries):
        columns += ["drug_exposure_start_date", "drug_exposure_end_date", "days_supply"]
        expressions["drug_exposure_end_date"] = _DRUG_END_DATE_SQL
    # Circe joins a record to its CorrelatedCriteria by the record's id, which an export may omit or
    # repeat. The new ids keep the order of the export's ids, which break ties between dates.
    id_column = f"{table}_id"
    if id_column in columns and any(query.correlated_criteria for query in queries):
        order_sql = ", ".join(dict.fromkeys([id_column, *columns]))
        number_sql = f"row_number() OVER (ORDER BY {order_sql})"
        # Other tables refer to a visit's id, so only a visit without an id gets a new id.
        expressions[id_column] = (
            f"coalesce(nullif({id_column}, 0), -{number_sql})"
            if table == "visit_occurrence"
            else number_sql
        )
    _load_table(export, table, columns, condition_sql if is_filtered else "true", expressions)
