"""Corrects the times that were written to runs while the server's clock was ahead.

Each such time has an upper bound: the value that the same event would get if it happened now. A
time above its bound was written while the clock was ahead, and is lowered to that bound. The event
has already happened, so a corrected time never shows the event early.
"""

from datetime import datetime
from typing import Any

from sqlalchemy.orm import lazyload
from sqlmodel import Session, col, func, select, update

from housecall_server.models.runs import Run, Submission
from housecall_server.visibility import (
    build_leased_and_visibly_unfinished_filter,
    compute_visible_end_time,
    compute_visible_start_time,
)


def correct_future_times(session: Session, now: datetime) -> None:
    """Correct the start, end and refund times of runs. With a correct clock, nothing changes."""
    # The `shown_ended_at` condition adds the runs that were cancelled before their first attempt.
    is_candidate = build_leased_and_visibly_unfinished_filter(now) | (col(Run.shown_ended_at) > now)
    for run in session.exec(select(Run).where(is_candidate).options(lazyload("*"))).all():
        if corrections := _compute_corrections(run, now):
            # Executing on the connection bypasses the audit listener. A run's end may already have
            # been recorded while the clock was ahead, and the listener would record that end again.
            statement = update(Run).where(col(Run.id) == run.id).values(corrections)
            session.connection().execute(statement)
            session.expire(run)
    _correct_refund_times(session, now)


def _compute_corrections(run: Run, now: datetime) -> dict[str, Any]:
    """Return the upper bound, by column name, of each time of `run` that exceeds its bound."""
    # The result times are computed from `container_started_at`, so that column is corrected first.
    corrected_run = Run(**run.model_dump())
    if run.container_started_at:
        corrected_run.container_started_at = min(run.container_started_at, now)
    upper_bounds = {
        "claimed_at": now,
        "container_started_at": now,
        "shown_running_at": compute_visible_start_time(now, run.hold_seconds),
        "shown_ended_at": compute_visible_end_time(corrected_run, now),
    }
    return {
        name: upper_bound
        for name, upper_bound in upper_bounds.items()
        if (timestamp := getattr(run, name)) and timestamp > upper_bound
    }


def _correct_refund_times(session: Session, now: datetime) -> None:
    """Lower each future `refunded_at` to its upper bound.

    The bound is the latest `shown_ended_at` of the submission's runs, excluding reruns, or `now` if
    `now` is later.
    """
    last_visible_end = (
        select(func.max(Run.shown_ended_at))
        .where(Run.submission_id == Submission.id, ~col(Run.rerun))
        .scalar_subquery()
    )
    query = select(Submission, last_visible_end).where(col(Submission.refunded_at) > now)
    for submission, ended_at in session.exec(query).all():
        upper_bound = max(ended_at or now, now)
        if submission.refunded_at and submission.refunded_at > upper_bound:
            statement = update(Submission).where(col(Submission.id) == submission.id)
            session.connection().execute(statement.values(refunded_at=upper_bound))
            session.expire(submission)
