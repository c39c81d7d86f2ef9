from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

from tests.support.server_harness import ServerHarness, TeamClient


def test_eight_concurrent_submissions_against_a_quota_of_three_admit_three(server, settings):
    team = TeamClient(server, "A")
    body = {"image": team.push_image().digest}
    barrier = Barrier(8)
    # The two servers share only the database's lock.
    second_server = ServerHarness(settings)
    with second_server.run_server():

        def post_submission(index):
            url = f"{(server, second_server)[index % 2].url}/api/challenges/c/submissions"
            barrier.wait()
            return team("POST", url, body).status_code

        with ThreadPoolExecutor(8) as pool:
            assert sorted(pool.map(post_submission, range(8))) == [201] * 3 + [429] * 5
    assert len(team.request_json("GET", "/api/submissions")) == 3


def test_the_quota_renews_at_the_time_that_the_error_states(server):
    team = TeamClient(server, "A")
    for _ in range(3):
        server.submit_and_score(team)
    assert (
        "3 a day. It renews at 2030-01-08 12:00:00 UTC" in team.post_submission().json()["detail"]
    )
    assert team("GET", "/api/me/can-submit").status_code == 429
    server.advance_clock(hours=22, minutes=30)
    assert team.get_remaining_quota() == 1
    team.create_submission()


def test_the_weekly_and_total_quotas_apply_after_the_daily_quota_renews(server):
    server.update_rules(quota={"day": 5, "week": 2, "total": 3})
    team = TeamClient(server, "A")
    server.submit_and_score(team)
    server.submit_and_score(team)
    server.advance_clock(days=2)
    assert "2 a week" in team.post_submission().json()["detail"]
    server.advance_clock(days=6)
    server.submit_and_score(team)
    server.advance_clock(days=400)
    assert "3 in all. Dry runs" in team.post_submission().json()["detail"]


def test_a_failed_dry_run_is_refunded(server):
    team = TeamClient(server, "A")
    submission_id = team.create_submission()
    assert team.get_remaining_quota() == 2
    server.worker.report_failure(server.worker.start_run("dry"))
    assert team.get_remaining_quota() == 3
    assert team.get_submission(submission_id)["hidden_run"] is None


def test_a_dry_run_alone_is_free_even_when_the_quota_is_exhausted(server):
    server.update_rules(quota={"day": 0})
    team = TeamClient(server, "A")
    submission_id = team.create_submission(dry_run_only=True)
    server.worker.pass_dry_run()
    assert team.get_submission(submission_id)["state"] == "scored"
    assert server.worker.claim_run() is None


def test_free_dry_runs_cannot_flood_the_queue(server):
    team = TeamClient(server, "A")
    for _ in range(10):
        team.create_submission(dry_run_only=True)
    assert "10 unfinished" in team.post_submission(dry_run_only=True).json()["detail"]


def test_a_hidden_run_that_fails_costs_quota(server):
    team = TeamClient(server, "A")
    team.create_submission()
    server.worker.pass_dry_run()
    server.worker.report_failure(server.worker.start_run("hidden"))
    server.advance_clock(minutes=30)
    assert team.get_remaining_quota() == 2


def test_a_cancelled_hidden_run_costs_quota_only_if_its_container_started(server):
    early, late = TeamClient(server, "Early"), TeamClient(server, "Late")
    early_id, late_id = early.create_submission(), late.create_submission()
    server.worker.pass_dry_run()
    server.worker.pass_dry_run()
    claimed_run = server.worker.claim_run()
    early.cancel_submission(early_id)
    assert not server.worker.send_heartbeat(claimed_run, starting=True)
    server.worker.report_result(claimed_run, state="cancelled")
    started_run = server.worker.start_run("hidden")
    late.cancel_submission(late_id)
    server.worker.report_result(started_run, state="cancelled")
    server.advance_clock(minutes=30)
    assert (early.get_remaining_quota(), late.get_remaining_quota()) == (3, 2)


def test_a_repeated_request_submits_once(server):
    team = TeamClient(server, "A")
    assert team.create_submission(key="same") == team.create_submission(key="same")
    assert team.get_remaining_quota() == 2
