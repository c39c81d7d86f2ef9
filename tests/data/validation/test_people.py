"""Dates of birth, unknown people, conflicting rows and follow-up."""

import pytest

from housecall_data.splitting.service import split_export
from housecall_data.validation import service
from housecall_data.validation.findings import FindingsError
from tests.support.omop_factories import (
    BLEED_CONCEPT_ID,
    CONDITION_TABLE,
    DRUG_CONCEPT_ID,
    DRUG_TABLE,
    INDEX_TOML,
    OUTCOME_TOML,
    SplitHarness,
    accept_findings,
    build_index_records,
    build_question,
    build_record,
    get_date,
    write_export,
)
from tests.support.validation_harness import (
    PERSON_COUNT,
    SOUND_END_DAY,
    build_period,
    build_person,
    build_sound_records,
    get_cohort_size,
    get_errors,
    get_warnings,
    validate_records,
)

PERSON_IDS = range(1, PERSON_COUNT + 1)
PLACEHOLDER_DAY = -43_981  # 1900-01-01


def build_follow_up_question(choice):
    choice_toml = f', incomplete_follow_up = "{choice}"' if choice else ""
    return build_question(outcome=OUTCOME_TOML + choice_toml)


def test_record_before_birth_sets_no_index_date(tmp_path):
    """People 1 to 5 are cases with a placeholder record. Person 6 has only such a record."""
    people = [
        *(build_person(1, 1951), build_person(2, ""), build_person(3, 0), build_person(4, 1900)),
        build_person(5, 1951, month_of_birth=2, day_of_birth=31),
        build_person(6),
    ]
    records = [
        *people,
        *build_index_records(1, 2, 3, 4, 5),
        *(build_record(DRUG_TABLE, id_, DRUG_CONCEPT_ID, PLACEHOLDER_DAY) for id_ in range(1, 7)),
        *(build_record(CONDITION_TABLE, id_, BLEED_CONCEPT_ID, 5) for id_ in range(1, 6)),
    ]
    question = accept_findings(build_question(), [f"matches-before-birth:index:{DRUG_TABLE}:6"])
    report = validate_records(tmp_path, records, question, as_of=get_date(90))
    assert get_cohort_size(report) == (5, 5)
    step = report.attrition[1]
    assert (step.rule, step.people) == ("index record before birth", 5)
    assert f"before-birth:{DRUG_TABLE}:6" in get_warnings(report)


def test_many_outcomes_before_birth_are_an_error(tmp_path):
    placeholders = [
        build_record(CONDITION_TABLE, person_id, BLEED_CONCEPT_ID, PLACEHOLDER_DAY)
        for person_id in range(1, 13)
    ]
    report = validate_records(tmp_path, [*build_sound_records(), *placeholders])
    assert list(get_errors(report)) == [f"matches-before-birth:outcome:{CONDITION_TABLE}:12"]


def test_few_unknown_people_are_counted_and_many_are_an_error(tmp_path):
    report = validate_records(tmp_path, build_sound_records(), person_ids=range(1, 119))
    assert get_cohort_size(report) == (118, 39)
    assert f"unknown-people:{DRUG_TABLE}:2" in get_warnings(report)
    report = validate_records(tmp_path, build_sound_records(), person_ids=range(1, 101))
    assert {
        f"unknown-people:{DRUG_TABLE}:20",
        f"matches-of-unknown-people:index:{DRUG_TABLE}:20",
    } < get_errors(report).keys()


def test_accepted_count_of_missing_birth_years_covers_a_growing_export(tmp_path):
    question = accept_findings(
        build_question(index=f"{INDEX_TOML}, min_age = 18"), ["birth-year-missing:2"]
    )
    for missing_count, expected_ids in ((4, []), (5, ["birth-year-missing:5"])):
        people = [
            build_person(person_id, "" if person_id <= missing_count else 1970)
            for person_id in PERSON_IDS
        ]
        report = validate_records(tmp_path, [*build_sound_records(), *people], question)
        assert list(get_errors(report)) == expected_ids
        is_unused = "acceptance-unused:birth-year-missing:2" in get_warnings(report)
        assert is_unused == bool(expected_ids)


def test_split_finds_unknown_people_in_a_large_table_that_the_question_does_not_use(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(service, "_MAX_INSPECTED_BYTES", 0)
    measurements = [build_record("measurement", 1000 + number, 7, 0) for number in range(50)]
    export = write_export(
        tmp_path / "export",
        [*build_sound_records(), *measurements],
        person_ids=PERSON_IDS,
        is_minimal=True,
    )
    with pytest.raises(FindingsError, match="unknown-people:measurement:50"):
        split_export(export, build_question(), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_repeated_person_rows_must_agree(tmp_path):
    people = [*map(build_person, PERSON_IDS), build_person(7, 1970), build_person(8, 1999)]
    report = validate_records(tmp_path, [*build_sound_records(), *people])
    assert list(get_errors(report)) == ["person-rows-conflict:year_of_birth:1"]


def test_dates_of_death_must_give_one_label(tmp_path):
    deaths = [build_record("death", id_, 0, day) for id_, day in ((1, 5), (1, 6), (2, 5), (2, 99))]
    question = build_question(outcome='table = "death", days = [1, 90]')
    report = validate_records(
        tmp_path, [*build_sound_records(), *deaths], question, as_of=get_date(SOUND_END_DAY)
    )
    assert list(get_errors(report)) == ["death-dates-conflict:1"]


@pytest.mark.parametrize(
    ("last_lost_id", "choice", "expected_size"),
    [(6, None, (120, 40)), (7, None, None), (7, "non-case", (120, 40)), (7, "exclude", (115, 40))],
)
def test_question_must_choose_if_over_five_percent_of_non_cases_are_lost(
    tmp_path, last_lost_id, choice, expected_size
):
    """People 1 to 6 include 4 of the 80 non-cases, which is exactly 5%."""
    periods = [
        build_period(person_id, person_id + (89 if person_id <= last_lost_id else 90))
        for person_id in PERSON_IDS
    ]
    report = validate_records(
        tmp_path, [*build_sound_records(), *periods], build_follow_up_question(choice)
    )
    if expected_size:
        assert get_cohort_size(report) == expected_size
        assert "of 80 non-cases" in get_warnings(report)["incomplete-follow-up"]
    else:
        message = get_errors(report)["incomplete-follow-up"]
        assert "5 of 80 non-cases" in message
        assert 'incomplete_follow_up = "exclude"' in message


def test_adjoining_periods_are_continuous_and_a_gap_ends_follow_up(tmp_path):
    periods = [
        *(build_period(1, 10), build_period(1, 200, start_day=11)),
        *(build_period(2, 10), build_period(2, 200, start_day=12)),
        *(build_period(3, -50), build_period(3, 200, start_day=0)),
        build_period(4, -1),
        *(build_period(5, 200), build_period(5, 20, start_day=10)),
    ]
    unrelated_outcome = build_record(CONDITION_TABLE, 1, BLEED_CONCEPT_ID, 500)
    split = SplitHarness(
        tmp_path,
        [*build_index_records(1, 2, 3, 4, 5), unrelated_outcome, *periods],
        build_follow_up_question("exclude"),
        as_of=get_date(500),
    )
    assert set(split.labels) == {1, 3, 5}
    assert split.summary.exclusion_counts == {"incomplete follow-up": 2}


@pytest.mark.parametrize(
    ("period_count", "choice", "expected_ids"),
    [
        (0, None, []),
        (0, "exclude", ["table-absent:observation_period"]),
        (60, None, ["follow-up-unknown:40"]),
        (60, "non-case", []),
    ],
)
def test_follow_up_needs_observation_periods(tmp_path, period_count, choice, expected_ids):
    periods = [build_period(person_id, 999) for person_id in PERSON_IDS[:period_count]]
    report = validate_records(
        tmp_path, [*build_sound_records(), *periods], build_follow_up_question(choice)
    )
    assert list(get_errors(report)) == expected_ids
