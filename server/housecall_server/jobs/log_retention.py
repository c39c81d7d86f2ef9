"""Bounds the storage for dry-run logs, since dry runs have no quota and anyone can submit them."""

from sqlalchemy import ColumnElement
from sqlmodel import col, delete, func, select, update

from housecall_core.states import RunKind
from housecall_server.infrastructure.database import Database
from housecall_server.models.runs import DryRunLog, Run, Submission

RETAINED_LOG_COUNT_PER_TEAM = 100

_EXPIRED_LOG_TEXT = (
    f"[housecall] This log is deleted, since a team keeps its last {RETAINED_LOG_COUNT_PER_TEAM}.\n"
)


def expire_dry_run_logs(database: Database) -> None:
    """Replace each log beyond a team's last RETAINED_LOG_COUNT_PER_TEAM with a short notice."""
    recency_rank = func.row_number().over(
        partition_by=col(Submission.team_id), order_by=col(Run.id).desc()
    )
    ended_runs = (
        select(Run.id, recency_rank.label("recency_rank"))
        .join(Submission)
        .where(Run.kind == RunKind.DRY, col(Run.shown_ended_at).is_not(None))
        .subquery()
    )
    is_expired: ColumnElement[bool] = col(DryRunLog.run_id).in_(
        select(ended_runs.c.id).where(ended_runs.c.recency_rank > RETAINED_LOG_COUNT_PER_TEAM)
    )
    first_chunk_ids = (
        select(func.min(DryRunLog.id)).where(is_expired).group_by(col(DryRunLog.run_id))
    )
    with database.open_write_session() as session:
        connection = session.connection()
        connection.execute(
            delete(DryRunLog).where(
                is_expired, col(DryRunLog.id).not_in(first_chunk_ids.correlate(None))
            )
        )
        connection.execute(
            update(DryRunLog)
            .where(is_expired, col(DryRunLog.text) != _EXPIRED_LOG_TEXT)
            .values(text=_EXPIRED_LOG_TEXT)
        )
