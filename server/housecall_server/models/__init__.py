"""The ORM models. No table has a column for a patient row, a label or a prediction.

They share one package because most queries join Run, Submission, Team and Challenge.
"""

from sqlmodel import SQLModel

from housecall_server.models import accounts, audit, challenges, registry, reports, runs, teams

__all__ = ["METADATA", "accounts", "audit", "challenges", "registry", "reports", "runs", "teams"]

METADATA = SQLModel.metadata
