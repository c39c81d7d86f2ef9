"""A held run's outcome, and everything that follows from it, appears at one of three times."""

from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from housecall_cli.output.submissions import format_run, print_submissions_and_quota
from housecall_core.schemas.submissions import SubmissionPublic
from housecall_server.audit import listeners
from housecall_server.audit import log as audit_log
from housecall_server.visibility import ResultSchedule
from tests.support.held_runs import set_clock_and_renew_leases, start_hidden_run
from tests.support.server_fixtures import on_sqlite
from tests.support.server_harness import (
    START_TIME,
    TeamClient,
    WorkerClient,
    build_two_phases,
)
from tests.support.web_client import WebClient

DEFAULT_RESULT_TIMES = ["2030-01-07T12:15:00Z", "2030-01-07T12:45:00Z", "2030-01-07T14:15:00Z"]


def set_minute(server, minute):
    set_clock_and_renew_leases(server, START_TIME + timedelta(minutes=minute))


@pytest.fixture
def team(server):
    return TeamClient(server, "A")


@given(
    start_seconds=st.integers(0, 900),
    time_limit_seconds=st.integers(1, 86_400),
    hold_seconds=st.sampled_from([1, 60, 900, 86_400]),
    fractions=st.lists(st.floats(0, 1), min_size=30, max_size=30),
)
def test_an_attempt_has_three_result_times_and_each_retry_adds_one(
    start_seconds, time_limit_seconds, hold_seconds, fractions
):
    schedule = ResultSchedule(
        started_at=START_TIME + timedelta(seconds=start_seconds),
        time_limit_seconds=time_limit_seconds,
        hold_seconds=hold_seconds,
    )
    assert len(schedule.list_result_times()) <= 3
    for attempt_count in (1, 2, 3):
        max_duration = timedelta(seconds=attempt_count * schedule.max_attempt_seconds)
        end_times = [schedule.started_at + fraction * max_duration for fraction in fractions]
        result_times = set(map(schedule.get_next_result_time, end_times))
        assert all(schedule.get_next_result_time(time) > time for time in end_times)
        assert all(time.timestamp() % hold_seconds == 0 for time in result_times)
        assert len(result_times - set(schedule.list_result_times())) <= attempt_count - 1


@on_sqlite
@pytest.mark.parametrize(("end_minute", "shown_minute"), [(2, 15), (16, 45), (46, 135), (121, 135)])
def test_nothing_changes_between_the_end_of_a_run_and_its_result_time(
    server, team, end_minute, shown_minute
):
    _, run = start_hidden_run(team)
    accomplice = TeamClient(server, "B")
    dry_worker = WorkerClient(server, "dry", takes=["dry"])
    for queued_team in (accomplice, team):
        queued_team.create_submission()
        dry_worker.pass_dry_run()

    def read_visible_state():
        server.worker.claim_run()
        listeners.record_ended_runs(server.database)
        submissions = [
            (submission["state"], submission["hidden_run"]["queue_position"])
            for client in (team, accomplice)
            for submission in client.request_json("GET", "/api/submissions")
        ]
        overview = server.get_overview()
        return (
            submissions,
            overview["versions"],
            overview["queue"],
            server.list_leaderboard_entries(),
            audit_log.read_audit_checkpoint(server.database),
        )

    set_minute(server, 1)
    initial_state = read_visible_state()
    set_minute(server, end_minute)
    server.worker.report_scores(run)
    for minute in (end_minute, shown_minute - 0.01):
        set_minute(server, minute)
        dry_worker.claim_run()
        assert read_visible_state() == initial_state
    set_minute(server, shown_minute)
    assert len(server.list_leaderboard_entries()) == 1
    assert server.worker.claim_run()["kind"] == "hidden"


def test_a_teams_cancel_does_not_reveal_whether_another_teams_run_has_ended(server, team):
    accomplice = TeamClient(server, "B")
    team.create_submission()
    probe_id = accomplice.create_submission()
    server.worker.pass_dry_run()
    server.worker.pass_dry_run()
    server.worker.report_scores(server.worker.start_run("hidden"))
    if next_run := server.worker.claim_run():
        server.worker.send_heartbeat(next_run, starting=True)
    accomplice.cancel_submission(probe_id)
    server.advance_clock(minutes=15)
    assert accomplice.get_remaining_quota() == 3


@on_sqlite
def test_a_worker_that_starts_declining_does_not_reveal_when_its_run_ended(server, team):
    _, run = start_hidden_run(team)
    set_minute(server, 50)
    server.worker.report_scores(run)
    for minute, is_declining in [(50, False), (120, False), (135, False), (150, True)]:
        set_minute(server, minute)
        server.worker.claim_run(hidden=False)
        assert server.get_overview()["workers"][0]["declines_hidden"] == is_declining


@on_sqlite
def test_the_api_the_page_and_the_commands_give_the_result_times(server, capsys):
    member = WebClient(server, "member").create_team("A")
    team = member.create_team_client()
    submission_id, _ = start_hidden_run(team)
    for minute, times in [(1, ["12:15", "12:45", "14:15"]), (20, ["12:45", "14:15"])]:
        set_minute(server, minute)
        submission = SubmissionPublic(**team.get_submission(submission_id))
        hidden_run = submission.hidden_run
        assert hidden_run.model_dump(mode="json")["result_times"] == DEFAULT_RESULT_TIMES
        assert f"{hidden_run.next_update_at:%H:%M}" == times[0]
        expected_text = f"{' or '.join(times)} UTC on 7 Jan"
        assert f"appear at {expected_text}." in member.get_page_text(
            f"/submissions/{submission_id}"
        )
        print_submissions_and_quota([submission], {})
        last_local_time = f"{hidden_run.result_times[-1].astimezone():%H:%M}"
        for text in (capsys.readouterr().out, format_run(hidden_run)):
            assert (text.count(" or "), last_local_time in text) == (len(times) - 1, True)


@on_sqlite
def test_a_slow_pull_postpones_the_result_times_before_any_container_starts(server, team):
    submission_id = team.create_submission()
    server.worker.pass_dry_run()
    run = server.worker.claim_run()
    set_minute(server, 60)
    assert team.get_submission(submission_id)["hidden_run"]["result_times"] == []
    server.worker.send_heartbeat(run, starting=True)
    set_minute(server, 61)
    result_times = team.get_submission(submission_id)["hidden_run"]["result_times"]
    assert [time[11:16] for time in result_times] == ["13:15", "13:45", "15:15"]


@on_sqlite
@pytest.mark.parametrize("fault_minute", [2, 50, 110])
def test_the_time_of_a_fault_moves_no_result_time(server, team, fault_minute):
    submission_id, run = start_hidden_run(team)
    server.update_rules(limits={"seconds": 60}).raise_for_status()
    set_minute(server, fault_minute)
    server.worker.report_failure(run, "platform_fault")
    retry = server.worker.start_run("hidden")
    assert retry["limits"]["seconds"] == 3600
    set_minute(server, 140)
    server.worker.report_scores(retry)
    set_minute(server, 269)
    hidden_run = team.get_submission(submission_id)["hidden_run"]
    assert (hidden_run["result_times"], hidden_run["next_update_at"]) == (
        DEFAULT_RESULT_TIMES,
        "2030-01-07T16:30:00Z",
    )
    set_minute(server, 270)
    assert team.get_submission(submission_id)["state"] == "scored"


@on_sqlite
def test_a_retry_keeps_its_slot_ahead_of_a_run_with_higher_priority(server, team):
    server.submit_and_score(team)
    server.release_data_version("v2")
    rerun = server.worker.start_run("hidden")
    TeamClient(server, "B").create_submission()
    WorkerClient(server, "dry", takes=["dry"]).pass_dry_run()
    server.worker.report_failure(rerun, "platform_fault")
    assert server.worker.claim_run()["run"] == rerun["run"]


@on_sqlite
def test_a_retry_that_its_worker_cannot_take_releases_the_slot_at_its_last_time(server, team):
    _, run = start_hidden_run(team)
    server.worker.report_failure(run, "platform_fault")
    team.create_submission(dry_run_only=True)
    assert server.worker.claim_run(hidden=False) is None
    set_minute(server, 135)
    assert server.worker.claim_run(hidden=False)["kind"] == "dry"


@on_sqlite
def test_a_fault_after_the_last_result_time_does_not_start_another_run(server, team):
    server.submit_and_score(team)
    server.release_data_version("v2")
    rerun = server.worker.start_run("hidden")
    started_at = server.now
    TeamClient(server, "B").create_submission()
    WorkerClient(server, "dry", takes=["dry"]).pass_dry_run()
    for fault_minute in (110, 200):
        set_clock_and_renew_leases(server, started_at + timedelta(minutes=fault_minute))
        server.worker.report_failure(rerun, "platform_fault")
        retry = server.worker.claim_run()
        assert retry["run"] == rerun["run"]
        rerun = retry


@on_sqlite
@pytest.mark.parametrize("gpu_count", [1, 2])
def test_workers_that_share_gpus_do_not_reveal_when_a_run_ended(server, gpu_count):
    server.update_rules(allow_gpu=True).raise_for_status()
    dry_worker = WorkerClient(server, "dry", takes=["dry"], gpus=1)
    first_worker, second_worker = (
        WorkerClient(server, name, host="shared", takes=["hidden"], gpus=gpu_count, slots=2)
        for name in ("first", "second")
    )
    for name in "ABC":
        TeamClient(server, name).create_submission(gpu=True)
        dry_worker.report_scores(dry_worker.claim_run(gpu_free=True))
    for _ in range(gpu_count):
        run = first_worker.claim_run(gpu_free=True)
        first_worker.send_heartbeat(run, starting=True)
    set_minute(server, 20)
    first_worker.report_scores(run)
    assert second_worker.claim_run(gpu_free=True) is None
    set_minute(server, 45)
    assert second_worker.claim_run(gpu_free=True)["gpu"]


@on_sqlite
def test_another_worker_on_the_host_takes_the_retry_of_a_gpu_run(server, team):
    server.update_rules(allow_gpu=True).raise_for_status()
    first_worker, second_worker = (
        WorkerClient(server, name, host="shared", gpus=1) for name in ("first", "second")
    )
    team.create_submission(gpu=True)
    first_worker.report_scores(first_worker.claim_run(gpu_free=True))
    run = first_worker.claim_run(gpu_free=True)
    first_worker.send_heartbeat(run, starting=True)
    first_worker.report_failure(run, "platform_fault")
    assert second_worker.claim_run(gpu_free=True)["run"] == run["run"]


def test_a_lower_time_limit_reaches_the_worker_and_gives_earlier_result_times(server, team):
    submission_id = team.create_submission(time_limit_seconds=540)
    dry_run = server.worker.start_run("dry")
    server.worker.report_scores(dry_run)
    hidden_run = server.worker.start_run("hidden")
    assert [run["limits"]["seconds"] for run in (dry_run, hidden_run)] == [540, 540]
    set_minute(server, 1)
    submission = team.get_submission(submission_id)
    assert [time[11:16] for time in submission["hidden_run"]["result_times"]] == ["12:15", "12:30"]
    assert submission["time_limit_seconds"] == submission["dry_run"]["limits"]["seconds"] == 540


@on_sqlite
def test_reruns_and_final_runs_have_the_challenges_time_limit(server, team):
    server.update_rules(phases=build_two_phases()).raise_for_status()
    server.worker.report_scores(start_hidden_run(team, time_limit_seconds=60)[1])
    server.advance_clock(minutes=15)
    server.release_data_version("v2")
    [rerun] = server.score_queued_runs(0.7)
    server.release_data_version("last", phase="final")
    server.advance_clock(days=12)
    [final_run] = server.score_queued_runs(0.7)
    assert [run["limits"]["seconds"] for run in (rerun, final_run)] == [3600, 3600]


@on_sqlite
def test_a_time_limit_cannot_exceed_the_challenges(server, team):
    responses = [
        team.post_submission(time_limit_seconds=3601),
        team.post_submission(time_limit_seconds=10**30),
        team("GET", "/api/me/can-submit", params={"time_limit_seconds": 3601}),
    ]
    assert all("at most 3600 seconds, got" in response.json()["detail"] for response in responses)
    assert team.post_submission(time_limit_seconds=0).status_code == 422
    assert team.get_remaining_quota() == 3
