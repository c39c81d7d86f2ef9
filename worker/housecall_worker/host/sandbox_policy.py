"""Decides whether a runner's sandbox is good enough for hidden data."""

import time
from collections.abc import Callable
from pathlib import Path

from housecall_worker.runners.base import CheckResult, HostInspector
from housecall_worker.settings import SiteSettings


def list_blocking_checks(
    settings: SiteSettings,
    host_inspector: HostInspector,
    directory: Path,
    *,
    real_data: bool,
    sleep_or_cancel: Callable[[float], None] = time.sleep,
) -> list[CheckResult]:
    """Run the probe under `directory`, and return the failures that the operator has not accepted.

    If `real_data` is set, the cluster's policy is checked too.
    """
    checks = host_inspector.check_sandbox(directory, sleep_or_cancel)
    if real_data:
        checks = [*checks, *host_inspector.check_real_data_policy()]
    return [check for check in checks if check.is_blocking(settings.accepted_gaps)]


def format_failure_detail(check: CheckResult) -> str:
    """Return what a failed check observed, and how to accept the failure if that is possible."""
    if check.gap is None:
        return check.detail
    return f"{check.detail}. To accept this gap, add {check.gap} to accepted_gaps"
