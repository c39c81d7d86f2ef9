"""Derive the index dates of a ready split from its tables, or compare given dates with them."""

from collections.abc import Mapping

from housecall_core.errors import InputError
from housecall_core.split_layout import INDEX_DATES_FILE
from housecall_data.cohorts.birth_dates import build_birth_dates_query
from housecall_data.cohorts.index_dates import build_index_dates_query
from housecall_data.cohorts.predicates import PredicateBuilder
from housecall_data.cohorts.record_dates import create_record_dates_table
from housecall_data.questions.schema import IndexSpec, Question
from housecall_data.readers.omop_export import OmopExport
from housecall_data.splitting.censoring import can_precede_index_date
from housecall_data.splitting.open_visits import EMERGENCY_VISIT_CONCEPT_ID, VISIT_TABLE
from housecall_data.splitting.presplit_leakage import count_people
from housecall_data.splitting.writer import PARTITION_PREDICATES


def derive_index_dates(
    exports: Mapping[str, OmopExport], predicate_builder: PredicateBuilder, question: Question
) -> str | None:
    """Set `index_date` in `cohort`. If any date stays unknown, return a clause that says why."""
    if not question.index.is_plain_start_date:
        return "the question's index date is not the start date of one record in the split"
    if not _is_index_record_retained(question):
        return "the question can remove the record that sets the index date"
    for partition, export in exports.items():
        _create_derived_index_dates(export, predicate_builder, question.index)
        export.workspace.db.execute(
            f"""UPDATE cohort SET index_date = derived.index_date FROM derived_index_dates derived
            WHERE {PARTITION_PREDICATES[partition]} AND cohort.person_id = derived.person_id"""
        )
    workspace = next(iter(exports.values())).workspace
    person_count, example_id = count_people(workspace, "cohort WHERE index_date ISNULL")
    if not person_count:
        return None
    return (
        f"{person_count:,} people, such as {example_id}, have no record that matches the "
        "question's [index]"
    )


def check_given_index_dates(
    exports: Mapping[str, OmopExport], predicate_builder: PredicateBuilder, index: IndexSpec
) -> None:
    """Raise InputError if a person's first index record precedes their given index date.

    If a given date is too late, records after the true index date would pass the leakage checks.
    """
    # Censoring can recode an earlier, open visit as an emergency visit. That visit would match
    # `index` although the given date is correct, so the check is skipped.
    may_be_recoded = index.table == VISIT_TABLE and EMERGENCY_VISIT_CONCEPT_ID in (
        index.concepts or ()
    )
    if index.record != "first" or not index.is_plain_start_date or may_be_recoded:
        return
    for partition, export in exports.items():
        _create_derived_index_dates(export, predicate_builder, index)
        person_count, example_id = count_people(
            export.workspace,
            """cohort JOIN derived_index_dates derived USING (person_id)
            WHERE derived.index_date < cohort.index_date""",
        )
        if person_count:
            raise InputError(
                f"{person_count:,} people, such as {example_id}, have a record that matches the "
                f"question's [index] before their date in {partition}/{INDEX_DATES_FILE}, but the "
                "question's index is the first such record. Correct the file or the question."
            )


def _create_derived_index_dates(
    export: OmopExport, predicate_builder: PredicateBuilder, index: IndexSpec
) -> None:
    create_record_dates_table(
        export, predicate_builder, index.source_name, index, output_table="index_records"
    )
    birth_dates_query = build_birth_dates_query("@rows")
    export.query_table("person", f"CREATE OR REPLACE TEMP TABLE birth_dates AS {birth_dates_query}")
    query = build_index_dates_query(index, matches_table="index_records", as_of=None)
    export.workspace.db.execute(f"CREATE OR REPLACE TEMP TABLE derived_index_dates AS {query}")


def _is_index_record_retained(question: Question) -> bool:
    """Return whether index dates can be derived from censored tables.

    If a person's last matching record sets the index date, and censoring removed that record, an
    earlier record would be mistaken for it.
    """
    index, outcome, hide = question.index, question.outcome, question.hide
    may_be_hidden = index.table != VISIT_TABLE and (hide.concepts or hide.source_text)
    is_outcome = can_precede_index_date(outcome) and any(
        alternative.table == index.table for alternative in outcome.alternatives
    )
    return index.record == "first" or not (hide.last_days or may_be_hidden or is_outcome)
