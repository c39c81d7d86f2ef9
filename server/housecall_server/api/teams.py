"""The routes with which organizers manage teams."""

from fastapi import APIRouter, BackgroundTasks

from housecall_core.schemas.accounts import OneTimeLinkPublic
from housecall_core.schemas.teams import (
    MemberApprovalUpdate,
    TeamCreate,
    TeamStatusUpdate,
    TeamWithMembers,
    TeamWithToken,
)
from housecall_server.api.authentication import ChallengeOrganizerDep
from housecall_server.http.dependencies import (
    AppContextDep,
    ChallengeNamePathParam,
    NamePathParam,
    NumberPathParam,
    UnitOfWorkDep,
)
from housecall_server.moderation import service as moderation_service
from housecall_server.teams import service as team_service

router = APIRouter(prefix="/api/challenges/{name}/teams", tags=["organizers"])


@router.get("")
def list_teams(
    challenge_name: ChallengeNamePathParam,
    principal: ChallengeOrganizerDep,
    unit_of_work: UnitOfWorkDep,
) -> list[TeamWithMembers]:
    return team_service.list_teams(unit_of_work, principal, challenge_name)


@router.post("", status_code=201)
def add_team(
    challenge_name: ChallengeNamePathParam,
    body: TeamCreate,
    principal: ChallengeOrganizerDep,
    unit_of_work: UnitOfWorkDep,
) -> TeamWithToken:
    """Create a team that is already approved, and issue its token."""
    return team_service.create_approved_team(unit_of_work, principal, challenge_name, body.name)


@router.post("/{slug}/token")
def replace_team_token(
    challenge_name: ChallengeNamePathParam,
    slug: NamePathParam,
    principal: ChallengeOrganizerDep,
    unit_of_work: UnitOfWorkDep,
) -> TeamWithToken:
    """Revoke all of the team's tokens, including its members' own, and issue a new one."""
    return team_service.replace_team_token(unit_of_work, principal, challenge_name, slug)


@router.put("/{slug}/standing", name="set_standing")
def set_team_status(
    challenge_name: ChallengeNamePathParam,
    slug: NamePathParam,
    body: TeamStatusUpdate,
    principal: ChallengeOrganizerDep,
    context: AppContextDep,
    background_tasks: BackgroundTasks,
) -> TeamWithMembers:
    return moderation_service.set_team_status(
        context.unit_of_work,
        principal,
        context.mailer,
        background_tasks.add_task,
        challenge_name=challenge_name,
        team_slug=slug,
        status=body.standing,
    )


@router.put("/{slug}/members/{number}/approval")
def set_member_approval(
    challenge_name: ChallengeNamePathParam,
    slug: NamePathParam,
    account_id: NumberPathParam,
    body: MemberApprovalUpdate,
    principal: ChallengeOrganizerDep,
    context: AppContextDep,
    background_tasks: BackgroundTasks,
) -> TeamWithMembers:
    """Give a member the team's rights, or withdraw them."""
    return moderation_service.set_member_approval(
        context.unit_of_work,
        principal,
        context.mailer,
        background_tasks.add_task,
        challenge_name=challenge_name,
        team_slug=slug,
        account_id=account_id,
        approved=body.approved,
    )


@router.post("/{slug}/invitations")
def invite_member(
    challenge_name: ChallengeNamePathParam,
    slug: NamePathParam,
    principal: ChallengeOrganizerDep,
    unit_of_work: UnitOfWorkDep,
) -> OneTimeLinkPublic:
    return team_service.invite_member(unit_of_work, principal, challenge_name, slug)


@router.delete("/{slug}/members/{number}", status_code=204)
def remove_member(
    challenge_name: ChallengeNamePathParam,
    slug: NamePathParam,
    account_id: NumberPathParam,
    principal: ChallengeOrganizerDep,
    unit_of_work: UnitOfWorkDep,
) -> None:
    team_service.remove_member(unit_of_work, principal, challenge_name, slug, account_id)
