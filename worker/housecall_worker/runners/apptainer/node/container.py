"""Starts Apptainer, and holds the container just before the first instruction of its image."""

import ctypes
import os
import platform
import re
import resource
import signal
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from housecall_core.units import BYTES_PER_MB
from housecall_worker.errors import PlatformError
from housecall_worker.runners.apptainer.node import command, leases, root_user, seccomp
from housecall_worker.runners.apptainer.node.gpu_devices import find_gpu_devices
from housecall_worker.runners.apptainer.node.monitor import ContainerMonitor, find_init_pid
from housecall_worker.runners.apptainer.node.protocol import (
    PROCESS_OVERHEAD_COUNT,
    ContainerRequest,
)

# Apptainer's own shell interpreter runs the container's start-up script. The script prints this
# line and then reads a line, so the supervisor can set limits that the image cannot avoid.
READY_LINE = "housecall: the container is ready"

_PR_SET_PDEATHSIG = 1  # From <sys/prctl.h>.
# Older kernels count RLIMIT_NPROC over all processes of a user, and not for each user namespace.
_MIN_KERNEL_FOR_PROCESS_LIMIT = (5, 14)


@dataclass(frozen=True)
class Container:
    process: subprocess.Popen[bytes]  # Apptainer. Its standard output is the container's.
    init_pid: int  # The container's first process. When it exits, the kernel kills all others.
    monitor: ContainerMonitor

    def start(self) -> None:
        assert self.process.stdin
        # Slurm passes a MIG device in this variable. The sandbox shows only one whole GPU anyway.
        visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        with self.process.stdin as stdin:
            stdin.write(
                f"{visible_devices if visible_devices.startswith('MIG-') else ''}\n".encode()
            )

    def can_modify_engine(self) -> bool:
        """Return whether the container can change the executable of its init process.

        That file is a part of Apptainer, and the container can open it as /proc/1/exe.
        """
        executable = Path(f"/proc/{self.init_pid}/exe")
        return executable.stat().st_uid == os.getuid() or os.access(executable, os.W_OK)

    def kill(self) -> None:
        """Kill the container, and wait until all of its processes have exited."""
        if self.process.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.init_pid, signal.SIGKILL)
        self.process.wait()


@contextmanager
def create_container(request: ContainerRequest) -> Iterator[Container]:
    """Yield a container that waits for `Container.start`. This process must have one thread."""
    gpu = find_gpu_devices(request.gpu_uuid) if request.needs_gpu else None
    with ExitStack() as stack:
        if not os.getuid():
            request = stack.enter_context(root_user.become_sandbox_user(request))
        process = subprocess.Popen(
            command.build_apptainer_command(request, gpu),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd="/",
            env={"PATH": os.environ["PATH"], "APPTAINER_CONFIGDIR": request.sandbox_directory},
            # A container can signal its process group, so the supervisor must be in another.
            start_new_session=True,
            preexec_fn=partial(_restrict_process, leases.select_cpus(request.cpus, stack)),
        )
        stack.callback(process.kill)
        _wait_until_ready(process)
        init_pid = find_init_pid(process.pid)
        container = Container(process, init_pid, ContainerMonitor(init_pid))
        stack.callback(container.kill)
        _set_limits(init_pid, request)
        # The kernel creates this directory with mode 0, which would stop the disk's measurement.
        for path in Path(request.sandbox_directory, command.OVERLAY_DIRECTORY).glob("work/*"):
            path.chmod(0o700)
        yield container


def _restrict_process(cpus: set[int]) -> None:
    """Apply the restrictions that Apptainer and the container inherit, between fork and exec."""
    os.sched_setaffinity(0, cpus)
    seccomp.load_supervisor_filter()
    os.umask(0o022)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Docker gives a container a high limit on open files, which data loaders rely on.
    _, max_file_count = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_file_count, max_file_count))
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _wait_until_ready(process: subprocess.Popen[bytes]) -> None:
    assert process.stdout
    diagnostics = []
    for line in process.stdout:
        text = line.decode(errors="replace").strip()
        if text == READY_LINE:
            return
        diagnostics.append(text)
    raise PlatformError(f"Apptainer could not create the container: {' '.join(diagnostics)}")


def _set_limits(init_pid: int, request: ContainerRequest) -> None:
    limits = {resource.RLIMIT_FSIZE: request.disk_mb * BYTES_PER_MB}
    kernel_version = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    if kernel_version >= _MIN_KERNEL_FOR_PROCESS_LIMIT:
        limits[resource.RLIMIT_NPROC] = request.processes + PROCESS_OVERHEAD_COUNT
    for kind, limit in limits.items():
        _, current_limit = resource.prlimit(init_pid, kind)
        if current_limit == resource.RLIM_INFINITY or limit < current_limit:
            resource.prlimit(init_pid, kind, (limit, limit))
    # At the cgroup's memory limit, the kernel then kills the container and not the supervisor.
    Path(f"/proc/{init_pid}/oom_score_adj").write_text("1000")
