"""Prints results to standard output, and progress and errors to standard error.

Rich is imported only for a table or a terminal, because importing it slows the start of a command.
"""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any

import typer

from housecall_core.formatting import format_score, strip_ansi
from housecall_core.states import RetrainReason

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
ChallengeOption = Annotated[
    str | None,
    typer.Option("--challenge", help="Needed only if the server has several challenges."),
]

_CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LEADERBOARD_MARKERS = {"baseline": "*", "frozen": "+", "retrain_reason": "!"}


@cache
def _get_console(*, stderr: bool) -> Console:
    from rich.console import Console

    # Names and logs are untrusted text, so Rich must not interpret markup in them.
    return Console(markup=False, emoji=False, highlight=False, stderr=stderr)


def strip_control_characters(text: str) -> str:
    """Remove the escape sequences and control characters that a terminal would interpret."""
    return _CONTROL_CHARACTER_PATTERN.sub("", strip_ansi(text))


def print_stdout(text: str) -> None:
    print(strip_control_characters(text), flush=True)


def print_stderr(text: str, *, style: str | None = None, end: str = "\n") -> None:
    text = strip_control_characters(text)
    if sys.stderr.isatty():
        _get_console(stderr=True).print(text, style=style, end=end, soft_wrap=True)
    else:
        print(text, end=end, file=sys.stderr, flush=True)


def format_local_time(timestamp: datetime) -> str:
    return f"{timestamp.astimezone():%Y-%m-%d %H:%M %Z}"


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2), flush=True)


def emit_result(data: object, render: Callable[[], object] | str, *, as_json: bool) -> None:
    """Print a command's result: `data` as JSON if `as_json`, and otherwise `render`.

    `data` may contain pydantic models. `render` is the text to print, or a function that prints.
    """
    if as_json:
        from pydantic_core import to_jsonable_python

        print_json(to_jsonable_python(data))
    elif isinstance(render, str):
        print_stdout(render)
    else:
        render()


@contextmanager
def open_status_line() -> Iterator[Callable[[str], None]]:
    """Yield a function that shows a status text.

    On a terminal, the text appears beside a spinner. Otherwise, each new text is printed as a line.
    """
    if sys.stderr.isatty():
        with _get_console(stderr=True).status("") as spinner:
            yield spinner.update
        return
    previous_text = ""

    def print_new_status(text: str) -> None:
        nonlocal previous_text
        if text != previous_text:
            print_stderr(text)
        previous_text = text

    yield print_new_status


@contextmanager
def open_progress_bar(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that sets the completed amount of a single progress bar."""
    if not sys.stderr.isatty():
        yield lambda _completed: None
        return
    with create_progress_bar() as progress:
        task_id = progress.add_task(description, total=total)
        yield lambda completed: progress.update(task_id, completed=completed)


def create_progress_bar() -> Progress:
    """Return a progress display that appears only on a terminal, and is erased when it ends."""
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    console = _get_console(stderr=True)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], *, title: str | None = None
) -> None:
    from rich import box
    from rich.table import Table

    if title:
        print_stdout(title)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(strip_control_characters(str(cell)) for cell in row))
    _get_console(stderr=False).print(table)


def print_leaderboard_entries(entries: Sequence[Mapping[str, Any]], *, title: str) -> None:
    """Print a ranking and its legend. Each of `entries` has the keys of a `LeaderboardEntry`."""
    headings = ["Rank", "Group", "Name", "AUROC (95%)", "AUPRC (95%)", "K"]
    print_table(headings, map(_format_leaderboard_row, entries), title=title)
    if any(entry.get("baseline") for entry in entries):
        print_stdout("* is a baseline.")
    if any(entry.get("frozen") for entry in entries):
        print_stdout("+ was not retrained on this version.")
    for entry in entries:
        if retrain_reason := entry.get("retrain_reason"):
            description = RetrainReason(retrain_reason).description
            print_stdout(f"! {entry['name']} was retrained, not frozen, because {description}.")
    print_stdout("K is the Bayes factor of the best AUROC over this row's; under 19 is a tie.")
    print_stdout("Rows in one group are tied on AUROC, and ordered by AUPRC.")


def _format_leaderboard_row(entry: Mapping[str, Any]) -> list[object]:
    markers = [marker for key, marker in _LEADERBOARD_MARKERS.items() if entry.get(key)]
    # The value is a `BayesFactorBand` string if the entry came from the server, and an exact number
    # if it came from `housecall score`.
    bayes_factor = entry["bayes_factor"]
    return [
        entry["rank"],
        entry["tie_group"],
        " ".join([entry["name"], *markers]),
        format_score(entry["auroc"], entry["auroc_ci"]),
        format_score(entry["auprc"], entry["auprc_ci"]),
        bayes_factor if isinstance(bayes_factor, str) else f"{bayes_factor:.3g}",
    ]
