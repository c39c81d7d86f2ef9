"""Several sites, GPUs, turns in the queue and the Ladder."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def _flag(name: str) -> sa.Column[bool]:
    return sa.Column(name, sa.Boolean(), nullable=False, server_default=sa.false())


def upgrade() -> None:
    op.add_column("worker", sa.Column("gpus", sa.Integer(), nullable=False, server_default="0"))
    for name in ("seen_at", "declines_from", "declines_until"):
        op.add_column("worker", sa.Column(name, sa.DateTime(timezone=True), nullable=True))
    op.add_column("submission", _flag("gpu"))

    op.add_column("data_version", sa.Column("site_id", sa.Integer(), nullable=True))
    op.execute(
        "UPDATE data_version SET site_id = "
        "(SELECT site_id FROM challenge WHERE challenge.id = data_version.challenge_id)"
    )
    with op.batch_alter_table("data_version") as batch_op:
        batch_op.alter_column("site_id", existing_type=sa.Integer(), nullable=False)
        batch_op.create_foreign_key(op.f("fk_data_version_site_id"), "site", ["site_id"], ["id"])
        batch_op.drop_constraint(op.f("uq_data_version_challenge_id_name"), type_="unique")
        batch_op.create_unique_constraint(
            op.f("uq_data_version_challenge_id_site_id_name"), ["challenge_id", "site_id", "name"]
        )

    op.add_column("run", _flag("gpu"))
    op.add_column("run", _flag("withheld"))
    op.add_column("run", sa.Column("turn", sa.Integer(), nullable=False, server_default="0"))
    op.add_column("run", sa.Column("usage", sa.JSON(), nullable=True))
    op.drop_index("ix_run_site_id_state_kind_rerun_id", "run")
    op.drop_index("ix_run_shown_ended_at", "run")
    op.create_index(
        "ix_run_queue", "run", ["state", "site_id", "kind", "gpu", "rerun", "turn", "id"]
    )
    op.create_index(
        "ix_run_started", "run", ["site_id", "kind", "rerun", "shown_running_at", "turn"]
    )
    op.create_index("ix_run_ended", "run", ["shown_ended_at", "attempt"])
