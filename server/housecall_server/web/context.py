"""The state of one page request: the signed-in account, the posted form, and rendering."""

import re
import secrets
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Annotated
from urllib.parse import urlencode

from fastapi import Depends, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse, RedirectResponse
from pydantic import BaseModel, ValidationError
from starlette.types import Scope

from housecall_core.errors import InputError
from housecall_core.validation import format_validation_errors
from housecall_server.accounts import auth_service
from housecall_server.accounts.rate_limits import get_client_network
from housecall_server.errors import (
    ForbiddenError,
    HttpError,
    InvalidRequestError,
    UnauthorizedError,
)
from housecall_server.http.app_context import get_app_context
from housecall_server.models.accounts import Account
from housecall_server.teams.authorization import ChallengeAccess, format_audit_label
from housecall_server.web import cookies
from housecall_server.web.cookies import CookieName
from housecall_server.web.templating import jinja_environment

SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_AUTH_PATH_PREFIXES = ("/sign-in", "/register", "/forgot", "/reset")


class FormRejectedError(Exception):
    """Ends a request with `response`, which shows the posted form again with its error."""

    def __init__(self, response: Response) -> None:
        super().__init__()
        self.response = response


@dataclass
class RequestContext:
    """The request's state, for views and templates. Templates receive this object as `page`."""

    request: Request
    account: Account | None = None
    form: dict[str, str] = field(default_factory=dict)
    # The reason why the posted form was rejected.
    error: str | None = None
    _new_visitor_secret: str | None = None

    @property
    def client_network(self) -> str:
        return get_client_network(self.request.client.host if self.request.client else "")

    @property
    def session_secret(self) -> str | None:
        return cookies.read_cookie(self.request, CookieName.LOGIN_SESSION)

    @property
    def can_send_email(self) -> bool:
        return get_app_context(self.request).mailer.is_configured

    @property
    def needs_email_verification(self) -> bool:
        return self.can_send_email and self.account is not None and not self.account.email_verified

    @property
    def server_url(self) -> str:
        """The server's URL.

        The URL may come from the `Host` header, which a client can forge. So show the URL only to
        the client that sent this request.
        """
        if public_url := get_app_context(self.request).settings.public_url:
            return public_url.rstrip("/")
        scheme = "https" if cookies.is_secure_request(self.request) else "http"
        return f"{scheme}://{self.request.url.netloc}".rstrip("/")

    @property
    def next_url(self) -> str:
        """The path to open after signing in, which is always on this server."""
        current_path = self.request.url.path if self.request.method == "GET" else ""
        path = self.request.query_params.get("next", current_path)
        is_local_path = re.fullmatch(r"(/[\w.-]+)+", path, re.ASCII)
        return path if is_local_path and not path.startswith(_AUTH_PATH_PREFIXES) else "/"

    @property
    def csrf_token(self) -> str:
        """The token for forms. If the client has no cookie, the response sets a visitor cookie."""
        secret = cookies.read_csrf_secret(self.request) or self._new_visitor_secret
        if secret is None:
            secret = self._new_visitor_secret = secrets.token_urlsafe(32)
        return cookies.compute_csrf_token(secret)

    def require_account(self) -> Account:
        """Return the signed-in account, or raise the error that redirects to the sign-in page."""
        if self.account is None:
            raise UnauthorizedError("Sign in to continue.")
        return self.account

    def parse_form[Model: BaseModel](self, model_class: type[Model]) -> Model:
        """Validate the posted form. An optional field that is empty takes its default."""
        values = {
            name: self.form[name]
            for name, field_info in model_class.model_fields.items()
            if name in self.form and (self.form[name] or field_info.is_required())
        }
        return model_class.model_validate(values)

    @contextmanager
    def redisplay_form_on_error(self, render_form: Callable[[], Response]) -> Iterator[None]:
        """Respond with `render_form()` if the block rejects the posted form.

        The page shows the error message and the posted values, with the error's status code.
        """
        status_code = InvalidRequestError.status_code
        try:
            yield
        except ValidationError as error:
            self.error = format_validation_errors(error.errors())
        except InputError as error:
            self.error = str(error)
        except HttpError as error:
            self.error, status_code = str(error), error.status_code
        else:
            return
        response = render_form()
        response.status_code = status_code
        raise FormRejectedError(response)

    def render_template(self, template_name: str, /, **variables: object) -> Response:
        now = get_app_context(self.request).unit_of_work.clock()
        html = jinja_environment.get_template(template_name).render(page=self, now=now, **variables)
        response = HTMLResponse(html.encode(errors="replace"), headers=SECURITY_HEADERS)
        if self._new_visitor_secret:
            cookies.write_cookie(
                self.request, response, CookieName.VISITOR, self._new_visitor_secret
            )
        return response

    def render_challenge_template(
        self, template_name: str, access: ChallengeAccess, /, **variables: object
    ) -> Response:
        """Render a template that extends `challenges/base.html`."""
        return self.render_template(
            template_name,
            access=access,
            challenge=access.challenge,
            challenge_path=f"/challenges/{access.challenge.name}",
            **variables,
        )


def redirect_to(path: str, *, notice: str | None = None, **query: str) -> Response:
    """Return a redirect. `notice` is a key of the fixed messages in `notices.html`."""
    if notice:
        query["done"] = notice
    return RedirectResponse(f"{path}?{urlencode(query)}" if query else path, 303, SECURITY_HEADERS)


async def load_user_roles(scope: Scope) -> Hashable:
    """Return the current roles of the request's signed-in user, as a key for cached pages."""
    request = Request(scope)
    session_secret = cookies.read_cookie(request, CookieName.LOGIN_SESSION)
    if session_secret is None:
        return None
    unit_of_work = get_app_context(request).unit_of_work
    return await run_in_threadpool(
        auth_service.list_login_session_roles, unit_of_work, session_secret
    )


async def _read_posted_form(request: Request) -> dict[str, str]:
    if request.method != "POST":
        return {}
    form_data = await request.form(max_files=0, max_fields=500)
    form = {key: str(value).replace("\r\n", "\n") for key, value in form_data.items()}
    if not cookies.is_csrf_token_valid(request, form.pop("form_token", "")):
        raise ForbiddenError(
            "The form is out of date, or came from another site. Go back, reload it and try "
            "again. Signing in needs cookies, and an https:// address."
        )
    return form


def _build_request_context(
    request: Request, form: Annotated[dict[str, str], Depends(_read_posted_form)]
) -> RequestContext:
    # The error handlers read `request.state.page`, so that an error page shows the account.
    page = request.state.page = RequestContext(request, form=form)
    if session_secret := page.session_secret:
        unit_of_work = get_app_context(request).unit_of_work
        page.account = auth_service.find_signed_in_account(unit_of_work, session_secret)
    request.state.actor = format_audit_label(page.account) if page.account else "visitor"
    return page


RequestContextDep = Annotated[RequestContext, Depends(_build_request_context)]
