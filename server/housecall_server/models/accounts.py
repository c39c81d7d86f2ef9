"""Accounts, credentials and role assignments. Every secret is stored as a hash."""

from datetime import datetime
from enum import StrEnum

from sqlalchemy import UniqueConstraint
from sqlmodel import Field, Relationship, SQLModel

from housecall_core.schemas.accounts import Role
from housecall_server.models.base import IdMixin, build_text_enum_type
from housecall_server.models.teams import Team


class Account(IdMixin, table=True):
    __tablename__ = "account"

    email: str = Field(unique=True)
    name: str
    password_hash: str
    registered_at: datetime
    wants_results: bool = True  # whether run results are e-mailed
    email_verified: bool = False


class LoginSession(SQLModel, table=True):
    __tablename__ = "sign_in"

    digest: str = Field(primary_key=True)
    account_id: int = Field(foreign_key="account.id", index=True)
    expires_at: datetime


class Token(IdMixin, table=True):
    __tablename__ = "token"

    digest: str = Field(unique=True)
    role: Role = Field(sa_type=build_text_enum_type(Role))
    team_id: int | None = Field(default=None, foreign_key="team.id")
    site_id: int | None = Field(default=None, foreign_key="site.id")
    # An organizer's token with no `challenge_id` covers every challenge.
    challenge_id: int | None = Field(default=None, foreign_key="challenge.id")
    account_id: int | None = Field(default=None, foreign_key="account.id")
    name: str = ""
    made_at: datetime | None = None


class Member(IdMixin, table=True):
    __tablename__ = "member"
    __table_args__ = (UniqueConstraint("account_id", "challenge_id"),)

    account_id: int = Field(default=None, foreign_key="account.id")
    challenge_id: int = Field(foreign_key="challenge.id")
    team_id: int = Field(default=None, foreign_key="team.id", index=True)
    terms: str  # the text that this user accepted
    accepted_at: datetime
    approved: bool = False  # whether the member has the team's rights

    account: Account = Relationship(sa_relationship_kwargs={"lazy": "joined"})
    team: Team = Relationship(sa_relationship_kwargs={"lazy": "joined"})


class Organizer(IdMixin, table=True):
    __tablename__ = "organizer"

    account_id: int = Field(default=None, foreign_key="account.id", index=True)
    # None makes the user an organizer of every challenge.
    challenge_id: int | None = Field(default=None, foreign_key="challenge.id")

    account: Account = Relationship(sa_relationship_kwargs={"lazy": "joined"})


class OneTimeTokenPurpose(StrEnum):
    JOIN = "join"
    ORGANIZE = "organize"
    RESET = "reset"
    VERIFY = "verify"


class OneTimeToken(IdMixin, table=True):
    """The secret of a single-use invitation, password reset link or verification link."""

    __tablename__ = "link"

    digest: str = Field(unique=True)
    purpose: OneTimeTokenPurpose = Field(sa_type=build_text_enum_type(OneTimeTokenPurpose))
    expires_at: datetime
    # The creator of an invitation, or the account that a reset or verification link is for.
    account_id: int | None = Field(default=None, foreign_key="account.id")
    team_id: int | None = Field(default=None, foreign_key="team.id")
    challenge_id: int | None = Field(default=None, foreign_key="challenge.id")


class RunNotification(SQLModel, table=True):
    """Marks a run whose result has been e-mailed to its team."""

    __tablename__ = "mailed"

    run_id: int = Field(foreign_key="run.id", primary_key=True)
