"""`housecall serve`: runs the server, optionally with a worker as a child process."""

import asyncio
import os
import socket
import subprocess
from contextlib import ExitStack, suppress
from typing import Annotated, override

import typer
import uvicorn

from housecall_cli import subprocesses
from housecall_cli.client.credentials import (
    Credentials,
    get_credentials_key,
    load_credentials,
    save_credentials,
)
from housecall_cli.output.console import print_stdout
from housecall_cli.settings import Settings, load_settings
from housecall_core.broker import remove_broker_credentials
from housecall_core.errors import InputError
from housecall_core.schemas.accounts import Role
from housecall_models import catalog
from housecall_server.accounts import provisioning
from housecall_server.app import create_app
from housecall_server.infrastructure.database import Database
from housecall_server.settings import ServerSettings
from housecall_worker.settings import RunnerName

_LOOPBACK_BY_WILDCARD_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def run_server(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 selects a free port.")] = 8000,
    with_worker: Annotated[
        bool, typer.Option("--with-worker", help="Also run a worker, for the site named local.")
    ] = False,
    runner: Annotated[RunnerName | None, typer.Option(help="The runner for --with-worker.")] = None,
    is_child_process: subprocesses.ChildFlag = False,
) -> None:
    """Run the server: the API, the image registry and the website."""
    subprocesses.initialize_service(is_child_process=is_child_process)
    settings = load_settings(runner=runner)
    with _create_listening_socket(host, port) as listener, ExitStack() as child_process_stack:
        url = _build_server_url(host, listener.getsockname()[1])
        app = create_app(
            settings.extract_settings(ServerSettings), bundled_models=catalog.list_model_names()
        )
        database = app.state.context.unit_of_work.database
        _log_in_locally(settings, database, url, Role.ORGANIZER)
        worker_environment = (
            _build_worker_environment(settings, database, url) if with_worker else None
        )
        config = uvicorn.Config(
            app,
            log_config=None,
            # An access log would reveal when a hidden run really ended, and the secrets in links.
            access_log=False,
            forwarded_allow_ips=settings.trusted_proxies,
            timeout_keep_alive=75,
            timeout_graceful_shutdown=3,
        )
        server = _SupervisingServer(config, url, worker_environment, child_process_stack)
        with suppress(KeyboardInterrupt):
            server.run([listener])
    if server.has_worker_failed:
        raise InputError("The worker exited, so the server has stopped too.")


def _create_listening_socket(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise InputError(f"Cannot listen on {host}:{port}: {cause}. See --port.") from None


def _build_server_url(listen_host: str, port: int) -> str:
    """Return the URL at which a process on this machine reaches the server."""
    host = _LOOPBACK_BY_WILDCARD_ADDRESS.get(listen_host, listen_host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _build_worker_environment(settings: Settings, database: Database, url: str) -> dict[str, str]:
    """Return this process's environment with a site token, and without the server's passwords."""
    role = provisioning.get_worker_role(settings.run_kinds)
    site_token = _log_in_locally(settings, database, url, role)
    if site_token is None:
        site_token = provisioning.get_or_issue_local_token(database, role)
    environment = dict(os.environ)
    environment.pop("HOUSECALL_DATABASE_URL", None)
    return environment | {
        "HOUSECALL_BROKER_URL": remove_broker_credentials(settings.effective_broker_url),
        "HOUSECALL_SERVER_URL": url,
        "HOUSECALL_RUNNER": settings.runner,
        "HOUSECALL_SITE_TOKEN": site_token,
    }


def _log_in_locally(
    settings: Settings, database: Database, url: str, role: provisioning.LocalRole
) -> str | None:
    """Save credentials for `role` on this server, and return their token.

    This grants no new access, since the user who runs the server can read its database. If the
    saved credentials belong to another server or site, leave them unchanged and return None.
    """
    saved_credentials = load_credentials(settings.home).get(get_credentials_key(role))
    if (
        saved_credentials
        and not saved_credentials.server_url.startswith("http://127.0.0.1:")
        and not provisioning.is_valid_local_token(database, role, saved_credentials.token)
    ):
        return None
    saved_token = saved_credentials.token if saved_credentials else None
    token = provisioning.get_or_issue_local_token(database, role, saved_token)
    credentials = Credentials(server_url=url, token=token)
    # Unchanged credentials are not rewritten, so that the server can start on a full disk.
    if credentials != saved_credentials:
        save_credentials(settings.home, role, credentials)
    return token


class _SupervisingServer(uvicorn.Server):
    """A server that runs a worker if `worker_environment` is set, and exits if the worker exits.

    The worker starts after the broker is ready. The worker is stopped before the server, so that
    the worker can still report its interrupted runs.
    """

    def __init__(
        self,
        config: uvicorn.Config,
        url: str,
        worker_environment: dict[str, str] | None,
        child_process_stack: ExitStack,
    ) -> None:
        super().__init__(config)
        self._url = url
        self._worker_environment = worker_environment
        self._child_process_stack = child_process_stack
        self._worker_process: subprocess.Popen[str] | None = None
        self.has_worker_failed = False

    @override
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        if self._worker_environment:
            self._worker_process = self._child_process_stack.enter_context(
                subprocesses.spawn_child_process("worker", environment=self._worker_environment)
            )
        print_stdout(f"Serving at {self._url}")

    @override
    async def on_tick(self, counter: int) -> bool:
        self.has_worker_failed = bool(
            self._worker_process and self._worker_process.poll() is not None
        )
        return await super().on_tick(counter) or self.has_worker_failed

    @override
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await asyncio.to_thread(self._child_process_stack.close)
        await super().shutdown(sockets)
