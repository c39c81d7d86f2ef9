"""`housecall account`: manages users' accounts."""

import typer

from housecall_cli.client.api import ApiClient
from housecall_cli.output.accounts import print_one_time_link
from housecall_cli.output.console import JsonFlag
from housecall_core.schemas.accounts import PasswordResetCreate, Role
from housecall_core.validation import validate_input

app = typer.Typer()


@app.command("reset")
def reset_password(email: str, as_json: JsonFlag = False) -> None:
    """Print a link that sets a new password. Anyone who has the link can take over the account."""
    reset = validate_input(PasswordResetCreate, {"email": email}, source="The account")
    with ApiClient.from_credentials(Role.ORGANIZER) as client:
        link = client.create_password_reset(reset)
    print_one_time_link(client.build_link_url(link), link.expires_at, as_json=as_json)
