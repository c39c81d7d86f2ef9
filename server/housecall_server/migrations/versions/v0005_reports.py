"""Reports and ensembles."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def _one_for_each_version(table: str, **columns: sa.types.TypeEngine[Any]) -> None:
    op.create_table(
        table,
        sa.Column("version_id", sa.Integer(), nullable=False),
        sa.Column("approved_at", sa.DateTime(timezone=True), nullable=False),
        *(sa.Column(name, kind, nullable=False) for name, kind in columns.items()),
        sa.ForeignKeyConstraint(
            ["version_id"], ["data_version.id"], name=op.f(f"fk_{table}_version_id")
        ),
        sa.PrimaryKeyConstraint("version_id", name=op.f(f"pk_{table}")),
    )


def upgrade() -> None:
    _one_for_each_version(
        "site_report", state=sa.String(), digest=sa.String(), html=sa.LargeBinary()
    )
    _one_for_each_version(
        "ensemble",
        method=sa.String(32),
        teams=sa.Integer(),
        runs=sa.JSON(),
        auroc=sa.Integer(),
        auprc=sa.Integer(),
        auroc_resamples=sa.LargeBinary(),
        auprc_resamples=sa.LargeBinary(),
    )
