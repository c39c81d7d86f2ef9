"""The order of a site's queue: round-robin, with one run per team in each round.

A run's round (`Run.turn`) is fixed when it is queued, so a claim reads only the head of an index.
Teams can infer a run's round from its queue position, so the round is computed only from state that
is already visible.
"""

from datetime import datetime

from sqlalchemy import tuple_
from sqlmodel import Session, col, func, select

from housecall_server.models.challenges import DataVersion
from housecall_server.models.runs import Run, Submission
from housecall_server.visibility import build_visibly_queued_filter

QUEUE_ORDER = (col(Run.rerun), col(Run.turn), col(Run.id))


def compute_next_queue_round(session: Session, team_id: int, run: Run, now: datetime) -> int:
    """Return the later of the queue's current round and the round after the team's last run."""
    rounds_query = select(Run.turn).where(Run.site_id == run.site_id, Run.kind == run.kind)
    # Unlike `NOT rerun`, `rerun = false` lets the query use `ix_run_started`.
    is_first_run = col(Run.rerun) == False  # noqa: E712
    current_round = session.exec(
        rounds_query.where(is_first_run, col(Run.shown_running_at) <= now)
        .order_by(col(Run.shown_running_at).desc(), col(Run.turn).desc())
        .limit(1)
    ).first()
    team_submission_ids = select(Submission.id).where(Submission.team_id == team_id)
    last_rounds = session.exec(
        select(Run.site_id, Run.kind, func.max(Run.turn))
        .where(col(Run.submission_id).in_(team_submission_ids))
        .group_by(col(Run.site_id), col(Run.kind))
    )
    last_team_round = next(
        (
            queue_round
            for *site_and_kind, queue_round in last_rounds
            if site_and_kind == [run.site_id, run.kind]
        ),
        0,
    )
    return max(current_round or 0, last_team_round + 1)


def get_queue_position(session: Session, run: Run, now: datetime) -> int:
    """Return the 1-based position of `run` among the visibly queued runs of its site and kind."""
    sealed_version_ids = select(DataVersion.id).where(col(DataVersion.sealed))
    runs_ahead_query = select(func.count()).where(
        Run.site_id == run.site_id,
        Run.kind == run.kind,
        tuple_(*QUEUE_ORDER) < (run.rerun, run.turn, run.id),
        build_visibly_queued_filter(now),
        col(Run.version_id).not_in(sealed_version_ids),
    )
    return session.exec(runs_ahead_query).one() + 1
