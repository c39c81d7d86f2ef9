"""Translate a question's record filters into SQL predicates."""

import math
from collections.abc import Iterable, Sequence
from datetime import date

from housecall_core.omop import ALL_TABLE_COLUMNS, CONCEPT_COLUMN_BY_TABLE
from housecall_data.questions.schema import HideSpec, RecordFilter
from housecall_data.questions.tables import CRITERION_CONCEPT_COLUMNS
from housecall_data.readers.omop_export import OmopExport
from housecall_data.workspace import quote_sql_literal


def build_in_sql(column: str, ids: Iterable[int]) -> str:
    """Return a predicate for `column IN ids` that is never NULL, and so is safe to negate."""
    id_list = ", ".join(str(int(id_)) for id_ in ids)
    return f"coalesce({column} IN ({id_list}), false)" if id_list else "false"


def build_window_sql(offset_sql: str, window_days: tuple[float, float]) -> str:
    """Return a predicate for a day offset within `window_days`, whose ends may be infinite."""
    return build_between_sql(
        offset_sql, *(None if math.isinf(day) else int(day) for day in window_days)
    )


def build_between_sql(value_sql: str, low: float | date | None, high: float | date | None) -> str:
    """Return a predicate for `low <= value <= high`. It is never NULL. None means no bound."""
    bounds = ((">=", low), ("<=", high))
    predicates = [
        f"{value_sql} {operator} {quote_sql_literal(str(bound))}"
        for operator, bound in bounds
        if bound is not None
    ]
    return f"coalesce({' AND '.join(predicates)}, false)" if predicates else "true"


def list_concept_columns(table: str) -> list[str]:
    """Return the table's columns for a record's concept, source concept and coded value."""
    concept_column = CONCEPT_COLUMN_BY_TABLE[table]
    source_column = concept_column.replace("_concept_id", "_source_concept_id")
    names = (concept_column, source_column, "value_as_concept_id")
    return [name for name in names if name in ALL_TABLE_COLUMNS[table]]


def list_text_columns(table: str) -> list[str]:
    """Return the table's columns that `hide.source_text` searches."""
    source_column = CONCEPT_COLUMN_BY_TABLE[table].replace("_concept_id", "_source_value")
    names = (source_column, "value_source_value", "value_as_string")
    return [name for name in names if name in ALL_TABLE_COLUMNS[table]]


def _encode_sql_text(text: str) -> str:
    """Return `text` as a hex-encoded SQL expression, which cannot contain SQL or `@rows`."""
    return f"decode(from_hex('{text.encode().hex()}'))"


class PredicateBuilder:
    """Builds predicates, expanding concepts with the `concept_ancestor` table of `vocabulary`.

    A data set that is already split seldom has that table. With `require_concept_ancestor=False`,
    the table's absence is logged and only the listed concepts match.
    """

    def __init__(self, vocabulary: OmopExport, *, require_concept_ancestor: bool = True) -> None:
        self._vocabulary = vocabulary
        self._require_concept_ancestor = require_concept_ancestor
        self._descendant_cache: dict[int, set[int]] = {}

    def build_concept_predicate(self, table: str, record_filter: RecordFilter) -> str:
        """Return a predicate for the filter's concepts, ignoring its conditions on values."""
        is_listed_sql = self.build_listed_concept_predicate(table, record_filter)
        if excluded_ids := self.expand_excluded_concepts(record_filter):
            is_excluded_sql = build_in_sql(CRITERION_CONCEPT_COLUMNS[table], excluded_ids)
            return f"({is_listed_sql} AND NOT {is_excluded_sql})"
        return is_listed_sql

    def build_listed_concept_predicate(self, table: str, record_filter: RecordFilter) -> str:
        """Return a predicate for the filter's `concepts`, ignoring its `excluded_concepts`."""
        if record_filter.concepts is None:
            return "true"
        return build_in_sql(
            CRITERION_CONCEPT_COLUMNS[table],
            self.expand_concepts(record_filter.concepts, record_filter.descendants),
        )

    def build_record_predicate(self, table: str, record_filter: RecordFilter) -> str:
        """Return a predicate for the filter's concepts and its conditions on values."""
        predicates = [
            self.build_concept_predicate(table, record_filter),
            build_between_sql(
                "value_as_number", record_filter.value_at_least, record_filter.value_at_most
            ),
        ]
        if record_filter.value_concepts:
            predicates.append(build_in_sql("value_as_concept_id", record_filter.value_concepts))
        return " AND ".join(predicates)

    def build_hide_predicate(self, table: str, hide: HideSpec) -> str:
        """Return a predicate for records with a hidden concept or text in any relevant column."""
        if table not in CONCEPT_COLUMN_BY_TABLE:
            return "false"
        concept_ids = self.expand_concepts(hide.concepts, hide.descendants)
        predicates = [build_in_sql(name, concept_ids) for name in list_concept_columns(table)]
        predicates += [
            f"coalesce(contains(lower({name}), lower({_encode_sql_text(text)})), false)"
            for name in list_text_columns(table)
            for text in hide.source_text
        ]
        return f"({' OR '.join(predicates)})"

    def expand_concepts(self, concepts: Sequence[int], include_descendants: bool) -> Sequence[int]:
        """Return `concepts` and, if `include_descendants`, their descendants."""
        if not include_descendants:
            return concepts
        descendants_by_concept = self.find_descendants(concepts)
        return sorted(set(concepts).union(*descendants_by_concept.values()))

    def expand_excluded_concepts(self, record_filter: RecordFilter) -> Sequence[int]:
        return self.expand_concepts(
            record_filter.excluded_concepts or (), record_filter.descendants
        )

    def find_descendants(self, concepts: Sequence[int]) -> dict[int, set[int]]:
        """Return the descendants of each of `concepts`. A concept counts as its own descendant.

        The set is empty for a concept that is in no row of `concept_ancestor`.
        """
        if new_concepts := set(concepts) - self._descendant_cache.keys():
            if self._require_concept_ancestor:
                self._vocabulary.require_table(
                    "concept_ancestor", ", which descendants = true needs"
                )
            elif "concept_ancestor" not in self._vocabulary.table_sources:
                self._vocabulary.workspace.log_progress(
                    "There is no concept_ancestor table, so descendant concepts are not matched."
                )
            [(pairs,)] = self._vocabulary.query_table(
                "concept_ancestor",
                f"""SELECT list([ancestor_concept_id, descendant_concept_id]) FROM @rows
                WHERE ({build_in_sql("ancestor_concept_id", new_concepts)}
                        OR {build_in_sql("descendant_concept_id", new_concepts)})
                    AND descendant_concept_id NOTNULL""",
                columns=("ancestor_concept_id", "descendant_concept_id"),
            ).fetchall()
            self._descendant_cache |= {concept: set() for concept in new_concepts}
            for ancestor, descendant in pairs or ():
                if ancestor in new_concepts:
                    self._descendant_cache[ancestor] |= {ancestor, descendant}
                if descendant in new_concepts:
                    self._descendant_cache[descendant].add(descendant)
        return {concept: self._descendant_cache[concept] for concept in concepts}
