"""Runs a model directory as ordinary processes, on a machine without Docker.

This is not a sandbox: only time and disk are limited. This runner therefore never runs an uploaded
image, and a worker gives it only bundled models, on synthetic data.
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from housecall_core.contract import Stage, get_script_name
from housecall_core.files import is_regular_file
from housecall_core.states import RetrainReason
from housecall_core.units import BYTES_PER_KB
from housecall_worker import runtimes
from housecall_worker.errors import PlatformError
from housecall_worker.run_log import LogSink
from housecall_worker.runners.base import (
    SIGNAL_EXIT_CODE_BASE,
    ExitStatus,
    HostInfo,
    ModelDirectory,
    ModelSource,
    ResourceUsage,
    StageSpec,
    build_thread_environment,
)
from housecall_worker.runners.line_endings import list_crlf_scripts, log_crlf_warning
from housecall_worker.runtimes import ProcessRuntime, Runtime

_READ_CHUNK_BYTES = 64 * BYTES_PER_KB


class ProcessRunner:
    """A Runner with no optional capability."""

    host = HostInfo(
        id=socket.gethostname(),
        platform="linux/amd64",
        cpu_count=os.process_cpu_count() or 1,
        is_sandboxed=False,
    )
    host_inspector = None
    gpu_pool = None
    image_store = None
    # No cleaner is needed. If a worker is killed, its stages' processes exit by themselves when
    # they find that their directories were removed.
    resource_cleaner = None

    def prepare_model(self, source: ModelSource, *, log_sink: LogSink) -> _PreparedDirectory:
        if not isinstance(source, ModelDirectory):
            raise PlatformError("An image cannot run without Docker.")
        log_crlf_warning(list_crlf_scripts(source.path.glob("*.sh")), log_sink)
        return _PreparedDirectory(source.path)

    def retain_runtime(self, source: ModelSource, *, version_digest: str) -> Runtime:
        if not isinstance(source, ModelDirectory):
            raise PlatformError("An image cannot run without Docker.")
        library_names = runtimes.find_pinned_libraries(source.path)
        return ProcessRuntime(
            code_digest=runtimes.hash_code(source.path),
            python_version=runtimes.get_python_version(),
            library_versions=runtimes.get_installed_versions(library_names),
        )

    def resolve_runtime(
        self, runtime: Runtime, code_directory: Path
    ) -> ModelSource | RetrainReason:
        if not isinstance(runtime, ProcessRuntime):
            return RetrainReason.RUNNER_CHANGED
        if runtimes.hash_code(code_directory) != runtime.code_digest:
            return RetrainReason.CODE_MISSING
        if (
            runtimes.get_python_version() != runtime.python_version
            or runtimes.get_installed_versions(runtime.library_versions) != runtime.library_versions
        ):
            return RetrainReason.LIBRARIES_CHANGED
        return ModelDirectory(code_directory)


@dataclass(frozen=True)
class _PreparedDirectory:
    directory: Path
    labels: Mapping[str, str] = field(default_factory=dict)

    @property
    def has_train_script(self) -> bool:
        return is_regular_file(self.directory / get_script_name(Stage.TRAIN))

    @contextmanager
    def start_stage(self, spec: StageSpec) -> Iterator[_ProcessJob]:
        # Each job gets a fresh copy and a fresh TMPDIR, as a container gets a fresh /app and /tmp.
        app_directory = spec.work_directory / f"app-{spec.stage}"
        shutil.copytree(
            self.directory, app_directory, ignore=shutil.ignore_patterns(".*"), symlinks=True
        )
        temporary_directory = spec.work_directory / f"tmp-{spec.stage}"
        temporary_directory.mkdir()
        environment = {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "HOME": str(app_directory),
            "TMPDIR": str(temporary_directory),
            **build_thread_environment(spec.limits),
            **{mount.environment_variable: str(path) for mount, path in spec.mounts.items()},
        }
        spec.before_start()
        with subprocess.Popen(
            ["bash", app_directory / get_script_name(spec.stage)],
            cwd=app_directory,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        ) as process:
            assert process.stdout is not None
            reader_thread = threading.Thread(
                target=_forward_output,
                args=(process.stdout.fileno(), spec.write_output),
                daemon=True,
            )
            reader_thread.start()
            try:
                yield _ProcessJob(process)
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                reader_thread.join(timeout=5)


def _forward_output(descriptor: int, write_output: Callable[[bytes], None]) -> None:
    while chunk := os.read(descriptor, _READ_CHUNK_BYTES):
        write_output(chunk)


@dataclass(frozen=True)
class _ProcessJob:
    process: subprocess.Popen[bytes]
    peak_memory_bytes: None = None

    @property
    def id(self) -> str:
        return str(self.process.pid)

    def wait(self, timeout_seconds: float) -> ExitStatus | None:
        with suppress(subprocess.TimeoutExpired):
            code = self.process.wait(timeout_seconds)
            return ExitStatus(code if code >= 0 else SIGNAL_EXIT_CODE_BASE - code)
        return None

    def measure_usage(self) -> ResourceUsage:
        return ResourceUsage()
