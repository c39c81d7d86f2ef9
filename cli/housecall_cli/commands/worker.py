"""The `housecall worker` command."""

from functools import partial
from typing import Annotated

import typer

from housecall_cli.bundled_models import BundledModelProvider
from housecall_cli.settings import load_settings
from housecall_cli.site_context import open_site
from housecall_cli.subprocesses import ChildFlag, initialize_service
from housecall_worker.daemon.service import run_worker_service
from housecall_worker.settings import RunnerName, SiteSettings


def start_worker(
    name: Annotated[
        str | None, typer.Option(help="The worker's name. By default, the host name.")
    ] = None,
    slots: Annotated[
        int | None, typer.Option(min=1, max=256, help="The number of concurrent runs.")
    ] = None,
    runner: Annotated[
        RunnerName | None,
        typer.Option(help="The process runner runs only bundled models, on synthetic data."),
    ] = None,
    child: ChildFlag = False,
) -> None:
    """Claim runs from the server, and execute them on this site's data."""
    initialize_service(is_child_process=child)
    settings = load_settings(worker_name=name, slots=slots, runner=runner)
    with open_site(settings, actor=f"worker {settings.worker_name}") as site:
        run_worker_service(
            settings.extract_settings(SiteSettings),
            store=site.store,
            server_client=site.server_client,
            site_token=site.credentials.token,
            create_model_loader=partial(
                BundledModelProvider,
                build_network=settings.build_network,
                base_image=settings.bundled_base_image,
            ),
        )
