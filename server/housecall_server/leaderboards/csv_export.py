"""Exports a leaderboard as CSV, for spreadsheets."""

import csv
import io

from housecall_core.formatting import escape_spreadsheet_formula
from housecall_core.schemas.leaderboards import Leaderboard
from housecall_core.schemas.submissions import RoundedScores

_CSV_COLUMNS = [
    "rank",
    "tie_group",
    "name",
    "kind",
    "submission",
    "auroc",
    "auroc_low",
    "auroc_high",
    "auprc",
    "auprc_low",
    "auprc_high",
    "bayes_factor",
    "frozen",
    "site",
    "version",
    "retrain_reason",
    "trained_on",
]


def format_leaderboard_csv(leaderboard: Leaderboard) -> bytes:
    """Return one row per leaderboard entry, and a last row for the ensemble if there is one."""
    rows = [
        {
            "rank": entry.rank,
            "tie_group": entry.tie_group,
            "name": escape_spreadsheet_formula(entry.name),
            "kind": "baseline" if entry.baseline else "team",
            "submission": entry.submission,
            "bayes_factor": entry.bayes_factor,
            "frozen": str(entry.frozen).lower(),
            "retrain_reason": entry.retrain_reason or "",
            "trained_on": entry.trained_on,
            **_build_score_cells(entry),
        }
        for entry in leaderboard.entries
    ]
    if ensemble := leaderboard.ensemble:
        name = f"{ensemble.method} of the top {ensemble.teams}"
        rows.append({"name": name, "kind": "ensemble", **_build_score_cells(ensemble)})
    buffer = io.StringIO()
    # Text cells are quoted. Otherwise a spreadsheet could split a team's name at a semicolon, and
    # evaluate the rest of the name as a formula.
    writer = csv.DictWriter(buffer, _CSV_COLUMNS, quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    writer.writerows(
        {"site": leaderboard.site, "version": leaderboard.version, **row} for row in rows
    )
    # Without a byte order mark, Excel decodes non-ASCII names incorrectly.
    return buffer.getvalue().encode("utf-8-sig")


def _build_score_cells(scores: RoundedScores) -> dict[str, object]:
    return {
        "auroc": scores.auroc,
        "auroc_low": scores.auroc_ci[0],
        "auroc_high": scores.auroc_ci[1],
        "auprc": scores.auprc,
        "auprc_low": scores.auprc_ci[0],
        "auprc_high": scores.auprc_ci[1],
    }
