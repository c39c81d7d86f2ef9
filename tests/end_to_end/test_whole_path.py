"""From a model's directory to the leaderboard, on real Docker and Redis, with no hold time."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

from housecall_cli.sample_data import write_synthetic_split
from housecall_worker.store.data_version import DataVersion
from housecall_worker.store.site_store import SiteStore
from housecall_worker.store.source_ids import read_evaluation_labels
from tests.support.images import PREDICT_SCRIPT, build_fake_image, build_tar
from tests.support.paths import SHARED_DATA
from tests.support.stack import Stack, wait_until
from tests.support.synth_fixtures import (
    HOSPITAL_AS_OF,
    write_hospital_export,
    write_readmission_question,
)


@pytest.fixture(scope="module")
def hidden_split(tmp_path_factory):
    if SHARED_DATA.is_dir():
        return SHARED_DATA / "gibleed-split"
    directory = tmp_path_factory.mktemp("hidden")
    write_synthetic_split(directory, patient_count=2000, seed=2)
    return directory


@pytest.fixture(scope="module")
def stack(engine, redis_url, small_split, hidden_split, tmp_path_factory):
    volumes = engine.volumes.list()
    with Stack(tmp_path_factory.mktemp("stack"), redis_url).start_services() as stack:
        # The public split has no index_dates.csv, so its release needs the question.
        question = SHARED_DATA / "gibleed-question.toml" if SHARED_DATA.is_dir() else None
        stack.create_challenge(
            dry_run_split=small_split, hidden_split=hidden_split, question=question
        )
        stack.worker = stack.start_worker(hold_seconds=0, worker_name="one")
        yield stack
    assert list_container_ids(engine) == []
    assert engine.volumes.list() == volumes
    # The directory `bundled` holds the code of bundled models, and no data.
    assert {path.name for path in (stack.store_directory / "work").glob("*/*")} <= {"bundled"}


def list_container_ids(engine, kind=None):
    label = f"housecall.kind={kind}" if kind else "housecall.kind"
    return [
        container["Id"]
        for container in engine.api.containers(all=not kind, filters={"label": label})
    ]


def get_leaderboard_entry(team, name):
    return next(entry for entry in team.run_json("leaderboard")["entries"] if entry["name"] == name)


def test_the_starter_is_ranked_with_scikit_learns_scores(stack, hidden_split, tmp_path):
    team = stack.add_team("Starters")
    model_directory = tmp_path / "model"
    team("init", model_directory)
    first = team("submit", model_directory)
    assert "Trained on" in first.stderr

    # The same model, run directly and scored by scikit-learn.
    for stage, partition in (("train", "training"), ("infer", "evaluation")):
        mount_variables = {
            "DATA_DIR": hidden_split / partition,
            "MODEL_DIR": tmp_path,
            "OUTPUT_DIR": tmp_path,
        }
        subprocess.run(
            [sys.executable, model_directory / "model.py", stage],
            env=os.environ | mount_variables,
            check=True,
        )
    gold_standard = pl.read_csv(hidden_split / "evaluation" / "goldstandard.csv")
    joined = gold_standard.join(pl.read_csv(tmp_path / "predictions.csv"), on="person_id").sort(
        "person_id"
    )
    entry = get_leaderboard_entry(team, "Starters")
    assert entry["auroc"] == round(roc_auc_score(joined["status"], joined["score"]), 3)
    assert entry["auprc"] == round(average_precision_score(joined["status"], joined["score"]), 3)
    assert entry["auroc_ci"][0] < entry["auroc"] < entry["auroc_ci"][1]
    predictions_path = next(
        stack.store_directory.glob(f"results/c/v1/submission-{entry['submission']}-*/*.npy")
    )
    assert np.allclose(np.load(predictions_path), joined["score"])

    (model_directory / "notes.txt").write_text("A small change.")
    assert "Sending 1 of " in team("submit", model_directory, "--dry-run-only").stderr
    assert "Scored " in team("logs").stdout
    status = team.run_json("status")
    assert (len(status["submissions"]), status["quota"]["day"]["left"]) == (2, 2)


def test_bundled_models_are_ranked_on_readmission(stack, readmission_split, tmp_path):
    spec_path = tmp_path / "challenge.toml"
    # On a busy machine, PyTorch is much slower with several threads than with one.
    spec_path.write_text(
        f'name = "r"\ntitle = "Readmission"\nsite = "{stack.site_name}"\nlimits.cpus = 1\n'
    )
    stack.organizer("challenge", "create", spec_path)
    release = ("data", "release", "--challenge", "r")
    stack.operator(*release, readmission_split, "--synthetic", "--for-dry-runs")
    export = write_hospital_export(tmp_path / "export", patient_count=800, seed=2)
    question = write_readmission_question(tmp_path / "readmission.toml", max_per_person=3)
    stack.operator(*release, export, "--question", question, "--as-of", HOSPITAL_AS_OF)
    for name in ("starter", "logistic", "conan"):
        submission = stack.organizer.run_json("submit", "--bundled", name, "--challenge", "r")
        assert [usage["stage"] for usage in submission["dry_run"]["usage"]] == ["train", "infer"]
    assert "with 1 sample." in stack.organizer("logs", submission["id"]).stdout

    entries = stack.organizer.run_json("leaderboard", "r")["entries"]
    assert [entry["rank"] for entry in entries] == [1, 2, 3]
    assert {entry["name"] for entry in entries} == {"starter", "logistic", "conan"}
    version = DataVersion.from_directory(
        SiteStore(stack.store_directory).get_versions_directory("r") / "v1"
    )
    assert len(version.batch_directories) == 3
    labels = read_evaluation_labels(version).gold_standard.labels
    for entry in entries:
        [path] = stack.store_directory.glob(
            f"results/r/v1/submission-{entry['submission']}-*/*.npy"
        )
        assert entry["auroc"] == round(roc_auc_score(labels, np.load(path)), 3)
        assert entry["auroc_ci"][0] < entry["auroc"] < entry["auroc_ci"][1]
    assert next(entry for entry in entries if entry["name"] == "logistic")["auroc"] > 0.6


DREAM_MODEL_SOURCE = """
import csv, sqlite3
people = list(csv.DictReader(open("/data/person.csv")))
store = sqlite3.connect("patients.db")
store.execute("create table person (id)")
store.commit()
with open("/output/predictions.csv", "w") as out:
    print(",person_id,score", file=out)
    for index, person in enumerate(reversed(people)):
        score = (2030 - int(person["year_of_birth"])) / 200
        print(index, float(person["person_id"]), score, sep=",", file=out)
"""


def test_a_dream_submission_runs_unchanged_after_docker_push(stack, images, hidden_split, tmp_path):
    team = stack.add_team("Dreamers")
    labels = 'LABEL challenge="covid19" description="Age" ranked_features="age" references=""'
    image_tag = images.build_image(
        "python3 infer.py",
        files={"infer.py": DREAM_MODEL_SOURCE},
        dockerfile=f"WORKDIR /app\n{labels}",
    )
    host = stack.url.removeprefix("http://")
    name = f"{host}/{team.slug}/model:v1"
    docker = ["docker", "--config", tmp_path]
    login = [*docker, "login", host, "--username", team.slug, "--password-stdin"]
    subprocess.run(login, input=team.token, text=True, check=True)
    for command in (["tag", image_tag, name], ["push", name], ["rmi", name]):
        subprocess.run([*docker, *command], check=True)
    result = team.run_json("submit", "--pushed", name)
    joined = pl.read_csv(hidden_split / "evaluation" / "goldstandard.csv").join(
        pl.read_csv(hidden_split / "evaluation" / "person.csv"), on="person_id"
    )
    expected = roc_auc_score(joined["status"], -joined["year_of_birth"])
    assert result["hidden_run"]["scores"]["auroc"] == round(expected, 3)
    assert "No training" in team("logs").stdout
    assert "Sending 0 of " in team("submit", image_tag, "--dry-run-only").stderr


@pytest.mark.parametrize("manifest_format", ["v2s2", "oci"])
def test_an_image_sent_with_skopeo_is_scored(stack, images, tmp_path, manifest_format):
    if not shutil.which("skopeo"):
        pytest.skip("skopeo is not installed")
    team = stack.add_team(f"Skopeo {manifest_format}")
    archive = tmp_path / "image.tar"
    subprocess.run(["docker", "save", "--output", archive, images.build_image()], check=True)
    name = f"{stack.url.removeprefix('http://')}/{team.slug}/model"
    options = [
        f"--format={manifest_format}",
        "--dest-tls-verify=false",
        f"--dest-creds=me:{team.token}",
    ]
    copy = ["skopeo", "--insecure-policy", "copy", *options]
    subprocess.run([*copy, f"docker-archive:{archive}", f"docker://{name}"], check=True)
    assert team.run_json("submit", "--pushed", name)["state"] == "scored"


def test_an_arm64_image_is_rejected_before_anything_is_sent(stack, engine, tmp_path):
    team = stack.add_team("Laptop")
    image = build_fake_image(architecture="arm64")
    contents = [{"Config": "c.json", "RepoTags": ["housecall-build:arm"], "Layers": ["l.tar"]}]
    files = {"manifest.json": json.dumps(contents).encode(), "c.json": image.config}
    engine.images.load(build_tar(files | {"l.tar": image.layer}))
    stderr = team("submit", "housecall-build:arm", expected_exit_code=1).stderr
    assert "--platform linux/amd64" in stderr
    assert "Sending" not in stderr


def test_bad_predictions_in_a_dry_run_report_the_row_and_the_cause(stack, images):
    team = stack.add_team("Careless")
    image = images.build_image(f"{PREDICT_SCRIPT} sed -i '5s/,.*/,high/' /output/predictions.csv")
    result = team.run_json("submit", image, expected_exit_code=1)
    assert (result["reason"], result["hidden_run"]) == ("bad_predictions", None)
    assert all(phrase in result["dry_run"]["detail"] for phrase in ("row 5", "high", "from 0 to 1"))


def test_cancelling_kills_the_container_and_shows_the_log_so_far(stack, images, engine):
    team = stack.add_team("Impatient")
    image = images.build_image("echo thinking; sleep 600")
    submission_id = team.run_json("submit", image, "--no-follow")["id"]
    wait_until(lambda: "thinking" in team("logs", submission_id).stdout)
    assert team.run_json("cancel", submission_id)["state"] == "cancelled"
    wait_until(lambda: not list_container_ids(engine))
    assert team.run_json("status")["quota"]["day"]["left"] == 3


@pytest.mark.parametrize(
    ("stop_method", "name"), [("kill", "one"), ("terminate", "one"), ("kill", "two")]
)
def test_a_run_survives_its_worker_and_is_scored_and_charged_once(
    stack, images, engine, stop_method, name
):
    team = stack.add_team(f"Unlucky {stop_method} {name}")
    slow_script = f"if [ $(wc -l < /data/person.csv) -gt 300 ]; then sleep 5; fi{PREDICT_SCRIPT}"
    submission_id = team.run_json("submit", images.build_image(slow_script), "--no-follow")["id"]
    [old_container_id] = wait_until(lambda: list_container_ids(engine, "hidden"))
    getattr(stack.worker, stop_method)()
    stack.worker.wait(timeout=30)
    assert (old_container_id in list_container_ids(engine)) == (stop_method == "kill")

    stack.worker = stack.start_worker(hold_seconds=0, worker_name=name)
    wait_until(
        lambda: set(list_container_ids(engine, "hidden")) - {old_container_id}, timeout_seconds=60
    )
    assert old_container_id not in list_container_ids(engine)
    assert team.run_json("status", submission_id, "--follow")["state"] == "scored"
    assert team.run_json("status")["quota"]["day"]["left"] == 2
    assert (
        len(list(stack.store_directory.glob(f"results/c/v1/submission-{submission_id}-*/*.npy")))
        == 1
    )
    assert (
        get_leaderboard_entry(team, f"Unlucky {stop_method} {name}")["submission"] == submission_id
    )
