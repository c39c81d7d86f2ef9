"""`housecall demo`: starts a server and a worker, and runs the demo's scenario on them."""

import os
import socket
import subprocess
from contextlib import suppress
from importlib.metadata import Distribution, PackageNotFoundError, distribution
from pathlib import Path
from typing import Annotated

import typer

from housecall_cli import docker_cli, subprocesses
from housecall_cli.demo.base_image import can_copy_into_image, ensure_base_image
from housecall_cli.demo.scenario import run_scenario
from housecall_cli.output.console import JsonFlag, print_stderr
from housecall_core.errors import InputError, TransientError
from housecall_worker.settings import RunnerName

_DEFAULT_PORT = 8000


def run_demo(
    home_directory: Annotated[
        Path, typer.Option("--dir", help="The directory for the demo's server and site store.")
    ] = Path("housecall-demo"),
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help="By default 8000, or any free port if that is in use."),
    ] = None,
    keep_serving: Annotated[
        bool,
        typer.Option("--serve/--no-serve", help="Keep serving after the leaderboard is printed."),
    ] = True,
    runner: Annotated[
        RunnerName | None, typer.Option(help="By default, Docker if an engine is reachable.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Start a server and a worker, rank models on three synthetic data versions, and report."""
    if runner in (RunnerName.APPTAINER, RunnerName.SLURM):
        raise InputError(
            f"The demo builds its models, which {runner} cannot do. Use docker or process."
        )
    if runner is None:
        runner = RunnerName.DOCKER if docker_cli.is_docker_available() else RunnerName.PROCESS
    print_stderr(
        "Using Docker: each model is built, and runs in the sandbox."
        if runner is RunnerName.DOCKER
        else "Using the process runner, without Docker: only bundled models run, with no sandbox."
    )
    home_directory = home_directory.absolute()
    home_directory.mkdir(parents=True, exist_ok=True)
    environment = _build_environment(home_directory)
    torch_distribution = _get_torch_distribution()
    if runner is RunnerName.DOCKER and can_copy_into_image(torch_distribution):
        base_image = ensure_base_image(torch_distribution, home_directory)
        environment["HOUSECALL_BUNDLED_BASE_IMAGE"] = base_image
    if port is None:
        port = _choose_default_port() if keep_serving else 0
    arguments = ["serve", "--with-worker", f"--port={port}", f"--runner={runner}"]
    log_path = home_directory / "serve.log"
    with (
        log_path.open("w") as log_file,
        subprocesses.spawn_child_process(
            *arguments, environment=environment, log_file=log_file
        ) as server_process,
    ):
        try:
            _wait_for_server_start(server_process)
            run_scenario(home_directory, runner=runner, keep_serving=keep_serving, as_json=as_json)
            if keep_serving:
                _wait_for_interrupt(server_process)
        except TransientError:
            raise InputError(f"The demo's server stopped:\n{log_path.read_text()}") from None


def _get_torch_distribution() -> Distribution:
    try:
        return distribution("torch")
    except PackageNotFoundError:
        raise InputError(
            'The demo needs PyTorch. In a checkout, run: pip install ".[demo]"'
        ) from None


def _choose_default_port() -> int:
    """Return the default port if it is free, and otherwise 0, which selects any free port."""
    try:
        socket.create_server(("127.0.0.1", _DEFAULT_PORT)).close()
    except OSError:
        return 0
    return _DEFAULT_PORT


def _build_environment(home_directory: Path) -> dict[str, str]:
    """Return the environment for the demo's server.

    HOUSECALL_* variables are not inherited, because they may configure a real server or site. The
    exception is HOUSECALL_BUILD_NETWORK.
    """
    inherited_variables = {
        name: value
        for name, value in os.environ.items()
        if not name.upper().startswith("HOUSECALL_") or name == "HOUSECALL_BUILD_NETWORK"
    }
    return inherited_variables | {"HOUSECALL_HOME": str(home_directory), "HOUSECALL_SLOTS": "2"}


def _wait_for_server_start(server_process: subprocess.Popen[str]) -> None:
    # The server prints one line when it is ready.
    if not (server_process.stdout and server_process.stdout.readline()):
        server_process.wait()
        raise TransientError("The server exited during start-up.")


def _wait_for_interrupt(server_process: subprocess.Popen[str]) -> None:
    with suppress(KeyboardInterrupt):
        print_stderr("Ctrl-C stops the demo.")
        server_process.wait()
        raise TransientError("The server exited.")
