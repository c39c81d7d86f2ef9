"""Team membership. A user belongs to at most one team per challenge.

A member has the team's rights only while `Member.approved` is set. The flag is set from the start
for the team's creator, so the creator waits only for an organizer to approve the team. An organizer
must approve every other member individually.
"""

from collections import defaultdict
from datetime import datetime

from sqlmodel import Session, col, select

from housecall_core.schemas.accounts import Role
from housecall_core.schemas.teams import MemberPublic, TeamStatus, TeamWithMembers
from housecall_server.accounts import one_time_links, tokens, users
from housecall_server.errors import ConflictError, ForbiddenError, NotFoundError
from housecall_server.models.accounts import Account, Member, OneTimeTokenPurpose, Token
from housecall_server.models.challenges import Challenge
from housecall_server.models.registry import Blob
from housecall_server.models.runs import Submission
from housecall_server.models.teams import Team
from housecall_server.teams import repository as team_repository
from housecall_server.teams.terms import get_terms_text

_TEAM_REFERENCING_TABLES = (Member, Token, Blob, Submission)


def find_membership(session: Session, account: Account, challenge_id: int) -> Member | None:
    query = select(Member).filter_by(account_id=account.id, challenge_id=challenge_id)
    return session.exec(query).first()


def require_membership(session: Session, account: Account, challenge_id: int) -> Member:
    if member := find_membership(session, account, challenge_id):
        return member
    raise ForbiddenError("You are in no team of this challenge.")


def list_team_members(session: Session, team: Team) -> list[Member]:
    return list(session.exec(select(Member).filter_by(team_id=team.id).order_by(col(Member.id))))


def list_account_memberships(session: Session, account: Account) -> list[Member]:
    return list(session.exec(select(Member).filter_by(account_id=account.id)))


def build_team_details(session: Session, team_rows: list[Team]) -> list[TeamWithMembers]:
    members_by_team_id: defaultdict[int, list[MemberPublic]] = defaultdict(list)
    query = select(Member).where(col(Member.team_id).in_([team.id for team in team_rows]))
    for member in session.exec(query.order_by(col(Member.id))):
        members_by_team_id[member.team_id].append(
            MemberPublic(
                **dict(users.serialize_account(member.account)),
                approved=member.approved,
                email_verified=member.account.email_verified,
                accepted_terms_at=member.accepted_at,
                terms_are_current=member.terms == get_terms_text(member.team.challenge.spec),
            )
        )
    return [
        TeamWithMembers(
            **dict(team_repository.serialize_team(team)), members=members_by_team_id[team.id]
        )
        for team in team_rows
    ]


def add_team_member(
    session: Session, account: Account, team: Team, now: datetime, *, approved: bool
) -> None:
    """Add `account` to `team`. The user must already have accepted the current terms."""
    challenge = team.challenge
    if existing_membership := find_membership(session, account, challenge.id):
        raise ConflictError(
            f"You are in the team {existing_membership.team.name}, "
            "and a person is in one team per challenge."
        )
    if team.standing is TeamStatus.DISQUALIFIED:
        raise ConflictError(f"The team {team.name} is disqualified.")
    terms = get_terms_text(challenge.spec)
    session.add(
        Member(
            account=account,
            challenge_id=challenge.id,
            team=team,
            terms=terms,
            accepted_at=now,
            approved=approved,
        )
    )


def create_team_with_member(
    session: Session, account: Account, challenge: Challenge, name: str, now: datetime
) -> Team:
    if not challenge.spec.takes_new_teams:
        raise ConflictError(
            "Only organizers add teams to this challenge. Ask one for an invitation."
        )
    team = team_repository.insert_team(session, challenge, name, standing=TeamStatus.PENDING)
    add_team_member(session, account, team, now, approved=True)
    return team


def remove_own_membership(session: Session, member: Member) -> None:
    """Let a user leave a team, unless the team has submitted for a hidden run or is disqualified.

    Without this restriction, a user could evade a team's exhausted quota or its disqualification by
    joining another team. A waiting member may always leave.
    """
    team = member.team
    hidden_submissions_query = select(Submission.id).filter_by(team_id=team.id, dry_run_only=False)
    if member.approved and (
        team.standing is TeamStatus.DISQUALIFIED
        or session.exec(hidden_submissions_query.limit(1)).first()
    ):
        raise ConflictError(
            "Your team has run on the hidden data, or is disqualified, so only an organizer can "
            "take you out of it."
        )
    delete_membership(session, team, member.account_id)
    reference_queries = [
        select(table.team_id).filter_by(team_id=team.id) for table in _TEAM_REFERENCING_TABLES
    ]
    if team.standing is TeamStatus.PENDING and not any(
        session.exec(query).first() for query in reference_queries
    ):
        # Deleting the unused team makes its name available again.
        session.delete(team)


def get_team_member(session: Session, team: Team, account_id: int) -> Member:
    query = select(Member).filter_by(team_id=team.id, account_id=account_id)
    if member := session.exec(query).first():
        return member
    raise NotFoundError(f"That person is not in the team {team.name}.")


def withdraw_member_approval(session: Session, member: Member) -> None:
    """Withdraw the approval, and revoke the team's shared token, which the member may know."""
    if member.approved:
        member.approved = False
        tokens.revoke_tokens(session, Role.TEAM, team_id=member.team_id, account_id=None)


def delete_membership(session: Session, team: Team, account_id: int) -> None:
    """Remove a member, and revoke the team tokens and invitations that the member may know."""
    member = get_team_member(session, team, account_id)
    withdraw_member_approval(session, member)
    session.delete(member)
    tokens.revoke_tokens(session, Role.TEAM, team_id=team.id, account_id=account_id)
    # The removed member may have saved an invitation link.
    one_time_links.revoke_one_time_tokens(session, OneTimeTokenPurpose.JOIN, team_id=team.id)
