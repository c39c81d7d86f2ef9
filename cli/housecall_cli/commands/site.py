"""`housecall site`: adds the sites that hold data."""

from typing import Annotated

import typer

from housecall_cli.client.api import ApiClient
from housecall_cli.output.console import JsonFlag, emit_result, print_stderr, print_stdout
from housecall_core.schemas.accounts import Role
from housecall_core.schemas.challenges import SiteCreate
from housecall_core.validation import validate_input

app = typer.Typer()


@app.command("add")
def add_site(
    name: Annotated[
        str, typer.Argument(help="The name used for `site` or `further_sites` in challenge.toml.")
    ],
    dry_runs_only: Annotated[
        bool,
        typer.Option(
            "--dry-runs-only", help="Print the dry-run token, for the site's host for dry runs."
        ),
    ] = False,
    replace_token: Annotated[
        bool, typer.Option("--replace", help="Revoke the site's existing token of the same kind.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Add a site, and print the token with which it runs workers and releases data."""
    new_site = validate_input(
        SiteCreate, {"name": name, "dry_runs_only": dry_runs_only}, source="The site"
    )
    with ApiClient.from_credentials(Role.ORGANIZER) as client:
        site = client.create_site(new_site, replace_token=replace_token)

    def print_text() -> None:
        token_kind = "dry-run token" if dry_runs_only else "token"
        print_stderr(f"The {token_kind} of the site {site.name}, which is shown only once:")
        print_stdout(site.token)
        print_stderr(f"The site's operator logs in with: housecall login {client.server_url}")
        if not dry_runs_only:
            print_stderr(
                "A host that takes only dry runs needs another token: "
                f"housecall site add {site.name} --dry-runs-only"
            )

    emit_result(site, print_text, as_json=as_json)
