"""`housecall queue`: shows organizers the data versions, unfinished runs and workers."""

from typing import Annotated

import typer

from housecall_cli.client.api import ApiClient
from housecall_cli.output.console import ChallengeOption, JsonFlag, emit_result
from housecall_cli.output.overview import print_overview
from housecall_core.schemas.accounts import Role


def show_queue(
    challenge_name: ChallengeOption = None,
    limit: Annotated[int, typer.Option(min=1, max=500, help="How many runs to list.")] = 20,
    as_json: JsonFlag = False,
) -> None:
    """Show the data versions, the queue and the workers. Hidden runs appear as teams see them."""
    with ApiClient.from_credentials(Role.ORGANIZER) as client:
        overview = client.get_overview(client.get_challenge(challenge_name).name, run_limit=limit)
    emit_result(overview, lambda: print_overview(overview), as_json=as_json)
