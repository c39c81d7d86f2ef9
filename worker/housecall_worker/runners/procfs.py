"""Measures a container's processes through the host's /proc.

A process is skipped if the worker cannot read its entry in /proc.
"""

import re
from contextlib import suppress
from pathlib import Path

from housecall_core.units import BYTES_PER_KB, BYTES_PER_STAT_BLOCK


def list_container_processes(container_id: str) -> list[Path]:
    """Return the /proc directory of each process in the container."""
    process_directories = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if container_id in (process / "cgroup").read_text(errors="replace"):
                process_directories.append(process)
    return process_directories


def measure_unlinked_file_bytes(process_directories: list[Path]) -> int:
    """Return the disk space of the deleted files that the processes still have open."""
    sizes = {}
    for process in process_directories:
        with suppress(OSError):
            for descriptor in (process / "fd").iterdir():
                with suppress(OSError):
                    stat, target = descriptor.stat(), str(descriptor.readlink())
                    if not stat.st_nlink and not target.startswith(("/dev/shm/", "/memfd:")):
                        sizes[stat.st_dev, stat.st_ino] = stat.st_blocks * BYTES_PER_STAT_BLOCK
    return sum(sizes.values())


def measure_max_peak_rss_bytes(process_directories: list[Path]) -> int:
    """Return the highest peak resident set size of any of the processes.

    The kernel records each process's peak, so the result includes spikes between two samples.
    """
    peak_bytes = 0
    for process in process_directories:
        with suppress(OSError):
            if match := re.search(rb"\nVmHWM:\s+(\d+) kB", (process / "status").read_bytes()):
                peak_bytes = max(peak_bytes, int(match[1]) * BYTES_PER_KB)
    return peak_bytes
