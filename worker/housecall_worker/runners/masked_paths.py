"""Hides the host's kernel counters, in /proc and /sys, from a container.

The counters are a covert channel. A hidden run could encode patient data in them, for example by
starting a chosen number of threads, and a later dry run could print the counters to its log.
Masking closes only the covert channels that are readable files. Closing all channels needs separate
hosts for dry runs and hidden runs.
"""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from housecall_core.units import KB_PER_MB

if TYPE_CHECKING:
    from housecall_core.contract import ResourceLimits

# Setting MaskedPaths replaces Docker's default list, so the default is repeated here.
_DOCKER_MASKED_PATHS = [
    "/proc/acpi",
    "/proc/asound",
    "/proc/kcore",
    "/proc/keys",
    "/proc/latency_stats",
    "/proc/sched_debug",
    "/proc/scsi",
    "/proc/timer_list",
    "/proc/timer_stats",
    "/sys/firmware",
]
# /proc/cgroups is not masked, because Java fails without it. Its only counter is the number of
# cgroups, and a container cannot create a cgroup.
_COUNTER_PATHS = [
    "/proc/buddyinfo",
    "/proc/diskstats",
    "/proc/fs",
    "/proc/interrupts",
    "/proc/irq",
    "/proc/key-users",
    "/proc/pressure",
    "/proc/schedstat",
    "/proc/softirqs",
    "/proc/swaps",
    "/proc/sys/fs",
    "/proc/vmstat",
    "/proc/zoneinfo",
    "/sys/devices/virtual",
    "/sys/fs/btrfs",
    "/sys/fs/ext4",
    "/sys/fs/xfs",
    "/sys/kernel/irq",
    "/sys/kernel/mm",
    "/sys/kernel/slab",
]
_NODE_COUNTER_NAMES = ("hugepages", "meminfo", "numastat", "vmstat")


def list_masked_paths(*, with_gpu: bool, sysfs_root: Path = Path("/sys")) -> list[str]:
    """Return the paths to mask, for the host whose /sys is mounted at `sysfs_root`."""
    devices = sysfs_root / "devices"
    nodes = devices / "system/node"
    if with_gpu:
        # CUDA looks up the GPU on its bus, and reads the list of NUMA nodes and their CPUs.
        masked_paths = [
            node / name for node in sorted(nodes.glob("node[0-9]*")) for name in _NODE_COUNTER_NAMES
        ]
    else:
        masked_paths = [nodes, *sorted(devices.glob("p[cl]*"))]
    # A disk's counters can be under any bus. On Hyper-V and Azure, that bus is VMBus.
    covered_directories = {devices / "virtual", *masked_paths}
    masked_paths += sorted(
        {
            disk.parent
            for disk in map(Path.resolve, (sysfs_root / "block").glob("*"))
            if covered_directories.isdisjoint(disk.parents)
        }
    )
    device_paths = [f"/sys/{path.relative_to(sysfs_root)}" for path in masked_paths]
    per_cpu_paths = [
        f"/sys/devices/system/cpu/cpu{index}/{name}"
        for index in range(os.cpu_count() or 1)
        for name in ("cpuidle", "cpufreq/stats", "thermal_throttle")
    ]
    return [*_DOCKER_MASKED_PATHS, *_COUNTER_PATHS, *device_paths, *per_cpu_paths]


def build_proc_file_overrides(limits: ResourceLimits) -> dict[str, str]:
    """Return constant contents, consistent with `limits`, for counter files in /proc.

    These files cannot be masked, because common libraries fail if they cannot read the files.
    """
    zero_times = "0 0 0 0 0 0 0 0 0 0"
    cpu_lines = "".join(f"cpu{index} {zero_times}\n" for index in range(limits.cpus))
    full_fields = ("MemTotal", "MemFree", "MemAvailable")
    zero_fields = (
        "Buffers",
        "Cached",
        "Active",
        "Inactive",
        "SwapTotal",
        "SwapFree",
        "Shmem",
        "Slab",
    )
    sizes_kb = dict.fromkeys(full_fields, limits.memory_mb * KB_PER_MB) | dict.fromkeys(
        zero_fields, 0
    )
    return {
        "/proc/stat": (
            f"cpu  {zero_times}\n{cpu_lines}intr 0\nctxt 0\nbtime 1\nprocesses 1\nsoftirq 0\n"
        ),
        "/proc/meminfo": "".join(f"{name}: {size} kB\n" for name, size in sizes_kb.items()),
        "/proc/loadavg": "0.00 0.00 0.00 1/1 1\n",
        "/proc/uptime": "1.00 0.00\n",
    }
