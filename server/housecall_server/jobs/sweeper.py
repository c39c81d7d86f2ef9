"""Applies the changes that become due with time, and recovers from lost workers and messages.

The sweep is not a Celery task, since the message that starts such a task could itself be lost.

An outage of the server or the database, or a step of the clock, can expire the leases of healthy
workers. So each of these events starts a grace period of one `LEASE_DURATION`, during which the
sweeper reclaims no lease.
"""

import logging
from collections.abc import Callable
from datetime import datetime, timedelta

from sqlalchemy.exc import OperationalError
from sqlmodel import select

from housecall_server.infrastructure.database import Database
from housecall_server.infrastructure.worker_notifier import PROBE_QUEUE_KEY, WorkerNotifier
from housecall_server.jobs import clock_steps
from housecall_server.models.challenges import Challenge
from housecall_server.phases import rotation
from housecall_server.runs import clock_recovery, dispatch, lifecycle

SWEEP_INTERVAL_SECONDS = 5

_CLOCK_STEP_TOLERANCE = timedelta(seconds=2)

log = logging.getLogger(__name__)


class Sweeper:
    """Reclaims expired leases, reconciles every challenge's runs and notifies workers."""

    def __init__(
        self, database: Database, worker_notifier: WorkerNotifier, clock: Callable[[], datetime]
    ) -> None:
        self._database = database
        self._worker_notifier = worker_notifier
        self._clock = clock
        self._step_detector = clock_steps.ClockStepDetector(clock)
        self._start_grace_period()

    def run_scheduled_sweep(self) -> None:
        """Sweep once, after restarting the grace period for leases if the clock has stepped."""
        if abs(step := self._step_detector.measure_step()) > _CLOCK_STEP_TOLERANCE:
            log.warning("The server's clock stepped by %+.0f s.", step.total_seconds())
            self._start_grace_period()
        self.run_sweep()

    def run_sweep(self) -> None:
        """Sweep once. A failure is logged, and restarts the grace period for leases."""
        try:
            self._correct_future_run_times()
            self._reclaim_expired_leases()
            self._reconcile_challenges()
            self._notify_workers()
        except OperationalError as error:
            log.error("The database is unavailable: %s", error.orig)
            self._start_grace_period()
        except Exception:
            log.exception("A sweep failed.")
            self._start_grace_period()

    def _start_grace_period(self) -> None:
        self._grace_period_end = self._clock() + lifecycle.LEASE_DURATION

    def _correct_future_run_times(self) -> None:
        with self._database.open_write_session() as session:
            clock_recovery.correct_future_times(session, self._clock())

    def _reclaim_expired_leases(self) -> None:
        with self._database.open_write_session() as session:
            now = self._clock()
            clock_steps.clamp_future_worker_times(session, now)
            clock_steps.shorten_future_expiry_times(session, now)
            if now >= self._grace_period_end:
                lifecycle.reclaim_expired_leases(session, now)

    def _reconcile_challenges(self) -> None:
        with self._database.open_read_session() as session:
            challenge_ids = sorted(session.exec(select(Challenge.id)))
        # One transaction per challenge lets requests take the write lock in between.
        for challenge_id in challenge_ids:
            with self._database.open_write_session() as session:
                challenge = session.get_one(Challenge, challenge_id)
                rotation.reconcile_runs(session, challenge, self._clock())

    def _notify_workers(self) -> None:
        with self._database.open_read_session() as session:
            queue_keys = dispatch.list_pending_queue_keys(session)
        self._worker_notifier.notify_workers(*queue_keys)
        if not self._worker_notifier.is_broker_reachable:
            # The probe detects the broker's recovery even when no run is queued.
            self._worker_notifier.notify_workers(PROBE_QUEUE_KEY)
