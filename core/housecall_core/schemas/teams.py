"""API schemas for teams, their members, quotas and storage."""

from datetime import datetime
from enum import StrEnum

from pydantic import BaseModel

from housecall_core.identifiers import Title
from housecall_core.schemas.accounts import Role, UserPublic
from housecall_core.validation import InputSchema


class TeamStatus(StrEnum):
    # A pending team awaits approval, and gets no hidden runs. It may push images and make dry runs
    # only if its challenge has `open_dry_runs`.
    PENDING = "pending"
    APPROVED = "approved"
    DISQUALIFIED = "disqualified"


class TeamCreate(InputSchema):
    name: Title


class TeamPublic(BaseModel):
    name: str
    # The first path segment of the team's image names.
    slug: str
    challenge: str
    baseline: bool
    description: str
    standing: TeamStatus


class TeamWithToken(TeamPublic):
    token: str


class QuotaWindow(BaseModel):
    limit: int
    left: int
    # The next time at which `left` increases.
    renews_at: datetime | None


class PrincipalPublic(BaseModel):
    role: Role
    site: str | None = None
    team: TeamPublic | None = None
    quota: dict[str, QuotaWindow] | None = None
    # A message that says which actions are blocked. Set if the team or the token's owner is not
    # approved.
    blocked_reason: str | None = None


class MemberPublic(UserPublic):
    # Whether the member has the team's rights. This is initially true only for the team's creator.
    approved: bool
    email_verified: bool
    accepted_terms_at: datetime
    terms_are_current: bool


class TeamWithMembers(TeamPublic):
    members: list[MemberPublic]

    @property
    def awaits_approval(self) -> bool:
        return self.standing is TeamStatus.PENDING and bool(self.members)

    @property
    def waiting_members(self) -> list[MemberPublic]:
        """The members who await approval. A disqualified team has none."""
        if self.standing is TeamStatus.DISQUALIFIED:
            return []
        return [member for member in self.members if not member.approved]


class MemberApprovalUpdate(InputSchema):
    approved: bool


class TeamStatusUpdate(InputSchema):
    standing: TeamStatus


class StorageUsagePublic(BaseModel):
    used_bytes: int
    limit_bytes: int
    freed_bytes: int = 0
