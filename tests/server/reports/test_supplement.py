"""A report's cohort tables, Bayes factors, frozen models and exact copy, at a real site."""

import csv
import json
import stat

import numpy as np
import pytest

from housecall_core.errors import InputError
from housecall_stats.analysis.calibration import fit_calibration
from housecall_worker.egress.audit_log import read_audit_records
from housecall_worker.releases.options import ReleaseOptions
from housecall_worker.reports import figures
from tests.support.omop_factories import write_export
from tests.support.report_site import (
    IS_FEMALE,
    LABELS,
    PHASES,
    SiteHarness,
    score_final_phase,
    simulate_scores,
)
from tests.support.sample_factories import (
    AS_OF_DATE,
    build_sample_question,
    build_sample_records,
    list_samples,
)
from tests.support.server_fixtures import on_sqlite

pytestmark = on_sqlite
REMOVALS = {
    "by exclude 1": 300,
    "outside the ages": 3,
    "outcome window not ended by 2020-06-01": 90,
}


@pytest.fixture
def site(server, tmp_path, monkeypatch):
    # Rendering figures takes most of a report's time.
    monkeypatch.setattr(figures, "_render_svg", lambda _: "<svg/>")
    server.update_rules(phases=PHASES, analysis={"subgroups": ["sex"]}).raise_for_status()
    site = SiteHarness(server, tmp_path / "at-site")
    site.release_version("v2", range(1500), removals=REMOVALS)
    site.add_scored_team("A", 1)
    return site


def release_and_report(site, *arguments, **options):
    """Approve a report on the current version, and then return the report on a new version."""
    site.generate_report()
    site.send_report()
    site.release_version("v3", *arguments, **options)
    site.rerun_all()
    return site.generate_report()


def list_partitions(tables):
    return [row["partition"] for row in tables["partitions"]]


def test_every_count_is_rounded_and_is_the_same_in_every_table(site):
    tables = site.generate_report()
    first_row, *steps = tables["attrition"]
    assert [row["rules"] for row in steps] == [
        "exclusion 1",
        "outside the age limits; outcome window not ended by 2020-06-01",
    ]
    assert [row["removed_patients"] for row in steps] == pytest.approx([300, 93], abs=60)
    cohort_size = sum(row["patients"] for row in tables["partitions"])
    assert first_row["patients"] - sum(row["removed_patients"] for row in steps) == cohort_size
    assert {row["patients"] % 20 for row in (*tables["attrition"], *tables["partitions"])} == {0}
    rows = {(row["partition"], row["group"]): row for row in tables["characteristics"]}
    assert rows["training", "Female"]["samples"] == pytest.approx(
        IS_FEMALE[3000:4500].sum(), abs=60
    )
    for group in tables["groups"]:
        row = rows["evaluation", group["group"]]
        assert (row["cases"], row["samples"]) == (
            group["cases"],
            group["cases"] + group["non_cases"],
        )
    site.send_report()
    assert site.generate_report() == tables


def test_an_attrition_step_that_has_hardly_changed_is_merged(site):
    removals = {
        "by exclude 1": 302,
        "outside the ages": 3,
        "outcome window not ended by 2020-07-01": 9,
    }
    tables = release_and_report(site, range(2000), removals=removals)
    assert [row["rules"].count(";") for row in tables["attrition"][1:]] == [2]


def test_a_training_partition_that_has_hardly_changed_is_withheld_with_the_attrition(site):
    tables = release_and_report(
        site, range(2000), training_rows=range(3000, 4503), removals={"by exclude 1": 900}
    )
    assert list_partitions(tables) == ["evaluation"] and "attrition" not in tables
    assert {row["partition"] for row in tables["characteristics"]} == {"evaluation"}


@pytest.mark.parametrize(("new_count", "is_shown"), [(3, False), (600, True)])
def test_training_on_both_earlier_partitions_does_not_reveal_a_few_new_patients(
    site, new_count, is_shown
):
    training_rows = [*range(1500), *range(3000, 4500 + new_count)]
    tables = release_and_report(site, range(2000, 3000), training_rows=training_rows)
    assert ("training" in list_partitions(tables)) == is_shown


@pytest.mark.parametrize(("new_count", "is_shown"), [(3, False), (900, True)])
def test_moving_patients_does_not_reveal_a_small_change_in_the_total(site, new_count, is_shown):
    training_rows = [*range(500), *range(3000, 4500 + new_count)]
    tables = release_and_report(site, range(500, 1500), training_rows=training_rows)
    assert ("training" in list_partitions(tables)) == is_shown


def test_bayes_factors_have_two_digits_only_after_the_last_phase(server, site):
    site.add_scored_team("B", 0.9)
    assert [row["bayes_factor_value"] for row in site.generate_report()["ranking"]] == [None] * 2
    score_final_phase(server, site)
    assert site.generate_report()["ranking"][0]["bayes_factor_value"] is None
    server.organizer.request_json("POST", "/api/challenges/c/unseal")
    exact_factors = [entry["bayes_factor"] for entry in site.run_command("score")["entries"]]
    assert [row["bayes_factor_value"] for row in site.generate_report()["ranking"]] == [
        float(f"{factor:.2g}") for factor in exact_factors
    ]
    assert any(factor != float(f"{factor:.2g}") for factor in exact_factors)


def test_a_frozen_model_is_calibrated_on_each_version_that_differs_enough(server, site):
    rows_by_version = {"v3": range(1503), "v4": range(1500, 3000)}
    for name, rows in rows_by_version.items():
        site.release_version(name, rows, rerun="frozen")
        site.rerun_all(signal=1)
    rows = site.generate_report()["frozen"]
    assert [(row["trained_on"], row["version"]) for row in rows] == [
        ("v2", name) for name in ("v2", "v3", "v4")
    ]
    for row, selection in zip(rows, (slice(1500), None, slice(1500, 3000)), strict=True):
        assert row["auroc"] == server.list_leaderboard_entries(version=row["version"])[0]["auroc"]
        expected_values = [None, None]
        if selection:
            scores = simulate_scores(row["submission"], 1)
            calibration = fit_calibration(LABELS[selection], scores[selection])
            expected_values = [round(estimate.value, 2) for estimate in vars(calibration).values()]
        assert [row["slope"], row["intercept"]] == expected_values
    # The approved report shows calibration on v2, from which v3 differs by three patients.
    site.send_report()
    assert "calibration" not in site.generate_report("--version", "v3")
    [path] = site.store.root.glob("results/c/v2/*/predictions.npy")
    np.save(path, np.load(path)[::-1])
    with pytest.raises(InputError, match="leaderboard of v2"):
        site.generate_report()
    site.store.list_versions("c")[0].gold_standard_path.unlink()
    assert site.generate_report()["frozen"][0]["slope"] is None


def test_an_exact_copy_has_true_counts_is_marked_and_cannot_be_sent(site, monkeypatch):
    monkeypatch.undo()
    tables = site.generate_report("--exact")
    assert [row["removed_patients"] for row in tables["attrition"][1:]] == [*REMOVALS.values()]
    assert [row["cases"] for row in tables["partitions"]] == [
        LABELS[3000:4500].sum(),
        LABELS[:1500].sum(),
    ]
    paths = list(site.report_directory.rglob("*.*"))
    assert {path.suffix for path in paths} == {".html", ".csv", ".svg"}
    assert all("EXACT COPY" in path.read_text() for path in paths)
    with (site.report_directory / "tables" / "ranking.csv").open(encoding="utf-8-sig") as file:
        assert len(next(csv.DictReader(file))["auroc"]) > 8
    assert stat.S_IMODE(site.report_directory.stat().st_mode) == 0o700
    assert "wrote an exact report" in [record.action for record in read_audit_records(site.store)]
    with pytest.raises(InputError, match="is an exact copy"):
        site.send_report()
    page_path = site.report_directory / "report.html"
    page_path.write_text(page_path.read_text().replace("housecall-copy", ""))
    with pytest.raises(InputError, match="was not generated from this site's store"):
        site.send_report()


def test_score_reads_the_stored_predictions_of_a_leaderboard(server, site):
    site.add_scored_team("B", 2)
    entries = site.run_command("score", "--threshold", 0.3)["entries"]
    for entry, expected in zip(entries, server.list_leaderboard_entries(), strict=True):
        assert (entry["name"], round(entry["auroc"], 3)) == (expected["name"], expected["auroc"])
        scores = simulate_scores(entry["submission"], {"A": 1, "B": 2}[entry["name"]])[:1500]
        assert entry["calibration"]["slope"] == fit_calibration(LABELS[:1500], scores).slope.value
        gains = np.where(LABELS[:1500], 1, -0.3 / 0.7) * (scores >= 0.3)
        assert entry["clinical"]["net_benefit"] == pytest.approx(gains.mean())
    json.dumps(entries, allow_nan=False)
    with pytest.raises(InputError, match="--seed requires --gold"):
        site.run_command("score", "--seed", 1)


def test_a_report_on_batches_counts_patients_and_samples(server, tmp_path):
    site = SiteHarness(server, tmp_path / "at-site")
    export_directory = write_export(tmp_path / "export", build_sample_records(120), is_minimal=True)
    question = build_sample_question()
    version = site.release_export(
        export_directory, ReleaseOptions(question=question, as_of=AS_OF_DATE)
    )
    site.add_scored_team("A", 1)
    report = site.run_command("report", "--exact", "--out", tmp_path / "exact")
    assert "Each index date of a patient is one sample" in " ".join(report["question"]["Cohort"])
    sizes = version.metadata.training, version.metadata.evaluation
    assert [(row["patients"], row["samples"]) for row in report["tables"]["partitions"]] == [
        (size.people, size.sample_count) for size in sizes
    ]
    first_row = report["tables"]["attrition"][0]
    assert (first_row["patients"], first_row["samples"]) == (120, len(list_samples(120)))
    tables = site.generate_report()
    assert {row[key] % 20 for row in tables["partitions"] for key in ("patients", "samples")} == {0}
    assert "resamples of patients" in (site.report_directory / "report.html").read_text()
