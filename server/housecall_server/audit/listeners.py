"""Session listeners that record every write in the audit log, so that no route can omit it.

The log must not reveal what the API hides, and a record's timestamp would reveal a held run's
duration. A run's end is therefore recorded only when that end becomes visible to participants.
"""

from collections.abc import Awaitable, Callable, Iterable, Mapping, MutableMapping
from contextvars import ContextVar
from typing import Any, cast

from pydantic_core import to_jsonable_python
from sqlalchemy import Delete, Result, Update, event, insert, inspect
from sqlalchemy.orm import InstanceState, ORMExecuteState
from sqlmodel import Session, col, delete, select

from housecall_core.states import RunState
from housecall_server.audit import log as audit_log
from housecall_server.infrastructure.database import Database, WriteSession
from housecall_server.models.audit import PendingRunAudit
from housecall_server.models.challenges import DataVersion
from housecall_server.models.runs import Run, Score
from housecall_server.scores import round_scores
from housecall_server.visibility import get_shown_retrain_reason, get_visible_state

# Users are recorded by ID only, since personal data could never be erased from the log.
AUDITED_COLUMNS = {
    table: columns.split()
    for table, columns in {
        "account": "id email_verified",
        "challenge": "id name site_id rules",
        "data_version": "id challenge_id site_id name digest synthetic for_dry_runs phase rerun "
        "final sealed withdrawn purged download",
        "ensemble": "version_id method teams approved_at",
        "link": "id purpose account_id team_id challenge_id expires_at",
        "member": "id account_id team_id approved",
        "organizer": "id account_id challenge_id",
        "run": "id submission_id cancelled",
        "sign_in": "account_id",
        "site": "id name platform hold_seconds",
        "site_report": "version_id digest approved_at",
        "submission": "id team_id image bundled_model dry_run_only gpu phase chosen",
        "tag": "team_id repository name digest",
        "team": "id challenge_id name slug baseline standing",
        "token": "id role team_id site_id challenge_id account_id",
        "worker": "id site_id name slots gpus takes_dry takes_hidden sandboxed hold_seconds",
    }.items()
}

# The ASGI types are spelled out, since this layer does not import the web framework.
type _Scope = MutableMapping[str, Any]
type _AsgiApp = Callable[[_Scope, Any, Any], Awaitable[None]]

_PENDING_EVENTS_KEY = "pending_audit_events"
_ENDED_RUN_BATCH_SIZE = 200

_request_scope: ContextVar[_Scope | None] = ContextVar("request_scope", default=None)
_default_actor: ContextVar[str] = ContextVar("default_actor", default="operator")


def build_audit_actor_middleware(app: _AsgiApp) -> _AsgiApp:
    """Wrap `app` so that the listeners can read the actor from `request.state.actor`."""

    async def call_with_scope(scope: _Scope, receive: Any, send: Any) -> None:
        scope.setdefault("state", {})
        token = _request_scope.set(scope)
        try:
            await app(scope, receive, send)
        finally:
            _request_scope.reset(token)

    return call_with_scope


def set_server_actor() -> None:
    """Attribute this thread's writes to the server.

    Other writes outside a request come from the command line, and are attributed to the operator.
    """
    _default_actor.set(audit_log.SERVER_ACTOR)


def _get_actor() -> str:
    scope = _request_scope.get()
    return scope["state"].get("actor", "visitor") if scope else _default_actor.get()


def record_audit_event(session: Session, action: str, details: Mapping[str, Any]) -> None:
    """Queue an event, which is appended to the audit log when `session` commits."""
    session.info.setdefault(_PENDING_EVENTS_KEY, []).append(
        audit_log.AuditEvent(action, to_jsonable_python(details))
    )


def _record_row_event(
    session: Session, table: str, verb: str, row: Any, changed_columns: Iterable[str] = ()
) -> None:
    details = {column: getattr(row, column) for column in AUDITED_COLUMNS[table]}
    record_audit_event(
        session,
        f"{table}.{verb}",
        details | ({"changed": changed_columns} if changed_columns else {}),
    )


def _record_row_change(session: Session, table: str, row: Any, state: InstanceState[Any]) -> None:
    def has_changed(column: str) -> bool:
        return state.attrs[column].history.has_changes()

    if table == "run" and row.shown_ended_at and has_changed("shown_ended_at"):
        connection = session.connection()
        connection.execute(delete(PendingRunAudit).where(col(PendingRunAudit.run_id) == row.id))
        connection.execute(insert(PendingRunAudit), {"run_id": row.id})
    if table == "account" and has_changed("password_hash"):
        record_audit_event(session, "account.password_set", {"id": row.id})
    # `refunded_at` is in the future if the refund is for a held run whose end is not yet visible.
    # Such a refund is given only if no container started. An audit record of the refund would
    # therefore reveal, before the run's visible end, that no container started.
    is_refunded = table == "submission" and row.refunded_at and has_changed("refunded_at")
    if is_refunded and row.refunded_at <= session.info["clock"]():
        record_audit_event(session, "submission.refunded", {"id": row.id})
    changed_columns = list(filter(has_changed, AUDITED_COLUMNS[table]))
    if changed_columns and not (table == "run" and row.version.sealed):
        _record_row_event(session, table, "changed", row, changed_columns)


@event.listens_for(WriteSession, "after_flush")
def _record_flushed_rows(session: Session, _context: object) -> None:
    rows_by_verb = {"removed": session.deleted, "added": session.new, "changed": session.dirty}
    for verb, rows in rows_by_verb.items():
        for row in rows:
            if (table := row.__tablename__) not in AUDITED_COLUMNS:
                continue
            if verb == "changed":
                _record_row_change(session, table, row, inspect(row))
            elif table != "run":
                _record_row_event(session, table, verb, row)


@event.listens_for(WriteSession, "do_orm_execute")
def _record_bulk_statement(execution: ORMExecuteState) -> Result[Any] | None:
    """Record the rows that a bulk UPDATE or DELETE changes, since no flush reports them."""
    statement, session = execution.statement, cast(Session, execution.session)
    if not isinstance(statement, Update | Delete):
        return None
    table = statement.entity_description["table"]
    if table.name not in AUDITED_COLUMNS:
        return None
    session.flush()
    query = table.select()
    if statement.whereclause is not None:
        query = query.where(statement.whereclause)
    old_rows = session.connection().execute(query.order_by(*table.primary_key)).all()
    result = execution.invoke_statement()
    for old_row in old_rows:
        primary_key = {column.name: getattr(old_row, column.name) for column in table.primary_key}
        new_row = session.connection().execute(table.select().filter_by(**primary_key)).first()
        if new_row is None:
            # Deleting expired rows is cleanup, and not an action of the request's principal.
            if "expires_at" not in table.c or old_row.expires_at > session.info["clock"]():
                _record_row_event(session, table.name, "removed", old_row)
        elif changed_columns := [
            column_name
            for column_name in AUDITED_COLUMNS[table.name]
            if getattr(old_row, column_name) != getattr(new_row, column_name)
        ]:
            _record_row_event(session, table.name, "changed", new_row, changed_columns)
    return result


@event.listens_for(WriteSession, "before_commit")
def _write_pending_events(session: Session) -> None:
    session.flush()
    if events := session.info.pop(_PENDING_EVENTS_KEY, None):
        audit_log.append_audit_events(
            session, events, actor=_get_actor(), now=session.info["clock"]()
        )


def record_ended_runs(database: Database) -> None:
    """Record the runs whose end has become visible.

    They are recorded in ID order, since the order in which they actually ended must stay hidden.
    """
    now = database.clock()
    due_query = (
        select(Run, PendingRunAudit)
        .join(PendingRunAudit)
        .join(DataVersion)
        .where(col(Run.shown_ended_at) <= now, ~col(DataVersion.sealed))
        .order_by(col(Run.id))
    )
    with database.open_read_session() as session:
        if not session.exec(due_query.limit(1)).first():
            return
    with database.open_write_session() as session:
        for run, pending_audit in session.exec(due_query.limit(_ENDED_RUN_BATCH_SIZE)).all():
            state = get_visible_state(run, now)
            details: dict[str, Any] = {
                "id": run.id,
                "submission_id": run.submission_id,
                "version_id": run.version_id,
                "kind": run.kind,
                "state": state,
            }
            if state is RunState.SCORED and not run.withheld:
                details |= round_scores(session.get_one(Score, run.id)).model_dump()
            elif state is RunState.FAILED:
                details["reason"] = run.reason
            if retrain_reason := get_shown_retrain_reason(run, now):
                details["retrain_reason"] = retrain_reason
            record_audit_event(session, "run.ended", details)
            session.delete(pending_audit)
