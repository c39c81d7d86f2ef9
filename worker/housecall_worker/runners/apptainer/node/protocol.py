"""The messages between the worker and a supervisor, one JSON object on each line.

The worker writes to the supervisor's standard input, and reads its standard output. `srun`
forwards both streams, so no request, log or team name appears in Slurm's records or in a file.

1. The worker sends a ContainerRequest.
2. The supervisor sets up the container, and sends READY, or FAILED. No code of the image has run.
3. The worker sends START_LINE, then empty lines as heartbeats, and at last STOP_LINE.
4. The supervisor sends OUTPUT and USAGE messages, and at last EXITED or FAILED.
"""

from dataclasses import dataclass
from enum import StrEnum

START_LINE = b"start\n"
STOP_LINE = b"stop\n"
HEARTBEAT_INTERVAL_SECONDS = 2
# Each side treats the other as lost after this long without a message.
SILENCE_TIMEOUT_SECONDS = 60

# A job's cgroup also holds the supervisor and Apptainer, so its memory limit is this much higher.
MEMORY_OVERHEAD_MB = 128
# The kernel's count of a container's processes includes the threads of Apptainer.
PROCESS_OVERHEAD_COUNT = 64


class MessageType(StrEnum):
    READY = "ready"  # With the fields of NodeReport.
    OUTPUT = "output"  # With `base64`.
    USAGE = "usage"  # With the fields of ContainerUsage.
    EXITED = "exited"  # With `code` and `out_of_memory`.
    FAILED = "failed"  # With `message`, which has no value from the data.


@dataclass(frozen=True, kw_only=True)
class BindMount:
    source: str
    target: str
    read_only: bool = True


@dataclass(frozen=True, kw_only=True)
class ContainerRequest:
    root_directory: str
    sandbox_directory: str  # Has `overlay/` for the container's own writes, and the masks.
    mounts: list[BindMount]
    command: list[str]
    hostname: str
    user_id: int
    group_id: int
    memory_mb: int
    cpus: int
    processes: int
    disk_mb: int
    needs_gpu: bool
    gpu_uuid: str | None  # None if Slurm selects the GPU.
    marker_directory: str
    sets_real_data_marker: bool
    rejects_real_data_marker: bool


@dataclass(frozen=True, kw_only=True)
class NodeReport:
    """The properties of a container's node that cannot be seen from inside the container."""

    node_name: str
    memory_limit_bytes: int | None  # None if the kernel enforces no limit.
    can_swap: bool
    shared_memory_bytes: int
    can_modify_engine: bool


@dataclass(frozen=True, kw_only=True)
class ContainerUsage:
    unlinked_file_bytes: int = 0
    peak_process_count: int = 0
    peak_memory_bytes: int = 0
