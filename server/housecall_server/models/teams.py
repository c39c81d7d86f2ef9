"""The team table."""

from sqlmodel import Field, Relationship

from housecall_core.schemas.teams import TeamStatus
from housecall_server.models.base import IdMixin, build_text_enum_type
from housecall_server.models.challenges import Challenge


class Team(IdMixin, table=True):
    __tablename__ = "team"

    challenge_id: int = Field(default=None, foreign_key="challenge.id", index=True)
    name: str
    slug: str = Field(unique=True)
    baseline: bool = False
    description: str = ""
    standing: TeamStatus = Field(
        default=TeamStatus.APPROVED, sa_type=build_text_enum_type(TeamStatus)
    )

    challenge: Challenge = Relationship(sa_relationship_kwargs={"lazy": "joined"})

    @property
    def can_make_dry_runs(self) -> bool:
        """Whether the team may push images and have them run on synthetic data."""
        if self.standing is TeamStatus.PENDING:
            return self.challenge.spec.open_dry_runs
        return self.standing is TeamStatus.APPROVED
