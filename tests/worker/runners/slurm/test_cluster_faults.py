"""Submissions reach the leaderboard on a real cluster, while its parts are killed in turn."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from sqlmodel import select

from housecall_cli.sample_data import write_synthetic_split
from housecall_server.infrastructure.database import Database
from housecall_server.models.runs import Run, Score
from tests.support.cluster import CLUSTER_GROUP, control_cluster, list_jobs, require_cluster
from tests.support.minimal_images import CONTAINER_STARTED_MESSAGE, build_minimal_image
from tests.support.stack import Stack, wait_until
from tests.support.team_clients import TeamClients, compute_expected_auroc

pytestmark = [CLUSTER_GROUP, pytest.mark.slow]

SUBMISSION_COUNT = 30
QUOTA = 100
TIMEOUT_SECONDS = 240
SPEC_TOML = f"""
[quota]
day = {QUOTA}
week = {QUOTA}
total = {QUOTA}
[limits]
cpus = 1
memory_mb = 128
"""


def start_worker(stack):
    return stack.start_worker(runner="slurm", slurm__dry_partition="dry", hold_seconds=0)


def wait_for_hidden_container(stack, teams, *, ended_count):
    """Wait until `ended_count` submissions have ended, and another starts on the hidden data."""

    def count_started_containers():
        logs = stack.store_directory.glob("results/c/*/*/log.txt")
        return sum(CONTAINER_STARTED_MESSAGE in log.read_text() for log in logs)

    wait_until(lambda: len(teams.ended) >= ended_count, timeout_seconds=TIMEOUT_SECONDS)
    initial_count = count_started_containers()
    wait_until(lambda: count_started_containers() > initial_count, timeout_seconds=TIMEOUT_SECONDS)


@pytest.fixture(scope="module")
def outcome(small_split, tmp_path_factory):
    require_cluster()
    directory = tmp_path_factory.mktemp("cluster")
    hidden_split = directory / "hidden"
    write_synthetic_split(hidden_split, patient_count=400, seed=2)
    with Stack(directory).start_services() as stack, ExitStack() as exit_stack:
        stack.create_challenge(
            dry_run_split=small_split, hidden_split=hidden_split, extra_spec_toml=SPEC_TOML
        )
        worker = start_worker(stack)
        images = {"good": build_minimal_image(sleep_seconds=1)}
        teams = TeamClients(stack, exit_stack, images, ["good"] * SUBMISSION_COUNT)
        submit_future = exit_stack.enter_context(ThreadPoolExecutor()).submit(teams.submit_all)
        exit_stack.callback(teams.stop_event.set)

        wait_for_hidden_container(stack, teams, ended_count=1)
        worker.kill()
        wait_until(lambda: list_jobs() == [], timeout_seconds=30)
        start_worker(stack)
        for daemon_name, ended_count in (("slurmctld", 8), ("n1", 16)):
            wait_for_hidden_container(stack, teams, ended_count=ended_count)
            control_cluster("kill", daemon_name)
            time.sleep(3)
            control_cluster("revive", daemon_name)
        submit_future.result(TIMEOUT_SECONDS)

        database_url = f"sqlite:///{stack.organizer.home}/server/housecall.db"
        with (
            Database.open_existing(database_url) as database,
            database.open_read_session() as session,
        ):
            runs = session.exec(select(Run)).all()
            scored_run_ids = sorted(session.exec(select(Score.run_id)))
        yield SimpleNamespace(
            stack=stack,
            teams=teams,
            runs=runs,
            scored_run_ids=scored_run_ids,
            expected_auroc=compute_expected_auroc(hidden_split),
        )


def test_every_submission_reaches_the_leaderboard_with_the_expected_score(outcome):
    # `tests/end_to_end/test_faults.py` expects the same value of the same image on Docker.
    submissions = outcome.teams.ended.values()
    assert Counter(submission["state"] for submission in submissions) == {
        "scored": SUBMISSION_COUNT
    }
    assert {submission["hidden_run"]["scores"]["auroc"] for submission in submissions} == {
        outcome.expected_auroc
    }
    leaderboard = outcome.teams.clients[0].get("/api/challenges/c/leaderboard").json()
    assert [entry["auroc"] for entry in leaderboard["entries"]] == [outcome.expected_auroc] * 4


def test_no_run_is_duplicated_or_charged_twice(outcome):
    assert len(outcome.runs) == 2 * SUBMISSION_COUNT
    assert outcome.scored_run_ids == sorted(run.id for run in outcome.runs)
    assert sum(run.attempt > 1 for run in outcome.runs) >= 2, "The faults hit too few runs."
    quotas = [client.get("/api/me").json()["quota"] for client in outcome.teams.clients]
    assert sum(QUOTA - quota["total"]["left"] for quota in quotas) == SUBMISSION_COUNT


def test_no_job_or_work_directory_remains(outcome):
    wait_until(lambda: not (list_jobs() or list(outcome.stack.store_directory.glob("work/*/*"))))


def test_slurms_records_have_no_team_name_and_no_output(outcome):
    for path in require_cluster().glob("*.log"):
        log_text = path.read_text(errors="replace").lower()
        assert "team" not in log_text
        assert CONTAINER_STARTED_MESSAGE.lower() not in log_text
