"""Detects a step of the wall clock, and repairs the times written while the clock was ahead."""

import time
from collections.abc import Callable
from datetime import datetime, timedelta

from sqlmodel import Session, col, select, update

from housecall_core.states import RunState
from housecall_server.accounts.one_time_links import LIFETIME_BY_PURPOSE
from housecall_server.accounts.users import LOGIN_SESSION_LIFETIME
from housecall_server.models.accounts import LoginSession, OneTimeToken
from housecall_server.models.challenges import Worker
from housecall_server.models.runs import Run
from housecall_server.runs.lifecycle import LEASE_DURATION
from housecall_server.visibility import get_next_tick


class ClockStepDetector:
    """Compares the wall clock `clock` with the monotonic clock, which never steps."""

    def __init__(self, clock: Callable[[], datetime]) -> None:
        self._clock = clock
        self._offset_seconds = self._read_offset_seconds()

    def measure_step(self) -> timedelta:
        """Return the wall clock's net step since the previous call. A forward step is positive."""
        previous_offset_seconds = self._offset_seconds
        self._offset_seconds = self._read_offset_seconds()
        return timedelta(seconds=self._offset_seconds - previous_offset_seconds)

    def _read_offset_seconds(self) -> float:
        return self._clock().timestamp() - time.monotonic()


def clamp_future_worker_times(session: Session, now: datetime) -> None:
    """Cap each lease's expiry and each worker's status times at the latest value possible at `now`.

    A clock that was ahead leaves later values. Until the clock reached those values, a dead worker
    would keep its run and be shown as online.
    """
    latest_expiry = now + LEASE_DURATION
    runs_query = select(Run).where(
        Run.state == RunState.RUNNING, col(Run.lease_expires_at) > latest_expiry
    )
    for run in session.exec(runs_query).all():
        run.lease_expires_at = latest_expiry
    for worker in session.exec(select(Worker)).all():
        next_tick = get_next_tick(now, worker.hold_seconds)
        worker.seen_at = worker.seen_at and min(worker.seen_at, now)
        worker.declines_from = worker.declines_from and min(worker.declines_from, next_tick)
        worker.declines_until = worker.declines_until and min(worker.declines_until, next_tick)


def shorten_future_expiry_times(session: Session, now: datetime) -> None:
    """Make each sign-in and each one-time link expire at most one lifetime after `now`."""
    connection = session.connection()
    latest_expiry = now + LOGIN_SESSION_LIFETIME
    connection.execute(
        update(LoginSession)
        .where(col(LoginSession.expires_at) > latest_expiry)
        .values(expires_at=latest_expiry)
    )
    for purpose, lifetime in LIFETIME_BY_PURPOSE.items():
        latest_expiry = now + lifetime
        connection.execute(
            update(OneTimeToken)
            .filter_by(purpose=purpose)
            .where(col(OneTimeToken.expires_at) > latest_expiry)
            .values(expires_at=latest_expiry)
        )
