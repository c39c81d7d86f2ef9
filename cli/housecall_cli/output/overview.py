"""Prints the organizers' overview of data versions, queued runs and workers."""

from housecall_cli.output.console import format_local_time, print_stdout, print_table
from housecall_core.schemas.overview import (
    ChallengeOverview,
    DataVersionStatus,
    QueuedRun,
    WorkerPublic,
)
from housecall_core.states import RunState

_VERSION_STATUS_FIELDS = ("current", "final", "sealed", "withdrawn", "purged")


def print_overview(overview: ChallengeOverview) -> None:
    if overview.versions:
        headings = ["Site", "Version", "Phase", "Data", "Status", "Scored", "Failed"]
        print_table(headings, map(_format_version_row, overview.versions), title="Data versions")
    else:
        print_stdout("No site has released data yet.")
    if overview.queue:
        headings = ["No.", "Team", "Run", "Site", "Version", "State"]
        title = f"\nUnfinished runs: {len(overview.queue)} of {overview.unfinished:,}"
        print_table(headings, map(_format_run_row, overview.queue), title=title)
    else:
        print_stdout("\nNo run is queued or in progress.")
    for blocked_reason in dict.fromkeys(run.obstacle for run in overview.queue if run.obstacle):
        print_stdout(blocked_reason)
    if overview.workers:
        headings = ["Site", "Worker", "Takes", "Slots", "GPUs", "Status"]
        print_table(headings, map(_format_worker_row, overview.workers), title="\nWorkers")
    else:
        print_stdout("\nNo worker has connected yet.")


def _format_version_row(version: DataVersionStatus) -> list[object]:
    return [
        version.site,
        version.name,
        version.phase or "",
        _format_data_type(version),
        ", ".join(name for name in _VERSION_STATUS_FIELDS if getattr(version, name)),
        version.runs[RunState.SCORED] if version.runs else "",
        version.runs[RunState.FAILED] if version.runs else "",
    ]


def _format_data_type(version: DataVersionStatus) -> str:
    if version.for_dry_runs:
        return "for dry runs"
    return "synthetic" if version.synthetic else "real"


def _format_run_row(run: QueuedRun) -> list[object]:
    state = "cancelling" if run.cancelling else run.state
    return [
        run.submission,
        run.team,
        ("rerun" if run.rerun else run.kind) + (", GPU" if run.gpu else ""),
        run.site,
        run.version,
        f"{state} on {run.worker}" if run.worker else state,
    ]


def _format_worker_row(worker: WorkerPublic) -> list[object]:
    return [
        worker.site,
        worker.name,
        ", ".join(worker.takes) + ("" if worker.sandboxed else " (no sandbox)"),
        worker.slots,
        worker.gpus,
        _format_worker_status(worker),
    ]


def _format_worker_status(worker: WorkerPublic) -> str:
    if worker.online and worker.declines_hidden:
        return "online, but declines hidden runs: see its log"
    if worker.online:
        return "online"
    if worker.last_seen_at:
        return f"offline, last seen about {format_local_time(worker.last_seen_at)}"
    return "offline"
