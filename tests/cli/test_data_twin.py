"""`data twin` turns any released version into data that can be released for dry runs."""

import json

import polars as pl
import pytest
from typer.testing import CliRunner

from housecall_cli.main import build_app
from housecall_core.errors import InputError
from housecall_data.splitting.service import split_export
from housecall_synth.twin import generator
from housecall_synth.twin.profile_loader import read_profile
from tests.support.omop_factories import build_question, get_date, write_export
from tests.support.release_harness import ReleaseHarness, update_metadata
from tests.support.sample_factories import build_sample_question, build_sample_records, read_rows
from tests.support.synth_helpers import compute_profile

PATIENT_COUNT = 300


@pytest.fixture
def harness(tmp_path, monkeypatch):
    harness = ReleaseHarness(tmp_path)
    monkeypatch.setenv("HOUSECALL_SITE_STORE", str(harness.store.root))
    monkeypatch.setattr(generator, "render_comparison_report", lambda *_: "")
    monkeypatch.chdir(tmp_path)
    return harness


def run_data_command(*arguments):
    result = CliRunner().invoke(
        build_app("data"), ["data", *arguments, "--json"], catch_exceptions=False
    )
    return json.loads(result.stdout)


def release_for_dry_runs(directory):
    other_host = ReleaseHarness(directory.parent / "other-host")
    return other_host.release_source(directory, for_dry_runs=True)


def test_the_twin_of_a_version_has_cases_and_index_dates(harness, tmp_path):
    export = harness.write_export(PATIENT_COUNT)
    question = build_question("split.evaluation_share = 0.5")
    harness.release_source(export, question=question, synthetic=False)

    result = run_data_command("twin", "--out", "twin")

    split_export(export, question, tmp_path / "split")
    profile = read_profile(tmp_path / "twin-profile.json")
    assert profile == compute_profile(tmp_path / "split")
    assert (result["version"], result["people"]) == ("v1", profile.people)
    audit_text = "".join(path.read_text() for path in harness.store.root.glob("*.jsonl"))
    assert "twin-profile.json" in audit_text
    twin = release_for_dry_runs(tmp_path / "twin")
    assert twin.metadata.evaluation.cases == pytest.approx(PATIENT_COUNT / 6, abs=30)
    assert "evaluation/index_dates.csv" in twin.metadata.files


def test_the_twin_of_a_version_with_several_samples_has_batches(harness, tmp_path):
    export = write_export(tmp_path / "export", build_sample_records(PATIENT_COUNT), is_minimal=True)
    options = {"question": build_sample_question(), "as_of": get_date(200)}
    version = harness.release_source(export, synthetic=False, **options)

    run_data_command("twin", "v1", "--out", "twin", "--patients", "400")

    profile = read_profile(tmp_path / "twin-profile.json")
    patient_count = version.metadata.training.people + version.metadata.evaluation.people
    assert profile.people == pytest.approx(patient_count, abs=40)
    assert [bin_.low for bin_ in profile.samples_per_person] == [1, 2, 3]
    split_export(export, output_directory=tmp_path / "split", **options)
    assert compute_profile(tmp_path / "split") == profile
    for directory in (tmp_path / "split/training", version.batch_directories[0]):
        with pytest.raises(InputError, match="must count each patient once"):
            compute_profile(directory)

    twin = release_for_dry_runs(tmp_path / "twin")
    assert twin.metadata.training.people + twin.metadata.evaluation.people == 400
    batch_sizes = [len(read_rows(path / "person.csv")) for path in twin.batch_directories]
    assert len(batch_sizes) == 4
    assert 1 in batch_sizes
    training_samples = read_rows(twin.directory / "training/index_dates.csv")
    assert set(training_samples.group_by("patient_id").agg(pl.len())["len"]) == {1, 2, 3}


def test_a_version_in_format_1_has_a_profile_and_a_failed_twin_leaves_no_file(harness, tmp_path):
    with pytest.raises(InputError, match="no data version for hidden runs"):
        run_data_command("twin", "--out", "twin")
    version = harness.release_source(harness.write_split())
    update_metadata(version.directory, format=1, provenance=None)
    with pytest.raises(InputError, match="no data version v2"):
        run_data_command("twin", "v2", "--out", "twin")
    with pytest.raises(InputError, match="at least 20 patients"):
        run_data_command("twin", "--out", "twin", "--patients", "5")
    assert list(tmp_path.glob("twin*")) == []

    run_data_command("profile", "v1")

    assert read_profile(tmp_path / "profile.json").split.evaluation.cases > 0
