"""`housecall challenge`: creates, updates and lists challenges, and unseals final leaderboards."""

from pathlib import Path
from typing import Annotated

import typer

from housecall_cli.client.api import ApiClient
from housecall_cli.output.console import (
    ChallengeOption,
    JsonFlag,
    emit_result,
    print_stderr,
    print_table,
)
from housecall_cli.output.leaderboards import print_leaderboard
from housecall_core.challenge_spec import ChallengeSpec
from housecall_core.schemas.accounts import Role
from housecall_core.schemas.challenges import ChallengePublic
from housecall_core.validation import read_toml, validate_input

app = typer.Typer()

SpecPathArgument = Annotated[Path, typer.Argument(metavar="FILE", help="The challenge.toml.")]

_DEFAULT_SPEC_PATH = Path("challenge.toml")


def _read_challenge_spec(spec_path: Path) -> ChallengeSpec:
    return validate_input(ChallengeSpec, read_toml(spec_path), source=spec_path)


def _print_saved_challenge(client: ApiClient, challenge: ChallengePublic, *, as_json: bool) -> None:
    """Print the challenge, and warn about each of its sites that has no worker.

    The name of such a site may be misspelled in the challenge's spec.
    """
    workers = client.get_overview(challenge.name, run_limit=1).workers
    for site_name in challenge.site_names:
        if all(worker.site != site_name for worker in workers):
            print_stderr(
                f"No worker of the site {site_name} has connected yet. If that name is correct and "
                f"the site has no token, run: housecall site add {site_name}"
            )
    url = client.build_challenge_url(challenge.name)
    emit_result(challenge, f"{challenge.title} is at {url}", as_json=as_json)


@app.command("create")
def create_challenge(
    spec_path: SpecPathArgument = _DEFAULT_SPEC_PATH, as_json: JsonFlag = False
) -> None:
    """Create a challenge."""
    spec = _read_challenge_spec(spec_path)
    with ApiClient.from_credentials(Role.ORGANIZER) as client:
        _print_saved_challenge(client, client.create_challenge(spec), as_json=as_json)


@app.command("update")
def update_challenge(
    spec_path: SpecPathArgument = _DEFAULT_SPEC_PATH, as_json: JsonFlag = False
) -> None:
    """Change a challenge's title, description, sites, quotas, limits or phases."""
    spec = _read_challenge_spec(spec_path)
    with ApiClient.from_credentials(Role.ORGANIZER) as client:
        _print_saved_challenge(client, client.update_challenge(spec), as_json=as_json)


@app.command("list")
def list_challenges(as_json: JsonFlag = False) -> None:
    """List the server's challenges."""
    with ApiClient.from_credentials(Role.ORGANIZER, Role.TEAM, Role.SITE) as client:
        challenges = client.list_challenges()
    rows = [
        [
            challenge.name,
            challenge.title,
            site.name,
            ", ".join(version.name for version in site.versions),
        ]
        for challenge in challenges
        for site in challenge.sites
    ]
    emit_result(
        {"challenges": challenges},
        lambda: print_table(["Name", "Title", "Site", "Data versions"], rows),
        as_json=as_json,
    )


@app.command("unseal")
def unseal_leaderboard(
    challenge_name: ChallengeOption = None,
    site_name: Annotated[
        str | None, typer.Option("--site", help="The site to unseal. By default, every site.")
    ] = None,
    despite_faults: Annotated[
        bool,
        typer.Option(
            "--despite-faults", help="Omit runs that had a platform fault or cannot be started."
        ),
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Publish the final leaderboard. It cannot be sealed again."""
    with ApiClient.from_credentials(Role.ORGANIZER) as client:
        challenge = client.get_challenge(challenge_name)
        leaderboard = client.unseal_leaderboard(
            challenge.name, site_name=site_name, despite_faults=despite_faults
        )
    print_leaderboard(leaderboard, as_json=as_json)
