"""Options that `data check`, `data split` and `data release` share."""

from datetime import date
from pathlib import Path
from typing import Annotated

import typer

QUESTION_HELP = "A TOML file, or the name of a built-in question."
AsOfOption = Annotated[
    date | None,
    typer.Option(
        parser=date.fromisoformat,
        metavar="YYYY-MM-DD",
        help="The last date that the export covers. Outcome windows must end on or before it.",
    ),
]
LabelsOption = Annotated[
    Path | None, typer.Option(help="The labels file, for a question that sets outcome.labels.")
]
