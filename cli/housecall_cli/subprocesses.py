"""Starts and stops long-running `housecall` processes, such as a server's own worker."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Annotated

import typer

from housecall_cli.logging_config import configure_logging
from housecall_cli.settings import load_settings

ChildFlag = Annotated[bool, typer.Option("--child", hidden=True)]

_TERMINATE_TIMEOUT_SECONDS = 30


def initialize_service(*, is_child_process: bool) -> None:
    """Configure logging and, in a child process, arrange to terminate when the parent exits."""
    configure_logging(load_settings().log_format)
    if is_child_process:
        threading.Thread(target=_terminate_on_parent_exit, daemon=True).start()


def _terminate_on_parent_exit() -> None:
    # Standard input is a pipe from the parent. The read returns when the parent's end of the pipe
    # closes, which happens even if the parent is killed.
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


@contextmanager
def spawn_child_process(
    *arguments: str, environment: Mapping[str, str], log_file: IO[str] | None = None
) -> Iterator[subprocess.Popen[str]]:
    """Run `housecall` with `arguments` in a child process, which stops when the block exits."""
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "housecall_cli", *arguments, "--child"],
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=log_file,
        text=True,
        # In its own session, the child does not receive Ctrl-C. The parent receives it, and stops
        # its children in the right order.
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            _stop_process(process)


def _stop_process(process: subprocess.Popen[str]) -> None:
    process.terminate()
    try:
        process.wait(timeout=_TERMINATE_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
