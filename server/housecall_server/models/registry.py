"""The tables of blob ownership, uploads and tags, for storage quotas and garbage collection."""

from datetime import datetime

from sqlalchemy import BigInteger
from sqlmodel import Field, SQLModel


class BlobUpload(SQLModel, table=True):
    """A team's last upload of a blob.

    If no `Blob` row has the same `team_id` and `digest`, this row makes the blob's file a candidate
    for deletion by garbage collection.
    """

    __tablename__ = "receipt"

    team_id: int = Field(foreign_key="team.id", primary_key=True)
    digest: str = Field(primary_key=True)
    unpacked_size: int = Field(sa_type=BigInteger)
    sent_at: datetime


class Blob(SQLModel, table=True):
    """Proof that a team has uploaded a blob. Knowing the digest alone gives a team no access."""

    __tablename__ = "blob"

    team_id: int = Field(foreign_key="team.id", primary_key=True)
    digest: str = Field(primary_key=True)
    size: int = Field(sa_type=BigInteger)
    manifest_type: str | None = None
    # Client-supplied digest of the uncompressed layer. It is untrusted; the worker verifies it.
    diff_id: str | None = None


class Tag(SQLModel, table=True):
    __tablename__ = "tag"

    team_id: int = Field(foreign_key="team.id", primary_key=True)
    repository: str = Field(primary_key=True)
    name: str = Field(primary_key=True)
    digest: str
