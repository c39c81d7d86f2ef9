"""Measures a running container through the container's own /proc and /dev/shm."""

import os
import re
from contextlib import suppress
from pathlib import Path

from housecall_core.units import BYTES_PER_KB
from housecall_worker.runners.apptainer.node.protocol import ContainerUsage
from housecall_worker.runners.procfs import measure_max_peak_rss_bytes, measure_unlinked_file_bytes


class ContainerMonitor:
    def __init__(self, init_pid: int) -> None:
        """Open the container's directories, before any code of the image can alter its view."""
        self.peak_memory_bytes = 0
        self._peak_process_count = 0
        self._peak_rss_bytes = 0
        self._proc_directory, self._shared_memory_directory = (
            Path(f"/proc/self/fd/{os.open(f'/proc/{init_pid}/root/{name}', os.O_RDONLY)}")
            for name in ("proc", "dev/shm")
        )

    def get_shared_memory_size(self) -> int:
        statistics = os.statvfs(self._shared_memory_directory)
        return statistics.f_blocks * statistics.f_frsize

    def sample_memory_and_processes(self) -> None:
        """Update the peaks. Memory excludes the page cache, which the kernel can reclaim."""
        processes = self._list_processes()
        statuses = [_read_counters(process / "status") for process in processes]
        thread_count = 1 + sum(status.get("Threads", 0) for status in statuses)  # 1 is the init.
        self._peak_process_count = max(self._peak_process_count, thread_count)
        # RSS counts a page once for each process that shares it. The proportional set size (PSS)
        # divides the page among them, but is slow to read. It is read only if the peak may rise.
        if self._sum_memory_bytes(statuses, "RssAnon", "RssShmem") > self.peak_memory_bytes:
            rollups = [_read_counters(process / "smaps_rollup") for process in processes]
            memory_bytes = self._sum_memory_bytes(rollups, "Pss_Anon", "Pss_Shmem")
            self.peak_memory_bytes = max(self.peak_memory_bytes, memory_bytes)

    def measure_usage(self) -> ContainerUsage:
        processes = self._list_processes()
        self._peak_rss_bytes = max(self._peak_rss_bytes, measure_max_peak_rss_bytes(processes))
        return ContainerUsage(
            unlinked_file_bytes=measure_unlinked_file_bytes(processes),
            peak_process_count=self._peak_process_count,
            peak_memory_bytes=max(self.peak_memory_bytes, self._peak_rss_bytes),
        )

    def _list_processes(self) -> list[Path]:
        """Return the /proc directory of each process but Apptainer's init process."""
        paths = self._proc_directory.iterdir()
        return [path for path in paths if path.name.isdigit() and path.name != "1"]

    def _sum_memory_bytes(
        self, counters: list[dict[str, int]], private_name: str, shared_name: str
    ) -> int:
        private_kb, shared_kb = (
            sum(process_counters.get(name, 0) for process_counters in counters)
            for name in (private_name, shared_name)
        )
        # A file in /dev/shm uses memory whether or not a process has mapped it.
        statistics = os.statvfs(self._shared_memory_directory)
        file_bytes = (statistics.f_blocks - statistics.f_bfree) * statistics.f_frsize
        return private_kb * BYTES_PER_KB + max(shared_kb * BYTES_PER_KB, file_bytes)


def find_init_pid(apptainer_pid: int) -> int:
    """Return the host's ID of the container's first process, which is a child of Apptainer."""
    for path in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError):
            if re.search(
                rb"\nPPid:\t%d\n.*\nNSpid:[\t\d]+\t1\n" % apptainer_pid, path.read_bytes(), re.S
            ):
                return int(path.parent.name)
    raise ProcessLookupError("Apptainer has no child process in a new PID namespace.")


def _read_counters(path: Path) -> dict[str, int]:
    """Return the numeric fields of a file in /proc, or none if the process has exited."""
    with suppress(OSError):
        fields = re.findall(rb"\n(\w+):\s+(\d+)", path.read_bytes())
        return {name.decode(): int(value) for name, value in fields}
    return {}
