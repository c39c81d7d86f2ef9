"""`housecall leaderboard`: shows a challenge's leaderboard."""

from typing import Annotated

import typer

from housecall_cli.client.api import open_public_client
from housecall_cli.options import ServerOption
from housecall_cli.output.console import ChallengeOption, JsonFlag, print_stderr
from housecall_cli.output.leaderboards import print_leaderboard, print_leaderboard_history


def show_leaderboard(
    challenge_argument: Annotated[
        str | None,
        typer.Argument(
            metavar="CHALLENGE",
            help="By default, your team's challenge or the server's only one.",
        ),
    ] = None,
    challenge_option: ChallengeOption = None,
    version_name: Annotated[
        str | None, typer.Option("--version", help="By default, the current data version.")
    ] = None,
    site_name: Annotated[
        str | None, typer.Option("--site", help="By default, the challenge's first site.")
    ] = None,
    all_versions: Annotated[
        bool, typer.Option("--all-versions", help="Show each team's AUROC on every data version.")
    ] = False,
    server_url: ServerOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Show the leaderboard of one data version."""
    challenge_name = challenge_argument or challenge_option
    with open_public_client(server_url, challenge_name) as (client, challenge):
        leaderboard = client.get_leaderboard(challenge.name, version_name, site_name)
        if all_versions:
            site = next(site for site in challenge.sites if site.name == leaderboard.site)
            leaderboards = [
                client.get_leaderboard(challenge.name, version.name, site_name)
                for version in site.versions
            ]
            print_leaderboard_history(leaderboards, as_json=as_json)
        else:
            print_leaderboard(leaderboard, as_json=as_json)
    if other_site_names := [name for name in challenge.site_names if name != leaderboard.site]:
        print_stderr(
            f"This is the site {leaderboard.site}. "
            f"For another, add --site: {', '.join(other_site_names)}."
        )
