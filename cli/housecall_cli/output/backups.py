"""Prints the progress and the result of `backup` and `restore`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.progress import TaskID

from housecall_cli.output.console import create_progress_bar, emit_result, print_stderr
from housecall_core.backup_archive import BackupManifest, ProgressCallback
from housecall_core.units import BYTES_PER_MB


@contextmanager
def open_backup_progress() -> Iterator[ProgressCallback]:
    """Yield a callback that shows one progress bar for each step."""
    task_ids: dict[str, TaskID] = {}
    with create_progress_bar() as progress:

        def update_progress(step: str, completed_bytes: int, total_bytes: int | None) -> None:
            if step not in task_ids:
                for finished_task_id in task_ids.values():
                    progress.update(finished_task_id, visible=False)
                task_ids[step] = progress.add_task(step, total=total_bytes)
            if completed_bytes:
                description = f"{step}: {completed_bytes // BYTES_PER_MB:,} MB"
                progress.update(task_ids[step], completed=completed_bytes, description=description)

        yield update_progress


def print_backup_summary(
    manifest: BackupManifest, directory: Path, *, outcome: str, as_json: bool
) -> None:
    """Print the manifest's warnings, then a sentence that ends with `outcome` and `directory`."""
    for warning in manifest.warnings:
        print_stderr(f"Warning: {warning}", style="yellow")
    total_bytes = sum(part.size for part in manifest.parts.values())
    text = (
        f"The {manifest.kind}'s backup of {manifest.made_at:%Y-%m-%d %H:%M} UTC "
        f"({total_bytes / BYTES_PER_MB:,.1f} MB) {outcome} {directory}."
    )
    if manifest.kind == "site":
        text += "\nIt contains patient data, and is not encrypted."
    summary = manifest.model_dump(mode="json", exclude={"parts"})
    emit_result(summary | {"folder": str(directory), "bytes": total_bytes}, text, as_json=as_json)
