"""Find the concepts that a criterion matches in its own table, and that another table also has.

Finding them takes a pass over every table of records. To avoid that extra pass, a split watches for
the ids in `concept_ids_by_table` while it reads its large tables. Afterwards, it searches only the
large tables in which it saw such an id.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from housecall_core.omop import CONCEPT_COLUMN_BY_TABLE
from housecall_data.cohorts.criteria import Criterion, list_criteria
from housecall_data.cohorts.predicates import PredicateBuilder, build_in_sql
from housecall_data.questions.schema import Question
from housecall_data.questions.tables import SOURCE_TABLE_BY_ERA_TABLE
from housecall_data.readers.omop_export import OmopExport
from housecall_data.validation.findings import (
    Finding,
    build_error,
    build_warning,
    reaches_error_threshold,
)

# Every table uses this concept id for a record that is not mapped.
_UNMAPPED_CONCEPT_ID = 0


@dataclass(frozen=True)
class _ListedConcept:
    criterion: Criterion
    concept_id: int
    # The concept and its descendants, except the ids that a section of the same kind, such as
    # another `[[exclude]]`, already selects in the other table.
    searched_ids: set[int]
    # The number of records that have the concept or a descendant in the criterion's own table.
    own_record_count: int


class OtherTableSearch:
    """Searches each table at most once, after `add_criterion` was called for every criterion."""

    def __init__(
        self, export: OmopExport, question: Question, predicate_builder: PredicateBuilder
    ) -> None:
        self._export = export
        self._criteria = list_criteria(question)
        self._predicate_builder = predicate_builder
        self._concepts_by_table: dict[str, list[_ListedConcept]] = defaultdict(list)
        self.findings_by_table: dict[str, list[Finding]] = {}

    @property
    def concept_ids_by_table(self) -> dict[str, set[int]]:
        """The concept ids that give a finding if they are in a table's main concept column."""
        return {
            table: {concept_id for concept in concepts for concept_id in concept.searched_ids}
            for table, concepts in self._concepts_by_table.items()
        }

    def add_criterion(self, criterion: Criterion) -> None:
        """Add the criterion's concepts to the search. The workspace must have `records_table`."""
        record_filter = criterion.record_filter
        # A cause of death is a condition concept, so `death` and `condition_occurrence` are
        # expected to share concepts.
        if record_filter.concept_set or not record_filter.concepts or criterion.table == "death":
            return
        own_counts = Counter[int](
            dict(
                self._export.workspace.db.execute(
                    f"""SELECT concept_id, sum(record_count) FROM {criterion.records_table}
                    GROUP BY ALL"""
                ).fetchall()
            )
        )
        # An era has the concept of the records that it spans.
        own_tables = {criterion.table, SOURCE_TABLE_BY_ERA_TABLE.get(record_filter.source_name)}
        for table in CONCEPT_COLUMN_BY_TABLE.keys() - {*own_tables, "death"}:
            ignored_ids = {
                _UNMAPPED_CONCEPT_ID,
                *self._list_sought_ids(criterion.section, table),
                *self._predicate_builder.expand_excluded_concepts(record_filter),
            }
            for concept_id in record_filter.concepts:
                ids = self._predicate_builder.expand_concepts(
                    [concept_id], record_filter.descendants
                )
                # `MatchChecker` reports a concept that matches no record in its own table.
                if own_count := sum(own_counts[id_] for id_ in ids):
                    self._concepts_by_table[table].append(
                        _ListedConcept(criterion, concept_id, set(ids) - ignored_ids, own_count)
                    )

    def search_table(self, table: str) -> None:
        """Add the findings of `table` to `findings_by_table`."""
        if table in self.findings_by_table:
            return
        if concept_ids := self.concept_ids_by_table.get(table):
            record_counts = self._count_records(table, concept_ids)
            self.findings_by_table[table] = list(self._check_counts(table, record_counts))

    def _list_sought_ids(self, section: str, table: str) -> list[int]:
        """Return the concepts that the question's sections named `section` seek in `table`."""
        return [
            concept_id
            for criterion in self._criteria
            if (criterion.section, criterion.table) == (section, table)
            for concept_id in self._predicate_builder.expand_concepts(
                criterion.record_filter.concepts or (), criterion.record_filter.descendants
            )
        ]

    def _count_records(self, table: str, concept_ids: Collection[int]) -> dict[int, int]:
        column = CONCEPT_COLUMN_BY_TABLE[table]
        return dict(
            self._export.query_table(
                table,
                f"""SELECT {column}, count(*) FROM @rows
                WHERE {build_in_sql(column, concept_ids)} GROUP BY ALL""",
                columns=[column],
            ).fetchall()
        )

    def _check_counts(self, table: str, record_counts: Mapping[int, int]) -> Iterator[Finding]:
        for concept in self._concepts_by_table[table]:
            record_count = sum(record_counts.get(id_, 0) for id_ in concept.searched_ids)
            if not record_count:
                continue
            criterion = concept.criterion
            finding_id = f"concept-in-other-table:{criterion.key}:{concept.concept_id}:{table}"
            message = (
                f"{criterion.label} lists the concept {concept.concept_id}, which matches "
                f"{concept.own_record_count:,} records in {criterion.table}. The concept also "
                f"matches {record_count:,} records in {table}, which {criterion.label} ignores."
            )
            if reaches_error_threshold(record_count, record_count + concept.own_record_count):
                remedy = f"Move those records to {criterion.table}."
                if criterion.section == "exclude":
                    remedy += f" Or add an [[exclude]] for the concept in {table}."
                elif criterion.section == "outcome":
                    remedy += " Or give [[outcome.any_of]] for the concept in each table."
                yield build_error(finding_id, f"{message} {remedy}", table)
            else:
                yield build_warning(finding_id, message, table)
