"""The interface that starts supervisors, and its implementation for the worker's own host."""

import os
import random
import secrets
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Protocol

from housecall_core.states import RunKind
from housecall_worker.runners.apptainer.job import SupervisedJob
from housecall_worker.runners.apptainer.node.leases import has_lease, try_acquire_lease
from housecall_worker.runners.apptainer.node.protocol import MEMORY_OVERHEAD_MB, ContainerRequest
from housecall_worker.runners.base import Job, StageSpec

_SYSTEMD_TIMEOUT_SECONDS = 30


class Launcher(Protocol):
    @property
    def memory_limit_hint(self) -> str:
        """What a host needs, so that the kernel enforces the memory limit."""

    def launch_job(
        self, request: ContainerRequest, spec: StageSpec
    ) -> AbstractContextManager[SupervisedJob]:
        """Yield a job whose container is ready to start, and remove the job afterwards."""

    def is_job_present(self, job: Job) -> bool: ...


class LocalLauncher:
    """Starts each supervisor as a child of the worker. The supervisor exits if the worker dies."""

    memory_limit_hint = "it needs cgroup v2 and a systemd session (`loginctl enable-linger`)"

    def __init__(self) -> None:
        self._unconfirmed_job_ids: set[str] = set()

    @contextmanager
    def launch_job(self, request: ContainerRequest, spec: StageSpec) -> Iterator[SupervisedJob]:
        launch_prefix = []
        if self._has_systemd:
            launch_prefix = _build_scope_command(request.memory_mb + MEMORY_OVERHEAD_MB)
        job_name = secrets.token_hex(8)
        with _exclude_other_run_kind(job_name, spec):
            job = SupervisedJob(job_name, launch_prefix, request, spec)
            try:
                job.wait_until_ready(lambda: spec.sleep_or_cancel(0))
                yield job
            finally:
                # The supervisor exits normally only after the container's last process has exited.
                if not job.stop():
                    self._unconfirmed_job_ids.add(job.id)

    def is_job_present(self, job: Job) -> bool:
        return job.id in self._unconfirmed_job_ids

    @cached_property
    def _has_systemd(self) -> bool:
        """Whether systemd gives this user a cgroup with a memory limit."""
        if not shutil.which("systemd-run"):
            return False
        command = [*_build_scope_command(MEMORY_OVERHEAD_MB), "true"]
        result = subprocess.run(
            command, capture_output=True, timeout=_SYSTEMD_TIMEOUT_SECONDS, check=False
        )
        return not result.returncode


@contextmanager
def _exclude_other_run_kind(job_name: str, spec: StageSpec) -> Iterator[None]:
    """Keep a dry run and a hidden run from overlapping on this host, whatever the server assigns.

    Each job takes its own lease first, and then looks for a lease of the other kind. If two jobs
    start simultaneously, at least one of them therefore detects the other.
    """
    other_kind = RunKind.DRY if spec.kind is RunKind.HIDDEN else RunKind.HIDDEN
    while True:
        with try_acquire_lease(f"{spec.kind}-{job_name}") or nullcontext():
            if not (spec.kind and has_lease(f"{other_kind}-")):
                yield
                return
        spec.sleep_or_cancel(random.uniform(0.5, 1.5))


def _build_scope_command(memory_mb: int) -> list[str]:
    properties = (f"MemoryMax={memory_mb}M", "MemorySwapMax=0")
    return [
        "systemd-run",
        "--user" if os.getuid() else "--system",
        "--scope",
        "--quiet",
        "--collect",
        *(f"--property={assignment}" for assignment in properties),
    ]
