"""The pages for registering, signing in and out, resetting a password and verifying an address."""

from fastapi import APIRouter, BackgroundTasks, Response

from housecall_server.accounts import auth_service, email_verification
from housecall_server.http.app_context import AppContext
from housecall_server.http.dependencies import AppContextDep, UnitOfWorkDep
from housecall_server.notifications import service as notification_service
from housecall_server.web import cookies
from housecall_server.web.context import RequestContext, RequestContextDep, redirect_to
from housecall_server.web.cookies import CookieName
from housecall_server.web.forms import RegistrationForm

router = APIRouter()


def set_session_cookie(page: RequestContext, response: Response, session_secret: str) -> Response:
    """Set the login session cookie on `response`, or delete it if `session_secret` is empty."""
    cookies.write_cookie(page.request, response, CookieName.LOGIN_SESSION, session_secret)
    return response


def send_verification_link(
    page: RequestContext, context: AppContext, background_tasks: BackgroundTasks
) -> None:
    notification_service.request_email_verification(
        context.unit_of_work,
        page.require_account(),
        context.rate_limiter,
        context.mailer,
        background_tasks.add_task,
    )


@router.get("/register")
def show_registration_form(page: RequestContextDep) -> Response:
    return page.render_template("account/register.html")


@router.post("/register")
def register_account(
    page: RequestContextDep, context: AppContextDep, background_tasks: BackgroundTasks
) -> Response:
    with page.redisplay_form_on_error(lambda: show_registration_form(page)):
        session_secret = auth_service.register_account(
            context.unit_of_work,
            context.rate_limiter,
            name=page.parse_form(RegistrationForm).name,
            email=page.form.get("email", ""),
            password=page.form.get("password", ""),
            client_network=page.client_network,
            previous_secret=page.session_secret,
        )
    notice = "registered"
    if page.can_send_email:
        page.account = auth_service.find_signed_in_account(context.unit_of_work, session_secret)
        send_verification_link(page, context, background_tasks)
        notice = "verification-sent"
    return set_session_cookie(page, redirect_to(page.next_url, notice=notice), session_secret)


@router.get("/sign-in")
def show_sign_in_form(page: RequestContextDep) -> Response:
    return page.render_template("account/sign_in.html")


@router.post("/sign-in")
def sign_in(page: RequestContextDep, context: AppContextDep) -> Response:
    with page.redisplay_form_on_error(lambda: show_sign_in_form(page)):
        session_secret = auth_service.sign_in(
            context.unit_of_work,
            context.rate_limiter,
            email=page.form.get("email", ""),
            password=page.form.get("password", ""),
            client_network=page.client_network,
            previous_secret=page.session_secret,
        )
    return set_session_cookie(page, redirect_to(page.next_url), session_secret)


@router.post("/sign-out")
def sign_out(page: RequestContextDep, unit_of_work: UnitOfWorkDep) -> Response:
    if session_secret := page.session_secret:
        auth_service.sign_out(unit_of_work, session_secret)
    return set_session_cookie(page, redirect_to("/", notice="signed-out"), "")


@router.get("/forgot")
def show_reset_request_form(page: RequestContextDep) -> Response:
    return page.render_template("account/forgot.html")


@router.post("/forgot")
def request_password_reset(
    page: RequestContextDep, context: AppContextDep, background_tasks: BackgroundTasks
) -> Response:
    with page.redisplay_form_on_error(lambda: show_reset_request_form(page)):
        notification_service.request_password_reset(
            context.unit_of_work,
            context.rate_limiter,
            context.mailer,
            background_tasks.add_task,
            email=page.form.get("email", ""),
            client_network=page.client_network,
        )
    return redirect_to("/sign-in", notice="reset-sent")


@router.get("/reset/{secret}")
def show_reset_form(secret: str, page: RequestContextDep, unit_of_work: UnitOfWorkDep) -> Response:
    email = auth_service.get_reset_link_email(unit_of_work, secret)
    return page.render_template("account/reset.html", email=email)


@router.post("/reset/{secret}")
def reset_password(secret: str, page: RequestContextDep, unit_of_work: UnitOfWorkDep) -> Response:
    with page.redisplay_form_on_error(lambda: show_reset_form(secret, page, unit_of_work)):
        session_secret = auth_service.reset_password(
            unit_of_work,
            secret,
            new_password=page.form.get("password", ""),
            previous_secret=page.session_secret,
        )
    return set_session_cookie(page, redirect_to("/account", notice="reset"), session_secret)


@router.get("/verify/{secret}")
def show_verification_form(
    secret: str, page: RequestContextDep, unit_of_work: UnitOfWorkDep
) -> Response:
    email_verification.validate_verification_link(unit_of_work, page.require_account(), secret)
    return page.render_template("account/verify.html")


@router.post("/verify/{secret}")
def verify_email(secret: str, page: RequestContextDep, unit_of_work: UnitOfWorkDep) -> Response:
    email_verification.verify_email(unit_of_work, page.require_account(), secret)
    return redirect_to("/account", notice="verified")
