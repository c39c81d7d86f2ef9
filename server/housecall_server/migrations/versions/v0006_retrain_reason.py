"""The reason why a frozen rerun of a bundled model retrained."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column("run", sa.Column("retrain_reason", sa.String(32), nullable=True))
