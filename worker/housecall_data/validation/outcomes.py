"""Check that the labels of a built cohort rest on complete follow-up and consistent deaths."""

from collections.abc import Iterator

from housecall_core.omop import CONCEPT_COLUMN_BY_TABLE
from housecall_data.cohorts.criteria import list_outcome_criteria
from housecall_data.cohorts.observation import PERIOD_TABLE, CoverageCounts
from housecall_data.cohorts.outcome_window import build_in_outcome_window_sql
from housecall_data.cohorts.predicates import build_window_sql
from housecall_data.questions.schema import OutcomeSpec, Question
from housecall_data.readers.omop_export import OmopExport
from housecall_data.validation.findings import (
    Finding,
    build_error,
    build_warning,
    reaches_error_threshold,
)
from housecall_data.workspace import Workspace

# If more than this fraction of the non-cases has incomplete follow-up, the question must set
# `outcome.incomplete_follow_up`.
_MAX_INCOMPLETE_FRACTION = 0.05
_VISIT_TABLE = "visit_occurrence"
_PATIENT_DIED_CONCEPT_ID = 4216643


def check_follow_up(outcome: OutcomeSpec, counts: CoverageCounts | None) -> Iterator[Finding]:
    """Report the non-cases whose follow-up is incomplete or unknown.

    Incomplete follow-up is an error only if it exceeds _MAX_INCOMPLETE_FRACTION of the non-cases
    and `outcome.incomplete_follow_up` is unset.
    """
    choice = outcome.incomplete_follow_up
    if counts is None:
        return
    total_text = f"of {counts.sample_count:,} non-cases"
    if counts.unknown_count:
        message = f"{counts.unknown_count:,} {total_text} have no row in {PERIOD_TABLE}"
        is_table_empty = counts.unknown_count == counts.sample_count
        # If no non-case has a period, the table is treated as absent. An absent table is an error
        # only if `choice` is "exclude".
        needs_periods = choice == "exclude" or (choice is None and not is_table_empty)
        if needs_periods and (
            is_table_empty or reaches_error_threshold(counts.unknown_count, counts.sample_count)
        ):
            yield build_error(
                "follow-up-unknown",
                f"{message}, so their follow-up cannot be checked. Export their periods.",
                PERIOD_TABLE,
                count=counts.unknown_count,
            )
        else:
            finding_id = f"follow-up-unknown:{counts.unknown_count}"
            yield build_warning(finding_id, f"{message}. They stay non-cases.", PERIOD_TABLE)
    if not counts.incomplete_count:
        return
    fraction = counts.incomplete_count / counts.sample_count
    message = (
        f"The observation of {counts.incomplete_count:,} {total_text} ({fraction:.1%}) ends before "
        "their outcome window does"
    )
    if choice is None and fraction > _MAX_INCOMPLETE_FRACTION:
        yield build_error(
            "incomplete-follow-up",
            f"{message}, so they may have had the outcome unobserved. Above "
            f"{_MAX_INCOMPLETE_FRACTION:.0%}, the question must choose. Add one of these lines to "
            "[outcome]:\n"
            '    incomplete_follow_up = "exclude"   # Leave these people out.\n'
            '    incomplete_follow_up = "non-case"  # Keep these people as non-cases.',
            PERIOD_TABLE,
            acceptable=False,
        )
    else:
        result = "They are left out" if choice == "exclude" else "They stay non-cases"
        yield build_warning("incomplete-follow-up", f"{message}. {result}.", PERIOD_TABLE)


def check_death_dates(workspace: Workspace, question: Question) -> Iterator[Finding]:
    """Yield an error if people have one date of death inside a window and another outside it."""
    in_window_sql = build_in_outcome_window_sql(question.outcome)
    for criterion in list_outcome_criteria(question):
        if criterion.table != "death":
            continue
        [(person_count, example_id)] = workspace.db.execute(
            f"""SELECT count(DISTINCT person_id), min(person_id) FROM (
                SELECT person_id FROM {criterion.records_table} JOIN candidates USING (person_id)
                GROUP BY person_id, index_date HAVING count(DISTINCT {in_window_sql}) > 1
            )"""
        ).fetchall()
        if person_count:
            yield build_error(
                "death-dates-conflict",
                f"{person_count:,} people, such as {example_id}, have one date of death inside "
                "their outcome window and another outside it. Keep one row for each person in "
                "death.",
                "death",
                count=person_count,
            )


def check_hospital_deaths(export: OmopExport, question: Question) -> Iterator[Finding]:
    """Report the non-cases whose index visit ended in a death that `death` does not have."""
    outcome = question.outcome
    has_any_death = any(
        alternative.table == "death" and not (alternative.concepts or alternative.excluded_concepts)
        for alternative in outcome.alternatives
    )
    if not (has_any_death and outcome.until_index_end and question.index.table == _VISIT_TABLE):
        return
    [(sample_count, example_id)] = export.query_table(
        _VISIT_TABLE,
        f"""SELECT count(*), min(person_id) FROM cohort SEMI JOIN (
            SELECT person_id, visit_end_date AS index_end_date FROM @rows
            WHERE discharge_to_concept_id = {_PATIENT_DIED_CONCEPT_ID}
        ) USING (person_id, index_end_date)
        WHERE NOT status AND {build_window_sql("index_end_date - index_date", outcome.days)}""",
        columns=("person_id", "visit_end_date", "discharge_to_concept_id"),
    ).fetchall()
    if not sample_count:
        return
    message = (
        f"{sample_count:,} non-cases, such as one of person {example_id}, have an index visit "
        f'whose discharge destination is "Patient died" ({_PATIENT_DIED_CONCEPT_ID}), but death '
        "has no row dated during that visit. Add those deaths, or correct their dates."
    )
    case_count = export.workspace.count_rows("cohort WHERE status")
    if reaches_error_threshold(sample_count, sample_count + case_count):
        yield build_error("hospital-deaths-missing", message, "death", count=sample_count)
    else:
        yield build_warning(f"hospital-deaths-missing:{sample_count}", message, "death")


def check_outcome_removal(question: Question) -> Iterator[Finding]:
    """Yield an error if histories can have the records behind an era or a cohort of the outcome.

    A split removes the outcome's own records from the window. It cannot identify the records from
    which an era or a cohort was derived.
    """
    outcome = question.outcome
    if outcome.case_finding or outcome.case_window_days[0] > -question.hide.last_days:
        return
    for criterion in list_outcome_criteria(question):
        if criterion.table not in CONCEPT_COLUMN_BY_TABLE:
            yield build_error(
                f"outcome-not-removed:{criterion.key}",
                f"The outcome window includes days that models see, and {criterion.label} uses "
                f"{criterion.record_filter.source_name}. The records behind that outcome would "
                "stay in the histories and reveal the labels. Start the window on day 1, or "
                "remove those records with [hide].",
            )


def check_outcomes_as_index_records(workspace: Workspace, question: Question) -> Iterator[Finding]:
    """Yield an error if `record = "last"` is used, and most outcomes are also index records.

    The question alone does not show whether a cohort shares records with another criterion, so this
    check compares their dates.
    """
    index = question.index
    if index.record != "last" or question.outcome.case_window_days[0] + index.offset_days <= 0:
        return
    for criterion in list_outcome_criteria(question):
        if criterion.table == "death" or not (index.is_cohort or criterion.record_filter.is_cohort):
            continue
        outcomes_sql = f"(FROM {criterion.records_table} WHERE person_id NOTNULL)"
        outcome_count = workspace.count_rows(outcomes_sql)
        shared_count = workspace.count_rows(
            f"{outcomes_sql} SEMI JOIN index_records USING (person_id, record_date)"
        )
        if shared_count > outcome_count / 2:
            yield build_error(
                f"index-is-outcome:{criterion.key}",
                f"{shared_count:,} of the {outcome_count:,} records that match {criterion.label} "
                'are on the date of a record that matches [index]. With record = "last", such an '
                "outcome becomes the index record, so its patient is not a case. Use "
                'record = "each" or record = "first".',
            )
