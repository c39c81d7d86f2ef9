"""The use cases of teams: management by organizers, and a team's own details."""

from sqlmodel import Session

from housecall_core.schemas.accounts import OneTimeLinkPublic
from housecall_core.schemas.teams import TeamWithMembers, TeamWithToken
from housecall_server.accounts import one_time_links
from housecall_server.accounts.authorization import require_team_id
from housecall_server.accounts.principal import Principal
from housecall_server.accounts.rate_limits import RateLimit, RateLimiter
from housecall_server.challenges.authorization import get_challenge_as_organizer
from housecall_server.infrastructure.unit_of_work import Transaction, UnitOfWork
from housecall_server.models.accounts import OneTimeTokenPurpose
from housecall_server.models.teams import Team
from housecall_server.teams import members
from housecall_server.teams import repository as team_repository


def list_teams(
    unit_of_work: UnitOfWork, principal: Principal, challenge_name: str
) -> list[TeamWithMembers]:
    """Return the challenge's teams and baselines, oldest first."""
    with unit_of_work.begin_read() as transaction:
        session = transaction.session
        challenge = get_challenge_as_organizer(session, principal, challenge_name)
        teams = team_repository.list_challenge_teams(session, challenge)
        return members.build_team_details(session, teams)


def create_approved_team(
    unit_of_work: UnitOfWork, principal: Principal, challenge_name: str, team_name: str
) -> TeamWithToken:
    """Create a team without members, as an organizer, and issue its token."""
    with unit_of_work.begin_write() as transaction:
        session = transaction.session
        challenge = get_challenge_as_organizer(session, principal, challenge_name)
        team = team_repository.insert_team(session, challenge, team_name)
        return team_repository.revoke_and_reissue_team_token(session, team)


def replace_team_token(
    unit_of_work: UnitOfWork, principal: Principal, challenge_name: str, team_slug: str
) -> TeamWithToken:
    """Revoke all of the team's tokens, including its members' own, and issue a new one."""
    with unit_of_work.begin_write() as transaction:
        team = _get_team_as_organizer(transaction.session, principal, challenge_name, team_slug)
        return team_repository.revoke_and_reissue_team_token(transaction.session, team)


def invite_member(
    unit_of_work: UnitOfWork, principal: Principal, challenge_name: str, team_slug: str
) -> OneTimeLinkPublic:
    """Create an invitation to any team of the challenge, as an organizer."""
    with unit_of_work.begin_write() as transaction:
        team = _get_team_as_organizer(transaction.session, principal, challenge_name, team_slug)
        return _create_invitation(transaction, principal, team)


def remove_member(
    unit_of_work: UnitOfWork,
    principal: Principal,
    challenge_name: str,
    team_slug: str,
    account_id: int,
) -> None:
    with unit_of_work.begin_write() as transaction:
        team = _get_team_as_organizer(transaction.session, principal, challenge_name, team_slug)
        members.delete_membership(transaction.session, team, account_id)


def get_own_team(unit_of_work: UnitOfWork, principal: Principal) -> TeamWithMembers:
    team_id = require_team_id(principal)
    with unit_of_work.begin_read() as transaction:
        session = transaction.session
        return members.build_team_details(session, [session.get_one(Team, team_id)])[0]


def update_team_description(
    unit_of_work: UnitOfWork, principal: Principal, description: str
) -> None:
    team_id = require_team_id(principal)
    with unit_of_work.begin_write() as transaction:
        transaction.session.get_one(Team, team_id).description = description


def invite_teammate(
    unit_of_work: UnitOfWork, principal: Principal, rate_limiter: RateLimiter
) -> OneTimeLinkPublic:
    """Create an invitation to the principal's own team."""
    team_id = require_team_id(principal)
    rate_limiter.record_attempt(RateLimit.INVITATIONS_PER_ACCOUNT, principal.audit_label)
    with unit_of_work.begin_write() as transaction:
        team = transaction.session.get_one(Team, team_id)
        return _create_invitation(transaction, principal, team)


def _get_team_as_organizer(
    session: Session, principal: Principal, challenge_name: str, team_slug: str
) -> Team:
    challenge = get_challenge_as_organizer(session, principal, challenge_name)
    return team_repository.get_team(session, challenge, team_slug)


def _create_invitation(
    transaction: Transaction, principal: Principal, team: Team
) -> OneTimeLinkPublic:
    return one_time_links.create_one_time_link(
        transaction.session,
        OneTimeTokenPurpose.JOIN,
        transaction.now,
        team_id=team.id,
        challenge_id=team.challenge_id,
        account_id=principal.account_id,
    )
