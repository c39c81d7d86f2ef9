"""Sound exports for the validation's tests, and helpers that return an export's findings."""

from housecall_data.validation.findings import list_errors
from housecall_data.validation.service import validate_export
from tests.support.omop_factories import (
    BASE_DATE,
    build_bleeding_records,
    build_question,
    get_date,
    write_export,
)

PERSON_COUNT = 120
# The last date of `build_sound_records`.
SOUND_END_DAY = PERSON_COUNT + 90


def build_sound_records():
    """Return records in which person N has the index day N, and every third person is a case."""
    return build_bleeding_records(range(1, PERSON_COUNT + 1))


def build_period(person_id, end_day, start_day=-1000):
    row = {
        "person_id": person_id,
        "observation_period_start_date": get_date(start_day),
        "observation_period_end_date": get_date(end_day),
    }
    return "observation_period", row


def build_person(person_id, year_of_birth=BASE_DATE.year - 50, **extra_columns):
    return "person", {"person_id": person_id, "year_of_birth": year_of_birth, **extra_columns}


def validate_records(directory, records, question=None, *, person_ids=None, **options):
    export = write_export(directory / "export", records, person_ids=person_ids, is_minimal=True)
    return validate_export(export, directory, question=question or build_question(), **options)


def get_errors(report):
    """Return the message of each error, by id."""
    return {finding.id: finding.message for finding in list_errors(report.issues)}


def get_warnings(report):
    """Return the message of each warning, by id."""
    return {
        finding.id: finding.message for finding in report.issues if finding.severity == "warning"
    }


def get_cohort_size(report):
    """Return the numbers of people and of cases in the cohort of a report with no errors."""
    assert get_errors(report) == {}
    return report.attrition[-1].people, report.attrition[-1].cases
