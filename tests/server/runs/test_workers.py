"""Which worker gets which run, in what order, and the reason given when none can."""

import pytest

from housecall_server.runs import dispatch
from tests.support.server_harness import TeamClient, WorkerClient, build_scores

USAGE = [{"stage": "train", "seconds": 12.5, "memory_mb": 300}]


@pytest.fixture
def team(server):
    server.worker.register_worker(hold_seconds=0)
    return TeamClient(server, "A")


def test_a_gpu_run_waits_for_a_free_gpu_and_other_runs_pass_it(server, team):
    server.update_rules(allow_gpu=True)
    gpu_worker = WorkerClient(server, "big", gpus=1, slots=3, hold_seconds=0)
    first_gpu_id, second_gpu_id, cpu_id = (
        team.create_submission(gpu=True),
        team.create_submission(gpu=True),
        team.create_submission(),
    )
    cpu_run = server.worker.claim_run(gpu_free=True)
    assert (cpu_run["submission"], cpu_run["gpu"]) == (cpu_id, False)
    assert gpu_worker.claim_run() is None
    run = gpu_worker.claim_run(gpu_free=True)
    assert (run["submission"], run["gpu"]) == (first_gpu_id, True)
    assert gpu_worker.claim_run(gpu_free=True) is None  # Its only GPU is in use.
    gpu_worker.report_scores(run)
    gpu_worker.report_failure(run := gpu_worker.start_run("dry", gpu_free=True))
    assert run["submission"] == second_gpu_id
    server.worker.report_failure(cpu_run)
    assert server.worker.claim_run(gpu_free=True) is None
    gpu_worker.report_scores(gpu_worker.start_run("hidden", gpu_free=True))
    server.release_data_version("v2")
    assert (gpu_worker.claim_run(), gpu_worker.claim_run(gpu_free=True)["gpu"]) == (None, True)


def test_a_gpu_request_that_cannot_be_served_says_why(server, team):
    def get_error_message():
        preflight_error = team("GET", "/api/me/can-submit", params={"gpu": True}).json()
        assert team.post_submission(gpu=True).json() == preflight_error
        return preflight_error["detail"]

    assert "allows no GPU" in get_error_message()
    server.update_rules(allow_gpu=True)
    assert "no worker with a GPU for dry runs" in get_error_message()
    dry_run_worker = WorkerClient(server, "dry", gpus=1, takes=["dry"])
    assert "no worker with a GPU for hidden runs" in get_error_message()
    submission_id = team.create_submission(gpu=True, dry_run_only=True)
    assert team.get_submission(submission_id)["dry_run"]["obstacle"] is None
    dry_run_worker.register_worker(gpus=0)
    assert "no worker with a GPU" in team.get_submission(submission_id)["dry_run"]["obstacle"]


def test_a_worker_that_declines_hidden_runs_still_gets_dry_runs(server, team):
    team.create_submission()
    server.worker.pass_dry_run()
    team.create_submission(dry_run_only=True)
    server.worker.report_scores(server.worker.start_run("dry", hidden=False))
    assert server.worker.claim_run(hidden=False) is None
    assert server.worker.claim_run()["kind"] == "hidden"


def test_time_and_memory_are_stored_for_a_dry_run_and_never_for_a_hidden_one(server, team):
    submission_id = team.create_submission()
    for kind in ("dry", "hidden"):
        server.worker.report_result(
            server.worker.start_run(kind), state="scored", scores=build_scores(), usage=USAGE
        )
    dry_run = team.get_submission(submission_id)["dry_run"]
    assert (dry_run["usage"], dry_run["limits"]["memory_mb"]) == (USAGE, 10240)
    with server.database.open_read_session() as session:
        stored_usage = session.connection().exec_driver_sql(
            "SELECT usage FROM run WHERE kind = 'hidden'"
        )
        assert "12.5" not in str(stored_usage.one())


def test_with_a_host_for_each_kind_only_the_one_that_has_work_is_notified(server, team):
    def list_pending_queue_keys():
        with server.database.open_read_session() as session:
            return dispatch.list_pending_queue_keys(session)

    server.worker.register_worker(takes=["hidden"])
    submission_id = team.create_submission()
    assert (
        "no worker online for dry runs" in team.get_submission(submission_id)["dry_run"]["obstacle"]
    )
    dry_run_worker = WorkerClient(server, "dry", takes=["dry"])
    assert (
        team.get_submission(submission_id)["dry_run"]["obstacle"],
        list_pending_queue_keys(),
    ) == (None, ["local:dry"])
    dry_run_worker.pass_dry_run()
    assert (dry_run_worker.claim_run(), list_pending_queue_keys()) == (None, ["local"])
    assert server.worker.claim_run()["kind"] == "hidden"


def test_an_unresponsive_worker_is_shown_offline_only_on_a_tick(server):
    def get_worker_status():
        [worker] = server.get_overview()["workers"]
        return worker["online"], worker["last_seen_at"]

    TeamClient(server, "A").create_submission()
    run = server.worker.start_run("dry")
    for _ in range(20):
        server.advance_clock(seconds=55)
        server.worker.send_heartbeat(run)
    server.advance_clock(minutes=11)
    assert get_worker_status() == (True, None)
    server.advance_clock(minutes=1)
    assert get_worker_status() == (False, "2030-01-07T12:15:00Z")


def test_one_teams_burst_does_not_keep_another_waiting(server, team):
    def execute_next_run():
        server.worker.report_scores(run := server.worker.start_run("dry"))
        return run["submission"]

    burst_ids = [team.create_submission(dry_run_only=True) for _ in range(6)]
    assert [execute_next_run(), execute_next_run()] == burst_ids[:2]
    other_team = TeamClient(server, "B")
    late_ids = [other_team.create_submission(dry_run_only=True) for _ in range(2)]
    assert [
        other_team.get_submission(submission_id)["dry_run"]["queue_position"]
        for submission_id in late_ids
    ] == [1, 3]
    assert [execute_next_run(), execute_next_run(), execute_next_run()] == [
        late_ids[0],
        burst_ids[2],
        late_ids[1],
    ]
    # A team that resubmits as soon as it is served does not delay the burst either.
    resubmission_id = other_team.create_submission(dry_run_only=True)
    assert [execute_next_run(), execute_next_run()] == [burst_ids[3], resubmission_id]
