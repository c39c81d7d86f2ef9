from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.server_harness import TeamClient, WorkerClient, build_scores


@pytest.fixture
def team(server):
    server.worker.register_worker(hold_seconds=0)
    return TeamClient(server, "A")


def test_concurrent_workers_claim_a_run_once(server, team):
    team.create_submission()
    workers = [WorkerClient(server, f"w{index}") for index in range(6)]
    with ThreadPoolExecutor(6) as pool:
        assert sum(map(bool, pool.map(WorkerClient.claim_run, workers))) == 1


def test_an_expired_lease_is_run_again_and_the_late_report_does_nothing(server, team):
    submission_id = team.create_submission()
    server.worker.pass_dry_run()
    expired_run = server.worker.start_run("hidden")
    server.advance_clock(seconds=31)
    server.reclaim_expired_leases()
    other_worker = WorkerClient(server, "other", hold_seconds=0)
    retried_run = other_worker.start_run("hidden")
    assert not server.worker.send_heartbeat(expired_run)
    server.worker.report_scores(expired_run, 0.9)
    assert team.get_submission(submission_id)["state"] == "running"
    other_worker.report_scores(retried_run, 0.6)
    other_worker.report_scores(retried_run, 0.8)
    assert [entry["auroc"] for entry in server.list_leaderboard_entries()] == [0.6]
    assert team.get_remaining_quota() == 2


def test_a_renewed_lease_does_not_expire(server, team):
    team.create_submission()
    run = server.worker.start_run("dry")
    for _ in range(3):
        server.advance_clock(seconds=20)
        server.reclaim_expired_leases()
        assert server.worker.send_heartbeat(run)


def test_a_worker_that_restarts_can_reclaim_its_run_immediately(server, team):
    team.create_submission()
    first_run = server.worker.start_run("dry")
    server.worker.register_worker()
    second_run = server.worker.claim_run()
    assert (second_run["run"], second_run["attempt"]) == (first_run["run"], 2)


def test_a_platform_fault_is_retried_twice_and_is_free_if_nothing_started(server, team):
    submission_id = team.create_submission()
    server.worker.pass_dry_run()
    for attempt in (1, 2, 3):
        run = server.worker.claim_run()
        assert run["attempt"] == attempt
        server.worker.report_failure(run, "platform_fault")
    assert server.worker.claim_run() is None
    assert (team.get_submission(submission_id)["reason"], team.get_remaining_quota()) == (
        "platform_fault",
        3,
    )


def test_a_submissions_own_failure_is_not_retried(server, team):
    submission_id = team.create_submission()
    server.worker.report_failure(
        server.worker.start_run("dry"), "out_of_memory", detail="Too\0 much"
    )
    assert server.worker.claim_run() is None
    assert team.get_submission(submission_id)["dry_run"]["detail"] == "Too\ufffd much"


def test_a_cancelled_dry_run_is_stopped_and_no_hidden_run_follows(server, team):
    submission_id = team.create_submission()
    run = server.worker.start_run("dry")
    assert team.cancel_submission(submission_id)["state"] == "cancelled"
    assert not server.worker.send_heartbeat(run)
    server.worker.report_scores(run)
    assert server.worker.claim_run() is None
    assert team.get_remaining_quota() == 3
    assert team("POST", f"/api/submissions/{submission_id}/cancel").status_code == 409


def test_a_log_chunk_sent_twice_is_stored_once(server, team):
    submission_id = team.create_submission()
    run = server.worker.start_run("dry")
    for chunk_index, text in [(0, "one "), (0, "one "), (1, "two")]:
        server.worker.send_heartbeat(run, log={"number": chunk_index, "text": text})
    path = f"/api/submissions/{submission_id}/log"
    assert team.request_json("GET", path) == {"text": "one two", "pieces": 2}
    assert team.request_json("GET", path, params={"after": 1}) == {"text": "two", "pieces": 2}


def test_a_long_poll_returns_the_change_or_times_out_with_the_same_revision(server, team):
    submission_id = team.create_submission()
    revision = team.get_submission(submission_id)["revision"]
    path = f"/api/submissions/{submission_id}"
    assert (
        team.request_json("GET", path, params={"seen": revision, "wait": 0.05})["revision"]
        == revision
    )
    with ThreadPoolExecutor(1) as pool:
        long_poll = pool.submit(
            team.request_json, "GET", path, params={"seen": revision, "wait": 50}
        )
        server.worker.claim_run()
        assert long_poll.result()["state"] == "running"


def test_a_host_finishes_its_dry_runs_before_a_hidden_run_and_takes_no_new_ones(server, team):
    server.worker.register_worker(slots=3)
    for _ in range(2):
        team.create_submission()
    first_run, second_run = server.worker.start_run("dry"), server.worker.start_run("dry")
    server.worker.report_scores(first_run)
    team.create_submission()
    assert server.worker.claim_run() is None
    server.worker.report_failure(second_run)
    assert server.worker.claim_run()["kind"] == "hidden"


def test_a_worker_gets_no_more_runs_than_it_has_slots(server, team):
    team.create_submission()
    team.create_submission()
    assert server.worker.claim_run()
    assert server.worker.claim_run() is None


def test_a_worker_without_a_sandbox_gets_no_upload_and_no_real_data(server, team):
    unsandboxed_worker = WorkerClient(server, "bare", sandboxed=False)
    team.create_submission()
    assert unsandboxed_worker.claim_run() is None
    server.organizer.request_json(
        "POST", "/api/challenges/c/submissions", {"bundled_model": "age-sex"}
    )
    unsandboxed_worker.pass_dry_run()
    assert unsandboxed_worker.claim_run() is None


def test_an_image_is_rejected_where_no_worker_could_run_it(server, team):
    server.worker.register_worker(sandboxed=False)
    assert "no Docker engine" in team.post_submission().json()["detail"]
    response = server.organizer("POST", "/api/challenges/c/submissions", {"bundled_model": "m"})
    assert "only on synthetic data" in response.json()["detail"]


@pytest.mark.parametrize(
    "report",
    [
        {"state": "scored"},
        {"state": "failed"},
        {"state": "failed", "reason": "person 7 has diabetes"},
        {"state": "failed", "reason": "crashed", "exit_code": 7},
    ],
)
def test_a_report_outside_the_allow_list_is_rejected(server, team, report):
    team.create_submission()
    run = server.worker.start_run("dry")
    response = server.worker(
        "POST", f"/api/site/runs/{run['run']}/report", {"attempt": 1, **report}
    )
    assert response.status_code == 422


def test_a_run_that_a_stopping_worker_returns_loses_no_retry(server, team):
    submission_id = team.create_submission()
    for _ in range(5):
        server.worker.report_result(server.worker.start_run("dry"), state="cancelled")
    assert team.get_submission(submission_id)["state"] == "queued"


def test_a_release_retargets_only_unstarted_runs(server, team):
    submission_ids = [team.create_submission(), team.create_submission()]
    server.worker.pass_dry_run()
    server.worker.pass_dry_run()
    server.worker.start_run("hidden")
    server.release_data_version("v2")
    assert [
        team.get_submission(submission_id)["hidden_run"]["version"]
        for submission_id in submission_ids
    ] == [
        "v1",
        "v2",
    ]


def test_a_report_can_claim_the_next_run(server, team):
    team.create_submission()
    dry_run = server.worker.start_run("dry")
    body = {"attempt": 1, "state": "scored", "scores": build_scores(), "then": {"worker": "w"}}
    assert (
        server.worker.request_json("POST", f"/api/site/runs/{dry_run['run']}/report", body)["kind"]
        == "hidden"
    )


def test_a_cancelled_dry_run_shows_no_stage_while_its_worker_stops(server):
    team = TeamClient(server, "A")
    submission_id = team.create_submission()
    server.worker.send_heartbeat(server.worker.start_run("dry"), stage="train")
    assert team.get_submission(submission_id)["dry_run"]["stage"] == "train"
    assert team.cancel_submission(submission_id)["dry_run"]["stage"] is None
