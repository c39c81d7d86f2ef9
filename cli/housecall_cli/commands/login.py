"""`housecall login`: verifies and saves a token."""

import sys
from typing import Annotated
from urllib.parse import urlsplit

import typer

from housecall_cli.client.api import ApiClient
from housecall_cli.client.credentials import (
    Credentials,
    normalize_server_url,
    normalize_token,
    save_credentials,
)
from housecall_cli.client.settings_loader import load_client_settings
from housecall_cli.output.console import JsonFlag, emit_result, print_stderr
from housecall_core.identifiers import LOOPBACK_HOSTS
from housecall_core.schemas.accounts import Role
from housecall_core.schemas.teams import PrincipalPublic


def log_in(
    server_url: Annotated[str, typer.Argument(metavar="URL", help="The server's address.")],
    token: Annotated[
        str | None, typer.Option(help="If omitted, the token is read from a prompt or a pipe.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Verify a token and save it. One token is saved for each role: team, organizer and site."""
    server_url = normalize_server_url(server_url)
    if server_url.startswith("http:") and urlsplit(server_url).hostname not in LOOPBACK_HOSTS:
        print_stderr("This address is not https://, so the token will be sent unencrypted.")
    token = normalize_token(_read_token() if token is None else token)
    with ApiClient(server_url, token) as client:
        principal = client.get_principal()
    credentials = Credentials(server_url=server_url, token=token)
    save_credentials(load_client_settings().home, principal.role, credentials)
    emit_result(principal, _format_login_message(principal, server_url), as_json=as_json)
    if principal.blocked_reason:
        print_stderr(principal.blocked_reason)


def _read_token() -> str:
    if sys.stdin.isatty():
        return str(typer.prompt("Token", hide_input=True, err=True))
    return sys.stdin.readline()


def _format_login_message(principal: PrincipalPublic, server_url: str) -> str:
    if team := principal.team:
        return f"Logged in to {team.challenge} as the team {team.name}, whose slug is {team.slug}."
    if principal.role is Role.DRY_RUN_HOST:
        return f"Logged in to {server_url} as the site {principal.site}, for dry runs only."
    if principal.site:
        return f"Logged in to {server_url} as the site {principal.site}."
    return f"Logged in to {server_url} as {principal.role}."
