"""`housecall init`: exports a bundled model as the starting point of a submission."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from housecall_cli.output.console import print_stdout
from housecall_models import catalog


def create_model_directory(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty directory.")],
    model: Annotated[
        str, typer.Option("--from", help=f"One of: {', '.join(catalog.list_model_names())}.")
    ] = "starter",
) -> None:
    """Start a submission: copy a bundled model to a self-contained build directory."""
    catalog.export_model(model, directory)
    print_stdout(
        f"Wrote {model} to {directory}. Try it: housecall test {shlex.quote(str(directory))}"
    )
