"""Runs the containers of a stage, under one time limit and one log limit."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from housecall_core import contract
from housecall_core.contract import Contract, ResourceLimits, Stage, StageMount
from housecall_core.schemas.worker import StageUsage
from housecall_core.states import FailureReason, RunKind
from housecall_core.units import BYTES_PER_MB
from housecall_worker import run_log
from housecall_worker.errors import SubmissionError
from housecall_worker.pipeline import watchdog
from housecall_worker.runners.base import ExitStatus, Gpu, Job, PreparedModel, StageSpec


class RunObserver(Protocol):
    """Receives the log and progress of a run, and can cancel the run."""

    def write_log(self, text: str) -> None: ...

    def begin_stage(self, stage: Stage) -> None:
        """Handle the start of `stage`. May raise RunCancelledError.

        A stage with containers calls this method just before each of its containers starts.
        """

    def record_usage(self, usage: StageUsage) -> None:
        """Record the usage of a stage that has ended, even if the submission has failed."""

    def sleep_or_cancel(self, seconds: float) -> None:
        """Sleep for `seconds`, but raise RunCancelledError as soon as the run must stop."""


@dataclass(frozen=True, kw_only=True)
class RunContext:
    """What all containers of a run have in common."""

    model: PreparedModel
    kind: RunKind | None
    contract: Contract
    limits: ResourceLimits
    work_directory: Path
    observer: RunObserver
    gpu: Gpu | None
    engine_disk_path: Path | None


def log_line(observer: RunObserver, text: str) -> None:
    observer.write_log(run_log.format_log_line(text))


@contextmanager
def open_stage(context: RunContext, stage: Stage) -> Iterator[StageExecutor]:
    """Yield the executor of `stage`. When the block exits, report the stage's total usage."""
    observer, script_name = context.observer, contract.get_script_name(stage)
    log_line(observer, f"Running {script_name}.")
    max_log_bytes = context.limits.log_mb * BYTES_PER_MB
    with run_log.open_bounded_writer(observer.write_log, max_bytes=max_log_bytes) as write_output:
        executor = StageExecutor(context, stage, write_output)
        try:
            yield executor
        except SubmissionError:
            if executor.usage:
                observer.record_usage(executor.usage)
            raise
    if executor.usage:
        observer.record_usage(executor.usage)
        log_line(observer, f"{script_name} took {executor.usage.seconds:.1f} s.")


class StageExecutor:
    """Runs a stage's containers, one after another.

    The stage's time runs from the start of its first container. It includes the work between two
    containers, because a submission controls how long its files take to remove and copy. It
    excludes the time that the runner takes to start a container, which can include a queue.
    """

    def __init__(
        self, context: RunContext, stage: Stage, write_output: Callable[[bytes], None]
    ) -> None:
        self._context = context
        self._stage = stage
        self._write_bounded_output = write_output
        self._is_at_line_start = True
        self._started_at: float | None = None
        # The total time and the peak memory so far, or None before the first container has ended.
        self.usage: StageUsage | None = None

    def write_log_line(self, text: str) -> None:
        """Write a line from the platform between the outputs of two containers."""
        prefix = "" if self._is_at_line_start else "\n"
        self._write_output(f"{prefix}{run_log.format_log_line(text)}".encode())

    def run_container(self, data_directory: Path) -> ExitStatus:
        """Run the stage's script on `data_directory`. Raise SubmissionError if the script fails."""
        context = self._context
        elapsed_seconds = 0 if self._started_at is None else time.monotonic() - self._started_at
        if elapsed_seconds >= context.limits.seconds:
            raise watchdog.build_out_of_time_error(context.limits.seconds)
        spec = StageSpec(
            stage=self._stage,
            kind=context.kind,
            work_directory=context.work_directory,
            mounts=self._prepare_mounts(data_directory),
            limits=context.limits,
            write_output=self._write_output,
            sleep_or_cancel=context.observer.sleep_or_cancel,
            before_start=lambda: context.observer.begin_stage(self._stage),
            gpu=context.gpu,
            engine_disk_path=context.engine_disk_path,
        )
        with context.model.start_stage(spec) as job:
            self._started_at = started_at = time.monotonic() - elapsed_seconds
            deadline = started_at + context.limits.seconds
            try:
                exit_status = watchdog.supervise_job(job, spec, deadline=deadline)
            except SubmissionError as error:
                is_out_of_memory = error.reason is FailureReason.OUT_OF_MEMORY
                self._update_usage(job, started_at, at_memory_limit=is_out_of_memory)
                raise
            self._update_usage(job, started_at, at_memory_limit=exit_status.out_of_memory)
        return exit_status

    def _write_output(self, chunk: bytes) -> None:
        if chunk:
            self._is_at_line_start = chunk.endswith(b"\n")
            self._write_bounded_output(chunk)

    def _prepare_mounts(self, data_directory: Path) -> dict[StageMount, Path]:
        """Return the source directory of each mount, creating the writable ones."""
        mounts = {}
        for mount in contract.list_stage_mounts(self._context.contract, self._stage):
            if mount.read_only:
                mounts[mount] = data_directory
            else:
                mounts[mount] = self._context.work_directory / mount.directory_name
                mounts[mount].mkdir(exist_ok=True)
                mounts[mount].chmod(0o777)
        return mounts

    def _update_usage(self, job: Job, started_at: float, *, at_memory_limit: bool) -> None:
        limit_mb = self._context.limits.memory_mb
        measured_mb = math.ceil((job.peak_memory_bytes or 0) / BYTES_PER_MB)
        job_mb = limit_mb if at_memory_limit else min(measured_mb, limit_mb)
        previous_mb = (self.usage.memory_mb or 0) if self.usage else 0
        self.usage = StageUsage(
            stage=self._stage,
            seconds=round(time.monotonic() - started_at, 2),
            memory_mb=max(job_mb, previous_mb) or None,
        )
