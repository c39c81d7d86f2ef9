"""A missing part, or a part that is a copy of another, is an error."""

import pytest

from housecall_data.readers import part_checks
from housecall_data.readers.omop_export import OmopExport
from housecall_data.splitting.presplit_files import find_file_errors
from housecall_data.validation.service import validate_export
from tests.support.export_files import build_parquet, write_files
from tests.support.validation_harness import get_errors

HEADER = "measurement_id,person_id,measurement_concept_id,measurement_date,value_as_number\n"


@pytest.fixture
def find_problems(tmp_path, workspace):
    return lambda files: list(
        part_checks.find_part_problems(OmopExport(write_files(tmp_path, files), workspace))
    )


def build_part(person_ids, *, first_row_id=0, value=1):
    """Return a CSV file with one row for each of `person_ids`."""
    return HEADER + "".join(
        f"{row_id},{person_id},7,2020-03-01,{value}\n"
        for row_id, person_id in enumerate(person_ids, start=first_row_id)
    )


@pytest.mark.parametrize(
    ("template", "numbers", "missing_number"),
    [
        ("measurement_{}.csv", [1, 2, 4, 5], 3),
        ("measurement_{}.csv", [2], 1),
        ("measurement_{}.csv", [2018, 2019, 2021], 2020),
        ("measurement/{:012}", [0, 2], 1),
        ("measurement/part-{:05}-of-00003.csv", [0, 1], 2),
        ("measurement_{}.csv", [1, 2, 3], None),
        ("measurement_{}.csv", [2019, 2020], None),
        ("measurement_{}.csv", [202011, 202012, 202101], None),
        ("measurement_{}.csv", [0, 1000, 2000], None),
        ("measurement/{}_of_2.csv", [1, 2], None),
        ("measurement/part-{:05}", [0, 2], None),
        ("measurement/part-{:05}-5b1e-c000.csv", [0, 2], None),
        ("measurement/year=2020/part.{}.csv", [0, 2], None),
    ],
)
def test_gap_in_part_numbers_is_reported(find_problems, template, numbers, missing_number):
    problems = find_problems({template.format(number): build_part([number]) for number in numbers})
    assert len(problems) == (missing_number is not None)
    assert all(f"part {missing_number} is missing" in problem.message for problem in problems)


OVERLAPPING_PARTS = {
    "copy": {"measurement_1.csv": build_part(range(9)), "measurement_2.csv": build_part(range(9))},
    "later copy with more rows": {
        "measurement_2023.csv": build_part(range(4)),
        "measurement_2024.csv": build_part(range(20)),
    },
    "snapshots with new row ids": {
        "measurement_20230101.csv": build_part(range(9)),
        "measurement_20240101.csv": build_part(range(12, 0, -1), first_row_id=100),
    },
    "snapshots in Hive partitions": {
        "measurement/dt=2023-01-01/0.csv": build_part(range(9)),
        "measurement/dt=2024-01-01/0.csv": build_part(range(5), first_row_id=100),
        "measurement/dt=2024-01-01/1.csv": build_part(range(5, 12), first_row_id=200),
    },
    "Spark job that appended twice": {
        "measurement/part-00000-aa-c000.parquet": build_parquet(build_part(range(9))),
        "measurement/part-00000-bb-c000.parquet": build_parquet(build_part(range(9))),
    },
    "person": dict.fromkeys(["person_20230101.csv", "person_20240101.csv"], "person_id\n1\n2\n3\n"),
}


@pytest.mark.parametrize("files", OVERLAPPING_PARTS.values(), ids=OVERLAPPING_PARTS)
def test_copy_or_snapshot_among_the_parts_is_reported(find_problems, files):
    [problem] = find_problems(files)
    assert problem.finding_id == "parts-overlap:{}:{}".format(*files)


def test_snapshots_in_different_orders_are_compared_by_a_sample_of_people(
    find_problems, monkeypatch
):
    monkeypatch.setattr(part_checks, "_SAMPLE_ROW_COUNT", 10)
    monkeypatch.setattr(part_checks, "_SAMPLE_BYTES", 1000)
    files = {
        "measurement_2023-01-01.csv": build_part(range(100)),
        "measurement_2024-01-01.csv": build_part(range(100, 0, -1)),
    }
    [problem] = find_problems(files)
    assert "two copies or snapshots of measurement" in problem.message


DISTINCT_PARTS = {
    "row ids that restart": (build_part(range(9)), build_part(range(9, 18))),
    "a few duplicates": (build_part(range(9)), build_part(range(6, 18), first_row_id=6)),
    "one duplicate row": (build_part(range(9)), build_part([0])),
    "records of one day": (build_part(range(9)), build_part(range(9), first_row_id=9)),
    "no row ids": tuple(
        build_part(range(9), value=value).replace("measurement_id", "x") for value in (1, 2)
    ),
    "invalid part": (build_part(range(9)), build_part(["text"])),
}


@pytest.mark.parametrize("parts", DISTINCT_PARTS.values(), ids=DISTINCT_PARTS)
def test_parts_with_distinct_rows_are_not_reported(find_problems, parts):
    files = {f"measurement_{index}.csv": part for index, part in enumerate(parts)}
    assert find_problems(files) == []


def test_dated_increments_are_not_reported(find_problems):
    files = {
        "measurement_20230101.csv": build_part(range(9)),
        "measurement_20230102.csv": build_part(range(9, 18)),
    }
    assert find_problems(files) == []


def test_part_problems_are_errors_in_an_export_and_in_a_ready_split(tmp_path, workspace):
    files = dict.fromkeys(["person_1.csv", "person_3.csv"], "person_id\n1\n2\n3\n")
    export_path = write_files(tmp_path / "export", files)
    expected_ids = ["part-missing:person_3.csv:2:1", "parts-overlap:person_1.csv:person_3.csv"]
    assert list(get_errors(validate_export(export_path, tmp_path))) == expected_ids
    findings = find_file_errors({"training": OmopExport(export_path, workspace)}, ())
    assert [finding.id for finding in findings] == expected_ids
