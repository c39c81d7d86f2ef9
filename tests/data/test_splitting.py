"""Splitting a whole export: its output files and its errors."""

from datetime import date

import pytest

from housecall_core.contract import Contract
from housecall_core.errors import InputError
from housecall_data import workspace
from housecall_data.splitting import external_sort, patient_rows
from housecall_data.splitting.service import split_export
from tests.support.omop_factories import (
    INDEX_TOML,
    TEST_CONCEPT_ID,
    VISIT_TABLE,
    SplitHarness,
    build_bleeding_records,
    build_index_records,
    build_question,
    build_record,
    read_labels,
    write_export,
)
from tests.support.stack import CliUser

PARTITIONS = ("training", "evaluation")
TEST_FILTER_TOML = f'table = "measurement", concepts = [{TEST_CONCEPT_ID}]'


def test_gibleed_split_equals_the_public_split(shared_data, tmp_path):
    export, question = shared_data / "omop/gibleed", shared_data / "gibleed-question.toml"
    options = ["--out", tmp_path / "out", "--question", question, "--as-of", "2019-01-01"]
    CliUser(tmp_path)("data", "split", export, *options)
    for partition in PARTITIONS:
        actual = tmp_path / "out" / partition
        expected = shared_data / "gibleed-split" / partition
        assert read_labels(actual / "goldstandard.csv") == read_labels(
            expected / "goldstandard.csv"
        )
        for table in expected.iterdir():
            assert (actual / table.name).read_text().count("\n") == table.read_text().count("\n")


def test_spilling_to_disk_gives_the_same_split(tmp_path, monkeypatch):
    visits = [
        build_record(
            VISIT_TABLE,
            person_id,
            9202,
            -number,
            visit_occurrence_id=number,
            preceding_visit_occurrence_id=number + 1,
        )
        for person_id in range(1, 15)
        for number in (1, 2)
    ]
    measurements = [
        build_record(
            "measurement",
            person_id,
            TEST_CONCEPT_ID,
            -number,
            visit_occurrence_id=number,
            unit_concept_id=2**person_id if number else "",
        )
        for number in range(3)
        for person_id in (2, 9, 40)
    ]
    records = [*build_bleeding_records(range(1, 41)), *visits, *measurements]
    in_memory_files = SplitHarness(tmp_path / "whole", records, build_question()).read_files()
    monkeypatch.setattr(workspace, "_STREAM_BATCH_ROW_COUNT", 7)
    monkeypatch.setattr(patient_rows, "_BUCKET_CSV_SIZE_BYTES", 200)
    monkeypatch.setattr(external_sort, "_SPILL_THRESHOLD_BYTES", 200)
    assert (
        SplitHarness(tmp_path / "buckets", records[::-1], build_question()).read_files()
        == in_memory_files
    )


def test_error_late_in_a_large_table_stops_the_split(tmp_path):
    export = write_export(tmp_path / "export", build_bleeding_records([1]))
    header = "person_id,measurement_concept_id,measurement_date\n"
    (export / "measurement.csv").write_text(
        header + "1,7,2020-01-01\n" * 300_000 + "1,7,2020-02-30\n"
    )
    with pytest.raises(InputError, match="row 300002, column measurement_date"):
        split_export(export, build_question(), tmp_path / "out")


def test_dates_and_datetimes_are_written_unchanged(tmp_path):
    times = ["1969-12-31 23:59:59", "1970-01-01 00:00:00", "1970-01-01 07:08:09", ""]
    measurements = [
        build_record(
            "measurement",
            1,
            TEST_CONCEPT_ID,
            0,
            measurement_date="1970-01-01",
            measurement_datetime=time,
        )
        for time in times
    ]
    split = SplitHarness(tmp_path, [*build_index_records(1), *measurements], build_question())
    assert split.read_column("measurement", "measurement_datetime") == sorted(times)
    assert split.read_column("measurement", "measurement_date") == ["1970-01-01"] * 4


def test_failed_split_leaves_no_output_and_a_directory_is_never_overwritten(tmp_path):
    export = write_export(
        tmp_path / "export", [*build_bleeding_records([1]), build_record("measurement", 1, "x", 0)]
    )
    with pytest.raises(InputError, match="row 2, column measurement_concept_id"):
        split_export(export, build_question(), tmp_path / "out")
    assert list(tmp_path.iterdir()) == [export]
    with pytest.raises(InputError, match="already exists"):
        split_export(export, build_question(), export)


@pytest.mark.parametrize(
    ("question", "options", "message"),
    [
        (build_question(index=TEST_FILTER_TOML), {}, "No person in"),
        (build_question(index='table = "observation"'), {}, "has no observation table"),
        (build_question(index=f"{INDEX_TOML}, until = 2001-01-01"), {}, "No person in"),
        (build_question(), {"as_of": date(2020, 6, 2)}, "Every person was excluded"),
        (build_question(), {"contract": Contract.MORTALITY}, "is not death"),
    ],
)
def test_question_that_does_not_match_the_export_is_rejected(tmp_path, question, options, message):
    with pytest.raises(InputError, match=message):
        SplitHarness(tmp_path, build_index_records(1), question, **options)
