"""Verifies the Docker sandbox, and marks an engine that has run on real data."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from docker import APIClient
from docker.errors import NotFound

from housecall_worker.runners.base import (
    BIND_MOUNT_CHECK_DESCRIPTION,
    REAL_DATA_MARKER_NAME,
    CheckResult,
)
from housecall_worker.runners.docker.sandbox_checks import BIND_MOUNT_HINT, evaluate_docker_probe
from housecall_worker.runners.probe import PROBE_ERRORS, ProbeRunner
from housecall_worker.runners.sandbox_checks import START_CHECK_DESCRIPTION


class DockerHostInspector:
    """The HostInspector of the Docker runner."""

    marker_removal_command = f"docker volume rm {REAL_DATA_MARKER_NAME}"

    def __init__(self, api: APIClient, run_probe: ProbeRunner, *, as_image_user: bool) -> None:
        self._api = api
        self._run_probe = run_probe
        self._as_image_user = as_image_user

    def check_sandbox(
        self, directory: Path, sleep_or_cancel: Callable[[float], None] = time.sleep
    ) -> list[CheckResult]:
        try:
            probe_result = self._run_probe(directory, None)
        except PROBE_ERRORS as error:
            cause = str(error)
            if "bind source path does not exist" in cause:
                detail = f"{cause}. {BIND_MOUNT_HINT}"
                return [CheckResult(BIND_MOUNT_CHECK_DESCRIPTION, False, detail)]
            return [CheckResult(START_CHECK_DESCRIPTION, False, cause)]
        return evaluate_docker_probe(probe_result, as_image_user=self._as_image_user)

    def check_real_data_policy(self) -> list[CheckResult]:
        return []

    def mark_real_data(self) -> None:
        self._api.create_volume(REAL_DATA_MARKER_NAME)

    def has_real_data_marker(self) -> bool:
        with suppress(NotFound):
            return bool(self._api.inspect_volume(REAL_DATA_MARKER_NAME))
        return False
