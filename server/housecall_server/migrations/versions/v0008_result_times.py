"""Fixed result times, a team's own time limit, and AUPRC's interval in place of its resamples."""

import sqlalchemy as sa
from alembic import op

from housecall_core.ranking import (
    compute_percentile_interval,
    round_interval_outward,
    to_millionths,
)
from housecall_server.scores import decode_resamples

revision = "0008"
down_revision = "0007"

_BATCH_ROW_COUNT = 500


def upgrade() -> None:
    op.add_column("submission", sa.Column("time_limit_seconds", sa.Integer(), nullable=True))
    op.add_column("run", sa.Column("time_limit_seconds", sa.Integer(), nullable=True))
    op.add_column("run", sa.Column("container_started_at", sa.DateTime(timezone=True)))
    with op.batch_alter_table("worker") as batch:
        batch.drop_column("no_dry_runs_until")

    # Both databases would otherwise leave the bytes of a dropped column in their files.
    is_sqlite = op.get_bind().dialect.name == "sqlite"
    if is_sqlite:
        op.execute("PRAGMA secure_delete = ON")
        op.execute("PRAGMA journal_size_limit = 0")
    for table_name, key_name in (("score", "run_id"), ("ensemble", "version_id")):
        _replace_auprc_resamples(table_name, key_name)
        if not is_sqlite:
            op.execute(f"CLUSTER {table_name} USING pk_{table_name}")  # This rewrites the table.


def _replace_auprc_resamples(table_name: str, key_name: str) -> None:
    """Replace the column `auprc_resamples` with the ends of the interval that was published."""
    end_names = ("auprc_low", "auprc_high")
    for name in end_names:
        op.add_column(table_name, sa.Column(name, sa.Integer()))
    table = sa.table(table_name, *map(sa.column, (key_name, "auprc_resamples", *end_names)))
    key, connection = table.c[key_name], op.get_bind()
    batch_query = sa.select(key, table.c.auprc_resamples).order_by(key).limit(_BATCH_ROW_COUNT)
    last_key = -1
    while rows := connection.execute(batch_query.where(key > last_key)).all():
        parameters = []
        for last_key, resamples in rows:
            interval = compute_percentile_interval(decode_resamples(resamples))
            low, high = to_millionths(round_interval_outward(*interval)).tolist()
            parameters.append({"row_key": last_key, "auprc_low": low, "auprc_high": high})
        connection.execute(table.update().where(key == sa.bindparam("row_key")), parameters)
    with op.batch_alter_table(table_name) as batch:
        batch.drop_column("auprc_resamples")
        for name in end_names:
            batch.alter_column(name, existing_type=sa.Integer(), nullable=False)
