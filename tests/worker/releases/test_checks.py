"""The checks that reject a release whose data would reveal its labels."""

import polars as pl
import pytest

from housecall_data import workspace
from tests.support.omop_factories import (
    BLEED_CONCEPT_ID,
    COLD_CONCEPT_ID,
    CONDITION_TABLE,
    OUTCOME_TOML,
    build_record,
    get_date,
    read_csv_rows,
)
from tests.support.release_harness import build_temporal_question

QUESTION = build_temporal_question()
EVALUATION_CONDITIONS_FILE = f"evaluation/{CONDITION_TABLE}.csv"
# Every third person is a case, so concept 999 determines the label.
LEAKING_RECORDS = [
    build_record(CONDITION_TABLE, person_id, 999, person_id) for person_id in range(3, 121, 3)
]


def append_csv_row(path, **values):
    columns = path.read_text().partition("\n")[0].split(",")
    with path.open("a") as file:
        file.write(",".join(str(values.get(column, "")) for column in columns) + "\n")


def test_concept_that_leaks_the_label_must_be_hidden_or_accepted(harness):
    export = harness.write_export(extra_records=LEAKING_RECORDS)
    message = harness.get_release_error(export, question=QUESTION)
    assert "999 in condition_occurrence: 100% of cases" in message
    for option, is_retained in (("accepted_concept_ids", True), ("hidden_concept_ids", False)):
        version = harness.release_source(export, question=QUESTION, **{option: [999]})
        conditions = (version.directory / EVALUATION_CONDITIONS_FILE).read_text()
        assert (",999," in conditions) == is_retained


def test_split_with_a_coded_value_that_leaks_the_label_is_rejected(harness):
    measurements = [
        build_record("measurement", person_id, 5, 0, value_as_concept_id=8 + (person_id % 3 > 0))
        for person_id in range(1, 121)
    ]
    split = harness.write_split(extra_records=measurements)
    assert "5 in measurement with the value" in harness.get_release_error(split)
    version = harness.release_source(split, hidden_concept_ids=[5])
    assert read_csv_rows(version.directory / "training/measurement.csv") == []


@pytest.mark.parametrize(
    ("column", "get_leaking_value", "expected_qualifier"),
    [
        ("value_as_number", lambda id_: id_ + 1000 * (id_ % 3 > 0), "a number of "),
        ("value_source_value", lambda id_: "no" if id_ % 3 else "yes", 'the value_source_value "'),
    ],
)
def test_number_or_text_that_leaks_the_label_is_rejected(
    harness, column, get_leaking_value, expected_qualifier
):
    def write_export(get_value):
        measurements = [
            build_record("measurement", person_id, 999, person_id, **{column: get_value(person_id)})
            for person_id in range(1, 121)
        ]
        return harness.write_export(extra_records=measurements)

    export = write_export(get_leaking_value)
    message = harness.get_release_error(export, question=QUESTION)
    assert f"999 in measurement with {expected_qualifier}" in message
    harness.release_source(export, question=QUESTION, accepted_concept_ids=[999])
    harness.release_source(write_export(lambda person_id: person_id % 7), question=QUESTION)


def test_case_finding_retains_the_concepts_that_determine_the_label(harness):
    outcome = OUTCOME_TOML.replace("[1, 90]", "[-inf, 0], case_finding = true")
    question = build_temporal_question(outcome=outcome.replace(str(BLEED_CONCEPT_ID), "999"))
    split = harness.write_split(extra_records=LEAKING_RECORDS)
    version = harness.release_source(split, question=question)
    assert ",999," in (version.directory / EVALUATION_CONDITIONS_FILE).read_text()


@pytest.mark.parametrize(
    ("person_id", "concept_id", "offset_days", "expected_message"),
    [
        (70, BLEED_CONCEPT_ID, 71, "the outcome in condition_occurrence, within its window"),
        (70, COLD_CONCEPT_ID, 71, "from after their index date"),
        (7, COLD_CONCEPT_ID, 0, "in both partitions"),
    ],
)
def test_split_with_a_leaking_record_is_rejected(
    harness, person_id, concept_id, offset_days, expected_message
):
    split = harness.write_split()
    _, row = build_record(CONDITION_TABLE, person_id, concept_id, offset_days)
    append_csv_row(split / EVALUATION_CONDITIONS_FILE, **row)
    assert expected_message in harness.get_release_error(split, question=QUESTION)


def test_split_with_an_end_date_after_the_index_date_is_rejected(harness):
    split = harness.write_split()
    path = split / EVALUATION_CONDITIONS_FILE
    conditions = pl.read_csv(path, infer_schema=False)
    conditions.with_columns(condition_end_date=get_date(900)).write_csv(path)
    assert "condition_end_date after" in harness.get_release_error(split, question=QUESTION)


def test_outcome_before_the_index_date_is_allowed_and_its_table_is_normalized(harness):
    split = harness.write_split()
    (split / EVALUATION_CONDITIONS_FILE).write_text(
        "CONDITION_START_DATE;ward;PERSON_ID;CONDITION_CONCEPT_ID\r\n"
        f"20200101;A;70.0;{BLEED_CONCEPT_ID}\r\n"
    )
    version = harness.release_source(split, question=QUESTION)
    lines = (version.directory / EVALUATION_CONDITIONS_FILE).read_text().splitlines()
    assert lines[1:] == [f"70,61,{BLEED_CONCEPT_ID},2020-01-01" + "," * 12]


def test_label_column_in_the_evaluation_partition_is_rejected(harness):
    split = harness.write_split()
    (split / "evaluation/goldstandard.csv").copy(split / "evaluation/person.csv")
    assert "the column status looks like the labels" in harness.get_release_error(split)


def test_excluding_unknown_people_drops_no_other_row(harness, monkeypatch):
    split = harness.write_split()
    expected_version = harness.release_source(split)
    for unknown_id in range(-9, 0):
        append_csv_row(
            split / f"training/{CONDITION_TABLE}.csv",
            person_id=unknown_id,
            condition_concept_id=COLD_CONCEPT_ID,
            condition_start_date=get_date(0),
        )
    monkeypatch.setattr(workspace, "_STREAM_BATCH_ROW_COUNT", 7)
    assert harness.release_source(split) == expected_version
