"""Check that each concept and text to hide occurs in a record."""

from collections.abc import Sequence

from housecall_core.omop import CONCEPT_COLUMN_BY_TABLE
from housecall_data.cohorts.predicates import (
    PredicateBuilder,
    list_concept_columns,
    list_text_columns,
)
from housecall_data.questions.schema import HideSpec
from housecall_data.readers.omop_export import OmopExport
from housecall_data.validation.findings import Finding, build_error

# The first rows of each table are searched before the whole tables, since a hidden term is usually
# common.
_SAMPLE_ROW_COUNT = 200_000
_SEARCHED_TABLES = [table for table in CONCEPT_COLUMN_BY_TABLE if table != "death"]


def find_unmatched_hide_entries(
    exports: Sequence[OmopExport],
    hide: HideSpec,
    hidden_concept_ids: Sequence[int] = (),
    *,
    predicate_builder: PredicateBuilder | None = None,
) -> list[Finding]:
    """Return an error for each concept or text that is in no record of `exports`.

    `hidden_concept_ids` are the values of `--hide`. They are always checked, whereas the concepts
    and texts of `hide` are skipped if `hide.concept_set` is true. Without `predicate_builder`,
    descendants come from the `concept_ancestor` table of the first export.
    """
    predicate_builder = predicate_builder or PredicateBuilder(
        exports[0], require_concept_ancestor=False
    )
    terms: dict[Finding, HideSpec] = {}
    own_concept_ids = () if hide.concept_set else hide.concepts
    for origin, concept_ids in (("[hide]", own_concept_ids), ("--hide", hidden_concept_ids)):
        for concept_id in concept_ids:
            error = build_error(
                f"hide-unused:concept:{concept_id}",
                f"{origin} names the concept {concept_id}, which is in no record, so nothing is "
                "hidden. Correct or remove the id.",
            )
            terms[error] = HideSpec(concepts=[concept_id], descendants=hide.descendants)
    for text in () if hide.concept_set else hide.source_text:
        error = build_error(
            f"hide-unused:text:{text}",
            f"[hide] names the source text {text!r}, which is in no record, so nothing is hidden. "
            "Correct or remove the text, or export the source values.",
        )
        terms[error] = HideSpec(source_text=[text])
    searches = [
        (export, table, limit_sql)
        for limit_sql in (f"LIMIT {_SAMPLE_ROW_COUNT}", "")
        for export in exports
        for table in _SEARCHED_TABLES
        if table in export.table_sources
    ]
    for export, table, limit_sql in searches:
        if not terms:
            break
        select_list = ", ".join(
            f"bool_or({predicate_builder.build_hide_predicate(table, term)})"
            for term in terms.values()
        )
        [results] = export.query_table(
            table,
            f"SELECT {select_list} FROM (FROM @rows {limit_sql})",
            columns=[*list_concept_columns(table), *list_text_columns(table)],
        ).fetchall()
        terms = {
            error: term
            for (error, term), is_found in zip(terms.items(), results, strict=True)
            if not is_found
        }
    return list(terms)
