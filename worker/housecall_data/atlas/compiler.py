"""Compile an ATLAS definition to DuckDB's SQL with Circe, and find what the SQL needs."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from circe.api import build_cohort_query, cohort_expression_from_json
from circe.cohortdefinition import BuildExpressionQueryOptions
from circe.sqlrender import render, split_sql, translate
from pydantic.alias_generators import to_snake

from housecall_core.errors import InputError
from housecall_core.omop import ALL_TABLE_COLUMNS
from housecall_data.atlas.definition import (
    ENCODED_TEXT_PREFIX,
    CohortDefinition,
    CorrelatedCriterion,
    iterate_models,
)

# The workspace schema that holds the tables which the SQL reads and writes.
SCHEMA = "atlas"
# The tables whose columns a filter on another table's records can use.
_JOINED_TABLES = ("person", "visit_occurrence", "provider", "care_site")
_CONCEPT_SET_CLEANUP_PATTERN = re.compile(r"(?i)(TRUNCATE|DROP|DELETE)\b.*\bCodesets")

type _JsonObject = dict[str, Any]


@dataclass(frozen=True)
class CompiledDefinition:
    # The statements fill the table `cohort` in SCHEMA, and leave the temporary table `Codesets`.
    statements: list[str]
    # The columns that the statements read. A column that the export lacks is NULL.
    columns_by_table: dict[str, list[str]]
    # The pairs of a table and a column without which the definition would select other records.
    required_columns: list[tuple[str, str]]


def compile_definition(definition: CohortDefinition, *, name: str) -> CompiledDefinition:
    """Compile `definition`. Raise InputError for a filter that Circe would ignore."""
    circe_input = definition.to_circe_input()
    try:
        sql = translate(render(_build_sql(circe_input)), "duckdb")
        required_columns = {
            ("observation_period", "observation_period_end_date"),
            *_find_filter_columns(circe_input | {"ConceptSets": []}, name),
            *_find_end_date_columns(definition),
        }
    except (ValueError, RuntimeError) as error:
        raise InputError(f"{name}: Circe cannot compile the definition: {error}") from None
    statements = [
        re.sub(f"'%{ENCODED_TEXT_PREFIX}([0-9a-f]*)%'", r"decode(from_hex('\1'))", statement)
        for statement in split_sql(sql)
        if not _CONCEPT_SET_CLEANUP_PATTERN.fullmatch(statement.strip())
    ]
    words = _count_words(sql)
    tables = set(re.findall(rf"\b{SCHEMA}\.(\w+)", sql.lower())) - {"cohort"}
    if unread_tables := sorted(tables.difference(ALL_TABLE_COLUMNS)):
        raise InputError(f"{name} needs the table {unread_tables[0]}, which is never read.")
    columns_by_table = {
        table: [column for column in ALL_TABLE_COLUMNS[table] if column in words]
        for table in sorted(tables)
    }
    return CompiledDefinition(
        statements,
        columns_by_table,
        sorted(pair for pair in required_columns if pair[0] in tables),
    )


def _build_sql(circe_input: _JsonObject) -> str:
    options = BuildExpressionQueryOptions()
    options.cdm_schema = options.vocabulary_schema = options.result_schema = SCHEMA
    options.target_table = f"{SCHEMA}.cohort"
    options.cohort_id = 1
    return str(build_cohort_query(cohort_expression_from_json(json.dumps(circe_input)), options))


def _count_words(sql: str) -> Counter[str]:
    return Counter(re.findall(r"\w+", sql.lower()))


def _find_filter_columns(circe_input: _JsonObject, name: str) -> Iterator[tuple[str, str]]:
    """Yield the table and the name of each column that a filter uses.

    The SQL is built again with each filter removed or changed. The words that disappear include the
    filter's columns. If the SQL is unchanged, Circe ignores the filter, and InputError is raised.
    """
    sql = _build_sql(circe_input)
    words = _count_words(sql)
    for path, table, filters, key, changed_value in list(_iterate_filters(circe_input, "", None)):
        value = filters.pop(key)
        if changed_value is not None:
            filters[key] = changed_value
        changed_sql = _build_sql(circe_input)
        filters[key] = value
        if changed_sql == sql:
            ignored_part = "this number's fraction" if isinstance(value, float) else "this setting"
            raise InputError(
                f"{name}: {path}{key}: Circe ignores {ignored_part}, so the cohort would differ "
                f"from its definition. Remove {ignored_part}, or generate the cohort in ATLAS and "
                "use cohort_id."
            )
        for word in words - _count_words(changed_sql):
            tables = [
                other for other in (table, *_JOINED_TABLES) if word in ALL_TABLE_COLUMNS[other]
            ]
            if tables:
                yield tables[0], word


def _iterate_filters(
    value: object, path: str, table: str | None
) -> Iterator[tuple[str, str, _JsonObject, str, object]]:
    """Yield each filter that is set: its path, table, JSON object, key and a different value.

    `table` is the table that the keys of `value` filter, or None if those keys are not filters.
    """
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _iterate_filters(item, f"{path}{index}.", table)
    if not isinstance(value, dict):
        return
    for key, child in value.items():
        child_table = "person" if key == "DemographicCriteriaList" else None
        if to_snake(key) in ALL_TABLE_COLUMNS:
            child_table = to_snake(key)
        elif key == "RestrictVisit" and child:
            [event_type] = value["Criteria"]
            yield path, to_snake(event_type), value, key, None
        elif table and child and key != "CorrelatedCriteria":
            # `ConditionTypeExclude` negates `ConditionType`, and has no meaning without it.
            if value.get(key.removesuffix("Exclude")):
                yield path, table, value, key, None
            for option, option_value in child.items() if isinstance(child, dict) else ():
                if option == "IsExclusion" and option_value:
                    yield f"{path}{key}.", table, child, option, False
                elif option_value == "START_DATE":
                    yield f"{path}{key}.", table, child, option, "END_DATE"
                elif isinstance(option_value, float) and not option_value.is_integer():
                    yield f"{path}{key}.", table, child, option, int(option_value)
            continue
        yield from _iterate_filters(child, f"{path}{key}.", child_table)


def _find_end_date_columns(definition: CohortDefinition) -> Iterator[tuple[str, str]]:
    """Yield the end date column of each table whose end dates a window or the exit rule uses."""
    queries = [
        criterion.criteria
        for criterion in iterate_models(definition, CorrelatedCriterion)
        if any(window.use_event_end for window in criterion.windows)
    ]
    date_offset = definition.end_strategy.date_offset
    if date_offset and date_offset.date_field == "EndDate":
        queries += definition.primary_criteria.criteria_list
    for query in queries:
        columns = [name for name in ALL_TABLE_COLUMNS[query.table] if name.endswith("_end_date")]
        if columns:
            yield query.table, columns[0]
