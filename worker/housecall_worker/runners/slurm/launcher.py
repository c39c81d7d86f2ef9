"""Submits each supervisor as a job with `srun`, and removes the jobs that could outlive a run."""

import math
import re
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count

from housecall_core.states import RunKind
from housecall_worker.errors import PlatformError
from housecall_worker.run_log import format_log_line
from housecall_worker.runners.apptainer.job import SupervisedJob, SupervisorLostError
from housecall_worker.runners.apptainer.node.protocol import MEMORY_OVERHEAD_MB, ContainerRequest
from housecall_worker.runners.base import Job, StageSpec
from housecall_worker.runners.slurm import commands
from housecall_worker.runners.slurm.partitions import PartitionPlan
from housecall_worker.settings import SlurmSettings

# The worker enforces a stage's time limit. Slurm's is longer, and ends only an abandoned job.
_TIME_LIMIT_MARGIN_MINUTES = 5
_QUEUE_DETECTION_SECONDS = 3  # A job that has not started after this long is waiting in the queue.
_MAX_QUEUE_CHECK_INTERVAL_SECONDS = 60
_LOST_JOB_MESSAGE = "Slurm has no record of the job"
# The reasons for which Slurm keeps a job pending although the job can never start.
_PERMANENT_REASON_PATTERN = re.compile(
    "BadConstraints|Invalid|NotAllowed|Partition(Config|Time)|PerJob"
)
# The errors of `srun` when the controller or a node is down. By default, Slurm needs 300 s to
# notice that a node is down, and assigns jobs to the node until then.
_OUTAGE_PATTERN = re.compile(
    "Unable to contact|connection failure|Connection re|timed out|Zero Bytes|Invalid job id"
    "|Unable to confirm allocation|allocation .* revoked|Node failure"
    f"|its node failed|{_LOST_JOB_MESSAGE}",
    re.IGNORECASE,
)
_OUTAGE_TIMEOUT_SECONDS = 600
_MAX_RESUBMISSION_DELAY_SECONDS = 30
_CLEANUP_INTERVAL_SECONDS = 20
_MAX_REMEMBERED_JOB_COUNT = 10_000


class SlurmLauncher:
    """The Launcher and the ResourceCleaner of the Slurm runner."""

    memory_limit_hint = "it needs TaskPlugin=task/cgroup and ConstrainRAMSpace=yes"

    def __init__(
        self,
        options: SlurmSettings,
        plan: PartitionPlan,
        *,
        owner_id: str,
        holds_results: Callable[[], bool],
    ) -> None:
        """`holds_results` returns whether the server hides the true end time of a hidden run."""
        self._options = options
        self._plan = plan
        self._owner_id = owner_id
        self._holds_results = holds_results
        self._ended_job_names: deque[str] = deque(maxlen=_MAX_REMEMBERED_JOB_COUNT)
        self._next_cleanup_at = 0.0

    @contextmanager
    def launch_job(self, request: ContainerRequest, spec: StageSpec) -> Iterator[SupervisedJob]:
        submitted_at, outage_deadline = time.monotonic(), None
        for submission_count in count(1):
            with ExitStack() as stack:
                name = _get_name_prefix(self._owner_id) + secrets.token_hex(4)
                job = SupervisedJob(name, self._build_srun_command(name, spec), request, spec)
                stack.callback(self._remove_job, job)
                try:
                    job.wait_until_ready(self._build_queue_watcher(name, spec, submitted_at))
                except SupervisorLostError as error:
                    # No code of the image has run, so the job can be submitted again.
                    outage_deadline = outage_deadline or time.monotonic() + _OUTAGE_TIMEOUT_SECONDS
                    is_outage = _OUTAGE_PATTERN.search(str(error))
                    if not (spec.kind and is_outage) or time.monotonic() > outage_deadline:
                        raise
                else:
                    _log_queue_time(spec, time.monotonic() - submitted_at)
                    yield job
                    return
            spec.sleep_or_cancel(min(submission_count, _MAX_RESUBMISSION_DELAY_SECONDS))

    def is_job_present(self, job: Job) -> bool:
        return any(queued_job.name == job.id for queued_job in commands.list_own_jobs())

    def remove_orphaned_resources(self, owner_id: str) -> None:
        commands.cancel_jobs(_get_name_prefix(owner_id))

    def retry_cleanup(self) -> None:
        """Cancel the jobs that this launcher has ended, but that Slurm still lists.

        Slurm lists such a job if the cancellation failed. A controller that was killed also
        restores the jobs that ended after its last save, and those jobs keep their resources.
        """
        commands.ping_controller()
        if self._ended_job_names and time.monotonic() >= self._next_cleanup_at:
            commands.cancel_jobs(tuple(self._ended_job_names.copy()))
            self._next_cleanup_at = time.monotonic() + _CLEANUP_INTERVAL_SECONDS

    def _build_srun_command(self, job_name: str, spec: StageSpec) -> list[str]:
        gpu_resource = ":".join(filter(None, ("gpu", self._options.gpu_type, "1")))
        options = {
            "job-name": job_name,
            "partition": self._plan.select_partition(spec.kind, needs_gpu=spec.gpu is not None),
            "account": self._options.account,
            "qos": self._options.qos,
            "nodes": 1,
            "ntasks": 1,
            "cpus-per-task": spec.limits.cpus,
            "mem": f"{spec.limits.memory_mb + MEMORY_OVERHEAD_MB}M",
            "time": math.ceil(spec.limits.seconds / 60) + _TIME_LIMIT_MARGIN_MINUTES,
            "gres": gpu_resource if spec.gpu else None,
            "exclusive": "user" if spec.kind is RunKind.HIDDEN else None,
            "export": "ALL",
            "propagate": "NONE",
            "mpi": "none",
        }
        # If the worker is killed, `srun` gets SIGTERM and cancels its job.
        return [
            *("setpriv", "--pdeathsig=TERM", "srun", "--quiet"),
            *(f"--{name}={value}" for name, value in options.items() if value),
        ]

    def _build_queue_watcher(
        self, job_name: str, spec: StageSpec, submitted_at: float
    ) -> Callable[[], None]:
        queue_monitor = _QueueMonitor(job_name)

        def watch_queue() -> None:
            spec.sleep_or_cancel(0)
            is_queued = time.monotonic() >= submitted_at + _QUEUE_DETECTION_SECONDS
            if is_queued and spec.kind is RunKind.HIDDEN and self._holds_results():
                # This job may be waiting for another hidden run. Participants see when a run
                # starts, so a start after the wait would reveal when the other run really ended.
                spec.before_start()
            queue_monitor.check_if_due()

        return watch_queue

    def _remove_job(self, job: SupervisedJob) -> None:
        has_exited = job.stop()
        self._ended_job_names.append(job.id)
        if not has_exited:
            try:
                commands.cancel_jobs(job.id)
            except commands.SlurmCommandError:
                self._next_cleanup_at = 0.0


def _get_name_prefix(owner_id: str) -> str:
    """Return the start of a worker's job names. A job's name identifies no team and no run."""
    return f"housecall-{owner_id}-"


class _QueueMonitor:
    """Detects a job that will never start, for which `srun` would wait forever."""

    def __init__(self, job_name: str) -> None:
        self._job_name = job_name
        self._interval_seconds = _QUEUE_DETECTION_SECONDS
        self._next_check_at = time.monotonic() + self._interval_seconds
        self._was_missing = False

    def check_if_due(self) -> None:
        if time.monotonic() >= self._next_check_at:
            with suppress(commands.SlurmCommandError):  # The job may outlast an outage.
                self._check_job()
            self._interval_seconds = min(
                2 * self._interval_seconds, _MAX_QUEUE_CHECK_INTERVAL_SECONDS
            )
            self._next_check_at = time.monotonic() + self._interval_seconds

    def _check_job(self) -> None:
        job = next((job for job in commands.list_own_jobs() if job.name == self._job_name), None)
        # A controller that is killed loses the jobs that it has not yet saved. At the first check
        # that misses the job, `srun` may still be submitting it.
        if job is None and self._was_missing:
            raise SupervisorLostError(f"{_LOST_JOB_MESSAGE}.")
        self._was_missing = job is None
        if job and _PERMANENT_REASON_PATTERN.search(job.reason):
            raise PlatformError(
                f"Slurm will never start the job: {job.reason}. Check the settings under "
                "`slurm`, and lower `caps` to the limits of the partition and the QOS."
            )


def _log_queue_time(spec: StageSpec, seconds: float) -> None:
    if seconds >= _QUEUE_DETECTION_SECONDS:
        message = f"The job waited {seconds:,.0f} s in Slurm's queue, outside its time limit."
        spec.write_output(format_log_line(message).encode())
