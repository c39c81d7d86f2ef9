"""Prints the server's leaderboards."""

from functools import partial

from housecall_cli.output.console import (
    emit_result,
    print_leaderboard_entries,
    print_stdout,
    print_table,
)
from housecall_core.challenge_spec import LOCAL_SITE_NAME
from housecall_core.schemas.leaderboards import Leaderboard


def print_leaderboard(leaderboard: Leaderboard, *, as_json: bool) -> None:
    emit_result(leaderboard, partial(_print_leaderboard_table, leaderboard), as_json=as_json)


def _print_leaderboard_table(leaderboard: Leaderboard) -> None:
    if not leaderboard.entries:
        print_stdout(f"No submission in {leaderboard.challenge} has a score yet.")
        return
    site_suffix = "" if leaderboard.site == LOCAL_SITE_NAME else f" at {leaderboard.site}"
    title = f"{leaderboard.challenge}{site_suffix}, data version {leaderboard.version}"
    if leaderboard.withdrawn:
        title += " (withdrawn)"
    elif leaderboard.final:
        title += " (final)"
    rows = [entry.model_dump(mode="json") for entry in leaderboard.entries]
    print_leaderboard_entries(rows, title=title)
    frozen_entries = [entry for entry in leaderboard.entries if entry.frozen]
    for version_name in dict.fromkeys(entry.trained_on for entry in frozen_entries):
        names = (entry.name for entry in frozen_entries if entry.trained_on == version_name)
        print_stdout(f"Frozen, and trained on {version_name}: {', '.join(names)}.")
    if ensemble := leaderboard.ensemble:
        print_stdout(
            f"Ensemble, unranked: {ensemble.method} of the top {ensemble.teams}. "
            f"{ensemble.format_scores()}. K over the best AUROC: {ensemble.bayes_factor}."
        )


def print_leaderboard_history(leaderboards: list[Leaderboard], *, as_json: bool) -> None:
    """Print each team's AUROC on each of `leaderboards`, which are ordered oldest first."""
    emit_result(
        {"boards": leaderboards}, partial(_print_history_table, leaderboards), as_json=as_json
    )


def _print_history_table(leaderboards: list[Leaderboard]) -> None:
    columns = [
        {entry.name: f"{entry.auroc:.3f}" for entry in leaderboard.entries}
        for leaderboard in leaderboards
    ]
    # Rows are in the order of the latest leaderboard.
    names = dict.fromkeys(name for column in reversed(columns) for name in column)
    print_table(
        ["Name", *(str(leaderboard.version) for leaderboard in leaderboards)],
        [[name, *(column.get(name, "") for column in columns)] for name in names],
        title="AUROC on each data version",
    )
