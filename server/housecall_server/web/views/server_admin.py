"""The pages for the organizers of the whole server."""

from fastapi import APIRouter, Response

from housecall_core.schemas.accounts import OneTimeLinkPublic, PasswordResetCreate
from housecall_core.schemas.challenges import SiteCreate
from housecall_server.accounts import service as account_service
from housecall_server.accounts.principal import Principal
from housecall_server.challenges import service as challenge_service
from housecall_server.http.dependencies import NumberPathParam, UnitOfWorkDep
from housecall_server.infrastructure.unit_of_work import UnitOfWork
from housecall_server.teams.authorization import get_server_organizer_principal
from housecall_server.web import challenge_form
from housecall_server.web.context import RequestContext, RequestContextDep, redirect_to
from housecall_server.web.forms import TokenForm

router = APIRouter(prefix="/server")


def _render_server_page(
    page: RequestContext,
    unit_of_work: UnitOfWork,
    principal: Principal,
    issued_secret: str | OneTimeLinkPublic | None = None,
) -> Response:
    return page.render_template(
        "admin/server.html",
        challenges=challenge_service.list_challenges(unit_of_work),
        organizers=account_service.list_server_organizers(unit_of_work, principal),
        issued_secret=issued_secret,
    )


@router.get("")
def show_server(page: RequestContextDep, unit_of_work: UnitOfWorkDep) -> Response:
    principal = get_server_organizer_principal(unit_of_work, page.require_account())
    return _render_server_page(page, unit_of_work, principal)


@router.get("/new")
def show_new_challenge_form(page: RequestContextDep, unit_of_work: UnitOfWorkDep) -> Response:
    get_server_organizer_principal(unit_of_work, page.require_account())
    return page.render_template(
        "admin/new_challenge.html", **challenge_form.build_rules_form_context(None)
    )


@router.post("/new")
def create_challenge(page: RequestContextDep, unit_of_work: UnitOfWorkDep) -> Response:
    principal = get_server_organizer_principal(unit_of_work, page.require_account())
    with page.redisplay_form_on_error(lambda: show_new_challenge_form(page, unit_of_work)):
        spec = challenge_form.parse_rules_form(page.form)
        challenge = challenge_service.create_challenge(unit_of_work, principal, spec)
    return redirect_to(f"/challenges/{challenge.name}/manage", notice="created")


@router.post("/sites")
def create_site(page: RequestContextDep, unit_of_work: UnitOfWorkDep) -> Response:
    principal = get_server_organizer_principal(unit_of_work, page.require_account())
    with page.redisplay_form_on_error(lambda: show_server(page, unit_of_work)):
        site = challenge_service.create_site(
            unit_of_work,
            principal,
            page.parse_form(SiteCreate),
            replace_token="replace" in page.form,
        )
    return _render_server_page(page, unit_of_work, principal, site.token)


@router.post("/resets")
def create_reset_link(page: RequestContextDep, unit_of_work: UnitOfWorkDep) -> Response:
    principal = get_server_organizer_principal(unit_of_work, page.require_account())
    with page.redisplay_form_on_error(lambda: show_server(page, unit_of_work)):
        email = page.parse_form(PasswordResetCreate).email
        link = account_service.create_reset_link(unit_of_work, principal, email)
    return _render_server_page(page, unit_of_work, principal, link)


@router.post("/invitations")
def invite_organizer(page: RequestContextDep, unit_of_work: UnitOfWorkDep) -> Response:
    principal = get_server_organizer_principal(unit_of_work, page.require_account())
    link = account_service.invite_server_organizer(unit_of_work, principal)
    return _render_server_page(page, unit_of_work, principal, link)


@router.post("/organizers/{number}/remove")
def remove_organizer(
    account_id: NumberPathParam, page: RequestContextDep, unit_of_work: UnitOfWorkDep
) -> Response:
    principal = get_server_organizer_principal(unit_of_work, page.require_account())
    account_service.remove_server_organizer(unit_of_work, principal, account_id)
    is_own_account = account_id == principal.account_id
    return redirect_to("/account" if is_own_account else "/server", notice="removed")


@router.post("/tokens")
def create_token(page: RequestContextDep, unit_of_work: UnitOfWorkDep) -> Response:
    principal = get_server_organizer_principal(unit_of_work, page.require_account())
    with page.redisplay_form_on_error(lambda: show_server(page, unit_of_work)):
        token_name = page.parse_form(TokenForm).token_name
        token = account_service.create_personal_token(unit_of_work, principal, token_name)
    return _render_server_page(page, unit_of_work, principal, token)
