"""Options that `predict` and `model export` share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from housecall_cli.settings import load_settings
from housecall_cli.site_context import SiteContext, open_site
from housecall_worker.deployment.model_host import Site
from housecall_worker.settings import SiteSettings

ModelVersionOption = Annotated[
    str | None,
    typer.Option(
        "--version",
        metavar="NAME",
        help="Use the model that was scored on this data version. By default, the last trained.",
    ),
]
ModelQuestionOption = Annotated[
    str | None,
    typer.Option(
        "--question",
        metavar="FILE|NAME",
        help="The question that made the data version. Needed only if the version records none.",
    ),
]


@contextmanager
def open_model_site() -> Iterator[tuple[SiteContext, Site]]:
    """Yield the command line's `SiteContext`, and the equivalent `Site` for `deployment`."""
    settings = load_settings()
    with open_site(settings) as context:
        site_settings = settings.extract_settings(SiteSettings)
        yield context, Site(site_settings, context.store, context.server_client)
