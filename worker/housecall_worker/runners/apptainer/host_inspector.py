"""Verifies the Apptainer sandbox, and marks a host or a Unix user that has run on real data."""

import shlex
import time
from collections.abc import Callable
from pathlib import Path

from housecall_worker.runners.apptainer.node.real_data_marker import create_marker, has_marker
from housecall_worker.runners.apptainer.sandbox_checks import evaluate_apptainer_probe
from housecall_worker.runners.base import CheckResult, Gpu
from housecall_worker.runners.probe import PROBE_ERRORS, ProbeResult
from housecall_worker.runners.sandbox_checks import START_CHECK_DESCRIPTION


class ApptainerHostInspector:
    """The HostInspector of the Apptainer and Slurm runners."""

    def __init__(
        self,
        run_probe: Callable[[Path, Gpu | None, Callable[[float], None]], ProbeResult],
        *,
        marker_path: Path,
        memory_limit_hint: str,
        check_policy: Callable[[], list[CheckResult]],
    ) -> None:
        self.marker_removal_command = f"rmdir {shlex.quote(str(marker_path))}"
        self._run_probe = run_probe
        self._marker_path = marker_path
        self._memory_limit_hint = memory_limit_hint
        self._check_policy = check_policy

    def check_sandbox(
        self, directory: Path, sleep_or_cancel: Callable[[float], None] = time.sleep
    ) -> list[CheckResult]:
        try:
            probe_result = self._run_probe(directory, None, sleep_or_cancel)
        except PROBE_ERRORS as error:
            return [CheckResult(START_CHECK_DESCRIPTION, False, str(error))]
        return evaluate_apptainer_probe(probe_result, memory_limit_hint=self._memory_limit_hint)

    def check_real_data_policy(self) -> list[CheckResult]:
        return self._check_policy()

    def mark_real_data(self) -> None:
        create_marker(self._marker_path)

    def has_real_data_marker(self) -> bool:
        return has_marker(self._marker_path)
