"""Waits for a stage, and enforces its time and disk limits. The kernel enforces neither."""

import shutil
import signal
import time

from housecall_core.states import FailureReason
from housecall_core.units import BYTES_PER_MB
from housecall_worker.errors import PlatformError, SubmissionError
from housecall_worker.filesystem import MAX_FILE_COUNT, is_disk_nearly_full, measure_tree_bytes
from housecall_worker.runners.base import SIGNAL_EXIT_CODE_BASE, ExitStatus, Job, StageSpec

_POLL_INTERVAL_SECONDS = 0.25
# A large directory tree is slow to measure, so the interval between usage measurements is this
# multiple of the last measurement's duration.
_MEASUREMENT_INTERVAL_FACTOR = 5


def supervise_job(job: Job, spec: StageSpec, *, deadline: float) -> ExitStatus:
    """Wait for `job` to succeed, and return its exit status. Raise SubmissionError if it fails.

    `deadline` is the value of `time.monotonic()` at which the stage's time limit ends. If the job
    has exceeded a limit that is checked here, that limit determines the failure reason, whatever
    the exit code.
    """
    initial_free_bytes = shutil.disk_usage(spec.work_directory).free
    next_measurement_at = 0.0
    while True:
        exit_status = job.wait(min(_POLL_INTERVAL_SECONDS, max(deadline - time.monotonic(), 0)))
        spec.sleep_or_cancel(0)
        now = time.monotonic()
        if exit_status is None and now >= deadline:
            raise build_out_of_time_error(spec.limits.seconds)
        if exit_status or now >= next_measurement_at:
            _check_usage(job, spec, initial_free_bytes)
            next_measurement_at = now + _MEASUREMENT_INTERVAL_FACTOR * (time.monotonic() - now)
        if exit_status:
            _check_exit_status(exit_status, spec)
            return exit_status


def build_out_of_time_error(limit_seconds: int) -> SubmissionError:
    return SubmissionError(
        FailureReason.OUT_OF_TIME, f"The stage exceeded the time limit of {limit_seconds} s."
    )


def build_out_of_memory_error(memory_mb: int) -> SubmissionError:
    return SubmissionError(
        FailureReason.OUT_OF_MEMORY,
        f"A process was killed at the memory limit of {memory_mb:,} MB.",
    )


def _build_out_of_disk_error(spec: StageSpec) -> SubmissionError:
    return SubmissionError(
        FailureReason.OUT_OF_DISK,
        f"The run reached the disk limit of {spec.limits.disk_mb:,} MB or {MAX_FILE_COUNT:,} "
        "files, or created a directory that cannot be measured.",
    )


def _check_usage(job: Job, spec: StageSpec, initial_free_bytes: int) -> None:
    usage = job.measure_usage()
    max_disk_bytes = spec.limits.disk_mb * BYTES_PER_MB
    if usage.disk_bytes + measure_tree_bytes(spec.work_directory) >= max_disk_bytes:
        raise _build_out_of_disk_error(spec)
    if is_disk_nearly_full(spec.work_directory):
        # If free space has fallen by at least `max_disk_bytes` since the stage began, the job is
        # assumed to have written files that the measurement above missed.
        if initial_free_bytes - shutil.disk_usage(spec.work_directory).free >= max_disk_bytes:
            raise _build_out_of_disk_error(spec)
        raise PlatformError("The site store's disk is nearly full.")
    if spec.engine_disk_path and is_disk_nearly_full(spec.engine_disk_path):
        raise PlatformError("The Docker engine's disk is nearly full.")
    if usage.process_count >= spec.limits.processes:
        message = f"The stage reached the limit of {spec.limits.processes:,} processes and threads."
        raise SubmissionError(FailureReason.CRASHED, message)


def _check_exit_status(exit_status: ExitStatus, spec: StageSpec) -> None:
    if exit_status.code == 0:
        return
    # An exit by SIGKILL is also treated as out of memory, because the engine can miss the kernel's
    # out-of-memory event.
    if exit_status.out_of_memory or exit_status.code == SIGNAL_EXIT_CODE_BASE + signal.SIGKILL:
        raise build_out_of_memory_error(spec.limits.memory_mb)
    if exit_status.code == SIGNAL_EXIT_CODE_BASE + signal.SIGXFSZ:
        raise _build_out_of_disk_error(spec)
    raise SubmissionError(
        FailureReason.CRASHED, f"{spec.stage}.sh exited with code {exit_status.code}."
    )
