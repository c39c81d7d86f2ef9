"""Find a question in which one record can be both the index record and the outcome."""

import math
from collections.abc import Callable, Sequence

from housecall_data.questions.schema import Question, RecordFilter
from housecall_data.questions.tables import CRITERION_CONCEPT_COLUMNS

# Returns the given concepts and, if the second argument is true, their descendants.
ConceptExpander = Callable[[Sequence[int], bool], Sequence[int]]


def describe_index_conflict(
    question: Question, expand_concepts: ConceptExpander = lambda concepts, _: concepts
) -> str | None:
    """Return a message if a record of the outcome could itself be the index record, or else None.

    The default `expand_concepts` needs no vocabulary, and misses a conflict between descendants.
    """
    index, outcome = question.index, question.outcome
    if not any(
        _can_select_same_record(index, alternative, expand_concepts)
        for alternative in outcome.alternatives
    ):
        return None
    first_day, last_day = (day + index.offset_days for day in outcome.case_window_days)
    # A window with no first day includes the index record, so a later outcome still makes a case.
    if index.record == "last" and last_day > 0 and first_day > -math.inf:
        return (
            'record = "last" in [index] cannot be combined with this outcome. A later record of '
            "the outcome would itself become the index record, so its patient would not be a "
            'case. Use record = "each" or record = "first".'
        )
    if index.anchor == "end" and first_day <= 0 <= last_day and not outcome.case_finding:
        return (
            'With anchor = "end" in [index], the outcome window must start after the index record '
            "ends. Otherwise an index record that starts within the window is its own outcome. "
            'Start the window on day 1, without already_present = "case". To treat a same-day '
            'return as one stay, add overlapping = "merge" to [index].'
        )
    return None


def _can_select_same_record(
    first: RecordFilter, second: RecordFilter, expand_concepts: ConceptExpander
) -> bool:
    if first.table is None or second.table is None:
        return first.is_cohort and (first.cohort_id, first.cohort_definition) == (
            second.cohort_id,
            second.cohort_definition,
        )
    # An era table has the same concept column as the table of the records that its eras span.
    if CRITERION_CONCEPT_COLUMNS[first.table] != CRITERION_CONCEPT_COLUMNS[second.table]:
        return False
    filters = (first, second)
    concept_sets = [
        set(expand_concepts(item.concepts, item.descendants)) for item in filters if item.concepts
    ]
    excluded_ids = {
        concept_id
        for item in filters
        for concept_id in expand_concepts(item.excluded_concepts or (), item.descendants)
    }
    value_sets = [set(item.value_concepts) for item in filters if item.value_concepts]
    lower_bounds = [item.value_at_least for item in filters if item.value_at_least is not None]
    upper_bounds = [item.value_at_most for item in filters if item.value_at_most is not None]
    return (
        (not concept_sets or bool(set.intersection(*concept_sets) - excluded_ids))
        and (not value_sets or bool(set.intersection(*value_sets)))
        and max(lower_bounds, default=-math.inf) <= min(upper_bounds, default=math.inf)
    )
