"""Derives principals from a signed-in account, which may have several roles."""

from dataclasses import dataclass

from housecall_core.schemas.accounts import Role
from housecall_core.schemas.challenges import ChallengePublic
from housecall_server.accounts import organizers
from housecall_server.accounts.principal import Principal
from housecall_server.challenges import repository as challenge_repository
from housecall_server.errors import ForbiddenError
from housecall_server.infrastructure.unit_of_work import UnitOfWork
from housecall_server.models.accounts import Account
from housecall_server.teams import members


@dataclass(frozen=True)
class ChallengeAccess:
    """A challenge, and one account's team principal and organizer principal in that challenge."""

    challenge: ChallengePublic
    team_slug: str | None
    member_principal: Principal | None
    organizer_principal: Principal | None

    def require_member(self) -> Principal:
        """Return the account's team principal, or raise ForbiddenError."""
        if self.member_principal is None:
            raise ForbiddenError("You are not a member of a team in this challenge.")
        return self.member_principal

    def require_organizer(self) -> Principal:
        """Return the account's organizer principal, or raise ForbiddenError."""
        if self.organizer_principal is None:
            raise ForbiddenError("This page is for the challenge's organizers.")
        return self.organizer_principal


def format_audit_label(account: Account) -> str:
    """Return the account's audit log label. It uses the ID, as the log stores no personal data."""
    return f"account {account.id}"


def get_challenge_access(
    unit_of_work: UnitOfWork, account: Account | None, challenge_name: str
) -> ChallengeAccess:
    """Return the account's roles in the challenge. An anonymous visitor has none."""
    team_slug = member_principal = organizer_principal = None
    with unit_of_work.begin_read() as transaction:
        session = transaction.session
        challenge = challenge_repository.get_challenge(session, challenge_name)
        if account:
            if membership := members.find_membership(session, account, challenge.id):
                team_slug = membership.team.slug
                member_principal = _build_principal(
                    account,
                    Role.TEAM,
                    team_id=membership.team_id,
                    is_waiting_member=not membership.approved,
                )
            if {None, challenge.id} & organizers.get_organized_challenge_ids(session, account):
                organizer_principal = _build_principal(
                    account, Role.ORGANIZER, challenge_id=challenge.id
                )
        return ChallengeAccess(
            challenge_repository.serialize_challenge(session, challenge, transaction.now),
            team_slug,
            member_principal,
            organizer_principal,
        )


def is_server_organizer(unit_of_work: UnitOfWork, account: Account | None) -> bool:
    if account is None:
        return False
    with unit_of_work.begin_read() as transaction:
        return None in organizers.get_organized_challenge_ids(transaction.session, account)


def get_server_organizer_principal(unit_of_work: UnitOfWork, account: Account) -> Principal:
    """Return the account's principal for the whole server, or raise ForbiddenError."""
    if not is_server_organizer(unit_of_work, account):
        raise ForbiddenError("This page is for the organizers of the whole server.")
    return _build_principal(account, Role.ORGANIZER)


def _build_principal(
    account: Account,
    role: Role,
    *,
    team_id: int | None = None,
    challenge_id: int | None = None,
    is_waiting_member: bool = False,
) -> Principal:
    return Principal(
        role=role,
        audit_label=format_audit_label(account),
        account_id=account.id,
        team_id=team_id,
        challenge_id=challenge_id,
        is_waiting_member=is_waiting_member,
    )
