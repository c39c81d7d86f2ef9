"""The use cases in which a signed-in account creates, joins or leaves a team.

`accepted_terms_digest` is the SHA-256 of the terms that the user was shown and accepted, or None
if the user did not accept them. If `can_send_email` is set, the account's address must be verified.
"""

from dataclasses import dataclass
from datetime import datetime

from housecall_core.challenge_spec import ChallengeSpec
from housecall_core.errors import InputError
from housecall_core.schemas.teams import TeamPublic
from housecall_server.accounts import one_time_links, organizers, tokens
from housecall_server.accounts.email_verification import require_verified_email
from housecall_server.accounts.rate_limits import RateLimit, RateLimiter
from housecall_server.challenges import repository as challenge_repository
from housecall_server.infrastructure.unit_of_work import Transaction, UnitOfWork
from housecall_server.models.accounts import Account, Member, OneTimeToken, OneTimeTokenPurpose
from housecall_server.models.challenges import Challenge
from housecall_server.models.teams import Team
from housecall_server.teams import members
from housecall_server.teams import repository as team_repository
from housecall_server.teams.terms import get_terms_text


@dataclass(frozen=True)
class Invitation:
    """An invitation to join a team or to become an organizer.

    If `team` is None, the invitation is to organize `challenge`. If both fields are None, it is to
    organize the whole server.
    """

    team: TeamPublic | None
    challenge: ChallengeSpec | None


@dataclass(frozen=True)
class PersonalToken:
    """An API token's metadata. A token with no team and no challenge is for the whole server."""

    id: int
    name: str
    created_at: datetime | None
    team_name: str | None
    challenge_title: str | None


@dataclass(frozen=True)
class Membership:
    team: TeamPublic
    challenge: ChallengeSpec
    approved: bool


@dataclass(frozen=True)
class AccountOverview:
    """An account's teams, organizer roles and API tokens."""

    memberships: list[Membership]
    organized_challenges: list[ChallengeSpec]
    is_server_organizer: bool
    tokens: list[PersonalToken]


def get_account_overview(unit_of_work: UnitOfWork, account: Account) -> AccountOverview:
    with unit_of_work.begin_read() as transaction:
        session = transaction.session
        specs = {row.id: row.spec for row in challenge_repository.list_all_challenges(session)}
        organized_ids = organizers.get_organized_challenge_ids(session, account)
        memberships = members.list_account_memberships(session, account)
        team_names = {member.team_id: member.team.name for member in memberships}
        return AccountOverview(
            memberships=[
                Membership(
                    team_repository.serialize_team(member.team),
                    specs[member.challenge_id],
                    member.approved,
                )
                for member in memberships
            ],
            organized_challenges=[
                spec for challenge_id, spec in specs.items() if {None, challenge_id} & organized_ids
            ],
            is_server_organizer=None in organized_ids,
            tokens=[
                PersonalToken(
                    id=token.id,
                    name=token.name,
                    created_at=token.made_at,
                    team_name=team_names.get(token.team_id) if token.team_id else None,
                    challenge_title=specs[token.challenge_id].title if token.challenge_id else None,
                )
                for token in tokens.list_account_tokens(session, account.id)
            ],
        )


def create_own_team(
    unit_of_work: UnitOfWork,
    account: Account,
    rate_limiter: RateLimiter,
    *,
    challenge_name: str,
    team_name: str,
    accepted_terms_digest: str | None,
    can_send_email: bool,
) -> None:
    """Create a team that awaits approval, with the account as its first member."""
    require_verified_email(account, can_send_email=can_send_email)
    with unit_of_work.begin_write() as transaction:
        session = transaction.session
        challenge = challenge_repository.get_challenge(session, challenge_name)
        _require_terms_accepted(challenge, accepted_terms_digest)
        members.create_team_with_member(session, account, challenge, team_name, transaction.now)
        # The limit is applied last, so that a rejected request does not count.
        rate_limiter.record_attempt(RateLimit.TEAMS_PER_ACCOUNT, account.email)


def accept_current_terms(
    unit_of_work: UnitOfWork,
    account: Account,
    challenge_name: str,
    accepted_terms_digest: str | None,
) -> None:
    """Record that a team member accepts the challenge's terms after they changed."""
    with unit_of_work.begin_write() as transaction:
        membership = _get_membership(transaction, account, challenge_name)
        challenge = membership.team.challenge
        _require_terms_accepted(challenge, accepted_terms_digest)
        membership.terms, membership.accepted_at = get_terms_text(challenge.spec), transaction.now


def leave_team(unit_of_work: UnitOfWork, account: Account, challenge_name: str) -> None:
    with unit_of_work.begin_write() as transaction:
        membership = _get_membership(transaction, account, challenge_name)
        members.remove_own_membership(transaction.session, membership)


def get_invitation(unit_of_work: UnitOfWork, link_secret: str) -> Invitation:
    with unit_of_work.begin_read() as transaction:
        return _serialize_invitation(transaction, _get_invitation_link(transaction, link_secret))


def accept_invitation(
    unit_of_work: UnitOfWork,
    account: Account,
    link_secret: str,
    *,
    accepted_terms_digest: str | None,
    can_send_email: bool,
) -> Invitation:
    """Consume the invitation, and make the account a waiting member or an organizer."""
    require_verified_email(account, can_send_email=can_send_email)
    with unit_of_work.begin_write() as transaction:
        session = transaction.session
        link = _get_invitation_link(transaction, link_secret)
        invitation = _serialize_invitation(transaction, link)
        session.delete(link)
        if link.purpose is OneTimeTokenPurpose.JOIN:
            team = session.get_one(Team, link.team_id)
            _require_terms_accepted(team.challenge, accepted_terms_digest)
            members.add_team_member(session, account, team, transaction.now, approved=False)
        else:
            organizers.grant_organizer_role(session, account, link.challenge_id)
        return invitation


def _require_terms_accepted(challenge: Challenge, accepted_terms_digest: str | None) -> None:
    if accepted_terms_digest is None:
        raise InputError("To take part, accept the terms.")
    if accepted_terms_digest != tokens.compute_sha256_hex(challenge.spec.terms):
        raise InputError("The terms changed while you were reading. Read and accept them again.")


def _get_membership(transaction: Transaction, account: Account, challenge_name: str) -> Member:
    challenge = challenge_repository.get_challenge(transaction.session, challenge_name)
    return members.require_membership(transaction.session, account, challenge.id)


def _get_invitation_link(transaction: Transaction, link_secret: str) -> OneTimeToken:
    return one_time_links.get_one_time_token(
        transaction.session,
        link_secret,
        transaction.now,
        OneTimeTokenPurpose.JOIN,
        OneTimeTokenPurpose.ORGANIZE,
    )


def _serialize_invitation(transaction: Transaction, link: OneTimeToken) -> Invitation:
    session = transaction.session
    team = session.get_one(Team, link.team_id) if link.team_id else None
    challenge = session.get_one(Challenge, link.challenge_id) if link.challenge_id else None
    return Invitation(
        team=team_repository.serialize_team(team) if team else None,
        challenge=challenge.spec if challenge else None,
    )
