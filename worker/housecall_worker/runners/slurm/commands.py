"""Queries and cancels through Slurm's commands, whose text output is the same in all versions."""

import os
import re
import subprocess
from dataclasses import dataclass

from housecall_worker.errors import PlatformError

_COMMAND_TIMEOUT_SECONDS = 120
# These variables would give the commands default filters and formats.
_IGNORED_VARIABLE_PREFIXES = ("SCANCEL_", "SCONTROL_", "SINFO_", "SQUEUE_")


class SlurmCommandError(PlatformError, OSError):
    """A command failed, usually because the controller does not respond."""


@dataclass(frozen=True)
class Node:
    name: str
    cpu_count: int
    gpu_count: int


@dataclass(frozen=True)
class QueuedJob:
    id: str
    name: str
    state: str
    reason: str  # Why the job is pending.


def read_configuration() -> dict[str, str]:
    """Return the controller's settings, by the names that slurm.conf uses."""
    return dict(re.findall(r"^(\w+) += (.*)$", _run_command("scontrol", "show", "config"), re.M))


def read_partitions() -> dict[str, dict[str, str]]:
    """Return the settings of each partition, by partition name."""
    lines = _run_command("scontrol", "--all", "--oneliner", "show", "partition").splitlines()
    partitions = (dict(re.findall(r"(\w+)=(\S*)", line)) for line in lines)
    return {fields["PartitionName"]: fields for fields in partitions if "PartitionName" in fields}


def list_nodes(partition: str, *, gpu_type: str | None = None) -> list[Node]:
    """Return the nodes of `partition`. If `gpu_type` is set, only GPUs of that type are counted."""
    options = ["--noheader", "--Node", f"--partition={partition}", "--format=%N %c %G"]
    type_pattern = f"{re.escape(gpu_type)}:" if gpu_type else r"(?:[^:,(]+:)?"
    nodes = []
    for line in _run_command("sinfo", *options).splitlines():
        name, cpu_count, resources = line.split(maxsplit=2)
        gpu_counts = re.findall(rf"(?:^|,)gpu:{type_pattern}(\d+)(?![^,(])", resources.strip())
        nodes.append(Node(name, int(cpu_count.rstrip("+")), sum(map(int, gpu_counts))))
    return nodes


def list_own_jobs() -> list[QueuedJob]:
    """Return this user's jobs that are pending or running. Other programs' jobs are included."""
    options = ["--noheader", "--all", f"--user={os.getuid()}", "--format=%A|%T|%r|%j"]
    rows = (line.split("|", 3) for line in _run_command("squeue", *options).splitlines())
    jobs = (QueuedJob(row[0], name=row[3], state=row[1], reason=row[2]) for row in rows if row[3:])
    return [job for job in jobs if job.state != "COMPLETING"]


def cancel_jobs(name_prefix: str | tuple[str, ...]) -> None:
    """Cancel this user's jobs whose names start with `name_prefix`, or with any of its items."""
    if job_ids := [job.id for job in list_own_jobs() if job.name.startswith(name_prefix)]:
        _run_command("scancel", "--quiet", *job_ids)


def ping_controller() -> None:
    if "is UP" not in _run_command("scontrol", "ping"):
        raise SlurmCommandError("Slurm's controller does not respond.")


def _run_command(*command: str) -> str:
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_IGNORED_VARIABLE_PREFIXES)
    }
    try:
        result = subprocess.run(
            command,
            capture_output=True,
            text=True,
            errors="replace",
            env=environment,
            timeout=_COMMAND_TIMEOUT_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise SlurmCommandError(f"`{command[0]}` took over {_COMMAND_TIMEOUT_SECONDS} s.") from None
    if result.returncode:
        raise SlurmCommandError(
            f"`{command[0]}` failed: {(result.stderr or result.stdout).strip()}"
        )
    return result.stdout
