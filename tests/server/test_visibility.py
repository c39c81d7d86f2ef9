"""No response to a participant may depend on when, between two result times, a held run ends."""

from datetime import timedelta

import pytest

from tests.support.server_harness import START_TIME, TeamClient, WorkerClient


def strip_identifiers(value):
    """Remove the keys that differ between two otherwise identical submissions."""
    identifier_keys = {"id", "submission", "revision", "team", "name", "slug", "challenge", "image"}
    identifier_keys |= {"site", "team_slug", "worker"}
    if isinstance(value, dict):
        return {
            key: strip_identifiers(item)
            for key, item in value.items()
            if key not in identifier_keys
        }
    return [strip_identifiers(item) for item in value] if isinstance(value, list) else value


class PairedDeployment:
    """One of two challenges that differ only in the behaviour of their hidden runs."""

    def __init__(self, server, name):
        self.name = name
        site = server.add_site(name)
        server.add_challenge(name, site_client=site, site=name)
        self.worker = WorkerClient(server, name, token=site.token)
        self.team = TeamClient(server, name, challenge=name)
        self.submission_id = self.team.create_submission()
        self.worker.pass_dry_run()
        self.run = self.worker.start_run("hidden")

    def get_visible_responses(self):
        paths = ["/api/submissions", "/api/me", f"/api/challenges/{self.name}/leaderboard"]
        responses = [self.team.request_json("GET", path) for path in paths]
        return strip_identifiers([*responses, self.team.server.get_overview(self.name)])


@pytest.mark.parametrize("start_offset", [timedelta(minutes=3), timedelta(minutes=14, seconds=50)])
@pytest.mark.parametrize("outcome", ["score", "fail"])
def test_a_run_of_2_s_and_a_run_of_20_s_look_the_same(server, start_offset, outcome):
    server.now += start_offset
    quick, slow = PairedDeployment(server, "quick"), PairedDeployment(server, "slow")
    for step_seconds in [1, 1, 5, 5, 8, 40, 300, 300, 300, 300]:
        server.advance_clock(seconds=step_seconds)
        elapsed_seconds = (server.now - START_TIME - start_offset).seconds
        for deployment, duration_seconds in ((quick, 2), (slow, 20)):
            if elapsed_seconds == duration_seconds:
                report = (
                    deployment.worker.report_scores
                    if outcome == "score"
                    else deployment.worker.report_failure
                )
                report(deployment.run)
        assert quick.get_visible_responses() == slow.get_visible_responses()
    assert (
        quick.team.get_submission(quick.submission_id)["state"]
        == {"score": "scored", "fail": "failed"}[outcome]
    )


def test_a_change_in_declining_hidden_runs_becomes_visible_on_the_tick(server):
    def is_declining():
        return server.get_overview()["workers"][0]["declines_hidden"]

    for hidden in (False, True):
        server.advance_clock(minutes=3)
        server.worker.claim_run(hidden=hidden)
        assert is_declining() == hidden
        server.advance_clock(minutes=12)
        assert is_declining() != hidden


def test_a_result_appears_on_the_quarter_hour_and_not_before(server):
    team = TeamClient(server, "A")
    submission_id = team.create_submission()
    server.worker.pass_dry_run()
    server.worker.report_scores(server.worker.start_run("hidden"))
    server.advance_clock(minutes=14, seconds=59)
    hidden = team.get_submission(submission_id)["hidden_run"]
    assert (hidden["state"], hidden["scores"]) == ("running", None)
    assert hidden["next_update_at"] == "2030-01-07T12:15:00Z"
    assert server.list_leaderboard_entries() == []
    server.advance_clock(seconds=1)
    assert team.get_submission(submission_id)["state"] == "scored"
    assert len(server.list_leaderboard_entries()) == 1


@pytest.mark.parametrize("minutes", [1, 14.9])
def test_cancelling_does_not_reveal_whether_the_run_had_ended(server, minutes):
    ended, running = PairedDeployment(server, "ended"), PairedDeployment(server, "running")
    ended.worker.report_scores(ended.run)
    server.advance_clock(minutes=minutes)
    assert strip_identifiers(
        ended.team.cancel_submission(ended.submission_id)
    ) == strip_identifiers(running.team.cancel_submission(running.submission_id))
    server.advance_clock(seconds=10)
    running.worker.report_result(running.run, state="cancelled")
    for deployment in (ended, running):
        deployment.team.create_submission(dry_run_only=True)
    for _ in range(7):
        assert bool(ended.worker.claim_run()) == bool(running.worker.claim_run())
        assert ended.get_visible_responses() == running.get_visible_responses()
        server.advance_clock(minutes=5)
    assert ended.team.get_submission(ended.submission_id)["state"] == "cancelled"
    assert ended.get_visible_responses()[2]["entries"] == []


def test_a_retry_after_a_platform_fault_is_not_visible(server):
    steady, faulty = PairedDeployment(server, "steady"), PairedDeployment(server, "shaken")
    for _ in range(50):
        server.advance_clock(seconds=20)
        steady.worker.send_heartbeat(steady.run)
        faulty.worker.send_heartbeat(faulty.run)
    faulty.worker.report_failure(faulty.run, "platform_fault")
    assert steady.get_visible_responses() == faulty.get_visible_responses()
    assert faulty.team.get_submission(faulty.submission_id)["state"] == "running"


def test_a_dry_run_waits_until_the_hidden_run_on_its_host_has_visibly_ended(server):
    deployment = PairedDeployment(server, "a")
    neighbour = WorkerClient(server, "b", token=deployment.worker.token, host="a")
    deployment.team.create_submission(dry_run_only=True)
    assert neighbour.claim_run() is None
    deployment.worker.report_scores(deployment.run)
    server.advance_clock(minutes=14)
    assert (deployment.worker.claim_run(), neighbour.claim_run()) == (None, None)
    server.advance_clock(minutes=1)
    assert neighbour.claim_run()["kind"] == "dry"


def test_a_dry_run_on_another_host_need_not_wait(server):
    deployment = PairedDeployment(server, "a")
    deployment.team.create_submission(dry_run_only=True)
    assert WorkerClient(server, "far", token=deployment.worker.token).claim_run()["kind"] == "dry"


def test_queue_positions_move_only_once_the_run_ahead_has_visibly_ended(server):
    teams = [TeamClient(server, name) for name in "ABC"]
    submission_ids = [team.create_submission() for team in teams]
    for _ in teams:
        server.worker.pass_dry_run()

    def get_queue_position():
        return teams[2].get_submission(submission_ids[2])["hidden_run"]["queue_position"]

    server.worker.report_scores(server.worker.start_run("hidden"))
    server.advance_clock(minutes=14)
    assert (server.worker.claim_run(), get_queue_position()) == (None, 2)
    server.advance_clock(minutes=1)
    server.worker.start_run("hidden")
    assert get_queue_position() == 2
    server.advance_clock(minutes=1)
    assert get_queue_position() == 1


def test_a_teams_next_hidden_run_waits_for_its_last_to_be_visible_but_other_teams_do_not(server):
    server.worker.register_worker(slots=3)
    eager, other = TeamClient(server, "Eager"), TeamClient(server, "Other")
    submission_ids = [
        eager.create_submission(),
        eager.create_submission(),
        other.create_submission(),
    ]
    for dry_run in [server.worker.start_run("dry") for _ in submission_ids]:
        server.worker.report_scores(dry_run)
    server.worker.report_scores(server.worker.start_run("hidden"))
    run = server.worker.start_run("hidden")
    assert run["submission"] == submission_ids[2]
    server.worker.report_scores(run)
    assert server.worker.claim_run() is None
    server.advance_clock(minutes=15)
    assert server.worker.claim_run()["submission"] == submission_ids[1]


@pytest.mark.parametrize(("site", "state"), [("local", "queued"), ("practice", "scored")])
def test_runs_on_synthetic_data_are_held_only_at_a_site_with_real_data(server, site, state):
    site_client = server.site if site == "local" else server.add_site(site)
    server.organizer.request_json(
        "POST", "/api/challenges", {"name": "p", "title": "P", "site": site}
    )
    server.release_data_version(
        "dry", challenge="p", site_client=site_client, synthetic=True, for_dry_runs=True
    )
    server.release_data_version("v1", challenge="p", site_client=site_client, synthetic=True)
    team, worker = TeamClient(server, "A", "p"), WorkerClient(server, token=site_client.token)
    submission_id = team.create_submission()
    worker.pass_dry_run()
    worker.report_scores(worker.start_run("hidden"))
    assert team.get_submission(submission_id)["state"] == state


def test_a_run_queued_before_the_site_increased_hold_seconds_is_held(server):
    server.worker.register_worker(hold_seconds=0)
    team = TeamClient(server, "A")
    submission_id = team.create_submission()
    server.worker.pass_dry_run()
    server.worker.register_worker(hold_seconds=900)
    server.worker.report_scores(server.worker.start_run("hidden"))
    assert team.get_submission(submission_id)["state"] == "queued"


def test_the_server_stores_no_text_from_a_hidden_run_even_if_a_worker_sends_it(server):
    deployment = PairedDeployment(server, "a")
    log_chunk = {"number": 0, "text": "SECRET"}
    deployment.worker.send_heartbeat(deployment.run, log=log_chunk, stage="infer")
    deployment.worker.report_failure(deployment.run, detail="SECRET", log=log_chunk)
    with server.database.open_read_session() as session:
        execute_sql = session.connection().exec_driver_sql
        assert execute_sql("SELECT count(*) FROM dry_run_log").scalar() == 0
        assert execute_sql("SELECT count(detail) FROM run").scalar() == 0
