"""The page on which a user manages their profile, password and API tokens."""

from fastapi import APIRouter, BackgroundTasks, Response

from housecall_server.accounts import auth_service
from housecall_server.accounts import service as account_service
from housecall_server.http.dependencies import AppContextDep, NumberPathParam
from housecall_server.teams import membership_service
from housecall_server.web.context import RequestContextDep, redirect_to
from housecall_server.web.forms import ProfileForm
from housecall_server.web.views.auth import send_verification_link, set_session_cookie

router = APIRouter(prefix="/account")


@router.get("")
def show_account(page: RequestContextDep, context: AppContextDep) -> Response:
    overview = membership_service.get_account_overview(context.unit_of_work, page.require_account())
    return page.render_template("account/account.html", overview=overview)


@router.post("/profile")
def update_profile(page: RequestContextDep, context: AppContextDep) -> Response:
    account = page.require_account()
    with page.redisplay_form_on_error(lambda: show_account(page, context)):
        form = page.parse_form(ProfileForm)
        account_service.update_profile(
            context.unit_of_work, account, name=form.name, wants_results=form.wants_results
        )
    return redirect_to("/account", notice="saved")


@router.post("/verification")
def resend_verification_link(
    page: RequestContextDep, context: AppContextDep, background_tasks: BackgroundTasks
) -> Response:
    page.require_account()
    with page.redisplay_form_on_error(lambda: show_account(page, context)):
        send_verification_link(page, context, background_tasks)
    return redirect_to("/account", notice="verification-sent")


@router.post("/password")
def change_password(page: RequestContextDep, context: AppContextDep) -> Response:
    account = page.require_account()
    with page.redisplay_form_on_error(lambda: show_account(page, context)):
        session_secret = auth_service.change_password(
            context.unit_of_work,
            account,
            context.rate_limiter,
            old_password=page.form.get("old_password", ""),
            new_password=page.form.get("password", ""),
            client_network=page.client_network,
        )
    return set_session_cookie(page, redirect_to("/account", notice="password"), session_secret)


@router.post("/tokens/{number}/revoke")
def revoke_token(
    token_id: NumberPathParam, page: RequestContextDep, context: AppContextDep
) -> Response:
    account_service.revoke_personal_token(context.unit_of_work, page.require_account(), token_id)
    return redirect_to("/account", notice="revoked")
