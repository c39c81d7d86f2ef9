"""The identity on whose behalf a request acts, from an API token or a login session."""

from dataclasses import dataclass

from housecall_core.schemas.accounts import Role


@dataclass(frozen=True, kw_only=True)
class Principal:
    """A role, and the account, team, site or challenge to which the role is limited."""

    role: Role
    # The name of the token or account in the audit log.
    audit_label: str
    account_id: int | None = None
    team_id: int | None = None
    site_id: int | None = None
    # An organizer whose `challenge_id` is None organizes every challenge.
    challenge_id: int | None = None
    # True for a team member whom no organizer has approved, and who has none of the team's rights.
    is_waiting_member: bool = False

    def is_organizer_of(self, challenge_id: int | None) -> bool:
        """Return whether the principal organizes the challenge, or the whole server if None."""
        return self.role is Role.ORGANIZER and self.challenge_id in (None, challenge_id)
