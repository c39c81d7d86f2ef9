"""No record after the index date, and no hidden record, reaches a split."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from housecall_core.contract import Contract
from housecall_core.omop import ALL_TABLE_COLUMNS, CONCEPT_COLUMN_BY_TABLE, DATE_COLUMN_BY_TABLE
from housecall_data.splitting.column_availability import COLUMN_AVAILABILITY
from tests.support.omop_factories import (
    BLEED_CONCEPT_ID,
    COLD_CONCEPT_ID,
    CONDITION_TABLE,
    DRUG_CONCEPT_ID,
    DRUG_TABLE,
    NEGATIVE_CONCEPT_ID,
    OUTCOME_TOML,
    POSITIVE_CONCEPT_ID,
    TEST_CONCEPT_ID,
    VISIT_TABLE,
    SplitHarness,
    build_index_records,
    build_question,
    build_record,
    get_date,
)

LAST_VISIT_TOML = f'table = "{VISIT_TABLE}", record = "last"'
TEST_FILTER_TOML = f'table = "measurement", concepts = [{TEST_CONCEPT_ID}]'


def test_outcome_measurement_is_removed_whatever_its_value(tmp_path):
    results = [
        (1, 0, POSITIVE_CONCEPT_ID),
        (2, 0, NEGATIVE_CONCEPT_ID),
        (2, 3, POSITIVE_CONCEPT_ID),
    ]
    records = [
        build_record(
            "measurement", person_id, TEST_CONCEPT_ID, day, value_as_concept_id=value_concept_id
        )
        for person_id, day, value_concept_id in results
    ]
    question = build_question(
        index=TEST_FILTER_TOML,
        outcome=f"{TEST_FILTER_TOML}, value_concepts = [{POSITIVE_CONCEPT_ID}], days = [0, 0]",
    )
    split = SplitHarness(tmp_path, [*records, build_record("measurement", 1, 7, 0)], question)
    assert split.labels == {1: 1, 2: 0}
    assert split.read_column("measurement", "measurement_concept_id") == ["7"]


def test_visit_in_progress_does_not_reveal_its_discharge(tmp_path):
    discharge_columns = {"discharge_to_concept_id": 4216643, "visit_source_value": "CSN1"}
    visits = [
        build_record(
            VISIT_TABLE,
            person_id,
            262,
            -2,
            visit_end_date=get_date(person_id - 2),
            **discharge_columns,
        )
        for person_id in (1, 2, 3)
    ]
    question = build_question(
        outcome=f'table = "{VISIT_TABLE}", concepts = [9201, 262], days = [1, 21]'
    )
    split = SplitHarness(tmp_path, [*build_index_records(1, 2, 3), *visits], question)
    assert split.read_column(VISIT_TABLE, "visit_end_date") == ["2020-05-31", "2020-06-01", ""]
    assert split.read_column(VISIT_TABLE, "discharge_to_concept_id") == ["4216643", "", ""]
    assert split.read_column(VISIT_TABLE, "visit_concept_id") == ["262", "262", "9203"]
    assert not re.search("MRN|CSN", "".join(split.read_files().values()))


def test_hidden_codes_texts_and_days_are_removed(tmp_path):
    records = [
        build_record(CONDITION_TABLE, 1, 7, -9),
        build_record(CONDITION_TABLE, 1, 8, -9, condition_source_concept_id=7),
        build_record("observation", 1, 9, -9, value_as_concept_id=7),
        build_record(CONDITION_TABLE, 1, 10, -9, condition_source_value="Farmer's LUNG @rows"),
        build_record(CONDITION_TABLE, 1, 11, -1),
        build_record(CONDITION_TABLE, 1, 12, -2, condition_source_value="other"),
    ]
    hide = "hide = { concepts = [7], source_text = [\"r's lung @rows\", '%'], last_days = 2 }"
    split = SplitHarness(tmp_path, [*build_index_records(1), *records], build_question(hide))
    assert split.read_column(CONDITION_TABLE, "condition_concept_id") == ["12"]
    assert split.read_rows("observation") == []


@pytest.mark.parametrize(("case_finding", "expected_row_count"), [("true", 1), ("false", 0)])
def test_only_case_finding_keeps_outcome_records(tmp_path, case_finding, expected_row_count):
    outcome = OUTCOME_TOML.replace("[1, 90]", f"[-inf, inf], case_finding = {case_finding}")
    split = SplitHarness(
        tmp_path,
        [*build_index_records(1, 2), build_record(CONDITION_TABLE, 1, BLEED_CONCEPT_ID, -5)],
        build_question(outcome=outcome),
    )
    assert (split.labels, len(split.read_rows(CONDITION_TABLE))) == (
        {1: 1, 2: 0},
        expected_row_count,
    )


@pytest.mark.parametrize("contract", Contract)
def test_deaths_are_written_only_for_training_cases_under_the_mortality_contract(
    tmp_path, contract
):
    visit_and_death_days = {1: (0, 180), 2: (0, 181), 3: (0, -1), 4: (50, 60)}
    records = [build_record(VISIT_TABLE, 1, 9202, -400)]
    for person_id, (visit, death) in visit_and_death_days.items():
        records += [
            build_record(VISIT_TABLE, person_id, 9202, visit),
            build_record("death", person_id, None, death),
        ]
    question = build_question(
        f"split.evaluate_from = {get_date(50)}",
        index=LAST_VISIT_TOML,
        outcome='table = "death", days = [0, 180]',
    )
    split = SplitHarness(tmp_path, records, question, contract=contract)
    assert split.labels == {1: 1, 2: 0, 4: 1}
    assert split.read_column("death", "person_id") == (
        ["1"] if contract is Contract.MORTALITY else []
    )
    assert "evaluation/death.csv" not in split.read_files()


EVENTS = st.tuples(
    st.sampled_from([VISIT_TABLE, CONDITION_TABLE, DRUG_TABLE, "measurement"]),
    st.integers(1, 3),  # person_id
    st.sampled_from([BLEED_CONCEPT_ID, COLD_CONCEPT_ID, 262]),
    st.integers(0, 4),  # Distance from the index date, in days.
    st.integers(0, 6),  # Duration, in days.
    st.integers(0, 7),  # Index of the record whose id it uses as its visit id.
)


def build_history(past, future, *, extra_days, rng):
    """Return records in which those in progress on the index date last `extra_days` longer.

    `extra_days` also changes how those records end, such as their discharge concept.
    """
    events = [(event, -event[3]) for event in past] + [(event, event[3] + 1) for event in future]
    ids = rng.sample(range(1, 10**6), 100)
    records = build_index_records(1, 2, 3)
    for number, ((table, person_id, concept_id, _, duration_days, visit_index), start) in enumerate(
        events
    ):
        is_open = start + duration_days > 0
        end = get_date(start + duration_days + extra_days * is_open)
        extra_columns = {f"{table}_id": ids[number], "provider_id": number}
        visit_column = (
            "preceding_visit_occurrence_id" if table == VISIT_TABLE else "visit_occurrence_id"
        )
        extra_columns[visit_column] = ids[visit_index]
        if table == VISIT_TABLE:
            extra_columns |= {
                "visit_end_date": end,
                "discharge_to_concept_id": extra_days * is_open,
            }
        elif table == CONDITION_TABLE:
            extra_columns |= {
                "condition_end_datetime": f"{end} 10:00:00",
                "stop_reason": extra_days * is_open,
            }
        elif table == DRUG_TABLE:
            extra_columns |= {
                "drug_exposure_end_date": end,
                "verbatim_end_date": end,
                "quantity": extra_days * is_open,
            }
        records.append(build_record(table, person_id, concept_id, start, **extra_columns))
    for person_id in (1, 2, 3):
        period = {
            "observation_period_start_date": get_date(-9),
            "observation_period_end_date": get_date(extra_days),
        }
        records.append(("observation_period", {"person_id": person_id, **period}))
    records += [build_record("death", person_id, None, 9) for _, person_id, *_ in future[:1]]
    rng.shuffle(records)
    return records


@settings(max_examples=15)
@given(
    st.lists(EVENTS, min_size=4, max_size=16),
    st.lists(st.lists(EVENTS, max_size=8), min_size=2, max_size=2),
    st.randoms(use_true_random=False),
)
def test_records_after_the_index_date_change_only_the_label(tmp_path_factory, past, futures, rng):
    question = build_question(outcome=f'{OUTCOME_TOML}, incomplete_follow_up = "non-case"')
    outputs = []
    for extra_days, future in enumerate(futures):
        records = build_history(past, future, extra_days=extra_days, rng=rng)
        split = SplitHarness(tmp_path_factory.mktemp("future"), records, question)
        case_ids = {
            person_id
            for table, person_id, concept_id, *_ in future
            if (table, concept_id) == (CONDITION_TABLE, BLEED_CONCEPT_ID)
        }
        assert split.labels == {person_id: int(person_id in case_ids) for person_id in (1, 2, 3)}
        outputs.append(
            {name: text for name, text in split.read_files().items() if "gold" not in name}
        )
    assert outputs[0] == outputs[1]


def test_visit_references_are_remapped_to_the_new_ids(tmp_path):
    records = [
        build_record(
            VISIT_TABLE, 1, 9202, -1, visit_occurrence_id=70, preceding_visit_occurrence_id=90
        ),
        build_record(VISIT_TABLE, 1, 9202, -5, visit_occurrence_id=90),
        build_record(
            CONDITION_TABLE,
            1,
            COLD_CONCEPT_ID,
            -1,
            visit_occurrence_id=70,
            condition_occurrence_id=55,
        ),
        build_record(CONDITION_TABLE, 2, COLD_CONCEPT_ID, -1, visit_occurrence_id=70),
    ]
    split = SplitHarness(
        tmp_path,
        [*build_index_records(1, 2), *records],
        build_question("split.evaluate_from = 2030-01-01"),
    )
    assert split.read_column(VISIT_TABLE, "preceding_visit_occurrence_id") == ["", "1"]
    assert split.read_column(CONDITION_TABLE, "visit_occurrence_id") == ["2", ""]
    assert split.read_column(CONDITION_TABLE, "condition_occurrence_id") == ["1", "2"]


def test_days_supply_does_not_reveal_a_later_end_date(tmp_path):
    drugs = [
        build_record(
            DRUG_TABLE, 1, 77, -20, drug_exposure_end_date=get_date(-20 + days), days_supply=days
        )
        for days in (10, 500)
    ]
    rows = SplitHarness(tmp_path, [*build_index_records(1), *drugs], build_question()).read_rows(
        DRUG_TABLE
    )
    assert {row["days_supply"] for row in rows} == {"", "10"}


def test_every_column_of_a_released_table_has_an_explicit_availability():
    for table, availabilities in COLUMN_AVAILABILITY.items():
        assert sorted(availabilities) == sorted(ALL_TABLE_COLUMNS[table])


def test_column_that_is_not_listed_is_blank(tmp_path, monkeypatch):
    monkeypatch.delitem(COLUMN_AVAILABILITY[DRUG_TABLE], "lot_number")
    record = build_record(DRUG_TABLE, 1, DRUG_CONCEPT_ID, 0, lot_number="A", route_concept_id=5)
    [row] = SplitHarness(tmp_path, [record], build_question()).read_rows(DRUG_TABLE)
    assert (row["lot_number"], row["route_concept_id"]) == ("", "5")


def test_columns_of_an_open_record_are_blank(tmp_path):
    values_by_table = {
        DRUG_TABLE: {"quantity": "30.0", "sig": "for 30 days", "refills": "2"},
        "device_exposure": {"quantity": "4.0"},
        CONDITION_TABLE: {
            "condition_status_concept_id": "32906",
            "condition_status_source_value": "Resolved",
        },
        VISIT_TABLE: {"visit_type_concept_id": "32220", "care_site_id": "7", "provider_id": "8"},
    }
    records = build_index_records(1, 2, 3)
    for table, values in values_by_table.items():
        end_column = DATE_COLUMN_BY_TABLE[table].replace("_start_", "_end_")
        # The other records precede the visit, so they do not belong to it.
        start_day = -5 if table == VISIT_TABLE else -6
        for person_id, end_date in ((1, get_date(0)), (2, get_date(1)), (3, None)):
            records.append(
                build_record(table, person_id, 7, start_day, **values, **{end_column: end_date})
            )
    split = SplitHarness(tmp_path, records, build_question())
    for table, values in values_by_table.items():
        rows = [row for row in split.read_rows(table) if row[CONCEPT_COLUMN_BY_TABLE[table]] == "7"]
        blank_values = dict.fromkeys(values, "")
        actual = [{name: row[name] for name in values} for row in rows]
        assert actual == [values, blank_values, blank_values]


def test_open_emergency_visit_does_not_reveal_an_admission_under_any_concept(tmp_path):
    concepts_and_sources = [(9203, None), (262, 8870), (9201, 8870), (8717, 9203), (9201, 8863)]
    records = build_index_records(1, 2, 3, 4, 5)
    for person_id, (concept_id, source_id) in enumerate(concepts_and_sources, start=1):
        columns = {"visit_end_date": get_date(person_id), "admitting_source_concept_id": source_id}
        records.append(build_record(VISIT_TABLE, person_id, concept_id, 0, **columns))
    split = SplitHarness(tmp_path, records, build_question())
    assert split.read_column(VISIT_TABLE, "visit_concept_id") == [*["9203"] * 4, "9201"]
    assert split.read_column(VISIT_TABLE, "admitting_source_concept_id") == [*[""] * 4, "8863"]


def test_retrospective_records_of_an_open_visit_are_removed(tmp_path):
    ended_id, open_id, later_id, same_day_id = 1, 2, 3, 4
    visits = [
        build_record(
            VISIT_TABLE, 1, 9201, start, visit_occurrence_id=visit_id, visit_end_date=get_date(end)
        )
        for visit_id, start, end in [(1, -20, -15), (2, -3, 4), (3, 1, 9), (4, 0, 0)]
    ]
    billing, ehr, legacy_claim = 32821, 32817, 38000200
    discharge, final, admission, cause_of_death = 32896, 4230359, 32890, 32891
    # Each entry has a condition's visit, day, type and status, and whether it is retained.
    conditions = [
        (open_id, -3, ehr, discharge, False),
        (open_id, -3, ehr, final, False),
        (open_id, -30, billing, None, False),
        (open_id, -3, legacy_claim, 0, False),
        (later_id, -10, ehr, discharge, False),
        (None, -3, ehr, discharge, False),
        (999, -1, billing, None, False),
        (ended_id, -15, ehr, cause_of_death, False),
        (open_id, -3, billing, admission, True),
        (open_id, -2, ehr, None, True),
        (open_id, -2, None, None, True),
        (ended_id, -20, billing, discharge, True),
        (same_day_id, 0, billing, None, True),
        (None, -4, billing, discharge, True),
        (999, -4, billing, None, True),
    ]
    records = [
        build_record(
            CONDITION_TABLE,
            1,
            1000 + number,
            day,
            visit_occurrence_id=visit_id,
            condition_type_concept_id=type_id,
            condition_status_concept_id=status_id,
        )
        for number, (visit_id, day, type_id, status_id, _) in enumerate(conditions)
    ]
    # Person 2 has no visit, so the open visit of person 1 does not apply.
    for person_id, type_id in ((1, billing), (1, ehr), (2, billing)):
        columns = {"visit_occurrence_id": open_id, "observation_type_concept_id": type_id}
        records.append(build_record("observation", person_id, 7, -3, **columns))
    split = SplitHarness(
        tmp_path, [*build_index_records(1, 2), *visits, *records], build_question()
    )
    assert set(split.read_column(CONDITION_TABLE, "condition_concept_id")) == {
        str(1000 + number) for number, condition in enumerate(conditions) if condition[-1]
    }
    assert split.read_column("observation", "observation_type_concept_id") == ["32817", "32821"]


def test_utc_datetime_on_the_day_after_its_local_date_is_retained(tmp_path):
    measurements = [
        build_record("measurement", 1, 7, 0, measurement_datetime=f"{get_date(1)} {time}")
        for time in ("02:30:00", "12:00:00")
    ]
    split = SplitHarness(tmp_path, [*build_index_records(1), *measurements], build_question())
    assert split.read_column("measurement", "measurement_datetime") == ["", "2020-06-02 02:30:00"]
