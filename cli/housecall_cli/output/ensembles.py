"""Formats the scores of an ensemble for the terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from housecall_cli.output.console import print_stdout, print_table
from housecall_core.formatting import format_score
from housecall_core.schemas.reports import EnsembleMethod


def format_ensemble_summary(summary: Mapping[str, Any]) -> str:
    """Format the method, size and scores of `summary`, a result of `summarize_ensemble`."""
    description = "the top submission"
    if summary["teams"] > 1:
        description = f"{summary['method']} of the top {summary['teams']}"
    auroc, auprc = (
        format_score(summary[metric], (summary[f"{metric}_low"], summary[f"{metric}_high"]))
        for metric in ("auroc", "auprc")
    )
    return f"{description}, AUROC {auroc} and AUPRC {auprc}"


def print_ensemble(summary: Mapping[str, Any], size_rows: Sequence[Mapping[str, Any]]) -> None:
    """Print the AUROC of each ensemble size and method, and then the selected ensemble."""
    aurocs_by_size: dict[int, list[str]] = {}
    for row in size_rows:
        aurocs_by_size.setdefault(row["teams"], []).append(f"{row['auroc']:.3f}")
    print_table(
        ["Submissions", *(method.capitalize() for method in EnsembleMethod)],
        [[size, *aurocs] for size, aurocs in aurocs_by_size.items()],
        title="AUROC out of fold",
    )
    print_stdout(f"Selected out of fold: {format_ensemble_summary(summary)}.")
    print_stdout(
        f"The best single AUROC is {summary['best_single_auroc']:.3f}, of "
        f"{summary['best_single']}. The ensemble's K over it is {summary['bayes_factor']}."
    )
