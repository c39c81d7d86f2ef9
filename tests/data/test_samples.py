"""Cohorts with several samples for a patient, and index dates from the end of a record."""

from itertools import pairwise

import pytest

from housecall_data.questions.loading import load_question
from tests.support.cohort_harness import (
    AS_OF_DAY,
    STAY_TOML,
    build_cohort,
    build_death,
    build_stay,
)
from tests.support.omop_factories import (
    BLEED_CONCEPT_ID,
    CONDITION_TABLE,
    DRUG_CONCEPT_ID,
    DRUG_TABLE,
    INDEX_TOML,
    OUTCOME_TOML,
    SplitHarness,
    build_question,
    build_record,
    get_date,
    read_csv_rows,
)
from tests.support.validation_harness import build_period, get_errors

EACH_TOML = f'{INDEX_TOML}, record = "each"'
READMISSION = load_question("readmission")
HOSPITAL_MORTALITY = load_question("hospital-mortality")
STILL_PATIENT_CONCEPT_ID = 32220


def build_drugs(person_id, *days):
    return [build_record(DRUG_TABLE, person_id, DRUG_CONCEPT_ID, day) for day in days]


def build_bleed(person_id, day):
    return build_record(CONDITION_TABLE, person_id, BLEED_CONCEPT_ID, day)


def test_each_distinct_date_is_a_sample_with_its_own_label(tmp_path):
    records = [
        *build_drugs(1, 0, 0, 50, 200, 950),
        build_bleed(1, 100),
        *build_drugs(2, 10, -40_000),
        *build_drugs(3, -40_000, -40_001),
    ]
    cohort = build_cohort(tmp_path, records, build_question(index=EACH_TOML))
    assert cohort.labels == {(1, 0): 0, (1, 50): 1, (1, 200): 0, (2, 10): 0}
    assert [sample.number for sample in cohort.samples] == [1, 2, 3, 1]
    assert cohort.exclusion_counts == {
        "index record before birth": 1,
        f"outcome window not ended by {get_date(AS_OF_DAY)}": 1,
    }


def test_limit_keeps_the_earliest_eligible_samples_and_counts_the_rest(tmp_path):
    records = [*build_drugs(1, 0, 10, 20, 30, 40), *build_drugs(2, 0), build_bleed(1, 0)]
    records.append(build_bleed(1, 50))
    question = build_question(
        f'exclude = [{{ table = "{CONDITION_TABLE}", days = [0, 0] }}]',
        index=f"{EACH_TOML}, max_per_person = 2",
    )
    cohort = build_cohort(tmp_path, records, question)
    assert cohort.labels == {(1, 10): 1, (1, 20): 1, (2, 0): 0}
    assert [
        (step.rule, step.samples, step.people, step.cases, step.people_with_case)
        for step in cohort.attrition[2:5]
    ] == [
        ("not in the person table", 6, 2, 5, 1),
        ("by exclude 1", 5, 2, 4, 1),
        ("beyond the first 2 samples of a person", 3, 2, 2, 1),
    ]


def test_prior_outcome_excludes_only_the_samples_that_follow_it(tmp_path):
    question = build_question(
        index=EACH_TOML, outcome=f'{OUTCOME_TOML}, already_present = "exclude"'
    )
    records = [*build_drugs(1, 0, 100, 120, 130), build_bleed(1, 120)]
    assert build_cohort(tmp_path, records, question).labels == {(1, 0): 0, (1, 100): 1}


def test_sample_keeps_its_number_and_partition_if_an_earlier_sample_lacks_follow_up(tmp_path):
    """Otherwise a first batch with an earlier index record in a history would reveal a case."""
    question = build_question(
        f"split.evaluate_from = {get_date(5)}",
        index=EACH_TOML,
        outcome=f'{OUTCOME_TOML}, incomplete_follow_up = "exclude"',
    )
    records = [
        record
        for person_id, first_day in ((1, 10), (2, 0))
        for record in (
            *build_drugs(person_id, first_day, first_day + 20),
            build_period(person_id, first_day + 50),
            build_bleed(person_id, first_day + 100),
        )
    ]
    [sample] = build_cohort(tmp_path, records, question).samples
    assert (sample.key, sample.status, sample.number, sample.evaluation) == ((1, 30), True, 2, True)


@pytest.mark.parametrize(
    ("assign_partitions", "expected_partitions", "expected_late_count"),
    [
        (None, {(1, 0): False, (1, 99): False, (2, 100): True, (2, 150): True}, 2),
        (
            lambda db: db.execute("UPDATE cohort SET evaluation = true"),
            dict.fromkeys([(1, 0), (1, 99), (1, 100), (1, 300), (2, 100), (2, 150)], True),
            None,
        ),
        (
            lambda db: db.execute("UPDATE cohort SET evaluation = false"),
            {(1, 0): False, (1, 99): False},
            4,
        ),
    ],
)
def test_training_patient_has_no_sample_in_the_evaluation_period(
    tmp_path, assign_partitions, expected_partitions, expected_late_count
):
    records = [*build_drugs(1, 0, 99, 100, 300), *build_drugs(2, 100, 150), build_bleed(1, 5)]
    question = build_question(f"split.evaluate_from = {get_date(100)}", index=EACH_TOML)
    cohort = build_cohort(tmp_path, records, question, assign_partitions=assign_partitions)
    assert {sample.key: sample.evaluation for sample in cohort.samples} == expected_partitions
    rule = f"training patient's sample from {get_date(100)} on"
    assert cohort.exclusion_counts.get(rule) == expected_late_count
    removed_counts = [
        old.samples - new.samples for old, new in pairwise(cohort.attrition) if new.rule == rule
    ]
    assert removed_counts == [expected_late_count or 0]


def test_random_partition_is_that_of_the_patient(tmp_path):
    records = [record for person_id in range(40) for record in build_drugs(person_id, 0, 9, 99)]
    records.append(build_bleed(1, 5))
    partitions = [
        {
            (sample.person_id, sample.evaluation)
            for sample in build_cohort(tmp_path, records, build_question(index=index)).samples
        }
        for index in (INDEX_TOML, EACH_TOML)
    ]
    assert partitions[0] == partitions[1]
    assert {evaluation for _, evaluation in partitions[0]} == {False, True}


@pytest.mark.parametrize(
    ("keys", "expected_days"),
    [
        ('anchor = "end"', {1: [4], 3: [998]}),
        ('anchor = "end", record = "last"', {1: [25], 2: [31], 3: [998]}),
        ('anchor = "end", record = "each", offset_days = 3', {1: [7, 28], 2: [34]}),
        ('record = "each", offset_days = 3', {1: [3, 23], 2: [3, 33], 3: [998]}),
        (f'anchor = "end", record = "each", from = {get_date(21)}', {1: [25], 2: [31], 3: [998]}),
    ],
)
def test_anchor_and_offset_set_the_index_date(tmp_path, keys, expected_days):
    records = [
        *(build_stay(1, 0, 4), build_stay(1, 20, 25)),
        *(build_stay(2, 0, None), build_stay(2, 30, 31)),
        build_stay(3, 995, 998),
        # A record before birth sets no index date, and does not hide the other records' ends.
        build_stay(3, -40_000, -39_999),
        build_bleed(1, 0),
    ]
    outcome = f'table = "{CONDITION_TABLE}", days = [-inf, 0], case_finding = true'
    question = build_question(index=f"{STAY_TOML}, {keys}", outcome=outcome)
    assert list(build_cohort(tmp_path, records, question).labels) == [
        (person_id, day) for person_id, days in expected_days.items() for day in days
    ]


def test_readmission_counts_from_the_end_of_the_whole_stay(tmp_path):
    stays = {
        # Returns on day 30 and day 31 after a discharge.
        1: [(0, 5), (35, 36), (67, 70)],
        # A transfer, and a visit within another.
        2: [(0, 5), (5, 20), (7, 9)],
        # A return on the day after the discharge, for one day.
        3: [(0, 5), (6, 6)],
        # The patient dies during the second stay.
        4: [(0, 5), (10, 15)],
        # The readmission has not ended.
        5: [(950, 955), (980, None)],
        # A transfer that has not ended is not a discharge.
        6: [(950, 955), (955, 1005)],
        # A missing end date does not absorb a much later stay.
        7: [(0, None), (200, 202)],
    }
    records = [build_stay(person_id, *days) for person_id in stays for days in stays[person_id]]
    records += [build_death(4, 15), build_stay(2, 25, 25, concept_id=9202)]
    assert build_cohort(tmp_path, records, READMISSION).labels == {
        **{(1, 5): 1, (1, 36): 0, (1, 70): 0},
        (2, 20): 0,
        **{(3, 5): 1, (3, 6): 0},
        (4, 5): 1,
        (5, 955): 1,
        (7, 202): 0,
    }


def test_hospital_mortality_ends_with_the_stay(tmp_path):
    records = [
        *(build_stay(1, 0, 5), build_stay(1, 10, 15), build_death(1, 15)),
        *(build_stay(2, 0, 5), build_death(2, 6)),
        *(build_stay(3, 0, 5), build_stay(3, 5, 9), build_death(3, 9)),
        # The records of day 0 show that these two stays ended.
        *(build_stay(4, 0, 0), build_death(4, 0), build_stay(5, 0, 0)),
        # These stays have not ended.
        build_stay(6, 990, None),
        build_stay(7, 990, 1001),
        build_stay(8, 990, 1000, visit_type_concept_id=STILL_PATIENT_CONCEPT_ID),
        build_stay(9, 990, 1000),
    ]
    cohort = build_cohort(tmp_path, records, HOSPITAL_MORTALITY)
    assert cohort.labels == {(1, 0): 0, (1, 10): 1, (2, 0): 0, (3, 0): 1, (9, 990): 0}
    assert cohort.exclusion_counts == {
        "index record ended before the outcome window": 2,
        f"outcome window not ended by {get_date(AS_OF_DAY)}": 3,
    }
    assert get_errors(cohort) == {}


def test_window_ends_on_its_last_day_or_with_the_stay_whichever_is_first(tmp_path):
    question = build_question(
        index=f"{STAY_TOML}, offset_days = 1",
        outcome=f'table = "{CONDITION_TABLE}", days = [3, 7], until_index_end = true, '
        'incomplete_follow_up = "exclude"',
    )
    # Each value is a stay's start and end, the day of a bleed, and the end of observation.
    days_by_person = {
        1: (0, 5, 5, 5),
        2: (0, 5, 6, 5),
        3: (0, 20, 9, 8),
        4: (0, 20, 9, 7),
        # This stay ends before the window, but that is unknown on the index date.
        5: (0, 2, 5, 5),
        6: (0, 1, 5, 5),
        # Keeping this sample would select the latest samples by the length of their stays.
        7: (994, 998, 998, 1000),
    }
    records = [
        record
        for person_id, (start, end, bleed_day, observed_day) in days_by_person.items()
        for record in (
            build_stay(person_id, start, end),
            build_bleed(person_id, bleed_day),
            build_period(person_id, observed_day),
        )
    ]
    labels = build_cohort(tmp_path, records, question).labels
    assert labels == {(1, 1): 1, (2, 1): 0, (3, 1): 0, (5, 1): 0}


def test_finite_window_keeps_a_stay_that_is_in_progress(tmp_path):
    """Otherwise the latest samples would be selected by the length of their stays."""
    question = build_question(
        index=STAY_TOML,
        outcome=f'table = "{CONDITION_TABLE}", days = [1, 7], until_index_end = true',
    )
    records = [
        *(build_stay(1, 980, None), build_bleed(1, 987)),
        build_stay(2, 980, 1000, visit_type_concept_id=STILL_PATIENT_CONCEPT_ID),
        build_stay(3, 980, 1005),
        # The window of this stay is open.
        build_stay(4, 994, None),
        # The ends of these stays are unknown.
        *(build_stay(5, 909, None), build_stay(6, 980, 979)),
    ]
    assert build_cohort(tmp_path, records, question).labels == {
        (1, 980): 1,
        (2, 980): 0,
        (3, 980): 0,
    }


def test_end_of_observation_does_not_reveal_whether_a_record_follows_the_index_date(tmp_path):
    records = []
    for person_id in range(1, 41):
        is_case = person_id % 2
        records += [*build_drugs(person_id, 0), build_period(person_id, 50 if is_case else 0)]
        records += [build_bleed(person_id, 50)] * is_case
        earlier_period = {
            "person_id": person_id,
            "observation_period_start_date": get_date(-9000),
            "observation_period_end_date": get_date(-8000),
        }
        records.append(("observation_period", earlier_period))
    question = build_question(
        index=f"{INDEX_TOML}, offset_days = 30",
        outcome=f'{OUTCOME_TOML}, incomplete_follow_up = "non-case"',
    )
    split = SplitHarness(tmp_path, records, question, as_of=get_date(AS_OF_DAY))
    rows = read_csv_rows(split.directory / "evaluation" / "observation_period.csv")
    assert {row["observation_period_end_date"] for row in rows} == {
        str(get_date(day)) for day in (-8000, 30)
    }


def test_cohort_for_prediction_keeps_open_windows_and_needs_no_outcome(tmp_path):
    records = [build_stay(1, 10 * number, 10 * number + 2) for number in range(12)]
    records += [build_stay(2, 999, None), build_stay(3, 0, 0), build_stay(4, 5, 9)]
    cohort = build_cohort(tmp_path, records, HOSPITAL_MORTALITY, for_prediction=True)
    expected_keys = [*((1, 10 * number) for number in range(12)), (2, 999), (4, 5)]
    assert cohort.labels == dict.fromkeys(expected_keys, 0)
    assert all(sample.evaluation for sample in cohort.samples)
    assert get_errors(cohort) == {}
    records.append(build_death(4, 5))
    cohort = build_cohort(tmp_path, records, HOSPITAL_MORTALITY, for_prediction=True)
    assert list(cohort.labels) == expected_keys[:-1]
