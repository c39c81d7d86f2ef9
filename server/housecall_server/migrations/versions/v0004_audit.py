"""The audit log, and a receipt for each blob."""

from datetime import UTC, datetime

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "audit_entry",
        sa.Column("number", sa.Integer(), autoincrement=False, nullable=False),
        *(
            sa.Column(name, sa.String(), nullable=False)
            for name in ("at", "actor", "action", "details", "hash")
        ),
        sa.PrimaryKeyConstraint("number", name="pk_audit_entry"),
    )
    head = op.create_table(
        "audit_head",
        sa.Column("hash", sa.String(), nullable=False),
        sa.Column("number", sa.Integer(), nullable=False),
        sa.PrimaryKeyConstraint("hash", name="pk_audit_head"),
    )
    op.bulk_insert(head, [{"number": 0, "hash": "0" * 64}])
    op.create_table(
        "audit_due",
        sa.Column("run_id", sa.Integer(), nullable=False),
        sa.ForeignKeyConstraint(["run_id"], ["run.id"], name="fk_audit_due_run_id"),
        sa.PrimaryKeyConstraint("run_id", name="pk_audit_due"),
    )
    moment = sa.DateTime(timezone=True)
    receipt = op.create_table(
        "receipt",
        sa.Column("team_id", sa.Integer(), nullable=False),
        sa.Column("digest", sa.String(), nullable=False),
        sa.Column("unpacked_size", sa.BigInteger(), nullable=False),
        sa.Column("sent_at", moment, nullable=False),
        sa.ForeignKeyConstraint(["team_id"], ["team.id"], name="fk_receipt_team_id"),
        sa.PrimaryKeyConstraint("team_id", "digest", name="pk_receipt"),
    )
    # What these unpack to was never measured. Workers still check it.
    blob = sa.table("blob", sa.column("team_id"), sa.column("digest"), sa.column("size"))
    known = sa.select(*blob.c, sa.literal(datetime.now(UTC), moment))
    op.execute(receipt.insert().from_select(receipt.c.keys(), known))
