"""A ready split is checked in both partitions, and is rewritten as an export is."""

import pytest

from housecall_core.errors import InputError
from housecall_worker.releases.finalize import copy_split_to_version
from tests.support.omop_factories import (
    BLEED_CONCEPT_ID,
    COLD_CONCEPT_ID,
    CONDITION_TABLE,
    DRUG_CONCEPT_ID,
    DRUG_TABLE,
    INDEX_TOML,
    OUTCOME_TOML,
    VISIT_TABLE,
    SplitHarness,
    build_index_records,
    build_question,
    build_record,
    get_date,
    read_csv_rows,
    read_labels,
)
from tests.support.ready_splits import (
    read_partition_files,
    rewrite_ready_split,
    write_csv,
    write_ready_split,
)

LABELS = ({1: 1, 2: 0}, {3: 1, 4: 0})
INDEX_RECORDS = build_index_records(1, 2, 3, 4)


def write_split(tmp_path, extra_records=(), **options):
    records = [*INDEX_RECORDS, *extra_records]
    return write_ready_split(tmp_path / "ready", records, LABELS, **options)


def get_error(split, **options):
    with pytest.raises(InputError) as error_info:
        rewrite_ready_split(split, split.parent / "output", **options)
    return str(error_info.value)


def test_only_real_data_needs_a_question_or_index_dates(tmp_path):
    split = write_split(tmp_path, has_index_dates=False)
    assert "Add index_dates.csv" in get_error(split)
    assert rewrite_ready_split(split, tmp_path / "a", is_real_data=False).training.people == 2
    assert (
        rewrite_ready_split(split, tmp_path / "b", question=build_question()).training.people == 2
    )


@pytest.mark.parametrize(("person_id", "partition"), [(1, "training"), (3, "evaluation")])
@pytest.mark.parametrize("has_index_dates", [True, False])
def test_later_record_in_either_partition_is_rejected(
    tmp_path, person_id, partition, has_index_dates
):
    record = build_record(CONDITION_TABLE, person_id, COLD_CONCEPT_ID, 1)
    split = write_split(tmp_path, [record], has_index_dates=has_index_dates)
    message = get_error(split, question=None if has_index_dates else build_question())
    assert f"in the {partition} partition, such as {person_id}, have records in" in message


def test_outcome_on_the_index_date_in_the_training_partition_is_rejected(tmp_path):
    split = write_split(tmp_path, [build_record(CONDITION_TABLE, 1, BLEED_CONCEPT_ID, 0)])
    question = build_question(outcome=OUTCOME_TOML.replace("[1, 90]", "[0, 90]"))
    assert "training partition, such as 1, have the outcome" in get_error(split, question=question)


@pytest.mark.parametrize(
    ("question", "expected_message"),
    [
        (build_question(index=f'table = "{VISIT_TABLE}"'), "4 people, such as 1, have no record"),
        (
            build_question("hide.last_days = 1", index=f'{INDEX_TOML}, record = "last"'),
            "can remove the record that sets the index date",
        ),
        (build_question(index=f"{INDEX_TOML}, descendants = true"), "no concept_ancestor table"),
    ],
)
def test_check_that_cannot_be_made_is_an_error(tmp_path, question, expected_message):
    split = write_split(tmp_path, has_index_dates=False)
    assert expected_message in get_error(split, question=question)


@pytest.mark.parametrize(
    ("days_by_person", "expected_message"),
    [
        ([(3, 0)], "no index_date for 1 people, such as 4"),
        ([(3, 0), (4, 0), (4, 1)], "several index dates"),
        ([(3, 0), (4, 30)], "before their date in evaluation/index_dates.csv"),
    ],
)
def test_wrong_index_dates_are_rejected(tmp_path, days_by_person, expected_message):
    split = write_split(tmp_path)
    rows = [(person_id, get_date(day)) for person_id, day in days_by_person]
    write_csv(split / "evaluation/index_dates.csv", [("person_id", "index_date"), *rows])
    assert expected_message in get_error(split, question=build_question())


def test_people_without_a_label_are_dropped_and_counted(tmp_path):
    labels = ({1: 1, 2: 0, 5: None, 6: None}, {3: 1, 4: 0, 7: None})
    split = write_ready_split(tmp_path / "ready", build_index_records(*range(1, 8)), labels)
    summary = rewrite_ready_split(split, tmp_path / "output")
    assert summary.exclusion_counts == {"no label": 3}
    assert [(step.people, step.cases) for step in summary.attrition] == [(7, 2), (4, 2)]
    for table in ("person", DRUG_TABLE):
        rows = read_csv_rows(tmp_path / f"output/training/{table}.csv")
        assert [row["person_id"] for row in rows] == ["1", "2"]


def test_missing_rows_and_an_unused_hide_option_are_errors(tmp_path):
    split = write_split(tmp_path)
    (split / "training/drug_exposure.csv").copy(split / "training/drug_exposure (2).csv")
    (split / "evaluation/measurement.csv").unlink()
    message = get_error(split, hidden_concept_ids=[DRUG_CONCEPT_ID, 999])
    assert "drug_exposure (2).csv is not read" in message
    assert "has no measurement table, but the other partition has one" in message
    assert "--hide names the concept 999" in message
    assert f"concept {DRUG_CONCEPT_ID}" not in message


def test_encoding_applies_to_tables_labels_and_index_dates(tmp_path):
    record = build_record(CONDITION_TABLE, 1, 7, 0, condition_source_value="fièvre")
    split = write_split(tmp_path, [record])
    for path in split.glob("*/*"):
        path.write_text(path.read_text(), encoding="utf-16")
    rewrite_ready_split(split, tmp_path / "output", encoding="utf-16")
    assert "fièvre" in (tmp_path / f"output/training/{CONDITION_TABLE}.csv").read_text()


def test_open_records_of_a_ready_split_are_censored(tmp_path):
    records = [
        build_record(DRUG_TABLE, 1, 7, -1, quantity=90),
        build_record(VISIT_TABLE, 1, 9201, -1, visit_occurrence_id=5),
        build_record(
            CONDITION_TABLE, 1, 8, -1, visit_occurrence_id=5, condition_status_concept_id=32896
        ),
    ]
    rewrite_ready_split(write_split(tmp_path, records), tmp_path / "output")
    assert read_csv_rows(tmp_path / f"output/training/{CONDITION_TABLE}.csv") == []
    drugs = read_csv_rows(tmp_path / f"output/training/{DRUG_TABLE}.csv")
    assert {row["quantity"] for row in drugs} == {""}


def test_output_of_data_split_is_released_unchanged(tmp_path):
    """The question hides its index records and needs descendants, so the tables do not suffice."""
    ancestor = {"ancestor_concept_id": BLEED_CONCEPT_ID, "descendant_concept_id": 201}
    records = [("concept_ancestor", ancestor)]
    for person_id, day in ((1, 0), (2, 0), (3, 10), (4, 10)):
        records += [
            build_record(DRUG_TABLE, person_id, DRUG_CONCEPT_ID, day),
            build_record(CONDITION_TABLE, person_id, 201 if person_id % 2 else 7, day - 3),
            build_record(VISIT_TABLE, person_id, 262, day - 2, visit_end_date=get_date(day + 1)),
            build_record(
                "measurement", person_id, 7, day - 1, measurement_datetime=f"{get_date(day)} 02:00"
            ),
        ]
    question = build_question(
        f"hide.last_days = 1\nsplit.evaluate_from = {get_date(10)}",
        index=f'{INDEX_TOML}, record = "last"',
        outcome=OUTCOME_TOML.replace("[1, 90]", "[-inf, 0], descendants = true"),
    )
    split = SplitHarness(tmp_path, records, question).directory
    assert read_labels(split / "evaluation/goldstandard.csv") == {3: 1, 4: 0}
    rewrite_ready_split(split, tmp_path / "output", question=question)
    assert read_partition_files(tmp_path / "output") == read_partition_files(split)


def test_split_of_gibleed_by_another_tool_is_read(shared_data, tmp_path):
    split = shared_data / "gibleed-split"
    summary = rewrite_ready_split(split, tmp_path / "output", is_real_data=False)
    assert summary.evaluation.people == len(read_labels(split / "evaluation/goldstandard.csv"))


def test_many_records_of_unknown_people_are_rejected(tmp_path):
    split = write_split(tmp_path)
    rows = [(person_id, COLD_CONCEPT_ID, get_date(-1)) for person_id in (3, 903, 904, 905)]
    header = ("person_id", "condition_concept_id", "condition_start_date")
    write_csv(split / "training" / f"{CONDITION_TABLE}.csv", [header])
    write_csv(split / "evaluation" / f"{CONDITION_TABLE}.csv", [header, *rows])
    assert f"3 of the 4 rows of {CONDITION_TABLE} have a person_id that is not" in get_error(split)
    write_csv(split / "evaluation" / f"{CONDITION_TABLE}.csv", [header, *rows[:2]])
    assert rewrite_ready_split(split, tmp_path / "few").evaluation.people == 2


def test_local_test_warns_of_a_table_in_one_partition(tmp_path):
    split = write_split(tmp_path)
    rows = [("person_id", "measurement_concept_id", "measurement_date"), (1, 5, get_date(-1))]
    write_csv(split / "training" / "measurement.csv", rows)
    (split / "evaluation" / "measurement.csv").unlink(missing_ok=True)
    assert "has no measurement table" in get_error(split, is_real_data=False)
    messages = []
    copy_split_to_version(
        split, tmp_path / "version", synthetic=True, for_dry_runs=True, log_progress=messages.append
    )
    assert any("Warning" in text and "has no measurement table" in text for text in messages)
