"""The pages on which organizers manage one challenge, apart from its teams."""

from fastapi import APIRouter, Response

from housecall_core.identifiers import ResourceName
from housecall_core.schemas.accounts import OneTimeLinkPublic
from housecall_core.schemas.submissions import SubmissionCreate
from housecall_server.accounts import service as account_service
from housecall_server.challenges import service as challenge_service
from housecall_server.http.dependencies import (
    AppContextDep,
    ChallengeNamePathParam,
    NumberPathParam,
    OptionalIdQuery,
    UnitOfWorkDep,
)
from housecall_server.infrastructure.unit_of_work import UnitOfWork
from housecall_server.moderation import service as moderation_service
from housecall_server.reports import service as report_service
from housecall_server.submissions import service as submission_service
from housecall_server.teams import service as team_service
from housecall_server.teams.authorization import ChallengeAccess
from housecall_server.web import challenge_form
from housecall_server.web.context import RequestContext, RequestContextDep, redirect_to
from housecall_server.web.forms import TokenForm
from housecall_server.web.views.submissions import build_submission_list_context
from housecall_server.web.views.team_admin import get_organizer_access

router = APIRouter(prefix="/challenges/{name}/manage")


@router.get("")
def show_overview(
    challenge_name: ChallengeNamePathParam, page: RequestContextDep, context: AppContextDep
) -> Response:
    unit_of_work = context.unit_of_work
    access, principal = get_organizer_access(page, unit_of_work, challenge_name)
    teams = team_service.list_teams(unit_of_work, principal, challenge_name)
    return page.render_challenge_template(
        "admin/overview.html",
        access,
        overview=moderation_service.get_challenge_overview(unit_of_work, principal, challenge_name),
        reports=report_service.list_reports(unit_of_work, principal, context.cache, challenge_name),
        pending_team_count=sum(team.awaits_approval for team in teams),
        waiting_member_count=sum(len(team.waiting_members) for team in teams),
    )


@router.post("/unseal")
def unseal_final_leaderboards(
    challenge_name: ChallengeNamePathParam,
    page: RequestContextDep,
    context: AppContextDep,
    despite_faults: bool = False,
    site: ResourceName | None = None,
) -> Response:
    _, principal = get_organizer_access(page, context.unit_of_work, challenge_name)
    with page.redisplay_form_on_error(lambda: show_overview(challenge_name, page, context)):
        moderation_service.unseal_final_leaderboards(
            context.unit_of_work,
            principal,
            context.cache,
            challenge_name,
            site_name=site,
            despite_faults=despite_faults,
        )
    query = {"site": site} if site else {}
    return redirect_to(f"/challenges/{challenge_name}", notice="unsealed", **query)


@router.get("/submissions")
def show_submissions(
    challenge_name: ChallengeNamePathParam,
    page: RequestContextDep,
    context: AppContextDep,
    before: OptionalIdQuery = None,
    team: ResourceName | None = None,
) -> Response:
    access, principal = get_organizer_access(page, context.unit_of_work, challenge_name)
    return page.render_challenge_template(
        "admin/submissions.html",
        access,
        team_slug=team,
        bundled_models=context.bundled_models,
        **build_submission_list_context(
            context.unit_of_work, principal, before_id=before, team_slug=team
        ),
    )


@router.post("/submissions")
def submit_baseline(
    challenge_name: ChallengeNamePathParam, page: RequestContextDep, context: AppContextDep
) -> Response:
    _, principal = get_organizer_access(page, context.unit_of_work, challenge_name)
    with page.redisplay_form_on_error(lambda: show_submissions(challenge_name, page, context)):
        form = page.parse_form(SubmissionCreate)
        submission = submission_service.create_submission(
            context.unit_of_work, principal, context.blob_store, challenge_name, form
        )
    return redirect_to(f"/submissions/{submission.id}")


@router.get("/rules")
def show_rules_form(
    challenge_name: ChallengeNamePathParam, page: RequestContextDep, unit_of_work: UnitOfWorkDep
) -> Response:
    access, _ = get_organizer_access(page, unit_of_work, challenge_name)
    return page.render_challenge_template(
        "admin/rules.html", access, **challenge_form.build_rules_form_context(access.challenge)
    )


@router.post("/rules")
def update_rules(
    challenge_name: ChallengeNamePathParam, page: RequestContextDep, unit_of_work: UnitOfWorkDep
) -> Response:
    _, principal = get_organizer_access(page, unit_of_work, challenge_name)
    with page.redisplay_form_on_error(lambda: show_rules_form(challenge_name, page, unit_of_work)):
        spec = challenge_form.parse_rules_form(page.form)
        challenge_service.update_challenge(unit_of_work, principal, challenge_name, spec)
    return redirect_to(f"/challenges/{challenge_name}/manage/rules", notice="saved")


def _render_organizers_page(
    page: RequestContext,
    unit_of_work: UnitOfWork,
    access: ChallengeAccess,
    issued_secret: str | OneTimeLinkPublic | None = None,
) -> Response:
    organizers = challenge_service.list_organizers(
        unit_of_work, access.require_organizer(), access.challenge.name
    )
    return page.render_challenge_template(
        "admin/organizers.html", access, organizers=organizers, issued_secret=issued_secret
    )


@router.get("/access")
def show_organizers(
    challenge_name: ChallengeNamePathParam, page: RequestContextDep, unit_of_work: UnitOfWorkDep
) -> Response:
    access, _ = get_organizer_access(page, unit_of_work, challenge_name)
    return _render_organizers_page(page, unit_of_work, access)


@router.post("/access/invitations")
def invite_organizer(
    challenge_name: ChallengeNamePathParam, page: RequestContextDep, unit_of_work: UnitOfWorkDep
) -> Response:
    access, principal = get_organizer_access(page, unit_of_work, challenge_name)
    link = challenge_service.invite_organizer(unit_of_work, principal, challenge_name)
    return _render_organizers_page(page, unit_of_work, access, link)


@router.post("/access/organizers/{number}/remove")
def remove_organizer(
    challenge_name: ChallengeNamePathParam,
    account_id: NumberPathParam,
    page: RequestContextDep,
    unit_of_work: UnitOfWorkDep,
) -> Response:
    _, principal = get_organizer_access(page, unit_of_work, challenge_name)
    challenge_service.remove_organizer(unit_of_work, principal, challenge_name, account_id)
    if account_id == principal.account_id:
        return redirect_to("/account", notice="removed")
    return redirect_to(f"/challenges/{challenge_name}/manage/access", notice="removed")


@router.post("/access/tokens")
def create_token(
    challenge_name: ChallengeNamePathParam, page: RequestContextDep, unit_of_work: UnitOfWorkDep
) -> Response:
    access, principal = get_organizer_access(page, unit_of_work, challenge_name)
    with page.redisplay_form_on_error(lambda: _render_organizers_page(page, unit_of_work, access)):
        token_name = page.parse_form(TokenForm).token_name
        token = account_service.create_personal_token(unit_of_work, principal, token_name)
    return _render_organizers_page(page, unit_of_work, access, token)
