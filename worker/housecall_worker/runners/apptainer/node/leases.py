"""Reserves a CPU or a GPU among all processes of a host.

A lease is a socket with a name in Linux's abstract namespace. Only one socket can have a name, and
the kernel frees the name when the holder exits, so a killed process leaves no lease. The socket
accepts no connection, and a container cannot see it, since a container has its own network.
"""

import os
import random
import socket
from contextlib import ExitStack
from pathlib import Path

_NAME_PREFIX = "housecall-lease-"


def try_acquire_lease(resource_name: str) -> socket.socket | None:
    """Return a socket that holds the lease until it is closed, or None if the lease is taken."""
    lease = socket.socket(socket.AF_UNIX)
    try:
        lease.bind(f"\0{_NAME_PREFIX}{resource_name}")
    except OSError:
        lease.close()
        return None
    return lease


def has_lease(name_prefix: str) -> bool:
    """Return whether any process holds a lease whose name starts with `name_prefix`."""
    return f"@{_NAME_PREFIX}{name_prefix}".encode() in Path("/proc/net/unix").read_bytes()


def select_cpus(cpu_count: int, stack: ExitStack) -> set[int]:
    """Return `cpu_count` CPUs of this process, preferring those that no other stage uses.

    The CPUs that were free stay leased until `stack` closes.
    """
    allowed_cpus = sorted(os.sched_getaffinity(0))
    selected_cpus: set[int] = set()
    for cpu in allowed_cpus:
        if len(selected_cpus) < cpu_count and (lease := try_acquire_lease(f"cpu-{cpu}")):
            stack.enter_context(lease)
            selected_cpus.add(cpu)
    busy_cpus = [cpu for cpu in allowed_cpus if cpu not in selected_cpus]
    shortage = min(cpu_count - len(selected_cpus), len(busy_cpus))
    return selected_cpus | set(random.sample(busy_cpus, shortage))
