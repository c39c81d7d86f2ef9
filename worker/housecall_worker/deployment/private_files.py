"""Writes a command's output file, which is patient data: private, complete and audited."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from housecall_core.errors import InputError
from housecall_core.files import is_directory, path_exists, sync_directory
from housecall_core.temporary_directories import create_temporary_directory
from housecall_worker.egress.audit_log import AuditLog, check_export_path_unused
from housecall_worker.store.data_version import compute_file_sha256
from housecall_worker.store.site_store import SiteStore


def check_output_path(output_path: Path) -> None:
    """Raise InputError unless a new file can be created at `output_path`."""
    check_export_path_unused(output_path)
    ancestor = next(filter(path_exists, output_path.absolute().parents))
    if not (is_directory(ancestor) and os.access(ancestor, os.W_OK)):
        raise InputError(f"{ancestor} is not a writable directory. Choose another path with --out.")


@contextmanager
def stage_private_file(
    store: SiteStore, output_path: Path, action: str, details: dict[str, object]
) -> Iterator[Path]:
    """Yield a temporary path for the block to write, and then move that file to `output_path`.

    The file gets mode 0600. Before the move, the audit log records `action`, `details`, and the
    file's path, size and digest.
    """
    output_path.parent.mkdir(parents=True, exist_ok=True)
    with create_temporary_directory(output_path.parent) as directory:
        staged_path = directory / "output"
        yield staged_path
        staged_path.chmod(0o600)
        with staged_path.open("rb") as file:
            os.fsync(file.fileno())
        check_export_path_unused(output_path)
        fingerprint = {
            "file": str(output_path.absolute()),
            "bytes": staged_path.stat().st_size,
            "sha256": compute_file_sha256(staged_path),
        }
        AuditLog(store).append_record(action, details | fingerprint)
        staged_path.rename(output_path)
    sync_directory(output_path.parent)
