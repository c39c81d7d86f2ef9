"""Check the `person` table, and check each criterion's records against that table."""

from collections.abc import Iterator
from itertools import pairwise

from housecall_data.cohorts.builder import NO_BIRTH_YEAR_RULE, CohortBuilder
from housecall_data.cohorts.criteria import Criterion
from housecall_data.validation.findings import (
    Finding,
    build_error,
    build_warning,
    reaches_error_threshold,
)
from housecall_data.workspace import Workspace

_IDENTIFYING_COLUMNS = (
    "year_of_birth",
    "gender_concept_id",
    "race_concept_id",
    "ethnicity_concept_id",
)


def check_conflicting_people(workspace: Workspace) -> Iterator[Finding]:
    """Yield an error for each column in which two `person` rows with one person_id differ."""
    workspace.db.execute(
        """CREATE OR REPLACE TEMP TABLE repeated_people AS FROM person WHERE person_id IN (
            SELECT person_id FROM person GROUP BY ALL HAVING count(*) > 1
        )"""
    )
    for column in _IDENTIFYING_COLUMNS:
        # The concept id 0 means unknown, so it conflicts with no other value.
        [(person_count, example_id)] = workspace.db.execute(
            f"""SELECT count(*), min(person_id) FROM (
                SELECT person_id FROM repeated_people
                GROUP BY ALL HAVING count(DISTINCT nullif({column}, 0)) > 1
            )"""
        ).fetchall()
        if person_count:
            yield build_error(
                f"person-rows-conflict:{column}",
                f"{person_count:,} people, such as {example_id}, have rows in person that differ "
                f"in {column}. Two people may share a person_id. Keep one row for each person.",
                "person",
                count=person_count,
            )


def check_matching_records(workspace: Workspace, criterion: Criterion) -> Iterator[Finding]:
    """Yield an error if many matching records are of unknown people, or are dated before birth."""
    [(match_count, unknown_count, before_birth_count)] = workspace.db.execute(
        f"""SELECT coalesce(sum(record_count), 0),
            coalesce(sum(record_count) FILTER (birth_date ISNULL), 0),
            coalesce(sum(record_count) FILTER (record_date < birth_date), 0)
        FROM {criterion.records_table} LEFT JOIN birth_dates USING (person_id)
        WHERE person_id NOTNULL"""
    ).fetchall()
    table, source_name = criterion.table, criterion.record_filter.source_name
    records_text = f"of the {match_count:,} records in {source_name} that match {criterion.label}"
    if reaches_error_threshold(unknown_count, match_count):
        yield build_error(
            f"matches-of-unknown-people:{criterion.key}:{criterion.source_key}",
            f"{unknown_count:,} {records_text} have a person_id that is not in person, and would "
            "be ignored. Export the whole person table, with the same ids as the other tables.",
            table,
            count=unknown_count,
        )
    finding_id = f"matches-before-birth:{criterion.key}:{criterion.source_key}"
    message = f"{before_birth_count:,} {records_text} are dated before the person's birth."
    if reaches_error_threshold(before_birth_count, match_count):
        yield build_error(
            finding_id,
            f"{message} Their true dates are unknown, so the cohort or its labels may be wrong. "
            "Correct those dates, or the dates of birth.",
            table,
            count=before_birth_count,
        )
    elif before_birth_count and criterion.section == "index":
        yield build_warning(
            f"{finding_id}:{before_birth_count}", f"{message} They set no index date.", table
        )


def check_birth_years(cohort: CohortBuilder) -> Iterator[Finding]:
    """Yield an error if an age limit excluded people only because their age is unknown."""
    person_count = sum(
        previous.people - step.people
        for previous, step in pairwise(cohort.attrition)
        if step.rule == NO_BIRTH_YEAR_RULE
    )
    if person_count:
        yield build_error(
            "birth-year-missing",
            f"[index] limits the age, but {person_count:,} people who match it have no "
            "year_of_birth, and would be left out. Fill in that column of person.",
            "person",
            count=person_count,
        )
