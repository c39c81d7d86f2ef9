"""Quotas on hidden runs.

A submission counts against the quota as soon as it is created, so concurrent submissions cannot
exceed the limit. The submission stops counting if its hidden run never starts a container.
"""

from datetime import datetime, timedelta

from sqlalchemy import or_
from sqlmodel import Session, col, select

from housecall_core.schemas.teams import QuotaWindow
from housecall_server.errors import QuotaExceededError
from housecall_server.models.runs import Submission
from housecall_server.models.teams import Team

_WINDOW_DURATIONS = {"day": timedelta(days=1), "week": timedelta(weeks=1)}
_WINDOW_LABELS = {"day": "a day", "week": "a week", "phase": "in this phase", "total": "in all"}


def compute_quota_windows(session: Session, team: Team, now: datetime) -> dict[str, QuotaWindow]:
    """Return the usage of each quota window, keyed by "day", "week", "total" or "phase"."""
    counted_submissions = session.exec(
        select(Submission.submitted_at, Submission.phase)
        .where(Submission.team_id == team.id, ~col(Submission.dry_run_only))
        .where(or_(col(Submission.refunded_at).is_(None), col(Submission.refunded_at) > now))
        .order_by(col(Submission.submitted_at))
    ).all()
    spec = team.challenge.spec
    limits, phase = dict(spec.quota), spec.get_latest_phase(now)
    if phase:
        phase_limits = phase.quota.model_dump(exclude_none=True)
        limits |= {
            "phase" if name == "total" else name: limit for name, limit in phase_limits.items()
        }
    windows = {}
    for name, limit in limits.items():
        duration = _WINDOW_DURATIONS.get(name)
        submission_times = [
            submitted_at
            for submitted_at, phase_name in counted_submissions
            # A clock that was ahead leaves a future `submitted_at`. With `abs`, such a submission
            # counts only within `duration` of that time, so it cannot block the team for long.
            if duration is None or abs(now - submitted_at) < duration
            if name != "phase" or (phase and phase_name == phase.name)
        ]
        # Usage can exceed the limit if an organizer has lowered the limit.
        excess_count = max(len(submission_times) - limit, 0)
        windows[name] = QuotaWindow(
            limit=limit,
            left=max(limit - len(submission_times), 0),
            renews_at=submission_times[excess_count] + duration
            if duration and submission_times and limit
            else None,
        )
    return windows


def require_remaining_quota(session: Session, team: Team, now: datetime) -> None:
    """Raise QuotaExceededError if a window is exhausted, naming the window that renews last."""
    exhausted_windows = {
        name: window
        for name, window in compute_quota_windows(session, team, now).items()
        if not window.left
    }
    if not exhausted_windows:
        return
    name = max(
        exhausted_windows,
        key=lambda key: (
            exhausted_windows[key].renews_at is None,
            exhausted_windows[key].renews_at or now,
        ),
    )
    window = exhausted_windows[name]
    renewal_hint = (
        f" It renews at {window.renews_at:%Y-%m-%d %H:%M:%S} UTC." if window.renews_at else ""
    )
    raise QuotaExceededError(
        f"Your team has used its quota of {window.limit} {_WINDOW_LABELS[name]}.{renewal_hint} "
        "Dry runs are free: submit with --dry-run-only."
    )
