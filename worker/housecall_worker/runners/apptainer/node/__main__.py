"""Supervises one container, as `protocol` describes. The container ends with this process."""

import base64
import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from dataclasses import asdict

from housecall_core.units import BYTES_PER_KB, BYTES_PER_MB
from housecall_worker.errors import PlatformError
from housecall_worker.runners.apptainer.node.cgroups import MemoryCgroup
from housecall_worker.runners.apptainer.node.container import Container, create_container
from housecall_worker.runners.apptainer.node.protocol import (
    SILENCE_TIMEOUT_SECONDS,
    START_LINE,
    STOP_LINE,
    BindMount,
    ContainerRequest,
    MessageType,
    NodeReport,
)
from housecall_worker.runners.apptainer.node.real_data_marker import apply_marker_policy

_READ_CHUNK_BYTES = 48 * BYTES_PER_KB
_MIN_SAMPLE_INTERVAL_SECONDS = 0.02
# The interval between two samples is at least this multiple of the time that a sample takes.
_SAMPLE_INTERVAL_FACTOR = 20
_USAGE_INTERVAL_SECONDS = 0.2
# Slurm signals a job's processes one by one, so the container can end before the supervisor's
# signal arrives.
_SIGNAL_DELAY_SECONDS = 0.2
# Slurm sends SIGCONT and SIGTERM to cancel or preempt a job, and SIGCONT to resume a suspended job.
_INTERRUPTING_SIGNALS = (signal.SIGCONT, signal.SIGHUP, signal.SIGINT, signal.SIGTERM)

_output_lock = threading.Lock()


class WorkerConnection:
    """The stream from the worker."""

    def __init__(self) -> None:
        self.is_lost = False  # Whether the stream ended or fell silent without STOP_LINE.
        self._received_at = time.monotonic()
        self._buffer = b""

    def read_line(self) -> bytes:
        """Return the next line that is not a heartbeat, or b"" if the worker is gone."""
        while b"\n" not in self._buffer and not self.is_lost:
            self.poll(SILENCE_TIMEOUT_SECONDS)
        line, line_end, remainder = self._buffer.partition(b"\n")
        self._buffer = remainder.lstrip(b"\n")
        return line + line_end if line_end else b""

    def poll(self, timeout_seconds: float) -> bool:
        """Wait for input, and return whether the worker still wants the container to run."""
        is_closed = False
        if select.select([sys.stdin], [], [], timeout_seconds)[0]:
            chunk = os.read(sys.stdin.fileno(), _READ_CHUNK_BYTES)
            self._buffer = (self._buffer + chunk).lstrip(b"\n")
            is_closed, self._received_at = not chunk, time.monotonic()
        if STOP_LINE in self._buffer:
            return False
        self.is_lost = is_closed or time.monotonic() - self._received_at >= SILENCE_TIMEOUT_SECONDS
        return not self.is_lost


def _send_message(message_type: MessageType, **fields: object) -> None:
    with _output_lock:
        print(json.dumps({"type": message_type, **fields}), flush=True)


def _forward_output(container: Container) -> None:
    assert container.process.stdout
    while chunk := os.read(container.process.stdout.fileno(), _READ_CHUNK_BYTES):
        _send_message(MessageType.OUTPUT, base64=base64.b64encode(chunk).decode())


def _watch_container(
    container: Container, connection: WorkerConnection, request: ContainerRequest
) -> bool:
    """Report usage until the container or the worker ends, or the memory limit is exceeded.

    Return whether the limit was exceeded. The kernel's own limit is higher, or is absent.
    """
    next_report_at = 0.0
    while container.process.poll() is None:
        started_at = time.thread_time()
        container.monitor.sample_memory_and_processes()
        if container.monitor.peak_memory_bytes > request.memory_mb * BYTES_PER_MB:
            return True
        interval = _SAMPLE_INTERVAL_FACTOR * (time.thread_time() - started_at)
        if time.monotonic() >= next_report_at:
            _send_message(MessageType.USAGE, **asdict(container.monitor.measure_usage()))
            next_report_at = time.monotonic() + _USAGE_INTERVAL_SECONDS
        if not connection.poll(min(max(interval, _MIN_SAMPLE_INTERVAL_SECONDS), 1)):
            break
    return False


def _build_node_report(container: Container, cgroup: MemoryCgroup) -> NodeReport:
    return NodeReport(
        node_name=os.environ.get("SLURMD_NODENAME") or socket.gethostname(),
        memory_limit_bytes=cgroup.get_limit_bytes(),
        can_swap=cgroup.can_swap(),
        shared_memory_bytes=container.monitor.get_shared_memory_size(),
        can_modify_engine=container.can_modify_engine(),
    )


def _run_container(request: ContainerRequest, connection: WorkerConnection) -> None:
    apply_marker_policy(request)
    cgroup = MemoryCgroup.from_current_process()
    initial_kill_count = cgroup.count_out_of_memory_kills()
    with create_container(request) as container:
        _send_message(MessageType.READY, **asdict(_build_node_report(container, cgroup)))
        if connection.read_line() != START_LINE:
            return
        output_thread = threading.Thread(target=_forward_output, args=(container,), daemon=True)
        container.start()
        output_thread.start()
        is_over_memory_limit = False
        try:
            is_over_memory_limit = _watch_container(container, connection, request)
            if container.process.poll():
                time.sleep(_SIGNAL_DELAY_SECONDS)
        except PlatformError:
            # systemd and Slurm can be set to stop the whole cgroup after an out-of-memory kill.
            if cgroup.count_out_of_memory_kills() == initial_kill_count:
                raise
    if connection.is_lost:
        return
    output_thread.join()
    _send_message(MessageType.USAGE, **asdict(container.monitor.measure_usage()))
    _send_message(
        MessageType.EXITED,
        code=container.process.returncode,
        out_of_memory=is_over_memory_limit
        or cgroup.count_out_of_memory_kills() > initial_kill_count,
    )


def _raise_interruption(signal_number: int, _frame: object) -> None:
    for other_signal in _INTERRUPTING_SIGNALS:
        signal.signal(other_signal, signal.SIG_IGN)
    raise PlatformError(
        f"The job got {signal.Signals(signal_number).name}: it was preempted or suspended, or "
        "someone stopped the container."
    )


def main() -> None:
    for signal_number in _INTERRUPTING_SIGNALS:
        signal.signal(signal_number, _raise_interruption)
    connection = WorkerConnection()
    try:
        if line := connection.read_line():
            fields = json.loads(line)
            fields["mounts"] = [BindMount(**mount) for mount in fields["mounts"]]
            _run_container(ContainerRequest(**fields), connection)
    except (PlatformError, OSError, subprocess.SubprocessError) as error:
        _send_message(MessageType.FAILED, message=str(error))
    finally:
        if connection.is_lost and (job_id := os.environ.get("SLURM_JOB_ID")):
            # The worker's `srun` would release the job's allocation, but it has been killed.
            subprocess.run(["scancel", job_id], check=False)


if __name__ == "__main__":
    main()
