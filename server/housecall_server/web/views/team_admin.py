"""The page on which organizers add, approve and disqualify teams and their members."""

from fastapi import APIRouter, BackgroundTasks, Response

from housecall_core.schemas.accounts import OneTimeLinkPublic
from housecall_core.schemas.teams import (
    MemberApprovalUpdate,
    TeamCreate,
    TeamStatusUpdate,
)
from housecall_server.accounts.principal import Principal
from housecall_server.http.dependencies import (
    AppContextDep,
    ChallengeNamePathParam,
    NamePathParam,
    NumberPathParam,
    UnitOfWorkDep,
)
from housecall_server.infrastructure.unit_of_work import UnitOfWork
from housecall_server.moderation import service as moderation_service
from housecall_server.teams import service as team_service
from housecall_server.teams.authorization import ChallengeAccess, get_challenge_access
from housecall_server.web.context import RequestContext, RequestContextDep, redirect_to

router = APIRouter(prefix="/challenges/{name}/manage")


def get_organizer_access(
    page: RequestContext, unit_of_work: UnitOfWork, challenge_name: str
) -> tuple[ChallengeAccess, Principal]:
    """Return the account's roles and its organizer principal, or raise an HttpError."""
    access = get_challenge_access(unit_of_work, page.require_account(), challenge_name)
    return access, access.require_organizer()


def _render_teams_page(
    page: RequestContext,
    unit_of_work: UnitOfWork,
    access: ChallengeAccess,
    issued_secret: str | OneTimeLinkPublic | None = None,
) -> Response:
    teams = team_service.list_teams(unit_of_work, access.require_organizer(), access.challenge.name)
    teams.sort(key=lambda team: not (team.awaits_approval or team.waiting_members))
    return page.render_challenge_template(
        "admin/teams.html", access, teams=teams, issued_secret=issued_secret
    )


@router.get("/teams")
def show_teams(
    challenge_name: ChallengeNamePathParam, page: RequestContextDep, unit_of_work: UnitOfWorkDep
) -> Response:
    access, _ = get_organizer_access(page, unit_of_work, challenge_name)
    return _render_teams_page(page, unit_of_work, access)


@router.post("/teams")
def create_team(
    challenge_name: ChallengeNamePathParam, page: RequestContextDep, unit_of_work: UnitOfWorkDep
) -> Response:
    access, principal = get_organizer_access(page, unit_of_work, challenge_name)
    with page.redisplay_form_on_error(lambda: _render_teams_page(page, unit_of_work, access)):
        team_name = page.parse_form(TeamCreate).name
        team = team_service.create_approved_team(unit_of_work, principal, challenge_name, team_name)
    return _render_teams_page(page, unit_of_work, access, team.token)


@router.post("/teams/{slug}/standing")
def set_team_status(
    challenge_name: ChallengeNamePathParam,
    slug: NamePathParam,
    page: RequestContextDep,
    context: AppContextDep,
    background_tasks: BackgroundTasks,
) -> Response:
    unit_of_work = context.unit_of_work
    access, principal = get_organizer_access(page, unit_of_work, challenge_name)
    with page.redisplay_form_on_error(lambda: _render_teams_page(page, unit_of_work, access)):
        status = page.parse_form(TeamStatusUpdate).standing
        moderation_service.set_team_status(
            unit_of_work,
            principal,
            context.mailer,
            background_tasks.add_task,
            challenge_name=challenge_name,
            team_slug=slug,
            status=status,
        )
    return redirect_to(f"/challenges/{challenge_name}/manage/teams", notice=status)


@router.post("/teams/{slug}/members/{number}/approval")
def set_member_approval(
    challenge_name: ChallengeNamePathParam,
    slug: NamePathParam,
    account_id: NumberPathParam,
    page: RequestContextDep,
    context: AppContextDep,
    background_tasks: BackgroundTasks,
) -> Response:
    unit_of_work = context.unit_of_work
    access, principal = get_organizer_access(page, unit_of_work, challenge_name)
    with page.redisplay_form_on_error(lambda: _render_teams_page(page, unit_of_work, access)):
        approved = page.parse_form(MemberApprovalUpdate).approved
        moderation_service.set_member_approval(
            unit_of_work,
            principal,
            context.mailer,
            background_tasks.add_task,
            challenge_name=challenge_name,
            team_slug=slug,
            account_id=account_id,
            approved=approved,
        )
    notice = "member-approved" if approved else "member-unapproved"
    return redirect_to(f"/challenges/{challenge_name}/manage/teams", notice=notice)


@router.post("/teams/{slug}/invitations")
def invite_member(
    challenge_name: ChallengeNamePathParam,
    slug: NamePathParam,
    page: RequestContextDep,
    unit_of_work: UnitOfWorkDep,
) -> Response:
    access, principal = get_organizer_access(page, unit_of_work, challenge_name)
    link = team_service.invite_member(unit_of_work, principal, challenge_name, slug)
    return _render_teams_page(page, unit_of_work, access, link)


@router.post("/teams/{slug}/token")
def replace_team_token(
    challenge_name: ChallengeNamePathParam,
    slug: NamePathParam,
    page: RequestContextDep,
    unit_of_work: UnitOfWorkDep,
) -> Response:
    access, principal = get_organizer_access(page, unit_of_work, challenge_name)
    team = team_service.replace_team_token(unit_of_work, principal, challenge_name, slug)
    return _render_teams_page(page, unit_of_work, access, team.token)


@router.post("/teams/{slug}/members/{number}/remove")
def remove_member(
    challenge_name: ChallengeNamePathParam,
    slug: NamePathParam,
    account_id: NumberPathParam,
    page: RequestContextDep,
    unit_of_work: UnitOfWorkDep,
) -> Response:
    _, principal = get_organizer_access(page, unit_of_work, challenge_name)
    team_service.remove_member(unit_of_work, principal, challenge_name, slug, account_id)
    return redirect_to(f"/challenges/{challenge_name}/manage/teams", notice="removed")
