"""The `housecall data log` command."""

from typing import Annotated

import typer

from housecall_cli.output.console import JsonFlag, emit_result, print_stderr
from housecall_cli.settings import load_settings
from housecall_worker.operations.hidden_logs import read_hidden_log


def print_hidden_log(
    submission: Annotated[int, typer.Argument(metavar="SUBMISSION", help="The submission number.")],
    version: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The data version. By default, that of the latest run."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show the log of a submission's latest hidden run. It may contain patient records."""
    hidden_log = read_hidden_log(load_settings(), submission, version_name=version)
    print_stderr(
        f"This is from {hidden_log.path}. It may contain patient records: do not share it.",
        style="yellow",
    )
    result = {
        "submission": submission,
        "version": hidden_log.version_name,
        "file": str(hidden_log.path),
        "log": hidden_log.text,
    }
    emit_result(result, hidden_log.text.removesuffix("\n"), as_json=as_json)
