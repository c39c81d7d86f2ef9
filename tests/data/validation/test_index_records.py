"""Findings about the ends of index records, and about each alternative of an outcome."""

import pytest

from housecall_data.questions.loading import load_question
from tests.support.cohort_harness import (
    INPATIENT_CONCEPT_ID,
    STAY_TOML,
    CohortHarness,
    build_cohort,
    build_death,
    build_stay,
)
from tests.support.omop_factories import (
    BLEED_CONCEPT_ID,
    CONDITION_TABLE,
    VISIT_TABLE,
    build_question,
    build_record,
    get_date,
    write_export,
)
from tests.support.validation_harness import (
    SOUND_END_DAY,
    build_sound_records,
    get_errors,
    get_warnings,
    validate_records,
)

PATIENT_DIED_CONCEPT_ID = 4216643
SOUND_STAYS = [build_stay(person_id, 0, 5) for person_id in range(1, 30)]


def build_discharge_question(keys=""):
    return build_question(
        index=f'{STAY_TOML}, record = "each", anchor = "end"{keys}',
        outcome=f"{STAY_TOML}, days = [1, 30]",
    )


@pytest.mark.parametrize("end_day", [None, -1, 5000])
def test_old_records_without_a_valid_end_are_reported(tmp_path, end_day):
    question = build_discharge_question()
    records = [*SOUND_STAYS, build_stay(30, 0, end_day), build_stay(31, 990, None)]
    cohort = build_cohort(tmp_path, records, question)
    assert (get_errors(cohort), list(get_warnings(cohort))[-1]) == ({}, "index-end-unknown:1")
    assert cohort.exclusion_counts == {"index record has no valid end date": 2}
    records += [build_stay(person_id, 0, end_day) for person_id in range(40, 49)]
    assert list(get_errors(build_cohort(tmp_path, records, question))) == ["index-end-unknown:10"]


def test_absent_end_column_is_an_error(tmp_path):
    records = [build_record(VISIT_TABLE, 1, INPATIENT_CONCEPT_ID, 0)]
    export = write_export(tmp_path / "export", records, is_minimal=True)
    cohort = CohortHarness(tmp_path, export, build_discharge_question(), as_of=get_date(50))
    assert list(get_errors(cohort)) == ["column-absent:index:visit_occurrence.visit_end_date:1"]


@pytest.mark.parametrize(
    ("keys", "expected_errors", "expected_sample_count"),
    [
        ("", ["index-records-overlap"], 39),
        (', overlapping = "separate"', [], 39),
        (', overlapping = "merge"', [], 29),
    ],
)
def test_many_transfers_need_a_choice(tmp_path, keys, expected_errors, expected_sample_count):
    records = SOUND_STAYS + [build_stay(person_id, 5, 9) for person_id in range(1, 11)]
    cohort = build_cohort(tmp_path, records, build_discharge_question(keys))
    assert list(get_errors(cohort)) == expected_errors
    assert len(cohort.samples) == expected_sample_count


def test_discharge_as_dead_without_a_death_during_the_stay_is_an_error(tmp_path):
    records = [
        build_stay(person_id, 0, 5, discharge_to_concept_id=PATIENT_DIED_CONCEPT_ID)
        for person_id in range(1, 6)
    ]
    records += [build_death(1, 5), build_death(2, 4), build_death(3, 6), build_stay(6, 0, 5)]
    cohort = build_cohort(tmp_path, records, load_question("hospital-mortality"))
    assert list(get_errors(cohort)) == ["hospital-deaths-missing:3"]


def test_deaths_on_both_sides_of_a_discharge_are_an_error(tmp_path):
    records = [build_stay(1, 0, 5), build_death(1, 5), build_death(1, 6)]
    cohort = build_cohort(tmp_path, records, load_question("hospital-mortality"))
    assert list(get_errors(cohort)) == ["death-dates-conflict:1"]


def test_last_record_is_refused_if_a_descendant_is_the_outcome(tmp_path):
    question = build_question(
        index=f'{STAY_TOML}, descendants = true, record = "last"',
        outcome=f'table = "{VISIT_TABLE}", concepts = [8717], days = [1, 30]',
    )
    ancestor = {"ancestor_concept_id": INPATIENT_CONCEPT_ID, "descendant_concept_id": 8717}
    records = [build_stay(1, 0, 5), build_stay(1, 9, 9, 8717), ("concept_ancestor", ancestor)]
    assert list(get_errors(build_cohort(tmp_path, records, question))) == ["index-is-outcome"]


def test_last_record_is_refused_if_a_cohort_has_the_same_dates(tmp_path):
    question = build_question(
        index=f'{STAY_TOML}, record = "last"', outcome="cohort_id = 1, days = [1, 30]"
    )
    export = write_export(tmp_path / "export", [build_stay(1, 0, 5), build_stay(1, 9, 9)])
    header = "cohort_definition_id,subject_id,cohort_start_date,cohort_end_date"
    for day, expected_errors in ((9, ["index-is-outcome:outcome"]), (10, [])):
        (export / "cohort.csv").write_text(f"{header}\n1,1,{get_date(day)},{get_date(day)}\n")
        cohort = CohortHarness(tmp_path, export, question, as_of=get_date(50))
        assert list(get_errors(cohort)) == expected_errors


@pytest.mark.parametrize(
    ("days", "concept_id", "expected_prefix"),
    [
        (range(SOUND_END_DAY + 1), 7, None),
        (range(SOUND_END_DAY + 1), 8, "concept-unmatched:outcome-2:measurement:8"),
        (range(SOUND_END_DAY - 60), 7, "table-ends-early:measurement"),
        ([*range(40), *range(110, SOUND_END_DAY + 1)], 7, "empty-period:measurement"),
    ],
)
def test_each_alternative_of_an_outcome_is_checked(tmp_path, days, concept_id, expected_prefix):
    question = build_question(
        outcome=f'any_of = [{{ table = "{CONDITION_TABLE}", concepts = [{BLEED_CONCEPT_ID}] }}, '
        f'{{ table = "measurement", concepts = [{concept_id}] }}], days = [1, 20]'
    )
    # Person N has the index day N, and the measurement on the next day.
    records = build_sound_records() + [
        build_record("measurement", min(max(day - 1, 1), 120), 7, day) for day in days
    ]
    errors = get_errors(validate_records(tmp_path, records, question))
    assert [finding_id[: len(expected_prefix or "")] for finding_id in errors] == (
        [expected_prefix] if expected_prefix else []
    )
