"""Approval of members, verified e-mail addresses, and separate names for dry-run workers."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    for table, column in [("account", "email_verified"), ("member", "approved")]:
        op.add_column(
            table, sa.Column(column, sa.Boolean(), nullable=False, server_default=sa.false())
        )
    op.execute("UPDATE member SET approved = true")

    with op.batch_alter_table("worker") as batch_op:
        batch_op.drop_constraint(op.f("uq_worker_site_id_name"), type_="unique")
        batch_op.create_unique_constraint(
            op.f("uq_worker_site_id_name_takes_hidden"), ["site_id", "name", "takes_hidden"]
        )
