"""Runs the server's periodic jobs, each in its own thread."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

from sqlalchemy.exc import OperationalError

from housecall_core import audit_chain
from housecall_server.audit import listeners
from housecall_server.audit import log as audit_log
from housecall_server.infrastructure.database import Database
from housecall_server.infrastructure.unit_of_work import UnitOfWork
from housecall_server.jobs import broker_users, log_retention, sweeper
from housecall_server.jobs.clock_steps import ClockStepDetector
from housecall_server.notifications import run_results
from housecall_server.notifications.smtp import SmtpMailer
from housecall_server.registry import garbage_collection
from housecall_server.registry.blob_store import BlobStore

_GARBAGE_COLLECTION_PAUSE = timedelta(days=1)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PeriodicJob:
    """A function to call repeatedly, with `interval_seconds` between one call and the next."""

    name: str
    function: Callable[[], object]
    interval_seconds: float
    run_at_startup: bool = False


def build_server_jobs(
    unit_of_work: UnitOfWork, blob_store: BlobStore, mailer: SmtpMailer
) -> list[PeriodicJob]:
    """Return the server's jobs.

    Call this function at start-up. It creates the sweeper, which reclaims no lease during the first
    `LEASE_DURATION` after its creation.
    """
    database, clock = unit_of_work.database, unit_of_work.clock
    jobs = [
        PeriodicJob(
            "sweep",
            sweeper.Sweeper(database, unit_of_work.worker_notifier, clock).run_scheduled_sweep,
            interval_seconds=sweeper.SWEEP_INTERVAL_SECONDS,
            run_at_startup=True,
        ),
        PeriodicJob(
            "record_ended_runs", partial(listeners.record_ended_runs, database), interval_seconds=5
        ),
        PeriodicJob(
            "log_audit_checkpoint", _CheckpointLogger(database).log_checkpoint, interval_seconds=60
        ),
        PeriodicJob(
            "expire_dry_run_logs",
            partial(log_retention.expire_dry_run_logs, database),
            interval_seconds=300,
        ),
        PeriodicJob(
            "collect_garbage",
            _GarbageCollector(database, blob_store).collect_garbage,
            interval_seconds=1800,
        ),
    ]
    if unit_of_work.worker_notifier.has_user_accounts:
        jobs.append(
            PeriodicJob(
                "update_broker_users",
                partial(broker_users.update_broker_users, database, unit_of_work.worker_notifier),
                interval_seconds=2,
                run_at_startup=True,
            )
        )
    if mailer.is_configured:
        jobs.append(
            PeriodicJob(
                "send_result_emails",
                lambda: run_results.send_pending_result_emails(database, mailer, clock()),
                interval_seconds=run_results.POLL_INTERVAL_SECONDS,
            )
        )
    return jobs


@contextmanager
def run_periodic_jobs(jobs: Sequence[PeriodicJob]) -> Iterator[None]:
    """Run `jobs` in background threads. On exit, wait for the calls that are in progress."""
    stop_event = threading.Event()
    # With one thread per job, a slow job can never delay the sweeper.
    with ThreadPoolExecutor(
        len(jobs), thread_name_prefix="job", initializer=listeners.set_server_actor
    ) as executor:
        try:
            for job in jobs:
                executor.submit(_repeat_job, job, stop_event)
            yield
        finally:
            stop_event.set()


def _repeat_job(job: PeriodicJob, stop_event: threading.Event) -> None:
    if job.run_at_startup:
        _run_job(job)
    # `wait` uses the monotonic clock, so a step of the wall clock delays no job.
    while not stop_event.wait(job.interval_seconds):
        _run_job(job)


def _run_job(job: PeriodicJob) -> None:
    try:
        job.function()
    except OperationalError:
        pass  # The sweeper logs a database outage, once for all jobs.
    except Exception:
        log.exception("The periodic job %s failed.", job.name)


class _GarbageCollector:
    """Collects garbage, but pauses for `_GARBAGE_COLLECTION_PAUSE` after the clock steps forward.

    A clock that is wrongly ahead makes new uploads look expired, and a deletion cannot be undone.
    """

    def __init__(self, database: Database, blob_store: BlobStore) -> None:
        self._database = database
        self._blob_store = blob_store
        self._step_detector = ClockStepDetector(database.clock)
        self._paused_until = time.monotonic()

    def collect_garbage(self) -> None:
        if self._step_detector.measure_step() > timedelta(minutes=5):
            self._paused_until = time.monotonic() + _GARBAGE_COLLECTION_PAUSE.total_seconds()
        if time.monotonic() >= self._paused_until:
            garbage_collection.collect_garbage(self._database, self._blob_store)


class _CheckpointLogger:
    """Copies the audit checkpoint to the server's log, where a database user cannot rewrite it."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._last_logged_checkpoint = audit_chain.GENESIS_CHECKPOINT

    def log_checkpoint(self) -> None:
        checkpoint = audit_log.read_audit_checkpoint(self._database)
        if checkpoint != self._last_logged_checkpoint:
            log.info("The audit log's anchor is %s", checkpoint, extra={"anchor": str(checkpoint)})
            self._last_logged_checkpoint = checkpoint
