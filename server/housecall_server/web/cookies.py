"""The cookies, and the CSRF token that is derived from them.

The login session cookie identifies an account, and that account's CSRF token is derived from it.
The sign-in and registration forms are used before there is a login session, so their CSRF token is
derived from the visitor cookie.
"""

import hmac
from enum import StrEnum

from fastapi import Request, Response

from housecall_core.identifiers import LOOPBACK_HOSTS
from housecall_server.accounts.tokens import compute_sha256_hex
from housecall_server.accounts.users import LOGIN_SESSION_LIFETIME
from housecall_server.http.app_context import get_app_context


class CookieName(StrEnum):
    LOGIN_SESSION = "housecall"
    VISITOR = "housecall-visitor"


def is_secure_request(request: Request) -> bool:
    """Return whether cookies must be `Secure`.

    If `public_url` is set, the result is whether that URL uses HTTPS. Otherwise the result is True,
    except for a plain HTTP request to a loopback host.
    """
    if public_url := get_app_context(request).settings.public_url:
        return public_url.startswith("https:")
    return request.url.scheme == "https" or request.url.hostname not in LOOPBACK_HOSTS


def read_cookie(request: Request, cookie_name: CookieName) -> str | None:
    return request.cookies.get(_get_prefixed_cookie_name(request, cookie_name)) or None


def write_cookie(
    request: Request, response: Response, cookie_name: CookieName, secret: str
) -> None:
    """Set the cookie, or delete it if `secret` is empty."""
    response.set_cookie(
        _get_prefixed_cookie_name(request, cookie_name),
        secret,
        max_age=int(LOGIN_SESSION_LIFETIME.total_seconds()) if secret else 0,
        secure=is_secure_request(request),
        httponly=True,
        samesite="lax",
    )


def read_csrf_secret(request: Request) -> str | None:
    """Return the cookie value from which the client's CSRF token is derived."""
    session_secret = read_cookie(request, CookieName.LOGIN_SESSION)
    return session_secret or read_cookie(request, CookieName.VISITOR)


def compute_csrf_token(secret: str) -> str:
    return compute_sha256_hex(f"form {secret}")


def is_csrf_token_valid(request: Request, submitted_token: str) -> bool:
    secret = read_csrf_secret(request)
    if not secret or request.headers.get("sec-fetch-site", "none") not in ("same-origin", "none"):
        return False
    expected_token = compute_csrf_token(secret)
    return hmac.compare_digest(expected_token.encode(), submitted_token.encode(errors="replace"))


def _get_prefixed_cookie_name(request: Request, cookie_name: CookieName) -> str:
    # With the `__Host-` prefix, browsers prevent other hosts in the same domain from setting the
    # cookie.
    return f"__Host-{cookie_name}" if is_secure_request(request) else cookie_name
