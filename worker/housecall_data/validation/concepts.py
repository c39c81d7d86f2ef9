"""Check that each criterion, and each concept that it lists, matches a record."""

from collections.abc import Iterator, Mapping, Sequence

from housecall_core.errors import InputError
from housecall_core.omop import CONCEPT_COLUMN_BY_TABLE
from housecall_data.cohorts.criteria import Criterion
from housecall_data.cohorts.predicates import PredicateBuilder, build_in_sql, list_concept_columns
from housecall_data.questions.schema import HideSpec, Question
from housecall_data.readers.omop_export import OmopExport
from housecall_data.validation.columns import list_filter_columns
from housecall_data.validation.findings import Finding, build_error, build_warning

_ANCESTOR_TABLE = "concept_ancestor"
_MAX_LISTED_CONCEPT_COUNT = 10


def has_hierarchy(export: OmopExport) -> bool:
    """Return whether `concept_ancestor` gives any concept a descendant other than itself."""
    [(has_descendant,)] = export.query_table(
        _ANCESTOR_TABLE,
        """SELECT count(*) > 0
        FROM (FROM @rows WHERE ancestor_concept_id <> descendant_concept_id LIMIT 1)""",
        columns=("ancestor_concept_id", "descendant_concept_id"),
    ).fetchall()
    return bool(has_descendant)


def check_descendants(
    export: OmopExport,
    criteria: Sequence[Criterion],
    hide: HideSpec,
    predicate_builder: PredicateBuilder,
) -> Iterator[Finding]:
    """Yield an error wherever `concept_ancestor` cannot give what `descendants = true` asks for."""
    sections = [
        (criterion.key, criterion.label, concept_ids, criterion.record_filter.concept_set)
        for criterion in criteria
        if (concept_ids := criterion.record_filter.ancestor_concept_ids)
    ]
    if hide.descendants and hide.concepts:
        sections.append(("hide", "[hide]", hide.concepts, hide.concept_set))
    if not sections:
        return
    is_hierarchy_present = has_hierarchy(export)
    # One call reads the table once for all sections.
    descendants_by_concept = predicate_builder.find_descendants(
        [concept for _, _, concepts, _ in sections for concept in concepts]
    )
    for key, label, concepts, is_concept_set in sections:
        if not is_hierarchy_present:
            yield build_error(
                f"hierarchy-absent:{key}",
                f"{export.source_path} has no {_ANCESTOR_TABLE} table with descendants in it, "
                f"which descendants = true in {label} needs. Add that table, give a vocabulary as "
                "--vocabulary, or list the descendants in concepts.",
                _ANCESTOR_TABLE,
            )
            continue
        for concept in concepts:
            if descendants_by_concept[concept]:
                continue
            finding_id = f"descendants-unknown:{key}:{concept}"
            message = (
                f"{label} asks for the descendants of {concept}, but that concept is in no row of "
                f"{_ANCESTOR_TABLE}."
            )
            if is_concept_set:
                yield build_warning(finding_id, message, _ANCESTOR_TABLE)
            else:
                remedy = "Use a standard concept, or export the whole vocabulary."
                yield build_error(finding_id, f"{message} {remedy}", _ANCESTOR_TABLE)


class MatchChecker:
    """Checks one criterion against its `records_table` in the workspace."""

    def __init__(
        self,
        export: OmopExport,
        question: Question,
        predicate_builder: PredicateBuilder,
        criterion: Criterion,
    ) -> None:
        self._export = export
        self._accepted_ids = question.accepted_finding_ids
        self._criterion = criterion
        record_filter = criterion.record_filter
        self._source_name = record_filter.source_name
        [(concept_ids, excluded_ids, value_ids, self._has_match)] = export.workspace.db.execute(
            f"""SELECT list(DISTINCT concept_id), list(DISTINCT excluded_concept_id),
                list(DISTINCT value_id), count(person_id) > 0
            FROM {criterion.records_table}"""
        ).fetchall()
        found_concept_ids = set(concept_ids or ())
        # For each listed concept that matches no record: the concept and its descendants.
        self._unmatched_concepts: dict[int, Sequence[int]] = {}
        for concept in record_filter.concepts or ():
            expansion = predicate_builder.expand_concepts([concept], record_filter.descendants)
            if found_concept_ids.isdisjoint(expansion):
                self._unmatched_concepts[concept] = expansion
        self._unmatched_exclusions = [
            concept
            for concept in record_filter.excluded_concepts or ()
            if set(excluded_ids or ()).isdisjoint(
                predicate_builder.expand_concepts([concept], record_filter.descendants)
            )
        ]
        self._unmatched_values = sorted(
            set(record_filter.value_concepts or ()).difference(value_ids or ())
        )
        self._has_concept_match = bool(found_concept_ids - {None}) or not record_filter.concepts

    def check_matches(self) -> Iterator[Finding]:
        criterion = self._criterion
        if criterion.table and not set(list_filter_columns(criterion)).issubset(
            self._export.list_present_columns(criterion.table)
        ):
            # `check_criterion_columns` reports the cause.
            return
        if criterion.record_filter.concept_set:
            yield from self._check_concept_set()
            return
        yield from self._check_listed_concepts()
        yield from self._check_excluded_concepts()
        yield from self._check_listed_values()
        # The findings above already explain a criterion whose concepts, or whose values, are all
        # unmatched. The error below is for any other criterion that matches no record.
        value_count = len(set(criterion.record_filter.value_concepts or ()))
        has_value_match = not value_count or len(self._unmatched_values) < value_count
        if not self._has_match and self._has_concept_match and has_value_match:
            yield self._build_no_match_error()

    def _check_concept_set(self) -> Iterator[Finding]:
        criterion = self._criterion
        if not self._has_match and criterion.section != "exclude":
            yield self._build_no_match_error()
        elif not self._has_match:
            yield build_warning(
                f"no-match:{criterion.key}:{criterion.source_key}",
                f"No record in {self._source_name} matches {criterion.label}, so it excludes "
                "nobody.",
                criterion.table,
            )

    def _check_listed_concepts(self) -> Iterator[Finding]:
        criterion = self._criterion
        ids_by_concept = {
            concept: f"concept-unmatched:{criterion.key}:{criterion.table}:{concept}"
            for concept in self._unmatched_concepts
        }
        # The search reads every table, so it is skipped for the findings that are accepted.
        locations = self._locate_concepts(
            {
                concept: expansion
                for concept, expansion in self._unmatched_concepts.items()
                if ids_by_concept[concept] not in self._accepted_ids
            }
        )
        for concept, finding_id in ids_by_concept.items():
            message = (
                f"{criterion.label} lists the concept {concept}, which matches no record in "
                f"{criterion.table}."
            )
            if locations.get(concept):
                message += (
                    f" The concept is in {', '.join(locations[concept])}. Correct the criterion's "
                    "table or concept."
                )
            elif concept in locations:
                message += " No other table has the concept. Correct or remove the id."
            yield build_error(finding_id, message, criterion.table)

    def _check_excluded_concepts(self) -> Iterator[Finding]:
        criterion = self._criterion
        for concept in self._unmatched_exclusions:
            yield build_error(
                f"exclusion-unmatched:{criterion.key}:{criterion.table}:{concept}",
                f"{criterion.label} lists {concept} in excluded_concepts, but none of the records "
                f"that it selects in {criterion.table} has that concept. Correct or remove the id.",
                criterion.table,
            )

    def _check_listed_values(self) -> Iterator[Finding]:
        criterion = self._criterion
        for value_id in self._unmatched_values if self._has_concept_match else ():
            yield build_error(
                f"value-unmatched:{criterion.key}:{criterion.table}:{value_id}",
                f"{criterion.label} lists the value concept {value_id}, which none of its records "
                f"in {criterion.table} has as value_as_concept_id. Correct or remove the id.",
                criterion.table,
            )

    def _build_no_match_error(self) -> Finding:
        criterion = self._criterion
        finding_id = f"no-match:{criterion.key}:{criterion.source_key}"
        if criterion.record_filter.is_cohort:
            cause = "The cohort has no entry. Check its id or its definition."
        elif not list_filter_columns(criterion):
            cause = "The table is empty. Export it again."
        elif not criterion.record_filter.concepts and criterion.record_filter.excluded_concepts:
            cause = "Check its excluded_concepts and its conditions on values."
        elif self._has_concept_match:
            cause = "No record meets its conditions on values. Check those values and their units."
        else:
            cause = "The table has none of its concepts. List the concepts that this export uses."
            if finding_id not in self._accepted_ids:
                locations = self._locate_concepts(self._unmatched_concepts)
                sentences = [
                    f" The concept {concept} is in {', '.join(columns)}."
                    for concept, columns in locations.items()
                    if columns
                ]
                cause += "".join(sentences[:_MAX_LISTED_CONCEPT_COUNT])
        return build_error(
            finding_id,
            f"No record in {self._source_name} matches the question's {criterion.label}. {cause}",
            criterion.table,
            acceptable=criterion.section in ("outcome", "exclude"),
        )

    def _locate_concepts(self, expansions: Mapping[int, Sequence[int]]) -> dict[int, list[str]]:
        """Map each concept to every `table.column` that contains the concept or a descendant."""
        locations: dict[int, list[str]] = {concept: [] for concept in expansions}
        all_ids = set().union(*expansions.values())
        for table in CONCEPT_COLUMN_BY_TABLE:
            if not all_ids or table not in self._export.table_sources:
                continue
            columns = list_concept_columns(table)
            select_list = ", ".join(
                f"list(DISTINCT {column}) FILTER ({build_in_sql(column, all_ids)})"
                for column in columns
            )
            try:
                [found_id_lists] = self._export.query_table(
                    table, f"SELECT {select_list} FROM @rows", columns=columns
                ).fetchall()
            except InputError:
                # `TableInspector` reports a table that cannot be read.
                continue
            for column, found_ids in zip(columns, found_id_lists, strict=True):
                for concept, expansion in expansions.items():
                    if not set(expansion).isdisjoint(found_ids or ()):
                        locations[concept].append(f"{table}.{column}")
        return locations
