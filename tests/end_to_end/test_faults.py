"""Submissions complete while each service that they depend on fails in turn.

The faults also include steps of the server's clock, and junk messages on the broker.

FAULT_SUBMISSIONS=200 gives the long form, and FAULT_SEED another order of events.
"""

import os
import random
import shutil
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
from sqlmodel import select

from housecall_cli.sample_data import write_synthetic_split
from housecall_server.audit import log as audit_log
from housecall_server.infrastructure.database import Database
from housecall_server.models.runs import Run, Score
from tests.support.fault_harness import FAULT_KINDS, FaultInjectionHarness
from tests.support.minimal_images import (
    CONTAINER_STARTED_MESSAGE,
    build_minimal_image,
)
from tests.support.stack import wait_until
from tests.support.team_clients import TeamClients, compute_expected_auroc, read_person_table

SUBMISSION_COUNT = int(os.environ.get("FAULT_SUBMISSIONS", 21))
SEED = int(os.environ.get("FAULT_SEED", 1))
ROUND_COUNT = max(SUBMISSION_COUNT // 50, 1)
QUOTA = 1000
TIMEOUT_SECONDS = 600  # The longest wait for the next submission to end.

# For each kind of image: the final state, the failure reason, and whether it gets a hidden run.
EXPECTED_OUTCOMES = {
    "good": ("scored", None, True),
    "crashes on hidden data": ("failed", "crashed", True),
    "always crashes": ("failed", "crashed", False),
}


def inject_faults(harness, teams, submit_future, rng):
    """Inject each fault while a container runs, spaced evenly over the submissions."""

    def has_reached(count):
        harness.ensure_workers_running()
        return submit_future.done() or len(teams.ended) >= count

    def is_container_running():
        return has_reached(SUBMISSION_COUNT) or harness.engine.containers(
            filters={"label": "housecall.kind"}
        )

    faults = [
        fault for _ in range(ROUND_COUNT) for fault in rng.sample(FAULT_KINDS, len(FAULT_KINDS))
    ]
    for index, fault in enumerate(faults):
        ended_count = 1 + index * (SUBMISSION_COUNT - 6) // len(faults)
        wait_until(
            lambda ended_count=ended_count: has_reached(ended_count) and is_container_running(),
            timeout_seconds=TIMEOUT_SECONDS,
        )
        time.sleep(rng.uniform(0, 0.5))
        exceeds_lease = index // len(FAULT_KINDS) == 1
        seconds = 40 if exceeds_lease else rng.uniform(1, 3)
        print(f"{time.strftime('%X')} {fault} for {seconds:.1f} s, after {len(teams.ended)}")
        assert not submit_future.done() or submit_future.result(), (
            "A fault came too late to matter."
        )
        harness.inject_fault(fault, seconds, rng)
    wait_until(lambda: has_reached(SUBMISSION_COUNT), timeout_seconds=TIMEOUT_SECONDS)


@pytest.fixture(scope="module")
def completed_harness(small_split, tmp_path_factory):
    if os.getuid() or not all(map(shutil.which, ["dockerd", "redis-server", "dpkg"])):
        pytest.skip("The fault test needs root, and the packages of .ci/services")
    directory, rng = tmp_path_factory.mktemp("faults"), random.Random(SEED)
    hidden_split = directory / "hidden"
    write_synthetic_split(hidden_split, patient_count=800, seed=2)
    images_by_kind = {
        "good": build_minimal_image(sleep_seconds=0.7),
        "crashes on hidden data": build_minimal_image(
            sleep_seconds=0.7, crash_above_row_count=len(read_person_table(hidden_split)) - 5
        ),
        "always crashes": build_minimal_image(sleep_seconds=0.7, crash_above_row_count=0),
    }
    plan = [
        *EXPECTED_OUTCOMES,
        *rng.choices(
            list(EXPECTED_OUTCOMES), [8, 1, 1], k=SUBMISSION_COUNT - len(EXPECTED_OUTCOMES)
        ),
    ]
    with FaultInjectionHarness.start_services(directory) as harness, ExitStack() as exit_stack:
        quota = f"[quota]\nday = {QUOTA}\nweek = {QUOTA}\ntotal = {QUOTA}\n"
        harness.stack.create_challenge(
            dry_run_split=small_split, hidden_split=hidden_split, extra_spec_toml=quota
        )
        harness.ensure_workers_running()
        teams = TeamClients(harness.stack, exit_stack, images_by_kind, plan)
        submit_future = exit_stack.enter_context(ThreadPoolExecutor()).submit(teams.submit_all)
        exit_stack.callback(teams.stop_event.set)
        inject_faults(harness, teams, submit_future, rng)
        submit_future.result()
        harness.wait_for_correct_clock()
        harness.ensure_workers_running()
        harness.database = exit_stack.enter_context(Database.open_existing(harness.database_url))
        with harness.database.open_read_session() as session:
            harness.runs = session.exec(select(Run)).all()
            harness.scored = sorted(session.exec(select(Score.run_id)))
        harness.teams, harness.hidden_split = teams, hidden_split
        print(
            Counter(
                (submission["state"], submission["reason"]) for submission in teams.ended.values()
            )
        )
        print("Runs by their attempts:", Counter(run.attempt for run in harness.runs))
        yield harness


def test_every_submission_has_its_expected_outcome_or_a_platform_fault(completed_harness):
    teams = completed_harness.teams
    assert len(teams.ended) == SUBMISSION_COUNT
    assert {run.submission_id for run in completed_harness.runs} == teams.ended.keys()
    assert any(run.attempt > 1 for run in completed_harness.runs), "No fault hit a run."
    auroc = compute_expected_auroc(completed_harness.hidden_split)
    without_faults = {
        submission_id: submission
        for submission_id, submission in teams.ended.items()
        if submission["reason"] != "platform_fault"
    }
    assert len(without_faults) >= 0.9 * SUBMISSION_COUNT
    for submission_id, submission in without_faults.items():
        outcome = submission["state"], submission["reason"], bool(submission["hidden_run"])
        assert outcome == EXPECTED_OUTCOMES[teams.kinds[submission_id]], submission
        assert (
            submission["state"] != "scored" or submission["hidden_run"]["scores"]["auroc"] == auroc
        )


def test_no_worker_stops_without_a_failure_exit_code(completed_harness):
    assert completed_harness.worker_exit_codes, "No fault killed a worker."
    assert 0 not in completed_harness.worker_exit_codes


def test_every_submission_stays_ended_once_the_clock_is_correct(completed_harness):
    teams = completed_harness.teams

    def list_states():
        return {
            submission_id: teams.fetch_submission(submission_id)["state"]
            for submission_id in teams.ended
        }

    expected_states = {
        submission_id: submission["state"] for submission_id, submission in teams.ended.items()
    }
    wait_until(lambda: list_states() == expected_states)


def test_no_run_is_duplicated_or_scored_twice(completed_harness):
    runs = completed_harness.runs
    assert set(Counter((run.submission_id, run.kind) for run in runs).values()) == {1}
    assert completed_harness.scored == sorted(run.id for run in runs if run.state == "scored")

    def list_audited_run_ids():
        records = audit_log.iterate_audit_records(completed_harness.database)
        return sorted(record.details["id"] for record in records if record.action == "run.ended")

    wait_until(lambda: list_audited_run_ids() == sorted(run.id for run in runs))
    assert completed_harness.stack.organizer.run_json("audit", "verify")["intact"]
    assert completed_harness.stack.operator.run_json("audit", "verify", "--site")["intact"]


def test_a_team_is_charged_once_for_each_submission_that_read_hidden_data(completed_harness):
    """The site's logs are the reference. A run stopped as its container started may be charged."""
    teams = completed_harness.teams
    for client in teams.clients:
        team = teams.request_json(client, "GET", "/api/me")
        started_count = uncertain_count = 0
        for submission_id, submission in teams.ended.items():
            if submission["team"] == team["team"]["name"]:
                logs = completed_harness.stack.store_directory.glob(
                    f"results/c/*/submission-{submission_id}-*/log.txt"
                )
                has_read_data = any(CONTAINER_STARTED_MESSAGE in log.read_text() for log in logs)
                started_count += has_read_data
                faulted = submission["hidden_run"] and submission["reason"] == "platform_fault"
                uncertain_count += bool(faulted and not has_read_data)
        assert (
            0
            < started_count
            <= QUOTA - team["quota"]["total"]["left"]
            <= started_count + uncertain_count
        )


def test_no_container_or_orphaned_patient_file_remains(completed_harness):
    store = completed_harness.stack.store_directory
    scored = {
        f"submission-{run.submission_id}-{run.name}-attempt-{run.attempt}"
        for run in completed_harness.runs
        if (run.kind, run.state) == ("hidden", "scored")
    }

    def list_orphans():
        results = [path for path in store.glob("results/*/*/*/*") if path.name != "log.txt"]
        return [
            *completed_harness.engine.containers(all=True, quiet=True),
            *(completed_harness.engine_directory / "containers").iterdir(),
            *store.glob("work/*/*"),
            *(path for path in completed_harness.scratch_directory.rglob("*") if path.is_file()),
            *(path for path in results if path.parent.name not in scored),
        ]

    with suppress(AssertionError):
        wait_until(lambda: not list_orphans(), timeout_seconds=45)
    assert list_orphans() == []
    assert {path.parent.name for path in store.glob("results/*/*/*/predictions.npy")} == scored
