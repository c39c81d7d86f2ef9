"""Finds the GPUs of the worker's own host, and tracks which of them work."""

import re
import shutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Protocol

from housecall_worker.errors import PlatformError
from housecall_worker.runners.base import CheckResult, Gpu
from housecall_worker.runners.probe import ProbeRunner
from housecall_worker.runners.sandbox_checks import check_gpu

GPU_UUID_PATTERN = re.compile(r"(?:GPU|MIG)-[0-9a-f-]+")


class GpuLeases(Protocol):
    """Reserves each GPU for one run at a time, among all workers of a host."""

    def list_free_gpus(self, gpus: list[Gpu]) -> list[Gpu]: ...

    def acquire_gpu(
        self, gpus: list[Gpu], *, wait_for_gpu: Callable[[], None]
    ) -> AbstractContextManager[Gpu]:
        """Lease one of `gpus` for the block, calling `wait_for_gpu` while all are in use."""


def select_gpu_uuids(gpu_selection: str, *, discovered_uuids: Sequence[str] = ()) -> list[str]:
    """Return the UUIDs that the setting `gpus` selects. `discovered_uuids` replace nvidia-smi's."""
    if gpu_selection == "all":
        uuids = discovered_uuids or _query_nvidia_smi()
    else:
        uuids = [] if gpu_selection == "none" else gpu_selection.replace(" ", "").split(",")
    return list(dict.fromkeys(uuids))


def _query_nvidia_smi() -> list[str]:
    """Return the UUIDs that `nvidia-smi` lists, or [] if that command is missing or hangs.

    A GPU that is partitioned into MIG (Multi-Instance GPU) devices is replaced by those devices.
    """
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", "-L"]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    except subprocess.TimeoutExpired:
        return []
    # Each GPU's line is followed by the lines of its MIG devices.
    uuids: list[str] = GPU_UUID_PATTERN.findall(result.stdout)
    return [
        uuid
        for uuid, next_uuid in pairwise([*uuids, ""])
        if uuid.startswith("MIG") or not next_uuid.startswith("MIG")
    ]


class LocalGpuPool:
    """The GpuPool of a runner whose containers run on the worker's own host."""

    def __init__(self, gpus: list[Gpu], leases: GpuLeases, run_probe: ProbeRunner) -> None:
        self.gpus = gpus
        self._leases = leases
        self._run_probe = run_probe
        self._failed_gpus: set[Gpu] = set()

    def check_gpus(self, directory: Path) -> list[CheckResult]:
        checks = {gpu: check_gpu(self._run_probe, directory, gpu) for gpu in self.gpus}
        self.gpus = [gpu for gpu, check in checks.items() if check.passed]
        return list(checks.values())

    def recover_gpus(self, directory: Path) -> list[Gpu]:
        recovered_gpus = [
            gpu
            for gpu in self._failed_gpus.copy()
            if check_gpu(self._run_probe, directory, gpu).passed
        ]
        self._failed_gpus.difference_update(recovered_gpus)
        return recovered_gpus

    def has_free_gpu(self) -> bool:
        return bool(self._leases.list_free_gpus(self._list_healthy_gpus()))

    @contextmanager
    def acquire_gpu(self, directory: Path, *, wait_for_gpu: Callable[[], None]) -> Iterator[Gpu]:
        if not (healthy_gpus := self._list_healthy_gpus()):
            raise PlatformError("No GPU is usable. Run `housecall doctor` for details.")
        with self._leases.acquire_gpu(healthy_gpus, wait_for_gpu=wait_for_gpu) as gpu:
            # Without this check, a failed GPU would look like a crash of the submission, and the
            # run would count against the team's quota.
            check = check_gpu(self._run_probe, directory, gpu)
            if not check.passed:
                # The GPU is excluded, so that the other queued runs do not fail on it too.
                self._failed_gpus.add(gpu)
                raise PlatformError(f"A container cannot use {gpu.uuid}: {check.detail}")
            yield gpu

    def _list_healthy_gpus(self) -> list[Gpu]:
        return [gpu for gpu in self.gpus if gpu not in self._failed_gpus]
