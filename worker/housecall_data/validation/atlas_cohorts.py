"""Run a criterion's ATLAS definition, and check the tables, columns and concepts that it needs."""

from collections import defaultdict
from collections.abc import Iterator

from housecall_core.errors import InputError
from housecall_core.omop import CONCEPT_COLUMN_BY_TABLE
from housecall_data.atlas.compiler import SCHEMA, CompiledDefinition, compile_definition
from housecall_data.atlas.definition import (
    CohortDefinition,
    ConceptSetItem,
    EventQuery,
    iterate_models,
    parse_definition,
)
from housecall_data.atlas.execution import (
    RELATED_CONCEPTS_TABLE,
    list_concept_columns,
    run_definition,
)
from housecall_data.atlas.look_ahead import find_look_ahead
from housecall_data.cohorts.criteria import Criterion
from housecall_data.questions.schema import CohortCriterion, IndexSpec, RecordFilter
from housecall_data.readers.omop_export import OmopExport
from housecall_data.readers.schema import VOCABULARY_TABLES
from housecall_data.validation.columns import check_column
from housecall_data.validation.concepts import has_hierarchy
from housecall_data.validation.findings import Finding, build_error, build_warning

_MAX_LISTED_ITEM_COUNT = 10


def list_event_tables(record_filter: RecordFilter) -> list[str]:
    """Return the tables whose records the filter's ATLAS definition selects."""
    queries = iterate_models(_parse_filter(record_filter), EventQuery)
    return sorted({query.table for query in queries})


def check_definition(criterion: Criterion) -> list[Finding]:
    """Return the findings that need no data. Raise InputError if the definition is invalid."""
    definition = _parse_filter(criterion.record_filter)
    compile_definition(definition, name=criterion.record_filter.source_name)
    return list(_check_look_ahead(criterion, definition))


def load_atlas_entries(export: OmopExport, criterion: Criterion) -> list[Finding]:
    """Create the workspace table `cohort_entries` from the criterion's ATLAS definition."""
    name = criterion.record_filter.source_name
    definition = _parse_filter(criterion.record_filter)
    compiled = compile_definition(definition, name=name)
    _require_tables(export, criterion, compiled)
    findings = list(_check_look_ahead(criterion, definition))
    for table, column in compiled.required_columns:
        findings += check_column(
            export, table, column, criterion.key, f"{criterion.label} ({name})"
        )
    with run_definition(export, definition, compiled, name=name):
        export.workspace.db.execute(
            f"""CREATE OR REPLACE TEMP TABLE cohort_entries AS SELECT subject_id AS person_id,
            cohort_start_date AS start_date, cohort_end_date AS end_date FROM {SCHEMA}.cohort"""
        )
        findings += _check_descendants(export, criterion, definition)
        findings += _check_known_concepts(export, criterion, compiled)
        findings += _check_concept_sets(export, criterion, definition)
    return findings


def _parse_filter(record_filter: RecordFilter) -> CohortDefinition:
    return parse_definition(record_filter.cohort_definition or "", name=record_filter.source_name)


def _format_ids(ids: list[int]) -> str:
    unlisted_count = len(ids[_MAX_LISTED_ITEM_COUNT:])
    suffix = f" and {unlisted_count:,} more" if unlisted_count else ""
    return ", ".join(map(str, ids[:_MAX_LISTED_ITEM_COUNT])) + suffix


def _require_tables(export: OmopExport, criterion: Criterion, compiled: CompiledDefinition) -> None:
    tables = [table for table in compiled.columns_by_table if table not in export.table_sources]
    if tables:
        needs_vocabulary = not set(tables).isdisjoint(VOCABULARY_TABLES)
        raise InputError(
            f"{export.source_path} has no {' or '.join(tables)} table, which "
            f"{criterion.record_filter.source_name} in the question's {criterion.label} needs. "
            "Add each table to the export"
            f"{', or give a vocabulary as --vocabulary' if needs_vocabulary else ''}."
        )


def _check_look_ahead(criterion: Criterion, definition: CohortDefinition) -> Iterator[Finding]:
    section = criterion.record_filter
    margin_days = -section.days[1] if isinstance(section, CohortCriterion) else 0
    reasons = find_look_ahead(
        definition,
        margin_days=section.offset_days if isinstance(section, IndexSpec) else margin_days,
        is_anchored_at_end=isinstance(section, IndexSpec) and section.anchor == "end",
    )
    if not reasons:
        return
    finding_id = f"cohort-looks-ahead:{criterion.key}"
    subject = f"{section.source_name} in {criterion.label}"
    lines = "".join(f"\n    {reason}" for reason in reasons[:_MAX_LISTED_ITEM_COUNT])
    if criterion.section == "outcome":
        yield build_warning(
            finding_id,
            f"{subject} depends on records after an entry's start date, so it can miss outcomes "
            f"that are close to the as-of date:{lines}",
        )
    else:
        yield build_error(
            finding_id,
            f"{subject} depends on records after the index date:{lines}\nThe cohort could not be "
            "selected on the day of a prediction, and membership may reveal the outcome. Change "
            "these settings in ATLAS, or move the index date with offset_days in [index].",
        )


def _check_descendants(
    export: OmopExport, criterion: Criterion, definition: CohortDefinition
) -> Iterator[Finding]:
    """Report each concept with `includeDescendants` that has no row in `concept_ancestor`."""
    items = iterate_models(definition, ConceptSetItem)
    ancestor_ids = {item.concept.concept_id for item in items if item.include_descendants}
    if not ancestor_ids:
        return
    name = criterion.record_filter.source_name
    if not has_hierarchy(export):
        yield build_error(
            f"hierarchy-absent:{criterion.key}",
            f"{name} in {criterion.label} asks for descendants, but the concept_ancestor table "
            "has none. Give a whole vocabulary as --vocabulary.",
            "concept_ancestor",
        )
        return
    rows = export.workspace.db.execute(
        f"SELECT DISTINCT ancestor_concept_id FROM {SCHEMA}.concept_ancestor"
    ).fetchall()
    if unknown_ids := sorted(ancestor_ids.difference(concept_id for (concept_id,) in rows)):
        yield build_warning(
            f"descendants-unknown:{criterion.key}",
            f"{name} asks for the descendants of {_format_ids(unknown_ids)}, of which "
            "concept_ancestor has none.",
            "concept_ancestor",
        )


def _check_known_concepts(
    export: OmopExport, criterion: Criterion, compiled: CompiledDefinition
) -> Iterator[Finding]:
    """Yield an error if records have a concept of a concept set that the `concept` table lacks."""
    for table, columns in compiled.columns_by_table.items():
        concept_columns = [column for column in columns if column.endswith("_concept_id")]
        if concept_columns and table not in VOCABULARY_TABLES:
            rows = export.workspace.db.execute(
                f"""SELECT unnest([{", ".join(concept_columns)}]) FROM {SCHEMA}.{table}
                INTERSECT FROM {RELATED_CONCEPTS_TABLE}
                EXCEPT SELECT concept_id FROM {SCHEMA}.concept ORDER BY 1"""
            ).fetchall()
            if concept_ids := [concept_id for (concept_id,) in rows]:
                yield build_error(
                    f"concept-unknown:{criterion.key}:{table}",
                    f"{table} has records of {_format_ids(concept_ids)}, which "
                    f"{criterion.record_filter.source_name} selects. Those records would be "
                    "ignored, because the concept table lacks these concepts. Give a whole "
                    "vocabulary as --vocabulary.",
                    "concept",
                    count=len(concept_ids),
                )


def _check_concept_sets(
    export: OmopExport, criterion: Criterion, definition: CohortDefinition
) -> Iterator[Finding]:
    """Report each concept set that matches no record in the tables in which it is searched for.

    A shared definition often has concept sets that a site does not use, so the finding is an error
    only if another table has the concepts.
    """
    tables_by_set: dict[int, set[str]] = defaultdict(set)
    for query in iterate_models(definition, EventQuery):
        for set_id in query.concept_set_ids if list_concept_columns(query.table) else ():
            tables_by_set[set_id].add(query.table)
    db = export.workspace.db
    unmatched_ids = [
        set_id
        for set_id, tables in sorted(tables_by_set.items())
        if not any(
            db.execute(
                f"""FROM {SCHEMA}.{table} SEMI JOIN {SCHEMA}.concept_sets
                ON set_id = {set_id} AND concept_id = {column} LIMIT 1"""
            ).fetchall()
            for table in tables
            for column in list_concept_columns(table)
        )
    ]
    other_tables_by_set = _locate_concept_sets(export) if unmatched_ids else {}
    names_by_id = {concept_set.id: concept_set.name for concept_set in definition.concept_sets}
    for set_id in unmatched_ids:
        finding_id = f"concept-set-unmatched:{criterion.key}:{set_id}"
        message = (
            f"The concept set {names_by_id[set_id]!r} of {criterion.record_filter.source_name} "
            f"matches no record in {' or '.join(sorted(tables_by_set[set_id]))}."
        )
        if other_tables := other_tables_by_set.get(set_id):
            yield build_error(
                finding_id,
                f"{message} Its concepts are in {', '.join(other_tables)}. Correct the "
                "definition's criteria or the export.",
            )
        else:
            yield build_warning(finding_id, message)


def _locate_concept_sets(export: OmopExport) -> dict[int, list[str]]:
    """Return the tables that have a record of each concept set."""
    tables_by_set = defaultdict(list)
    for table, column in CONCEPT_COLUMN_BY_TABLE.items():
        query = f"""SELECT list(DISTINCT set_id) FROM {SCHEMA}.concept_sets
            WHERE concept_id IN (SELECT {column} FROM @rows)"""
        [(set_ids,)] = export.query_table(table, query, columns=[column]).fetchall()
        for set_id in set_ids or ():
            tables_by_set[set_id].append(table)
    return tables_by_set
