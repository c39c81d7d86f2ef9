"""`housecall download`: downloads a challenge's synthetic split."""

from pathlib import Path
from typing import Annotated

import typer

from housecall_cli.client.api import open_public_client
from housecall_cli.client.downloads import download_split
from housecall_cli.options import ServerOption
from housecall_cli.output.console import ChallengeOption, print_stdout


def download_synthetic_data(
    output_directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="A new or empty directory.")
    ],
    challenge_name: ChallengeOption = None,
    server_url: ServerOption = None,
) -> None:
    """Download the challenge's synthetic split, for developing a model."""
    with open_public_client(server_url, challenge_name) as (client, challenge):
        download_split(client, challenge, output_directory.absolute())
    print_stdout(f"Wrote training/ and evaluation/ to {output_directory}.")
