"""Builds a report's tables that span several data versions."""

from collections.abc import Sequence
from dataclasses import dataclass

from housecall_core.schemas.leaderboards import Leaderboard, LeaderboardEntry
from housecall_core.schemas.reports import ReportManifest
from housecall_stats.analysis.calibration import Calibration
from housecall_stats.analysis.threshold_metrics import Estimate
from housecall_worker.egress.report_precision import METRICS, ReportPrecision, ReportRow


@dataclass(frozen=True)
class FrozenModelResult:
    """The results of one frozen model on one data version."""

    version_name: str
    entry: LeaderboardEntry
    # None if the version's cohort is suppressed, or if the site no longer has the version's data.
    calibration: Calibration | None = None
    # The number of bins in the model's curves on that version.
    bin_count: int = 0


def build_frozen_rows(
    results: Sequence[FrozenModelResult], precision: ReportPrecision
) -> list[ReportRow]:
    """Return a row for each of `results`. The scores are those that the leaderboards publish."""
    rows = []
    for result in results:
        entry = result.entry
        row: ReportRow = {
            "name": entry.name,
            "submission": entry.submission,
            "trained_on": entry.trained_on,
            "version": result.version_name,
        }
        for metric in METRICS:
            estimate = Estimate(getattr(entry, metric), *getattr(entry, f"{metric}_ci"))
            row |= precision.build_estimate_columns(metric, estimate)
        rows.append(row | precision.build_calibration_columns(result.calibration, result.bin_count))
    return rows


def build_history_tables(manifest: ReportManifest) -> dict[str, list[ReportRow]]:
    """Return the scores on earlier data versions and the numbers of failed runs.

    Both come from the server, in `manifest`. The scores are already public on the server's
    leaderboards. The numbers of failed runs are not public.
    """
    leaderboards = [
        leaderboard for leaderboard in (*manifest.earlier, manifest.board) if leaderboard.entries
    ]
    version_rows = [
        {
            "version": leaderboard.version,
            "rank": entry.rank,
            "name": entry.name,
            "auroc": entry.auroc,
            "auprc": entry.auprc,
        }
        for leaderboard in leaderboards
        for entry in leaderboard.entries
    ]
    change_rows = []
    # A prospective version can follow the final, so the final need not be the last leaderboard.
    for index, leaderboard in enumerate(leaderboards):
        earlier_leaderboards = [earlier for earlier in leaderboards[:index] if not earlier.final]
        if leaderboard.final and earlier_leaderboards:
            change_rows = _build_final_change_rows(earlier_leaderboards[-1], leaderboard)
    failure_counts = sorted(manifest.failures.items(), key=lambda item: (-item[1], item[0]))
    return {
        "versions": version_rows if len(leaderboards) > 1 else [],
        "drop": change_rows,
        "failures": [
            {"reason": reason.replace("_", " "), "runs": run_count}
            for reason, run_count in failure_counts
        ],
    }


def _build_final_change_rows(
    earlier_leaderboard: Leaderboard, final_leaderboard: Leaderboard
) -> list[ReportRow]:
    """Return the change in AUROC of each team that is on both leaderboards."""
    earlier_entries = {entry.name: entry for entry in earlier_leaderboard.entries}
    return [
        {
            "rank": final_entry.rank,
            "name": final_entry.name,
            "leaderboard_version": earlier_leaderboard.version,
            "leaderboard_rank": earlier_entry.rank,
            "leaderboard_auroc": earlier_entry.auroc,
            "final_auroc": final_entry.auroc,
            "change": round(final_entry.auroc - earlier_entry.auroc, 3),
        }
        for final_entry in final_leaderboard.entries
        if (earlier_entry := earlier_entries.get(final_entry.name))
    ]
