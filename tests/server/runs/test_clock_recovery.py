"""Runs recover from times that were written while the server's clock was ahead."""

from datetime import timedelta

import pytest
from sqlmodel import select

from housecall_server.audit import listeners
from housecall_server.audit import log as audit_log
from housecall_server.jobs.sweeper import Sweeper
from housecall_server.models.runs import Run, Submission
from tests.support.held_runs import set_clock_and_renew_leases, start_hidden_run
from tests.support.server_fixtures import on_sqlite
from tests.support.server_harness import START_TIME, TeamClient

WRONG_TIME = START_TIME + timedelta(days=400, minutes=4)


def set_minute_and_sweep(server, minute):
    set_clock_and_renew_leases(server, START_TIME + timedelta(minutes=minute))
    unit_of_work = server.context.unit_of_work
    Sweeper(server.database, unit_of_work.worker_notifier, unit_of_work.clock).run_sweep()


@pytest.fixture
def team(server):
    return TeamClient(server, "A")


@pytest.mark.parametrize(("corrected_minute", "shown_minute"), [(3, 15), (20, 45)])
def test_a_run_that_ended_while_ahead_is_shown_at_its_next_result_time(
    server, team, corrected_minute, shown_minute
):
    submission_id, run = start_hidden_run(team)
    set_clock_and_renew_leases(server, WRONG_TIME)
    server.worker.report_scores(run)
    for minute in (corrected_minute, shown_minute - 0.01):
        set_minute_and_sweep(server, minute)
        assert team.get_submission(submission_id)["state"] == "running"
    set_minute_and_sweep(server, shown_minute)
    assert team.get_submission(submission_id)["state"] == "scored"
    start_hidden_run(team)


@on_sqlite
def test_a_run_that_started_while_ahead_gets_result_times_from_the_correct_clock(server, team):
    server.now = WRONG_TIME
    submission_id, run = start_hidden_run(team)
    set_minute_and_sweep(server, 0)
    set_minute_and_sweep(server, 1)
    hidden_run = team.get_submission(submission_id)["hidden_run"]
    assert (hidden_run["state"], hidden_run["next_update_at"]) == (
        "running",
        "2030-01-07T12:15:00Z",
    )
    server.worker.report_scores(run)
    set_minute_and_sweep(server, 15)
    assert team.get_submission(submission_id)["state"] == "scored"


@on_sqlite
def test_a_run_that_was_shown_while_ahead_is_shown_again_and_audited_once(server, team):
    server.now = WRONG_TIME
    server.submit_and_score(team)
    listeners.record_ended_runs(server.database)
    checkpoint = audit_log.read_audit_checkpoint(server.database)
    set_minute_and_sweep(server, 0)
    set_minute_and_sweep(server, 15)
    listeners.record_ended_runs(server.database)
    assert len(server.list_leaderboard_entries()) == 1
    assert audit_log.read_audit_checkpoint(server.database) == checkpoint


def test_failures_cancels_and_refunds_from_while_ahead_take_effect(server, team):
    failed_id = team.create_submission()
    dry_run = server.worker.start_run("dry")
    set_clock_and_renew_leases(server, WRONG_TIME)
    server.worker.report_failure(dry_run)
    cancelled_id = team.create_submission()
    server.worker.pass_dry_run()
    team.cancel_submission(cancelled_id)
    set_minute_and_sweep(server, 1)
    assert team.get_submission(failed_id)["state"] == "failed"
    assert team.get_remaining_quota("total") == 99
    set_minute_and_sweep(server, 15)
    assert team.get_submission(cancelled_id)["state"] == "cancelled"
    assert team.get_remaining_quota("total") == 100


@on_sqlite
def test_a_sweep_with_a_correct_clock_changes_no_time(server, team):
    def read_rows():
        with server.database.open_read_session() as session:
            tables = (Run, Submission)
            return [row.model_dump() for table in tables for row in session.exec(select(table))]

    cancelled_id = team.create_submission()
    server.worker.pass_dry_run()
    team.cancel_submission(cancelled_id)
    _, run = start_hidden_run(team)
    server.worker.report_scores(run)
    initial_rows = read_rows()
    for minute in (0, 0.5, 14, 15, 500):
        set_minute_and_sweep(server, minute)
        assert read_rows() == initial_rows
