"""The page of a user's own team: its members, tokens, quota, storage and submissions."""

from fastapi import APIRouter, Response

from housecall_core.formatting import build_natural_sort_key
from housecall_core.schemas.accounts import OneTimeLinkPublic
from housecall_core.schemas.submissions import SubmissionCreate
from housecall_core.schemas.teams import TeamCreate
from housecall_server.accounts import service as account_service
from housecall_server.accounts.principal import Principal
from housecall_server.http.app_context import AppContext
from housecall_server.http.dependencies import (
    AppContextDep,
    ChallengeNamePathParam,
    OptionalIdQuery,
)
from housecall_server.infrastructure.unit_of_work import UnitOfWork
from housecall_server.registry import service as registry_service
from housecall_server.reports import service as report_service
from housecall_server.submissions import service as submission_service
from housecall_server.submissions.identity import get_identity
from housecall_server.teams import membership_service
from housecall_server.teams import service as team_service
from housecall_server.teams.authorization import get_challenge_access
from housecall_server.web.context import RequestContext, RequestContextDep, redirect_to
from housecall_server.web.forms import TeamDescriptionForm, TokenForm
from housecall_server.web.views.submissions import build_submission_list_context

router = APIRouter(prefix="/challenges/{name}/team")


def _get_member_principal(
    page: RequestContext, unit_of_work: UnitOfWork, challenge_name: str
) -> Principal:
    access = get_challenge_access(unit_of_work, page.require_account(), challenge_name)
    return access.require_member()


def _redirect_to_team_page(challenge_name: str, notice: str) -> Response:
    return redirect_to(f"/challenges/{challenge_name}/team", notice=notice)


def _render_team_page(
    page: RequestContext,
    context: AppContext,
    challenge_name: str,
    *,
    before_id: int | None = None,
    issued_secret: str | OneTimeLinkPublic | None = None,
) -> Response:
    unit_of_work = context.unit_of_work
    access = get_challenge_access(unit_of_work, page.require_account(), challenge_name)
    principal = access.member_principal
    if principal is None:
        return page.render_challenge_template("teams/new_team.html", access)
    identity = get_identity(unit_of_work, principal)
    if principal.is_waiting_member:
        return page.render_challenge_template(
            "teams/waiting_member.html", access, team=identity.team, issued_secret=issued_secret
        )
    image_names = registry_service.list_image_names(unit_of_work, principal)
    return page.render_challenge_template(
        "teams/team.html",
        access,
        team=team_service.get_own_team(unit_of_work, principal),
        quota=identity.quota,
        image_names=sorted(image_names, key=build_natural_sort_key, reverse=True),
        storage=registry_service.get_storage_usage(
            unit_of_work, principal, context.blob_store, context.settings
        ),
        reports=report_service.list_reports(unit_of_work, principal, context.cache, challenge_name),
        issued_secret=issued_secret,
        **build_submission_list_context(unit_of_work, principal, before_id=before_id),
    )


@router.get("")
def show_team(
    challenge_name: ChallengeNamePathParam,
    page: RequestContextDep,
    context: AppContextDep,
    before: OptionalIdQuery = None,
) -> Response:
    return _render_team_page(page, context, challenge_name, before_id=before)


@router.post("")
def create_team(
    challenge_name: ChallengeNamePathParam, page: RequestContextDep, context: AppContextDep
) -> Response:
    account = page.require_account()
    with page.redisplay_form_on_error(lambda: show_team(challenge_name, page, context)):
        membership_service.create_own_team(
            context.unit_of_work,
            account,
            context.rate_limiter,
            challenge_name=challenge_name,
            team_name=page.parse_form(TeamCreate).name,
            accepted_terms_digest=page.form.get("accepted"),
            can_send_email=page.can_send_email,
        )
    return _redirect_to_team_page(challenge_name, "founded")


@router.post("/terms")
def accept_current_terms(
    challenge_name: ChallengeNamePathParam, page: RequestContextDep, context: AppContextDep
) -> Response:
    _get_member_principal(page, context.unit_of_work, challenge_name)
    with page.redisplay_form_on_error(lambda: show_team(challenge_name, page, context)):
        membership_service.accept_current_terms(
            context.unit_of_work, page.require_account(), challenge_name, page.form.get("accepted")
        )
    return _redirect_to_team_page(challenge_name, "saved")


@router.post("/about")
def update_team_description(
    challenge_name: ChallengeNamePathParam, page: RequestContextDep, context: AppContextDep
) -> Response:
    principal = _get_member_principal(page, context.unit_of_work, challenge_name)
    with page.redisplay_form_on_error(lambda: show_team(challenge_name, page, context)):
        description = page.parse_form(TeamDescriptionForm).team_description
        team_service.update_team_description(context.unit_of_work, principal, description)
    return _redirect_to_team_page(challenge_name, "saved")


@router.post("/invitations")
def invite_teammate(
    challenge_name: ChallengeNamePathParam, page: RequestContextDep, context: AppContextDep
) -> Response:
    principal = _get_member_principal(page, context.unit_of_work, challenge_name)
    with page.redisplay_form_on_error(lambda: show_team(challenge_name, page, context)):
        link = team_service.invite_teammate(context.unit_of_work, principal, context.rate_limiter)
    return _render_team_page(page, context, challenge_name, issued_secret=link)


@router.post("/tokens")
def create_token(
    challenge_name: ChallengeNamePathParam, page: RequestContextDep, context: AppContextDep
) -> Response:
    principal = _get_member_principal(page, context.unit_of_work, challenge_name)
    with page.redisplay_form_on_error(lambda: show_team(challenge_name, page, context)):
        token_name = page.parse_form(TokenForm).token_name
        token = account_service.create_personal_token(context.unit_of_work, principal, token_name)
    return _render_team_page(page, context, challenge_name, issued_secret=token)


@router.post("/leave")
def leave_team(
    challenge_name: ChallengeNamePathParam, page: RequestContextDep, context: AppContextDep
) -> Response:
    _get_member_principal(page, context.unit_of_work, challenge_name)
    with page.redisplay_form_on_error(lambda: show_team(challenge_name, page, context)):
        membership_service.leave_team(context.unit_of_work, page.require_account(), challenge_name)
    return _redirect_to_team_page(challenge_name, "left")


@router.post("/prune")
def prune_storage(
    challenge_name: ChallengeNamePathParam, page: RequestContextDep, context: AppContextDep
) -> Response:
    principal = _get_member_principal(page, context.unit_of_work, challenge_name)
    registry_service.prune_storage(
        context.unit_of_work, principal, context.blob_store, context.settings
    )
    return _redirect_to_team_page(challenge_name, "pruned")


@router.post("/submissions")
def create_submission(
    challenge_name: ChallengeNamePathParam, page: RequestContextDep, context: AppContextDep
) -> Response:
    principal = _get_member_principal(page, context.unit_of_work, challenge_name)
    with page.redisplay_form_on_error(lambda: show_team(challenge_name, page, context)):
        form = page.parse_form(SubmissionCreate)
        submission = submission_service.create_submission(
            context.unit_of_work, principal, context.blob_store, challenge_name, form
        )
    return redirect_to(f"/submissions/{submission.id}")
