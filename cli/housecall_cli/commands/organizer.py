"""`housecall organizer`: invites, lists and removes organizers."""

from typing import Annotated

import typer

from housecall_cli.client.api import ApiClient
from housecall_cli.client.users import find_user_by_email
from housecall_cli.output.accounts import print_one_time_link
from housecall_cli.output.console import (
    ChallengeOption,
    JsonFlag,
    emit_result,
    print_stderr,
    print_stdout,
    print_table,
)
from housecall_core.errors import InputError
from housecall_core.schemas.accounts import Role

app = typer.Typer()

_SERVER_WIDE_HINT = "For the organizers of the whole server, add --server-wide."

ServerWideFlag = Annotated[
    bool,
    typer.Option(
        "--server-wide", help="Act on the organizers who manage all challenges, sites and accounts."
    ),
]


def _resolve_scope(client: ApiClient, challenge_name: str | None, server_wide: bool) -> str | None:
    """Return the name of the challenge to act on, or None for the whole server."""
    return None if server_wide else client.get_challenge(challenge_name).name


@app.command("invite")
def invite_organizer(
    challenge_name: ChallengeOption = None,
    server_wide: ServerWideFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Print a link that makes the user who opens it an organizer on the website."""
    with ApiClient.from_credentials(Role.ORGANIZER) as client:
        scope = _resolve_scope(client, challenge_name, server_wide)
        link = client.create_organizer_invitation(scope)
    print_one_time_link(client.build_link_url(link), link.expires_at, as_json=as_json)


@app.command("list")
def list_organizers(
    challenge_name: ChallengeOption = None,
    server_wide: ServerWideFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """List the organizers who have accounts."""
    with ApiClient.from_credentials(Role.ORGANIZER) as client:
        organizers = client.list_organizers(_resolve_scope(client, challenge_name, server_wide))

    def print_text() -> None:
        print_table(["Name", "E-mail"], [[user.name, user.email] for user in organizers])
        if not server_wide:
            print_stderr(_SERVER_WIDE_HINT)

    emit_result({"organizers": organizers}, print_text, as_json=as_json)


@app.command("remove")
def remove_organizer(
    email: str, challenge_name: ChallengeOption = None, server_wide: ServerWideFlag = False
) -> None:
    """Remove an organizer, and revoke their tokens."""
    with ApiClient.from_credentials(Role.ORGANIZER) as client:
        scope = _resolve_scope(client, challenge_name, server_wide)
        organizer = find_user_by_email(client.list_organizers(scope), email)
        if organizer is None:
            raise InputError(
                f"{email} is not an organizer of the whole server."
                if server_wide
                else f"{email} is not an organizer of the challenge {scope}. {_SERVER_WIDE_HINT}"
            )
        client.remove_organizer(scope, organizer.id)
    print_stdout(f"Removed {organizer.name}.")
