"""A frozen model on new data, a purge and the download, on real Docker and Redis."""

import json

import pytest

from housecall_cli.sample_data import write_synthetic_split
from tests.support.images import PREDICT_SCRIPT
from tests.support.stack import CliUser, Stack, wait_until


@pytest.fixture(scope="module")
def stack(engine, redis_url, small_split, tmp_path_factory):
    directory = tmp_path_factory.mktemp("stack")
    write_synthetic_split(directory / "hidden", patient_count=400, seed=2)
    with Stack(directory, redis_url).start_services() as stack:
        stack.create_challenge(dry_run_split=small_split, hidden_split=directory / "hidden")
        stack.start_worker(hold_seconds=0)
        yield stack


def release_next_version(stack, *options):
    table = stack.directory / "hidden" / "training" / "measurement.csv"
    table.write_text("".join(table.read_text().splitlines(keepends=True)[:-1]))
    name = stack.operator.run_json("data", "release", stack.directory / "hidden", *options)["name"]
    [entry] = wait_until(
        lambda: stack.organizer.run_json("leaderboard", "--version", name)["entries"]
    )
    log = next(stack.store_directory.glob(f"results/c/{name}/*/log.txt")).read_text()
    return entry, log


def get_training_line(log):
    return next(line for line in log.splitlines() if line.startswith("trained on"))


def test_a_frozen_rerun_uses_the_old_model_and_a_purge_keeps_the_scores(stack, images):
    train = 'echo "trained on $(wc -l < /data/measurement.csv)" > /model/m; mkfifo /model/pipe'
    team = stack.add_team("A")
    team(
        "submit",
        images.build_image(f"cat /model/m; rm /model/m{PREDICT_SCRIPT}", train_script=train),
    )
    first_log = next(stack.store_directory.glob("results/c/v1/*/log.txt")).read_text()

    entry, log = release_next_version(stack, "--rerun", "frozen")
    assert (entry["frozen"], get_training_line(log)) == (True, get_training_line(first_log))
    entry, log = release_next_version(stack)
    assert not entry["frozen"]
    assert get_training_line(log) != get_training_line(first_log)

    assert (
        "still in use"
        in stack.operator("data", "purge", "v3", "--yes", expected_exit_code=1).stderr
    )
    stack.operator("data", "purge", "v1", input="y\n")
    remaining_files = [path.name for path in stack.store_directory.glob("*/c/v1/**/*")]
    assert remaining_files == ["version.json"]
    leaderboards = team.run_json("leaderboard", "--all-versions")["boards"]
    assert [len(leaderboard["entries"]) for leaderboard in leaderboards] == [1, 1, 1]
    assert stack.operator.run_json("data", "withdraw", "v3")["current_version"] == "v2"
    versions = stack.operator.run_json("data", "list")["versions"]
    assert [
        (version["name"], version["current"], version["purged"]) for version in versions[1:]
    ] == [
        ("v1", False, True),
        ("v2", True, False),
        ("v3", False, False),
    ]


def test_a_local_test_fetches_the_challenges_synthetic_split_once(stack, images, tmp_path):
    team, image = stack.add_team("B"), images.build_image()
    assert "Downloading" in team("test", image).stderr
    cached_result = team("test", image, "--json")
    assert "Downloading" not in cached_result.stderr
    dry_run = team.run_json("submit", image, "--dry-run-only")["dry_run"]
    assert dry_run["scores"]["auroc"] == round(json.loads(cached_result.stdout)["auroc"], 3)
    team("download", tmp_path / "data")
    assert (tmp_path / "data" / "evaluation" / "goldstandard.csv").exists()


def test_a_version_that_was_changed_on_disk_is_not_used(stack, images):
    [table] = stack.store_directory.glob("versions/c/dry-run-1/evaluation/person.csv")
    table.chmod(0o644)
    table.write_text(table.read_text().replace(",19", ",18"))
    result = stack.add_team("C").run_json(
        "submit", images.build_image(), "--dry-run-only", expected_exit_code=1
    )
    assert result["reason"] == "platform_fault"
    assert "evaluation/person.csv" in (stack.directory / "worker.log").read_text()


def test_an_additional_site_reports_its_own_current_version(stack, small_split, tmp_path):
    token = stack.organizer.run_json("site", "add", "second")["token"]
    spec_path = stack.directory / "challenge.toml"
    spec_path.write_text(spec_path.read_text() + 'further_sites = ["second"]')
    stack.organizer("challenge", "update", spec_path)
    second = CliUser(tmp_path, server_url=stack.url, site_token=token)
    for name, split in (("old", small_split), ("new", stack.directory / "hidden")):
        second("data", "release", split, "--synthetic", "--moving-window", "--name", name)
    assert [version["current"] for version in second.run_json("data", "list")["versions"]] == [
        False,
        True,
    ]
    assert second.run_json("data", "withdraw", "new")["current_version"] == "old"
