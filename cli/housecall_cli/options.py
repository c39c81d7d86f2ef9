"""Command-line options that several commands share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from housecall_core.errors import InputError

ServerOption = Annotated[
    str | None, typer.Option("--server", help="The server's URL. Needed only if not logged in.")
]
SiteFlag = Annotated[bool, typer.Option("--site", help="Use the site store instead of the server.")]


@contextmanager
def require_server_extra() -> Iterator[None]:
    """Convert a failed import of server code into an InputError that suggests `--site`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"On a server, this command needs {error.name} from the extra 'server'. "
            "At a site, add --site to `audit` and `backup`."
        ) from None
