"""Reads and appends to the server's audit log. `listeners` decides which events are recorded."""

import json
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import insert, inspect, update
from sqlmodel import Session, col, select

from housecall_core import audit_chain
from housecall_core.errors import InputError
from housecall_server.infrastructure.database import Database
from housecall_server.models.audit import AuditEntry, AuditHead

SERVER_ACTOR = "server"  # the actor of periodic jobs

_PAGE_ROW_COUNT = 1000

# These statements are built once, since every audited write executes them.
_SELECT_HEAD_STATEMENT = select(AuditHead.number, AuditHead.hash)
_UPDATE_HEAD_STATEMENT = update(AuditHead)
_INSERT_RECORDS_STATEMENT = insert(AuditEntry)


class AuditEvent(NamedTuple):
    action: str
    details: dict[str, Any]


def get_audit_head(session: Session) -> audit_chain.AuditCheckpoint:
    """Return the checkpoint of the last audit record."""
    rows = session.connection().execute(_SELECT_HEAD_STATEMENT).all()
    if len(rows) != 1:
        raise audit_chain.AuditChainError(
            f"The audit log's table audit_head should hold one row, but has {len(rows)}."
        )
    return audit_chain.AuditCheckpoint(*rows[0])


def append_audit_events(
    session: Session, events: Sequence[AuditEvent], *, actor: str, now: datetime
) -> None:
    """Append `events` in `session`, so that they commit atomically with the audited change."""
    checkpoint, rows = get_audit_head(session), []
    for action, details in events:
        record = audit_chain.build_audit_record(
            checkpoint, timestamp=now, actor=actor, action=action, details=details
        )
        rows.append(dict(record) | {"details": audit_chain.serialize_canonical_json(details)})
        checkpoint = record.checkpoint
    session.connection().execute(_INSERT_RECORDS_STATEMENT, rows)
    session.connection().execute(_UPDATE_HEAD_STATEMENT, checkpoint._asdict())


def read_audit_checkpoint(database: Database) -> audit_chain.AuditCheckpoint:
    with database.open_read_session() as session:
        if not inspect(session.connection()).has_table(str(AuditHead.__tablename__)):
            raise InputError("This database has no audit log. The server adds one when it starts.")
        return get_audit_head(session)


def iterate_audit_records(database: Database) -> Iterator[audit_chain.AuditRecord]:
    """Yield every record.

    Each page of rows is read in its own transaction, because on SQLite a long read blocks writers.
    """
    first_page_query = select(AuditEntry).order_by(col(AuditEntry.number)).limit(_PAGE_ROW_COUNT)
    page_query = first_page_query
    while True:
        with database.open_read_session() as session:
            rows = session.connection().execute(page_query).all()
        if not rows:
            return
        for row in rows:
            try:
                yield audit_chain.AuditRecord(
                    **row._asdict() | {"details": json.loads(row.details)}
                )
            except ValueError:
                raise audit_chain.build_modified_record_error(row.number) from None
        page_query = first_page_query.where(AuditEntry.number > rows[-1].number)
