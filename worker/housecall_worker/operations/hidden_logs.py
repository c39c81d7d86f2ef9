"""Audited access to the logs of hidden runs, for the site's operator."""

from dataclasses import dataclass
from pathlib import Path

from housecall_core.errors import InputError
from housecall_worker.egress.audit_log import AuditLog
from housecall_worker.settings import SiteSettings
from housecall_worker.store import run_results
from housecall_worker.store.site_store import SiteStore


@dataclass(frozen=True)
class HiddenLogContent:
    path: Path
    version_name: str
    text: str


def read_hidden_log(
    settings: SiteSettings, submission_id: int, *, version_name: str | None
) -> HiddenLogContent:
    """Return the submission's newest hidden log, after recording the access in the audit log.

    The text may contain patient records. If `version_name` is None, all versions are searched.
    """
    store = SiteStore(settings.store_directory)
    log = run_results.find_latest_hidden_log(store, submission_id, version_name=version_name)
    if log is None:
        version_clause = f" on {version_name}" if version_name else ""
        raise InputError(
            f"{store.root} has no hidden log of submission {submission_id}{version_clause}. "
            f"Logs are on the host that has the hidden data, for {settings.keep_logs_days} days "
            "or until their data version is purged."
        )
    details = {"submission": submission_id, "version": log.version_name, "file": str(log.path)}
    AuditLog(store).append_record("read a hidden log", details)
    text = log.path.read_text(encoding="utf-8", errors="replace")
    return HiddenLogContent(log.path, log.version_name, text)
