"""A pushed image on real data in batches: `predict`, `model export` and the image's retention."""

import hashlib
import json
import shutil
import stat
import subprocess
import tarfile

import polars as pl
import pytest

from housecall_core.contract import Contract, ResourceLimits, Stage, list_stage_mounts
from housecall_worker.egress.run_descriptions import backfill_run_settings
from housecall_worker.host.disk_budget import DiskBudget
from housecall_worker.runners.base import StageSpec
from housecall_worker.runners.docker.image_loading import get_image_tag
from housecall_worker.runners.docker.sandbox import build_container_options
from housecall_worker.store import run_results
from tests.support.model_site import (
    INFER_SCRIPT,
    assert_includes_scores,
    build_bash_image,
    open_model_site,
)
from tests.support.omop_factories import write_export
from tests.support.sample_factories import (
    AS_OF_DATE,
    build_sample_question,
    build_sample_records,
    list_samples,
)
from tests.support.server_harness import TeamClient

# The model fails if it has a network interface other than loopback, or can write to its input.
_SANDBOX_ASSERTIONS = """
[[ $(echo /sys/class/net/*) != *eth* && $UID != 0 ]] || exit 1
( : > "$DATA_DIR/file" ) 2> /dev/null && exit 1
"""


@pytest.fixture(scope="module")
def model_site(engine, tmp_path_factory, migrated_server_directory):
    directory = tmp_path_factory.mktemp("export")
    with open_model_site(directory, migrated_server_directory, runner="docker") as site:
        options = {"question": build_sample_question(), "as_of": AS_OF_DATE}
        synthetic_export = write_export(directory / "synthetic", build_sample_records(110))
        site.release_export(synthetic_export, for_dry_runs=True, **options)
        site.export = write_export(directory / "export", build_sample_records(130))
        site.version = site.release_export(site.export, synthetic=False, **options)
        team = TeamClient(site.server, "Ward <b>7</b>")
        site.image = team.push_image(build_bash_image(_SANDBOX_ASSERTIONS + INFER_SCRIPT))
        team.create_submission(description="![x](https://example.org/x.png)")
        site.run_worker()
        yield site
        site.runner.image_store.remove_image(site.image.digest)


@pytest.fixture(scope="module")
def exported_directory(model_site):
    archive_path = model_site.directory / "model.tar"
    model_site.run_command("model", "export", 1, "--out", archive_path, input_text="y\n")
    with tarfile.open(archive_path) as archive:
        assert all(member.mode & 0o077 == 0 for member in archive)
        archive.extractall(model_site.directory / "with space, and comma", filter="tar")
    assert stat.S_IMODE(archive_path.stat().st_mode) == 0o600
    record = model_site.list_audit_details("exported a model")[-1]
    assert record["sha256"] == hashlib.sha256(archive_path.read_bytes()).hexdigest()
    return model_site.directory / "with space, and comma" / "submission-1"


def run_script(exported_directory, *arguments):
    command = [exported_directory / "run.sh", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_a_declined_export_writes_nothing(model_site, tmp_path):
    record_count = len(model_site.list_audit_details("exported a model"))
    arguments = ("model", "export", 1, "--out", tmp_path / "model.tar")
    result = model_site.run_command(*arguments, input_text="n\n")
    assert (result.exit_code, "is patient data" in result.stderr) == (1, True)
    assert list(tmp_path.iterdir()) == []
    assert len(model_site.list_audit_details("exported a model")) == record_count


def test_the_run_script_gives_the_scores_of_the_run(
    model_site, exported_directory, engine, tmp_path
):
    engine.api.remove_image(get_image_tag(model_site.image.digest))
    volume_count = len(engine.volumes.list())
    input_directory = shutil.copytree(model_site.version.directory / "evaluation", tmp_path / "in")
    shutil.copy(model_site.version.gold_standard_path, input_directory / "batch-1")
    result = run_script(exported_directory, input_directory, tmp_path / "scores.csv")
    assert result.returncode == 0, result.stderr
    run_scores = model_site.read_run_scores(1, model_site.version)
    expected_rows = run_scores.select("table_id", "score").rows()
    assert sorted(pl.read_csv(tmp_path / "scores.csv").rows()) == sorted(expected_rows)
    assert stat.S_IMODE((tmp_path / "scores.csv").stat().st_mode) == 0o600
    assert engine.containers.list(all=True, filters={"label": "housecall.owner"}) == []
    assert len(engine.volumes.list()) == volume_count


def test_an_export_needs_no_engine_at_the_site(model_site, tmp_path, monkeypatch):
    monkeypatch.setattr("housecall_worker.deployment.image_export.DockerRunner", type(None))
    model_site.runner.image_store.remove_image(model_site.image.digest)
    model_site.run_command("model", "export", 1, "--yes", "--out", tmp_path / "model.tar")
    shutil.unpack_archive(tmp_path / "model.tar", tmp_path, filter="tar")
    batch_directory = model_site.version.batch_directories[0]
    result = run_script(tmp_path / "submission-1", batch_directory, tmp_path / "scores.csv")
    assert result.returncode == 0, result.stderr
    run_scores = model_site.read_run_scores(1, model_site.version)
    scores = pl.read_csv(tmp_path / "scores.csv")
    assert len(scores) == len(pl.read_csv(batch_directory / "person.csv"))
    assert set(scores.rows()) <= set(run_scores.select("table_id", "score").rows())


def test_predict_fetches_a_missing_image_and_gives_the_scores_of_the_run(model_site, tmp_path):
    model_site.runner.image_store.remove_image(model_site.image.digest)
    shutil.rmtree(model_site.store.layer_cache_directory)
    ledger = model_site.store.get_pseudonym_ledger_path("c").read_bytes()
    rows, _ = model_site.predict(1, model_site.export, tmp_path / "scores.csv")
    assert_includes_scores(rows, model_site.read_run_scores(1, model_site.version))
    assert len(rows) == len(list_samples(130))
    assert model_site.store.get_pseudonym_ledger_path("c").read_bytes() == ledger


def test_the_run_script_creates_the_container_of_the_sandbox(
    model_site, exported_directory, engine, tmp_path, monkeypatch
):
    """A wrapper of the `docker` command inspects the container instead of starting it."""
    wrapper_path = tmp_path / "docker"
    wrapper_path.write_text(
        f'#!/bin/sh\nif [ "$1" = start ]; then {shutil.which("docker")} inspect "$3" > '
        f'{tmp_path}/container.json; exit 1; fi\nexec {shutil.which("docker")} "$@"\n'
    )
    wrapper_path.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    batch_directory = model_site.version.batch_directories[0]
    result = run_script(exported_directory, batch_directory, tmp_path / "scores.csv")
    assert "The model failed" in result.stderr
    assert not (tmp_path / "scores.csv").exists()
    assert engine.containers.list(all=True, filters={"label": "housecall.owner"}) == []
    [container] = json.loads((tmp_path / "container.json").read_text())
    limits = ResourceLimits(cpus=min(ResourceLimits().cpus, model_site.runner.host.cpu_count))
    mounts = dict.fromkeys(list_stage_mounts(Contract.COVID, Stage.INFER), tmp_path)
    spec = StageSpec(Stage.INFER, None, tmp_path, mounts, limits, None, None, None)
    options = build_container_options(engine.api, spec, image="", owner="", as_image_user=False)
    expected_config, actual_config = options["host_config"], container["HostConfig"]
    assert actual_config["NetworkMode"] == "none"
    assert {(mount["Target"], mount["ReadOnly"]) for mount in expected_config.pop("Mounts")} == {
        (mount["Destination"], not mount["RW"]) for mount in container["Mounts"]
    }
    del expected_config["MaskedPaths"]
    assert {key: actual_config[key] for key in expected_config} == expected_config
    assert container["Config"]["User"] == options["user"]
    expected_variables = {f"{name}={value}" for name, value in options["environment"].items()}
    assert expected_variables <= set(container["Config"]["Env"])


def test_the_run_script_refuses_bad_arguments(model_site, exported_directory, tmp_path):
    assert "Usage" in run_script(exported_directory).stderr
    assert (
        "has neither person.csv" in run_script(exported_directory, tmp_path, tmp_path / "o").stderr
    )
    assert "already a file" in run_script(exported_directory, tmp_path, tmp_path).stderr


def test_the_card_has_the_score_the_cutting_rules_and_inert_team_text(
    model_site, exported_directory
):
    card = (exported_directory / "MODEL_CARD.md").read_text()
    [entry] = model_site.server.list_leaderboard_entries()
    assert f"| AUROC | {entry['auroc']:.3f} (" in card
    assert model_site.image.digest in card
    assert "no directory may hold two samples of one patient" in card
    assert r"Team: Ward \<b\>7\</b\>" in card
    assert r"!\[x\](" in card


def test_an_image_is_kept_exactly_while_a_stored_model_needs_it(model_site, engine, tmp_path):
    def evict_and_find_image():
        budget.evict_images()
        return bool(engine.api.images(get_image_tag(model_site.image.digest)))

    settings = model_site.settings.model_copy(update={"disk_budget_mb": 1})
    budget = DiskBudget(settings, model_site.store, model_site.runner)
    assert evict_and_find_image()
    assert budget.get_shortage_reason() is None
    # Housecall 0.3.0 stored no settings.
    [run] = run_results.list_scored_runs(model_site.store, 1)
    (run.directory / "settings.json").unlink()
    assert evict_and_find_image()
    backfill_run_settings(model_site.store, model_site.server_client)
    assert run_results.find_required_image_digests(model_site.store) == {model_site.image.digest}
    shutil.move(run.directory, tmp_path / "results")
    assert not evict_and_find_image()
    shutil.move(tmp_path / "results", run.directory)
