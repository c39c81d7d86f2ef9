"""Washouts, record counts, excluded concepts, eras, and outcomes with alternatives."""

import pytest

from tests.support.cohort_harness import CohortHarness, build_cohort, build_death
from tests.support.omop_factories import (
    BLEED_CONCEPT_ID,
    COLD_CONCEPT_ID,
    CONDITION_TABLE,
    DRUG_CONCEPT_ID,
    DRUG_TABLE,
    INDEX_TOML,
    OTHER_DRUG_CONCEPT_ID,
    OUTCOME_TOML,
    SplitHarness,
    build_index_records,
    build_question,
    build_record,
    get_date,
    write_export,
)
from tests.support.validation_harness import build_period, get_errors, get_warnings

BLEED_TOML = f'table = "{CONDITION_TABLE}", concepts = [{BLEED_CONCEPT_ID}]'
OTHER_DRUG_TOML = f'table = "{DRUG_TABLE}", concepts = [{OTHER_DRUG_CONCEPT_ID}]'
BLEED_RECORD = build_record(CONDITION_TABLE, 1, BLEED_CONCEPT_ID, 5)


def get_labels_by_person(cohort):
    return {person_id: label for (person_id, _), label in cohort.labels.items()}


def build_ancestor(ancestor_id, descendant_id):
    row = {"ancestor_concept_id": ancestor_id, "descendant_concept_id": descendant_id}
    return "concept_ancestor", row


def build_drug_era(person_id, start_day, end_day):
    return "drug_era", {
        "person_id": person_id,
        "drug_concept_id": DRUG_CONCEPT_ID,
        "drug_era_start_date": get_date(start_day),
        "drug_era_end_date": get_date(end_day),
    }


def test_washout_needs_continuous_observation_until_the_index_record(tmp_path):
    periods = {
        1: [(-365, 500)],
        2: [(-364, 500)],
        # Periods that adjoin, and periods with a gap of one day.
        3: [(-400, -100), (-99, 500)],
        4: [(-400, -101), (-99, 500)],
        5: [(-400, -1)],
        6: [(-400, 0)],
        7: [],
    }
    records = [*build_index_records(*periods), BLEED_RECORD] + [
        build_period(person_id, end_day, start_day)
        for person_id in periods
        for start_day, end_day in periods[person_id]
    ]
    # The offset adds to the days observed, but observation need not last through the offset.
    for keys in ("min_observation_days = 365", "min_observation_days = 367, offset_days = 2"):
        cohort = build_cohort(tmp_path, records, build_question(index=f"{INDEX_TOML}, {keys}"))
        assert list(get_labels_by_person(cohort)) == [1, 3, 6]
        assert "washout-unknown:1" in get_warnings(cohort)


@pytest.mark.parametrize(
    ("periods", "expected_id"),
    [([], "table-absent:observation_period"), ([build_period(1, 500)], "washout-unknown:3")],
)
def test_washout_without_periods_is_an_error(tmp_path, periods, expected_id):
    records = [*build_index_records(1, 2, 3, 4), BLEED_RECORD, *periods]
    question = build_question(
        index=f"{INDEX_TOML}, min_observation_days = 1",
        outcome=f'{OUTCOME_TOML}, incomplete_follow_up = "non-case"',
    )
    assert list(get_errors(build_cohort(tmp_path, records, question))) == [expected_id]


@pytest.mark.parametrize(
    ("keys", "expected_ids"),
    [("min_records = 2", [1, 2, 5]), ("min_records = 2, distinct_dates = true", [1])],
)
def test_min_records_counts_the_distinct_records_in_the_window(tmp_path, keys, expected_ids):
    # Each pair is the distance of a record from the index date, and its primary key.
    pairs_by_person = {
        1: [(1, 1), (2, 2)],
        2: [(1, 3), (1, 4)],
        3: [(1, 5), (1, 5)],
        4: [(1, 6), (91, 7)],
        5: [(1, None), (1, None)],
        6: [],
    }
    records = build_index_records(*pairs_by_person) + [
        build_record(
            CONDITION_TABLE, person_id, BLEED_CONCEPT_ID, sign * day, condition_occurrence_id=key
        )
        for person_id, pairs in pairs_by_person.items()
        for day, key in pairs
        for sign in (-1, 1)
    ]
    criterion = f"[{{ {BLEED_TOML}, {keys}, days = [-90, 0] }}]"
    required, remaining, labels = (
        get_labels_by_person(build_cohort(tmp_path, records, question))
        for question in (
            build_question(f"require = {criterion}"),
            build_question(f"exclude = {criterion}"),
            build_question(outcome=f"{OUTCOME_TOML}, {keys}"),
        )
    )
    assert list(required) == expected_ids
    assert remaining.keys() == pairs_by_person.keys() - expected_ids
    assert labels == {person_id: int(person_id in expected_ids) for person_id in pairs_by_person}


@pytest.mark.parametrize(
    ("keys", "expected_case_ids", "expected_errors"),
    [
        ("concepts = [200], excluded_concepts = [201], descendants = true", [1, 4], []),
        ("excluded_concepts = [201, 200]", [3, 4, 5], []),
        (
            "concepts = [200], excluded_concepts = [300], descendants = true",
            [1, 2, 3, 4],
            ["exclusion-unmatched:outcome:condition_occurrence:300"],
        ),
        (
            "concepts = [200], excluded_concepts = [201, 7], descendants = true",
            [1, 4],
            ["descendants-unknown:outcome:7", "exclusion-unmatched:outcome:condition_occurrence:7"],
        ),
        (
            "concepts = [202], excluded_concepts = [201], descendants = true",
            [],
            ["concept-unmatched:outcome:condition_occurrence:202"],
        ),
    ],
)
def test_excluded_concepts_are_removed_from_the_set(
    tmp_path, keys, expected_case_ids, expected_errors
):
    concept_ids = [200, 201, 202, 203, COLD_CONCEPT_ID]
    records = build_index_records(1, 2, 3, 4, 5)
    records += [
        build_record(CONDITION_TABLE, person_id, concept_id, 5)
        for person_id, concept_id in enumerate(concept_ids, start=1)
    ]
    pairs = [(200, 201), (200, 202), (201, 202), (200, 203), (300, 300)]
    records += [build_ancestor(*pair) for pair in pairs]
    question = build_question(outcome=f'table = "{CONDITION_TABLE}", days = [1, 9], {keys}')
    cohort = build_cohort(tmp_path, records, question)
    assert [sample.person_id for sample in cohort.samples if sample.status] == expected_case_ids
    assert list(get_errors(cohort)) == expected_errors


def test_outcome_is_any_of_its_alternatives(tmp_path):
    question = build_question(
        outcome=f'any_of = [{{ {BLEED_TOML} }}, {{ table = "death" }}, '
        f"{{ {OTHER_DRUG_TOML}, min_records = 2 }}], days = [3, 90]"
    )
    records = [
        *build_index_records(1, 2, 3, 4, 5, 6),
        BLEED_RECORD,
        build_death(2, 90),
        *(build_record(DRUG_TABLE, 3, OTHER_DRUG_CONCEPT_ID, day) for day in (3, 4)),
        build_record(DRUG_TABLE, 4, OTHER_DRUG_CONCEPT_ID, 3),
        # An earlier death excludes a sample. An earlier record of another alternative does not.
        build_death(5, 2),
        build_record(CONDITION_TABLE, 6, BLEED_CONCEPT_ID, -1),
    ]
    cohort = build_cohort(tmp_path, records, question)
    assert get_labels_by_person(cohort) == {1: 1, 2: 1, 3: 1, 4: 0, 6: 0}
    assert get_errors(cohort) == {}


def test_split_removes_the_records_of_every_alternative_from_the_window(tmp_path):
    question = build_question(
        outcome=f"any_of = [{{ {BLEED_TOML} }}, {{ {OTHER_DRUG_TOML} }}], days = [0, 9]"
    )
    records = [
        *build_index_records(1, 2, 3),
        build_record(CONDITION_TABLE, 1, BLEED_CONCEPT_ID, 0),
        build_record(DRUG_TABLE, 2, OTHER_DRUG_CONCEPT_ID, 0),
        build_record(CONDITION_TABLE, 3, BLEED_CONCEPT_ID, -1),
    ]
    split = SplitHarness(tmp_path, records, question)
    assert split.labels == {1: 1, 2: 1, 3: 0}
    assert split.read_column(CONDITION_TABLE, "person_id") == ["3"]
    assert set(split.read_column(DRUG_TABLE, "drug_concept_id")) == {str(DRUG_CONCEPT_ID)}


def test_era_tables_are_criteria(tmp_path):
    era_toml = f'table = "drug_era", concepts = [{DRUG_CONCEPT_ID}]'
    question = build_question(
        f"exclude = [{{ {era_toml}, days = [-60, -1] }}]",
        index=f'{era_toml}, record = "each"',
        outcome=f"{OUTCOME_TOML}, until_index_end = true",
    )
    records = [
        *build_index_records(1, 2),
        *(build_drug_era(1, *days) for days in ((0, 10), (50, 55), (200, 210))),
        BLEED_RECORD,
        build_drug_era(2, 0, 4),
        build_record(CONDITION_TABLE, 2, BLEED_CONCEPT_ID, 5),
    ]
    cohort = build_cohort(tmp_path, records, question)
    assert cohort.labels == {(1, 0): 1, (1, 200): 0, (2, 0): 0}
    assert [finding.id for finding in cohort.issues] == ["omitted-tables"]


@pytest.mark.parametrize(
    ("extra_toml", "index_keys", "days", "expected_errors"),
    [
        ("", "", "[0, 9]", ["outcome-not-removed:outcome"]),
        ("hide.last_days = 1", "", "[0, 9]", []),
        ("", ', anchor = "end", offset_days = 29', "[1, 9]", ["index-era-end"]),
        ("", ', anchor = "end", offset_days = 30', "[1, 9]", []),
    ],
)
def test_era_that_reveals_later_records_is_an_error(
    tmp_path, extra_toml, index_keys, days, expected_errors
):
    question = build_question(
        extra_toml,
        index=f'table = "drug_era"{index_keys}',
        outcome=f'table = "condition_era", days = {days}',
    )
    era = {"person_id": 1, "condition_concept_id": 1, "condition_era_start_date": get_date(0)}
    cohort = build_cohort(tmp_path, [build_drug_era(1, 0, 9), ("condition_era", era)], question)
    assert list(get_errors(cohort)) == expected_errors


@pytest.mark.parametrize(
    ("second_name", "expected_kinds"),
    [
        ("drug_era_2.csv", []),
        ("drug_era_3.csv", ["part-missing"]),
        ("drug_era (more).csv", ["unread-file"]),
    ],
)
def test_incomplete_era_table_is_an_error(tmp_path, second_name, expected_kinds):
    export = write_export(tmp_path / "export", [build_drug_era(1, 0, 9), BLEED_RECORD])
    first_path = (export / "drug_era.csv").rename(export / "drug_era_1.csv")
    first_path.copy(export / second_name)
    question = build_question(index='table = "drug_era"')
    cohort = CohortHarness(tmp_path, export, question, as_of=get_date(200))
    assert [finding_id.partition(":")[0] for finding_id in get_errors(cohort)] == expected_kinds
