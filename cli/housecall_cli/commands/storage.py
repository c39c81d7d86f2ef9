"""`housecall storage`: shows and frees a team's image storage."""

from typing import Annotated

import typer

from housecall_cli.client.api import ApiClient
from housecall_cli.output.console import JsonFlag, emit_result
from housecall_core.schemas.accounts import Role
from housecall_core.units import BYTES_PER_MB


def show_storage(
    prune: Annotated[
        bool,
        typer.Option(
            "--prune",
            help="Remove every image, tagged or not, except those of submissions that are "
            "unfinished, have a score on hidden data, or had a platform fault.",
        ),
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show how much storage your team's images use on the server."""
    with ApiClient.from_credentials(Role.TEAM) as client:
        usage = client.prune_storage() if prune else client.get_storage_usage()
    text = (
        f"Your team uses {usage.used_bytes / BYTES_PER_MB:,.1f} of "
        f"{usage.limit_bytes // BYTES_PER_MB:,} MB."
    )
    if prune:
        text = f"Freed {usage.freed_bytes / BYTES_PER_MB:,.1f} MB.\n{text}"
    emit_result(usage, text, as_json=as_json)
