"""The worker's end of the connection to a supervisor (see `node.protocol`)."""

import base64
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from housecall_worker.errors import PlatformError
from housecall_worker.runners.apptainer import node
from housecall_worker.runners.apptainer.node.protocol import (
    HEARTBEAT_INTERVAL_SECONDS,
    SILENCE_TIMEOUT_SECONDS,
    START_LINE,
    STOP_LINE,
    ContainerRequest,
    ContainerUsage,
    MessageType,
    NodeReport,
)
from housecall_worker.runners.base import (
    ExitStatus,
    ResourceUsage,
    StageSpec,
)

# The worker's other variables, such as its token, must not reach a node or Slurm's records.
_FORWARDED_VARIABLES = (
    "DBUS_SESSION_BUS_ADDRESS",
    "LD_LIBRARY_PATH",
    "PATH",
    "PYTHONPATH",
    "SLURM_CONF",
    "SLURM_CONF_SERVER",
    "XDG_RUNTIME_DIR",
)
_POLL_INTERVAL_SECONDS = 0.25
_MAX_MESSAGE_AGE_SECONDS = 2
_STOP_TIMEOUT_SECONDS = 10
_MAX_DIAGNOSTIC_LINE_COUNT = 6
_OUT_OF_MEMORY_PHRASES = ("oom-kill", "oom_kill", "Out Of Memory")  # In the messages of `srun`.


class SupervisorLostError(PlatformError):
    """The supervisor's process ended without a result."""


class SupervisedJob:
    """The Job of a container that a supervisor runs, on this host or on a cluster's node."""

    def __init__(
        self, name: str, launch_prefix: list[str], request: ContainerRequest, spec: StageSpec
    ) -> None:
        """Start a supervisor, as the argument of the command `launch_prefix` if there is one."""
        self.id = name
        self.node_report: NodeReport | None = None
        self._spec = spec
        self._usage = ContainerUsage()
        self._exit_status: ExitStatus | None = None
        self._error: Exception | None = None
        self._diagnostic_lines: deque[str] = deque(maxlen=_MAX_DIAGNOSTIC_LINE_COUNT)
        self._is_output_closed = False
        self._received_at = time.monotonic()
        self._condition = threading.Condition()
        self._start_event, self._stop_event = threading.Event(), threading.Event()
        self._process = subprocess.Popen(
            [*launch_prefix, sys.executable, "-P", "-m", node.__name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd="/",
            env={name: os.environ[name] for name in _FORWARDED_VARIABLES if name in os.environ},
            start_new_session=True,  # The worker handles Ctrl-C, and then stops its jobs.
        )
        self._threads = [
            threading.Thread(target=target, args=arguments, daemon=True)
            for target, arguments in (
                (self._write_messages, (request,)),
                (self._read_messages, ()),
                (self._read_diagnostics, ()),
            )
        ]
        for thread in self._threads:
            thread.start()

    @property
    def peak_memory_bytes(self) -> int | None:
        return self._usage.peak_memory_bytes or None

    def wait_until_ready(self, while_waiting: Callable[[], None]) -> NodeReport:
        """Wait until the container exists, calling `while_waiting` a few times a second."""
        while not self._wait_for(lambda: self.node_report, _POLL_INTERVAL_SECONDS):
            self._raise_if_failed()
            while_waiting()
        assert self.node_report
        return self.node_report

    def start(self) -> None:
        self._received_at = time.monotonic()
        self._start_event.set()

    def wait(self, timeout_seconds: float) -> ExitStatus | None:
        """Return the exit status, or None if the container is known to be still running.

        While the node is silent, this method does not return. The run thus ends as a platform
        fault if the node has failed, even if the stage's time limit expires first.
        """
        while not self._wait_for(lambda: self._exit_status, timeout_seconds):
            if self._is_output_closed and self._is_killed_for_memory():
                return ExitStatus.from_return_code(-signal.SIGKILL, out_of_memory=True)
            self._raise_if_failed()
            silent_seconds = time.monotonic() - self._received_at
            if silent_seconds < _MAX_MESSAGE_AGE_SECONDS:
                return None
            if silent_seconds > SILENCE_TIMEOUT_SECONDS:
                raise PlatformError(f"The node has not responded for {SILENCE_TIMEOUT_SECONDS} s.")
            self._spec.sleep_or_cancel(0)
            timeout_seconds = _POLL_INTERVAL_SECONDS
        return self._exit_status

    def measure_usage(self) -> ResourceUsage:
        # The container's own writes are in the run's work directory, which the caller measures.
        return ResourceUsage(self._usage.unlinked_file_bytes, self._usage.peak_process_count)

    def stop(self) -> bool:
        """End the container and the supervisor, and return whether both exited normally."""
        self._stop_event.set()
        self._start_event.set()
        if self.node_report is None:
            self._process.terminate()  # `srun` then withdraws a job that is still in the queue.
        for force_exit in (self._process.terminate, self._process.kill):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_STOP_TIMEOUT_SECONDS)
            force_exit()
        for thread in self._threads:
            thread.join(_STOP_TIMEOUT_SECONDS)
        return self._process.wait() == 0

    def _wait_for(self, get_value: Callable[[], object], timeout_seconds: float) -> bool:
        """Wait until `get_value` is true or the job has failed, and return whether it is true."""
        with self._condition:
            self._condition.wait_for(
                lambda: get_value() or self._error or self._is_output_closed, timeout_seconds
            )
            return bool(get_value()) and not self._error

    def _raise_if_failed(self) -> None:
        if self._error:
            raise self._error
        if self._is_output_closed:
            cause = self._collect_diagnostics() or "its node failed, or someone killed it"
            raise SupervisorLostError(f"The job ended without a result: {cause}")

    def _is_killed_for_memory(self) -> bool:
        """Return whether the whole job was killed at its memory limit, with the supervisor."""
        diagnostics = self._collect_diagnostics()
        return not self._error and any(phrase in diagnostics for phrase in _OUT_OF_MEMORY_PHRASES)

    def _collect_diagnostics(self) -> str:
        self._threads[-1].join(_STOP_TIMEOUT_SECONDS)
        return " ".join(self._diagnostic_lines.copy())

    def _write_messages(self, request: ContainerRequest) -> None:
        assert self._process.stdin
        with suppress(OSError), self._process.stdin as stream:

            def send(line: bytes) -> None:
                stream.write(line)
                stream.flush()

            send(json.dumps(asdict(request)).encode() + b"\n")
            while not self._start_event.wait(HEARTBEAT_INTERVAL_SECONDS):
                if self.node_report:  # Nothing reads the stream while the job is in the queue.
                    send(b"\n")
            if not self._stop_event.is_set():
                send(START_LINE)
            while not self._stop_event.wait(HEARTBEAT_INTERVAL_SECONDS):
                send(b"\n")
            send(STOP_LINE)

    def _read_messages(self) -> None:
        assert self._process.stdout
        with self._process.stdout as stream:
            for line in stream:
                try:
                    # A cluster's task prolog can print lines, and a failed node can cut one short.
                    if line.startswith(b'{"type"') and line.endswith(b"}\n"):
                        self._handle_message(json.loads(line))
                except Exception as error:
                    self._error = error
                with self._condition:
                    self._received_at = time.monotonic()
                    self._condition.notify_all()
        with self._condition:
            self._is_output_closed = True
            self._condition.notify_all()

    def _handle_message(self, fields: dict[str, Any]) -> None:
        match fields.pop("type"):
            case MessageType.READY:
                self.node_report = NodeReport(**fields)
            case MessageType.OUTPUT:
                self._spec.write_output(base64.b64decode(fields["base64"]))
            case MessageType.USAGE:
                self._usage = ContainerUsage(**fields)
            case MessageType.EXITED:
                self._exit_status = ExitStatus.from_return_code(
                    fields["code"], out_of_memory=fields["out_of_memory"]
                )
            case MessageType.FAILED:
                node_name = f" on {self.node_report.node_name}" if self.node_report else ""
                self._error = PlatformError(f"The job failed{node_name}. {fields['message']}")

    def _read_diagnostics(self) -> None:
        """Keep the last lines of standard error. The container's output never goes there."""
        assert self._process.stderr
        with self._process.stderr as stream:
            for line in stream:
                self._diagnostic_lines.append(line.decode(errors="replace").strip())
