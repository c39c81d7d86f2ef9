"""The reports and ensembles that sites have approved."""

from datetime import datetime

from sqlalchemy import JSON
from sqlmodel import Field, SQLModel

from housecall_core.schemas.reports import EnsembleMethod
from housecall_server.models.base import build_text_enum_type


class SiteReport(SQLModel, table=True):
    __tablename__ = "site_report"

    version_id: int = Field(foreign_key="data_version.id", primary_key=True)
    state: str  # the leaderboard digest in the manifest from which the report was built
    digest: str
    approved_at: datetime
    html: bytes  # supplied by the site, and untrusted


class Ensemble(SQLModel, table=True):
    """An ensemble's scores, in the format of `Score`. It belongs to no team, so it has no rank."""

    __tablename__ = "ensemble"

    version_id: int = Field(foreign_key="data_version.id", primary_key=True)
    method: EnsembleMethod = Field(sa_type=build_text_enum_type(EnsembleMethod))
    teams: int
    runs: list[str] = Field(sa_type=JSON)  # the names of the leaderboard's runs at approval
    approved_at: datetime
    auroc: int
    auprc: int
    auroc_resamples: bytes
    auprc_low: int
    auprc_high: int
