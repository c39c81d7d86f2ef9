import logging
import threading
from datetime import timedelta

import pytest
from sqlalchemy.exc import OperationalError

from housecall_server.audit import log as audit_log
from housecall_server.jobs.scheduler import PeriodicJob, run_periodic_jobs
from housecall_server.jobs.sweeper import Sweeper
from housecall_server.models.challenges import Site
from housecall_server.phases import rotation
from housecall_server.runs import lifecycle
from tests.support.server_fixtures import on_sqlite

TIMEOUT_SECONDS = 30


def build_sweeper(server):
    unit_of_work = server.context.unit_of_work
    return Sweeper(unit_of_work.database, unit_of_work.worker_notifier, unit_of_work.clock)


def raise_operational_error(*_arguments):
    raise OperationalError("SELECT 1", None, OSError("connection refused"))


def test_only_startup_jobs_run_before_their_first_interval():
    startup_job_ran, other_job_ran = threading.Event(), threading.Event()
    jobs = [
        PeriodicJob("other", other_job_ran.set, 3600),
        PeriodicJob("startup", startup_job_ran.set, 3600, run_at_startup=True),
    ]
    with run_periodic_jobs(jobs):
        assert startup_job_ran.wait(TIMEOUT_SECONDS)
    assert not other_job_ran.is_set()


def test_a_blocked_job_does_not_overlap_itself_delay_others_or_log(caplog):
    caplog.set_level(logging.DEBUG)
    unblocked, fast_job_calls = threading.Event(), threading.Semaphore(0)
    blocked_job_calls = []

    def block():
        blocked_job_calls.append(None)
        unblocked.wait(TIMEOUT_SECONDS)

    jobs = [
        PeriodicJob("blocked", block, 0.01, run_at_startup=True),
        PeriodicJob("fast", fast_job_calls.release, 0.01),
    ]
    with run_periodic_jobs(jobs):
        assert all(fast_job_calls.acquire(timeout=TIMEOUT_SECONDS) for _ in range(10))
        assert len(blocked_job_calls) == 1
        unblocked.set()
    assert caplog.messages == []


def test_shutdown_waits_for_a_running_job_and_stops_the_threads():
    started, finished = threading.Event(), threading.Event()
    initial_threads = set(threading.enumerate())

    def run_slowly():
        started.set()
        finished.wait(0.2)
        finished.set()

    with run_periodic_jobs([PeriodicJob("slow", run_slowly, 3600, run_at_startup=True)]):
        assert started.wait(TIMEOUT_SECONDS)
    assert finished.is_set()
    assert set(threading.enumerate()) <= initial_threads


@pytest.mark.parametrize(
    ("fail", "expected_messages"),
    [(lambda: 1 / 0, {"The periodic job failing failed."}), (raise_operational_error, set())],
)
def test_a_failed_job_runs_again_and_is_logged_unless_the_database_is_down(
    caplog, fail, expected_messages
):
    calls = threading.Semaphore(0)

    def count_and_fail():
        calls.release()
        fail()

    with run_periodic_jobs([PeriodicJob("failing", count_and_fail, 0.01)]):
        assert all(calls.acquire(timeout=TIMEOUT_SECONDS) for _ in range(2))
    assert set(caplog.messages) == expected_messages


@on_sqlite
def test_writes_by_a_job_are_audited_as_the_server(server):
    committed = threading.Event()

    def add_site():
        with server.database.open_write_session() as session:
            session.add(Site(name="north"))
        committed.set()

    with run_periodic_jobs([PeriodicJob("add_site", add_site, 3600, run_at_startup=True)]):
        assert committed.wait(TIMEOUT_SECONDS)
    *_, record = audit_log.iterate_audit_records(server.database)
    assert (record.action, record.actor) == ("site.added", "server")


@pytest.mark.parametrize("outage", ["server", "database"])
def test_the_sweeper_reclaims_no_lease_for_one_lease_duration_after_an_outage(
    server, monkeypatch, caplog, outage
):
    sweeper = build_sweeper(server)
    server.now += 2 * lifecycle.LEASE_DURATION
    if outage == "server":
        sweeper = build_sweeper(server)
    else:
        with monkeypatch.context() as patch:
            patch.setattr(rotation, "reconcile_runs", raise_operational_error)
            sweeper.run_sweep()
        assert "The database is unavailable: connection refused" in caplog.messages
    # The application's own sweeper runs in other threads, and must not count.
    reclaiming_threads = []
    monkeypatch.setattr(
        lifecycle,
        "reclaim_expired_leases",
        lambda *_: reclaiming_threads.append(threading.current_thread()),
    )
    server.now += lifecycle.LEASE_DURATION - timedelta(seconds=1)
    sweeper.run_sweep()
    assert threading.current_thread() not in reclaiming_threads
    server.advance_clock(seconds=1)
    sweeper.run_sweep()
    assert threading.current_thread() in reclaiming_threads


def test_the_sweeper_reconciles_each_challenge_in_its_own_transaction(server, monkeypatch):
    server.add_challenge("d")
    sessions_by_challenge = {}
    test_thread = threading.current_thread()

    def record_session(session, challenge, _now):
        if threading.current_thread() is test_thread:
            sessions_by_challenge[challenge.name] = session

    monkeypatch.setattr(rotation, "reconcile_runs", record_session)
    build_sweeper(server).run_sweep()
    assert sessions_by_challenge["c"] is not sessions_by_challenge["d"]
