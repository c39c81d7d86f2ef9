"""`data check`, `data split` and `data release` share one validation."""

import json
import re
from datetime import date

import pytest
from typer.testing import CliRunner

from housecall_cli.main import build_app
from housecall_data.questions.loading import load_question
from housecall_data.splitting.service import split_export
from housecall_data.validation import service
from housecall_data.validation.findings import FindingsError, list_errors
from housecall_data.validation.service import validate_export
from tests.support.omop_factories import (
    BLEED_CONCEPT_ID,
    COLD_CONCEPT_ID,
    CONDITION_TABLE,
    DRUG_TABLE,
    build_question,
    build_question_toml,
    build_record,
    read_csv_rows,
    read_labels,
    write_export,
)
from tests.support.release_harness import ReleaseHarness
from tests.support.validation_harness import build_period, build_sound_records, get_errors

UNREAD_FILE_NAME = "condition_occurrence (2).csv"
MISTYPED_OUTCOME_TOML = (
    f'table = "{CONDITION_TABLE}", concepts = [{BLEED_CONCEPT_ID}, 2000], days = [1, 90]'
)


def run_command(*arguments, expected_exit_code=0):
    result = CliRunner().invoke(
        build_app("data"), ["data", *map(str, arguments)], catch_exceptions=False
    )
    assert result.exit_code == expected_exit_code, result.output
    return result.stdout


def write_export_with_unread_part(directory, extra_records=()):
    export = write_export(
        directory / "export", [*build_sound_records(), *extra_records], is_minimal=True
    )
    (export / UNREAD_FILE_NAME).write_text(
        f"person_id,condition_concept_id,condition_start_date\n1,{BLEED_CONCEPT_ID},2020-06-09\n"
    )
    return export


def test_all_commands_report_the_same_errors_together(tmp_path, monkeypatch):
    monkeypatch.setattr(service, "_MAX_INSPECTED_BYTES", 0)
    periods = [build_period(person_id, person_id) for person_id in range(1, 121)]
    export = write_export_with_unread_part(
        tmp_path, [*periods, build_record("measurement", 1, "x", 0)]
    )
    question = build_question(outcome=MISTYPED_OUTCOME_TOML)
    report = validate_export(export, tmp_path, question=question)
    assert list(get_errors(report)) == [
        f"unread-file:{UNREAD_FILE_NAME}",
        "unreadable:measurement",
        f"concept-unmatched:outcome:{CONDITION_TABLE}:2000",
        "incomplete-follow-up",
    ]
    with pytest.raises(FindingsError) as split_error:
        split_export(export, question, tmp_path / "out")
    with pytest.raises(FindingsError) as release_error:
        ReleaseHarness(tmp_path).release_source(export, question=question)
    assert split_error.value.findings == release_error.value.findings == report.issues
    assert all(error.message in str(split_error.value) for error in list_errors(report.issues))


@pytest.mark.parametrize(
    ("record", "expected_id"),
    [
        (build_record(DRUG_TABLE, 1, 7, 200, drug_exposure_id="x"), f"unreadable:{DRUG_TABLE}"),
        (build_record(DRUG_TABLE, 1, 7, 200, provider_id=2**64), f"unreadable:{DRUG_TABLE}"),
        (build_record("death", 1, "x", 200), "unreadable:death"),
        (
            build_record("observation", 1, BLEED_CONCEPT_ID, 50),
            f"concept-in-other-table:outcome:{BLEED_CONCEPT_ID}:observation",
        ),
    ],
)
def test_split_of_large_tables_finds_errors_in_the_values_that_it_omits(
    tmp_path, monkeypatch, record, expected_id
):
    monkeypatch.setattr(service, "_MAX_INSPECTED_BYTES", 0)
    records = [*build_sound_records(), *[record] * 10]
    export = write_export(tmp_path / "export", records, is_minimal=True)
    report = validate_export(export, tmp_path, question=build_question())
    assert list(get_errors(report)) == [expected_id]
    with pytest.raises(FindingsError) as split_error:
        split_export(export, build_question(), tmp_path / "out")
    assert split_error.value.findings == report.issues


def test_invalid_omitted_table_and_few_misplaced_records_do_not_change_a_split(tmp_path):
    observations = [
        build_record("observation", 1, concept_id, day)
        for concept_id, day in ((BLEED_CONCEPT_ID, 0), (BLEED_CONCEPT_ID, 9), (7, 1), (7, 9))
    ]
    note = ("note", {"person_id": 1, "note_date": "yesterday"})
    records = [*build_sound_records(), *observations, note]
    export = write_export(tmp_path / "export", records, is_minimal=True)
    summary = split_export(export, build_question(), tmp_path / "out")
    assert [(finding.severity, finding.id) for finding in summary.findings] == [
        ("warning", "omitted-tables"),
        ("warning", "unreadable:note"),
        ("warning", f"concept-in-other-table:outcome:{BLEED_CONCEPT_ID}:observation"),
    ]
    rows = [row for path in tmp_path.glob("out/*/observation.csv") for row in read_csv_rows(path)]
    assert [row["observation_date"] for row in rows] == ["2020-06-01", "2020-06-02"]


def test_all_commands_report_the_same_warnings_and_attrition(tmp_path):
    blemishes = [
        build_record("measurement", 1, 7, 0, measurement_id=1, visit_occurrence_id=9),
        build_record("measurement", 1, 7, 0, measurement_id=1, measurement_datetime="2020-06-02"),
    ]
    export = write_export(
        tmp_path / "export", [*build_sound_records(), *blemishes], is_minimal=True
    )
    question = build_question(
        f'exclude = [{{ table = "{CONDITION_TABLE}", concepts = [{COLD_CONCEPT_ID + 2}] }}]\n'
        "split.evaluation_share = 0.5"
    )
    report = validate_export(export, tmp_path, question=question)
    assert [finding.id for finding in report.issues] == [
        "duplicate-keys:measurement:1",
        "orphan-visit-ids:measurement:1",
        "datetime-on-other-day:measurement:1",
    ]
    assert [(step.rule, step.people, step.cases) for step in report.attrition] == [
        ("with a record that matches [index]", 120, 40),
        ("index record before birth", 120, 40),
        ("not in the person table", 120, 40),
        ("by exclude 1", 96, 32),
        ("outcome window not ended by 2020-12-28", 96, 32),
    ]
    harness = ReleaseHarness(tmp_path)
    harness.release_source(export, question=question)
    for summary in (split_export(export, question, tmp_path / "out"), harness.summary):
        assert (summary.findings, summary.attrition) == (report.issues, report.attrition)
        assert summary.as_of == report.as_of


def test_printed_lines_accept_each_finding_and_no_other(tmp_path, monkeypatch):
    monkeypatch.setenv("HOUSECALL_HOME", str(tmp_path))
    export = write_export_with_unread_part(tmp_path)
    question_path = tmp_path / "q.toml"
    question_toml = build_question_toml("[split]\nseed = 1", outcome=MISTYPED_OUTCOME_TOML)
    question_path.write_text(question_toml)
    check_arguments = ("check", export, "--question", question_path)
    output = run_command(*check_arguments, expected_exit_code=1)
    first_lines, second_lines = re.findall(r" *\[\[accept_finding]]\n.*\n", output)

    question_path.write_text(question_toml + first_lines)
    assert "Errors to fix: 1." in run_command(*check_arguments, expected_exit_code=1)
    question_path.write_text(question_toml + first_lines + second_lines)
    assert re.search(r"not in the person table +0 +120 +40", run_command(*check_arguments))
    result = json.loads(
        run_command(
            "split", export, "--question", question_path, "--out", tmp_path / "out", "--json"
        )
    )
    assert result["left_out"] == {}
    assert result["attrition"][0] == {
        "rule": "with a record that matches [index]",
        "people": 120,
        "cases": 40,
        "samples": 120,
        "people_with_case": 40,
    }
    assert [problem["severity"] for problem in result["problems"]] == ["warning", "warning"]

    (export / "condition_occurrence (3).csv").write_bytes((export / UNREAD_FILE_NAME).read_bytes())
    assert "Errors to fix: 1." in run_command(*check_arguments, expected_exit_code=1)


def test_gibleed_question_needs_no_edit_and_no_as_of_date(shared_data, tmp_path):
    question = load_question(str(shared_data / "gibleed-question.toml"))
    summary = split_export(shared_data / "omop/gibleed", question, tmp_path / "out")
    assert summary.as_of == date(2019, 6, 7)
    assert (summary.attrition[-1].people, summary.attrition[-1].cases) == (2666, 476)
    for partition in ("training", "evaluation"):
        # The public split has an earlier as-of date, and so fewer people.
        public_labels = read_labels(shared_data / "gibleed-split" / partition / "goldstandard.csv")
        labels = read_labels(tmp_path / "out" / partition / "goldstandard.csv")
        assert public_labels.items() <= labels.items()
