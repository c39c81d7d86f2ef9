"""`housecall report` and `housecall ensemble`, on local files."""

import base64
import csv
import json
import re
from contextlib import chdir
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score
from typer.testing import CliRunner

from housecall_cli.main import build_app
from housecall_core.analysis_spec import AnalysisSpec
from housecall_core.errors import InputError
from housecall_data.readers.person_files import read_weights
from housecall_data.splitting.service import split_export
from housecall_stats.analysis.grouping import Grouping
from housecall_stats.analysis.results import analyze_study
from housecall_worker.egress.report_tables import build_published_report
from housecall_worker.reports import subgroup_loading
from tests.support.omop_factories import write_export
from tests.support.paths import ROOT
from tests.support.sample_factories import (
    AS_OF_DATE,
    build_sample_question,
    build_sample_records,
    list_samples,
)
from tests.support.simulated_cohorts import simulate_study

RNG = np.random.default_rng(0)
PERSON_IDS = np.arange(3000) + 7_000_001
LABELS = RNG.random(3000) < 0.2
CLINICS = RNG.choice(["North", "South", "West", "Canary Street"], 3000, p=[0.5, 0.3, 0.19, 0.01])
UNSAFE_NAMES = ["=1+1", "<img src=x> & co", "$x^$ _y"]
SIGNAL = LABELS * np.where(CLINICS == "North", 0.3, 2)
SCORES_BY_MODEL = {
    name: 1 / (1 + np.exp(1 - RNG.normal(size=3000) - SIGNAL)) for name in UNSAFE_NAMES
}
# This model flags a single patient.
SCORES_BY_MODEL["one"] = (np.arange(3000) == 0) * 0.9


def run_on_local_files(input_directory, command, *arguments):
    with chdir(input_directory):
        command_line = [command, "--gold", "gold.csv", "--json", *arguments]
        result = CliRunner().invoke(build_app(command), command_line, catch_exceptions=False)
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    input_directory = tmp_path_factory.mktemp("plain")
    columns_by_file = {name: {"score": scores} for name, scores in SCORES_BY_MODEL.items()}
    columns_by_file["gold.csv"] = {"status": LABELS.astype(int)}
    columns_by_file["groups.csv"] = {
        '<Clinic>"': CLINICS,
        "coin": RNG.choice(["heads", "tails"], 3000),
    }
    columns_by_file["weights.csv"] = {"weight": np.where(LABELS, 1, 10)}
    for name, columns in columns_by_file.items():
        pl.DataFrame({"person_id": PERSON_IDS} | columns).write_csv(input_directory / name)
    return input_directory


@pytest.fixture(scope="module")
def tables(input_directory):
    return run_on_local_files(
        input_directory, "report", "--groups", "groups.csv", *SCORES_BY_MODEL
    )["tables"]


def test_ranking_matches_the_score_command(input_directory, tables):
    score_rows = run_on_local_files(input_directory, "score", *SCORES_BY_MODEL)["entries"]
    expected_ranking = [
        (row["name"], row["tie_group"], round(row["auroc"], 3)) for row in score_rows
    ]
    assert [
        (row["name"], row["tie_group"], row["auroc"]) for row in tables["ranking"]
    ] == expected_ranking


def test_subgroups_are_scored_and_only_the_simulated_gap_is_flagged(tables):
    rows = {row["group"]: row for row in tables["subgroups"] if row["name"] == UNSAFE_NAMES[0]}
    assert {name for name, row in rows.items() if row["attribute_flagged"]} == {"North", "South"}
    is_north = CLINICS == "North"
    assert rows["North"]["auroc"] == round(
        roc_auc_score(LABELS[is_north], SCORES_BY_MODEL[UNSAFE_NAMES[0]][is_north]), 2
    )
    expected_pair = {
        "name": UNSAFE_NAMES[0],
        "higher": "South",
        "lower": "North",
        "bayes_factor": "19 or more",
    }
    assert sum(expected_pair.items() <= row.items() for row in tables["subgroup-pairs"]) == 2


def test_no_file_names_a_patient_or_a_suppressed_group(input_directory, tables):
    for path in (input_directory / "report").rglob("*.*"):
        text = re.sub('base64,[^"]*|sha256:\\w+', "", path.read_text())
        assert not re.search(r"Canary|West|\b700\d{4}\b", text), path


def test_no_number_is_more_precise_than_the_leaderboard(tables):
    for rows in tables.values():
        for key, value in (item for row in rows for item in row.items()):
            if isinstance(value, float):
                assert value == round(value, 2 if key.endswith(("_low", "_high")) else 3), key
            elif key in ("cases", "non_cases") and value:
                assert value % 20 == 0


def test_submission_that_flags_one_patient_reveals_nothing_about_them(tables):
    [clinical_row] = [row for row in tables["clinical"] if row["name"] == "one"]
    assert clinical_row["ppv"] is clinical_row["sensitivity"] is None
    assert len([row for row in tables["curves"] if row["name"] == "one"]) == 1


def test_names_are_escaped_in_html_svg_and_csv(input_directory, tables):
    report_directory = input_directory / "report"
    html = (report_directory / "report.html").read_text()
    assert "<img src=x>" not in html and "&lt;img src=x&gt; &amp; co" in html
    assert "<clinic>" not in html.lower()
    svg_text = "".join(
        ElementTree.parse(report_directory / "figures" / "curves.svg").getroot().itertext()
    )
    assert all(name in svg_text for name in UNSAFE_NAMES)
    with (report_directory / "tables" / "ranking.csv").open(encoding="utf-8-sig") as file:
        assert {row["name"] for row in csv.DictReader(file)} == {"'=1+1", *UNSAFE_NAMES[1:], "one"}


def test_page_embeds_every_file_and_fetches_nothing(input_directory, tables):
    html = (input_directory / "report" / "report.html").read_text()
    assert set(re.findall(r'(?:src|href)="(data:|#|[^"]*)', html)) == {"data:", "#"}
    embedded_files = re.findall(r'base64,([^"]*)" download="([^"]*)"', html)
    contents_by_name = {
        path.name: path.read_bytes() for path in (input_directory / "report").glob("*/*")
    }
    assert {name: base64.b64decode(content) for content, name in embedded_files} == contents_by_name
    assert len(contents_by_name) == 17


def test_weights_apply_to_the_report_and_the_score_command(input_directory):
    options = ["--weights", "weights.csv", "--threshold", "0.4", UNSAFE_NAMES[0]]
    is_flagged = SCORES_BY_MODEL[UNSAFE_NAMES[0]] >= 0.4
    true_positive_count, false_positive_count = (
        (is_flagged & LABELS).sum(),
        (is_flagged & ~LABELS).sum(),
    )
    ppv = true_positive_count / (true_positive_count + 10 * false_positive_count)
    assert run_on_local_files(input_directory, "score", *options)["entries"][0]["clinical"][
        "ppv"
    ] == pytest.approx(ppv)
    [row] = run_on_local_files(input_directory, "report", "--out", "weighted", *options)["tables"][
        "clinical"
    ]
    assert row["ppv"] == round(ppv, 3)


def test_calibration_omits_the_bin_of_a_heavily_weighted_patient(input_directory):
    def run_with_first_weight(weight):
        weights = np.where(PERSON_IDS[0] == PERSON_IDS, weight, 1)
        pl.DataFrame({"person_id": PERSON_IDS, "weight": weights}).write_csv(
            input_directory / "heavy.csv"
        )
        return run_on_local_files(
            input_directory, "report", "--out", "heavy", "--weights", "heavy.csv", UNSAFE_NAMES[0]
        )

    bins = run_with_first_weight(290)["tables"]["curves"]
    assert [row["mean_score"] for row in bins if row["observed"] is None] == [None]
    with pytest.raises(InputError, match="person 7000001 is 25% of the whole"):
        run_with_first_weight(1000)


def test_page_explains_why_a_submission_has_no_curve(input_directory, tables):
    assert (
        "no curve for <bdi>one</bdi>." in (input_directory / "report" / "report.html").read_text()
    )


def test_ensemble_command_matches_the_report(input_directory, tables):
    assert (
        run_on_local_files(input_directory, "ensemble", *SCORES_BY_MODEL)["by_size"]
        == tables["ensemble"]
    )
    assert (
        len(
            run_on_local_files(input_directory, "ensemble", "--top", "2", *SCORES_BY_MODEL)[
                "by_size"
            ]
        )
        == 4
    )


def test_output_directory_with_other_files_is_rejected(input_directory):
    with pytest.raises(InputError, match="is not a report"):
        run_on_local_files(input_directory, "report", "--out", ".", "one")


@pytest.mark.parametrize(
    ("rows", "expected_message"),
    [("1,2\n2,0", "row 3, column weight"), ("1,2\n2,", "row 3"), ("1,2", "needs a weight")],
)
def test_invalid_weight_is_rejected_with_its_row_number(tmp_path, rows, expected_message):
    (tmp_path / "w.csv").write_text(f"person_id,weight\n{rows}\n")
    with pytest.raises(InputError, match=expected_message):
        read_weights(tmp_path / "w.csv", np.array([1, 2]))


def test_spellings_of_one_value_are_one_group(tmp_path):
    values = ["Süd Ost", "SÜD OST", "Su\u0308d\xa0Ost.", "", "Süd Ost", "Nord"]
    rows = "".join(f"{person_id};{value}\r\n" for person_id, value in enumerate(values))
    (tmp_path / "g.csv").write_text(f"Person ID;Home Clinic\r\n{rows}", encoding="utf-8-sig")
    [grouping] = subgroup_loading.load_groupings_from_file(tmp_path / "g.csv", np.arange(6))
    indices_by_group = {name: rows.tolist() for name, rows in grouping.groups.items()}
    assert grouping.attribute == "home clinic"
    assert indices_by_group == {"Nord": [5], "Süd Ost": [0, 1, 2, 4], "Not recorded": [3]}


def test_omop_tables_give_each_attribute_as_of_the_last_record(tmp_path):
    (tmp_path / "person.csv").write_text(
        "person_id,gender_concept_id,year_of_birth,race_concept_id,ethnicity_concept_id\n"
        "3,0,1950,38003574,0\n1,8532,2002,8515,38003563\n2,8507,2003,8552,38003564\n"
    )
    (tmp_path / "visit_occurrence.csv").write_text(
        "person_id,visit_concept_id,visit_start_date\n1,9202,2019-01-01\n2,9202,2020-03-31\n"
    )
    (tmp_path / "measurement.csv").write_text(
        "person_id,measurement_concept_id,measurement_date\n1,706163,2020-04-01\n"
    )
    groupings = subgroup_loading.load_groupings_from_tables(
        tmp_path, np.array([1, 2, 3]), AnalysisSpec(), scratch_directory=tmp_path
    )
    names_by_patient_index = {
        grouping.attribute: {int(indices[0]): name for name, indices in grouping.groups.items()}
        for grouping in groupings
    }
    assert names_by_patient_index == {
        "age": {0: "18 to 24", 1: "Under 18", 2: "Not recorded"},
        "sex": {0: "Female", 1: "Male", 2: "Not recorded"},
        "race": {0: "Asian", 1: "Not recorded", 2: "Other"},
        "ethnicity": {0: "Hispanic or Latino", 1: "Not Hispanic or Latino", 2: "Not recorded"},
        "index date": {0: "2020 Q2", 1: "2020 Q1", 2: "Not recorded"},
    }
    with pytest.raises(InputError, match="lacks 1 of the 2"):
        subgroup_loading.load_groupings_from_tables(
            tmp_path, np.array([1, 9]), AnalysisSpec(), scratch_directory=tmp_path
        )


def test_the_index_date_is_the_end_of_observation_when_its_records_are_hidden(tmp_path):
    (tmp_path / "person.csv").write_text(
        "person_id,gender_concept_id,year_of_birth\n1,0,2002\n2,0,2002\n"
    )
    (tmp_path / "visit_occurrence.csv").write_text(
        "person_id,visit_concept_id,visit_start_date\n1,9202,2017-01-01\n2,9202,2020-03-31\n"
    )
    (tmp_path / "observation_period.csv").write_text(
        "person_id,observation_period_start_date,observation_period_end_date\n"
        "1,2016-01-01,2020-05-01\n2,2016-01-01,2099-12-31\n"
    )
    age_grouping, *_, date_grouping = subgroup_loading.load_groupings_from_tables(
        tmp_path, np.array([1, 2]), AnalysisSpec(), scratch_directory=tmp_path
    )
    assert list(age_grouping.groups) == ["18 to 24"]
    assert {name: list(rows) for name, rows in date_grouping.groups.items()} == {
        "2020 Q1": [1],
        "2020 Q2": [0],
    }


def test_duplicate_attribute_names_are_rejected(tmp_path):
    (tmp_path / "g.csv").write_text("person_id,Home clinic,home_clinic\n0,a,b\n")
    with pytest.raises(InputError, match="two columns are named home_clinic"):
        subgroup_loading.load_groupings_from_file(tmp_path / "g.csv", np.arange(1))


def test_groups_are_in_natural_sort_order(tmp_path):
    (tmp_path / "g.csv").write_text("person_id,band\n0,10 to 14\n1,\n2,5 to 9\n")
    [grouping] = subgroup_loading.load_groupings_from_file(tmp_path / "g.csv", np.arange(3))
    assert list(grouping.groups) == ["5 to 9", "10 to 14", "Not recorded"]


def test_a_report_is_the_same_whether_a_suppressed_group_has_one_patient_or_none():
    study = simulate_study([1], seed=0)

    def build_group_rows(first_patient_group):
        indices = np.arange(1200)
        groups = {"a": indices[indices % 3 > 0], "b": indices[30::3], "c": indices[3:30:3]}
        groups[first_patient_group] = np.r_[0, groups.get(first_patient_group, indices[:0])]
        grouping = Grouping("race", groups, declared_group_names=("a", "b", "c", "d"))
        return build_published_report(analyze_study(study, [grouping])).tables["groups"]

    assert build_group_rows("c") == build_group_rows("d")
    assert [row["group"] for row in build_group_rows("c") if row["suppressed"]] == ["b", "c", "d"]


def test_report_on_a_suppressed_cohort_has_only_the_ranking(tmp_path):
    (tmp_path / "gold.csv").write_text("person_id,status\n1,1\n2,0\n3,0\n")
    (tmp_path / "a").write_text("person_id,score\n1,0.5\n2,0.5\n3,0.5\n")
    result = run_on_local_files(tmp_path, "report", "a", "a")
    assert (list(result["tables"]), result["size"], result["ensemble"]) == (["ranking"], None, None)


def test_every_setting_has_a_row_in_the_docs():
    text = (ROOT / "docs" / "reference/reports.md").read_text()
    assert [key for key in AnalysisSpec.model_fields if f"| `{key}` |" not in text] == []


def test_report_on_a_split_with_batches_describes_both_partitions(tmp_path):
    export_directory = write_export(tmp_path / "export", build_sample_records(), is_minimal=True)
    summary = split_export(
        export_directory, build_sample_question(), tmp_path / "split", as_of=AS_OF_DATE
    )
    directory = tmp_path / "split" / "evaluation"
    gold_standard = pl.read_csv(directory / "goldstandard.csv")
    gold_standard.write_csv(directory / "gold.csv")
    gold_standard.select("person_id", score=0.5).write_csv(tmp_path / "scores.csv")
    arguments = ["--exact", "--out", str(tmp_path / "out"), str(tmp_path / "scores.csv")]
    tables = run_on_local_files(directory, "report", *arguments)["tables"]
    assert [(row["patients"], row["samples"]) for row in tables["partitions"]] == [
        (size.people, size.sample_count) for size in (summary.training, summary.evaluation)
    ]
    date_rows = [row for row in tables["characteristics"] if row["attribute"] == "index date"]
    assert sum(row["samples"] or 0 for row in date_rows) == len(list_samples(120))
    assert all(re.fullmatch(r"\d{4} Q\d", row["group"]) for row in date_rows)
