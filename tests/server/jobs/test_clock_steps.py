"""The server recovers from a clock that steps forward and back."""

import sys
import threading
import time
from contextlib import contextmanager
from datetime import datetime, timedelta

import pytest
from sqlmodel import select

from housecall_server.accounts.rate_limits import RateLimit, RateLimiter
from housecall_server.errors import QuotaExceededError
from housecall_server.jobs import scheduler
from housecall_server.jobs.sweeper import Sweeper
from housecall_server.models.runs import Run
from tests.support.images import compute_digest
from tests.support.server_fixtures import on_sqlite
from tests.support.server_harness import TeamClient, build_two_phases, format_day_timestamp
from tests.support.web_client import WebClient


def build_sweeper(server):
    unit_of_work = server.context.unit_of_work
    return Sweeper(unit_of_work.database, unit_of_work.worker_notifier, unit_of_work.clock)


@contextmanager
def step_clock(server, *, days):
    """Make the clock wrong by `days` during the block, and sweep after each of the two steps."""
    correct_time = server.now
    server.advance_clock(days=days)
    build_sweeper(server).run_sweep()
    yield
    server.now = correct_time
    build_sweeper(server).run_sweep()


def post_unseal(server):
    return server.organizer("POST", "/api/challenges/c/unseal")


@pytest.fixture
def teams(server):
    """Return two teams with one score each, in a challenge whose final data is released."""
    server.update_rules(phases=build_two_phases())
    teams = TeamClient(server, "A"), TeamClient(server, "B")
    for team in teams:
        team.first_submission_id = server.submit_and_score(team, 0.7)
    server.release_data_version("last", phase="final")
    return teams


@pytest.mark.parametrize("progress", ["queued", "running", "scored"])
def test_final_that_started_early_scores_the_entries_of_its_true_close(server, teams, progress):
    team, _ = teams
    with step_clock(server, days=30):
        if progress == "running":
            early_run = server.worker.start_run("hidden")
        elif progress == "scored":
            server.score_queued_runs(0.99, 0.6)
    if progress == "running":
        server.worker.report_scores(early_run, 0.99)
    server.advance_clock(hours=3)
    assert server.worker.claim_run() is None
    assert "when it has closed" in post_unseal(server).text
    assert team.get_submission(team.first_submission_id)["reruns"] == []
    assert server.list_names_and_aurocs() == [("A", 0.7), ("B", 0.7)]

    better_id = server.submit_and_score(team, 0.8)
    team.request_json("POST", f"/api/submissions/{better_id}/choose")
    server.advance_clock(days=11)
    # The run of team B, whose entry is unchanged, is not repeated if it was scored.
    runs = server.score_queued_runs(*([0.6] if progress == "scored" else [0.6, 0.6]))
    assert better_id in [run["submission"] for run in runs]
    entries = post_unseal(server).json()["entries"]
    assert sorted((entry["name"], entry["auroc"]) for entry in entries) == [("A", 0.6), ("B", 0.6)]
    assert [team.get_remaining_quota("total") for team in teams] == [98, 99]


def test_clock_that_is_briefly_behind_does_not_repeat_a_scored_final(server, teams):
    server.advance_clock(days=12)
    server.score_queued_runs(0.8, 0.6)
    with step_clock(server, days=-5):
        assert "when it has closed" in post_unseal(server).text
    server.advance_clock(hours=3)
    server.score_queued_runs()
    assert [entry["auroc"] for entry in post_unseal(server).json()["entries"]] == [0.8, 0.6]


@on_sqlite
def test_final_that_was_unsealed_early_takes_no_submission_or_choice(server, teams):
    team, _ = teams
    with step_clock(server, days=30):
        server.score_queued_runs(0.8, 0.6)
        post_unseal(server).raise_for_status()
    assert "has closed" in team.post_submission().text
    assert "has closed" in team("POST", f"/api/submissions/{team.first_submission_id}/choose").text
    team.create_submission(dry_run_only=True)


def purge_final_version(server):
    server.site("POST", "/api/site/versions/c/last/purge").raise_for_status()


@on_sqlite
def test_purged_early_final_is_not_unsealed_with_a_replaced_finalist(server, teams):
    with step_clock(server, days=30):
        server.score_queued_runs(0.99, 0.6)
        purge_final_version(server)
    assert "when it has closed" in post_unseal(server).text
    server.advance_clock(hours=3)
    server.submit_and_score(teams[0], 0.8)
    server.advance_clock(days=11)
    server.score_queued_runs()
    assert "must release the final's data again" in post_unseal(server).text
    server.release_data_version("last-2", phase="final")
    server.score_queued_runs(0.6, 0.6)
    assert [entry["auroc"] for entry in post_unseal(server).json()["entries"]] == [0.6, 0.6]


@on_sqlite
def test_purged_final_keeps_its_scores_after_a_clock_that_was_behind(server, teams):
    server.advance_clock(days=12)
    server.score_queued_runs(0.8, 0.6)
    purge_final_version(server)
    with step_clock(server, days=-5):
        pass
    assert [entry["auroc"] for entry in post_unseal(server).json()["entries"]] == [0.8, 0.6]


def test_clock_that_is_behind_adds_no_run_to_a_closed_phase(server):
    server.update_rules(
        phases=[{"name": "first", "closes": format_day_timestamp(10)}, {"name": "second"}]
    )
    server.release_data_version("v2", phase="second")
    server.advance_clock(days=12)
    server.submit_and_score(TeamClient(server, "A"))
    with step_clock(server, days=-5):
        server.advance_clock(days=2)
        build_sweeper(server).run_sweep()
    assert server.worker.claim_run() is None


def test_reruns_of_a_phase_that_opened_early_wait_for_its_true_opening(server):
    server.update_rules(
        phases=[{"name": "first", "closes": format_day_timestamp(10)}, {"name": "second"}]
    )
    submission_id = server.submit_and_score(TeamClient(server, "A"))
    server.release_data_version("v2", phase="second")
    with step_clock(server, days=30):
        pass
    assert server.worker.claim_run() is None
    server.advance_clock(days=10)
    [run] = server.score_queued_runs(0.8)
    assert (run["submission"], run["version"]) == (submission_id, "v2")


@on_sqlite
def test_submissions_dated_a_year_ahead_count_in_the_total_quota_but_not_today(server):
    team = TeamClient(server, "A")
    with step_clock(server, days=365):
        for _ in range(3):
            team.create_submission()
        assert team.get_remaining_quota("day") == 0
    assert [team.get_remaining_quota(name) for name in ("day", "week", "total")] == [3, 10, 97]


@on_sqlite
@pytest.mark.parametrize("step_days", [365, -365])
def test_step_expires_only_the_lease_of_a_dead_worker(server, step_days):
    def read_run():
        with server.database.open_read_session() as session:
            return session.exec(select(Run)).one()

    TeamClient(server, "A").create_submission()
    server.worker.start_run("dry")
    sweeper = build_sweeper(server)
    server.advance_clock(days=step_days)
    sweeper.run_scheduled_sweep()
    assert (read_run().state, read_run().faults) == ("running", 0)
    server.advance_clock(seconds=31)
    sweeper.run_sweep()
    assert (read_run().state, read_run().faults) == ("queued", 1)


@on_sqlite
def test_worker_last_seen_while_the_clock_was_ahead_goes_offline(server):
    with step_clock(server, days=365):
        server.worker.claim_run()
    server.advance_clock(hours=1)
    assert [worker["online"] for worker in server.get_overview()["workers"]] == [False]


def test_sign_in_and_link_issued_while_the_clock_was_ahead_expire_on_time(server):
    with step_clock(server, days=365):
        user = WebClient(server, "user")
        link = server.organizer.request_json("POST", "/api/organizers/invitations", {})["path"]
    assert user.is_signed_in and user.get(link).status_code == 200
    server.advance_clock(days=8)
    assert user.get(link).status_code == 404
    server.advance_clock(days=60)
    assert not user.is_signed_in


@on_sqlite
def test_garbage_collection_spares_an_upload_that_only_a_step_made_old(server):
    context = server.context
    jobs = scheduler.build_server_jobs(context.unit_of_work, context.blob_store, context.mailer)
    [job] = [job for job in jobs if job.name == "collect_garbage"]
    TeamClient(server, "A").upload_blob(b"layer").raise_for_status()
    with step_clock(server, days=30):
        job.function()
        job.function()
    assert context.blob_store.get_blob_path(compute_digest(b"layer")).exists()


def test_rate_limit_forgets_attempts_from_a_clock_that_was_ahead(monkeypatch):
    limiter, limit = RateLimiter(), RateLimit.RESETS_PER_ACCOUNT
    future_time = time.time() + timedelta(days=365).total_seconds()
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: future_time)
        for _ in range(3):
            limiter.record_attempt(limit, "user")
    for _ in range(3):
        limiter.record_attempt(limit, "user")
    with pytest.raises(QuotaExceededError):
        limiter.record_attempt(limit, "user")


def test_jobs_keep_running_after_the_system_clock_steps_back(monkeypatch):
    class PastDatetime(datetime):
        @classmethod
        def now(cls, tz=None):
            return super().now(tz) - timedelta(days=1)

    call_semaphore, datetime_class = threading.Semaphore(0), datetime
    with scheduler.run_periodic_jobs([scheduler.PeriodicJob("job", call_semaphore.release, 0.01)]):
        past_time = time.time() - timedelta(days=1).total_seconds()
        monkeypatch.setattr(time, "time", lambda: past_time)
        for module in list(sys.modules.values()):
            if getattr(module, "__dict__", {}).get("datetime") is datetime_class:
                monkeypatch.setattr(module, "datetime", PastDatetime)
        while call_semaphore.acquire(blocking=False):
            pass
        assert all(call_semaphore.acquire(timeout=10) for _ in range(5))
