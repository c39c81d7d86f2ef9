"""The audit log's tables."""

from sqlmodel import Field, SQLModel


class AuditEntry(SQLModel, table=True):
    __tablename__ = "audit_entry"

    number: int = Field(primary_key=True, sa_column_kwargs={"autoincrement": False})
    at: str
    actor: str
    action: str
    details: str  # JSON
    hash: str


class AuditHead(SQLModel, table=True):
    """The single row that holds the last record's checkpoint.

    A new record takes its number and its predecessor's hash from this row, not from the last row of
    `audit_entry`. If the log's last records are deleted, their numbers are therefore never reused,
    and verification detects the gap.
    """

    __tablename__ = "audit_head"

    hash: str = Field(primary_key=True)
    number: int


class PendingRunAudit(SQLModel, table=True):
    """Marks a run whose end is not yet in the audit log.

    The end is recorded only once the run's outcome is visible to participants.
    """

    __tablename__ = "audit_due"

    run_id: int = Field(foreign_key="run.id", primary_key=True)
