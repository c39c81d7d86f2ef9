"""`housecall token`: issues an organizer's token directly in the server's database."""

from contextlib import closing
from typing import Annotated

import typer

from housecall_cli.output.console import JsonFlag, emit_result
from housecall_cli.settings import load_settings
from housecall_server.accounts import provisioning
from housecall_server.app import open_database
from housecall_server.settings import ServerSettings


def create_organizer_token(
    revoke_existing: Annotated[
        bool, typer.Option("--replace", help="Revoke all other organizer tokens.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Print a new organizer's token. Run it on the server's machine, with the server's settings."""
    with closing(open_database(load_settings().extract_settings(ServerSettings))) as database:
        token = provisioning.issue_organizer_token(database, revoke_existing=revoke_existing)
    emit_result({"token": token}, token, as_json=as_json)
