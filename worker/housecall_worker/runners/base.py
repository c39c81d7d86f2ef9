"""The interface of a runner, its optional capabilities, and the types that they exchange."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, Self

from housecall_core.contract import ResourceLimits, Stage, StageMount
from housecall_core.states import RetrainReason, RunKind
from housecall_worker.run_log import LogSink
from housecall_worker.runtimes import ImageRuntime, Runtime
from housecall_worker.settings import SandboxGap

REAL_DATA_MARKER_NAME = "housecall-real-data"
BIND_MOUNT_CHECK_DESCRIPTION = "The engine mounts the worker's own directories"
# As in a shell, the exit code of a process that a signal has killed is this base plus the signal's
# number.
SIGNAL_EXIT_CODE_BASE = 128

_THREAD_COUNT_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "POLARS_MAX_THREADS",
)


@dataclass(frozen=True)
class PushedImage:
    """An image that the runner must fetch and verify."""

    digest: str  # The digest of the manifest.
    # Takes a digest, and returns the unverified content of that blob.
    fetch_blob: Callable[[str], Iterable[bytes]]


@dataclass(frozen=True)
class LocalImage:
    """An image that the engine already has."""

    id: str


@dataclass(frozen=True)
class ModelDirectory:
    """A directory with infer.sh, and optionally train.sh."""

    path: Path


ModelSource = PushedImage | LocalImage | ModelDirectory


@dataclass(frozen=True)
class Gpu:
    uuid: str
    uses_cdi: bool  # Attach by the Container Device Interface, instead of NVIDIA's runtime hook.


@dataclass(frozen=True)
class StageSpec:
    """Everything that a runner needs to execute one stage."""

    stage: Stage
    kind: RunKind | None  # None for `housecall test` and for the probe (see `probe`).
    work_directory: Path  # The run's directory. A stage mounts only parts of it.
    mounts: Mapping[StageMount, Path]
    limits: ResourceLimits
    write_output: Callable[[bytes], None]
    sleep_or_cancel: Callable[[float], None]  # Raises RunCancelledError if the run must stop.
    before_start: Callable[[], None]  # Called just before the model's code starts.
    gpu: Gpu | None = None
    # A path on the disk that stores what a container writes outside its mounts.
    engine_disk_path: Path | None = None


@dataclass(frozen=True)
class ExitStatus:
    code: int
    out_of_memory: bool = False  # Whether any process was killed for exceeding the memory limit.

    @classmethod
    def from_return_code(cls, return_code: int, *, out_of_memory: bool = False) -> Self:
        """Convert a `subprocess` return code, which is negative if a signal killed the process."""
        code = return_code if return_code >= 0 else SIGNAL_EXIT_CODE_BASE - return_code
        return cls(code, out_of_memory)


@dataclass(frozen=True)
class ResourceUsage:
    disk_bytes: float = 0  # Excludes the run's work directory.
    process_count: int = 0


@dataclass(frozen=True)
class HostInfo:
    id: str
    platform: str
    cpu_count: int
    is_sandboxed: bool
    # A path on the disk that holds the images, or None if the worker cannot access that disk.
    engine_disk_path: Path | None = None
    has_job_queue: bool = False  # Whether a stage, or the probe, can wait for hours to start.


@dataclass(frozen=True)
class CheckResult:
    description: str  # The property that was checked, as a statement.
    passed: bool
    detail: str  # What was observed.
    gap: SandboxGap | None = None  # The name by which an operator can accept a failure.

    def is_blocking(self, accepted_gaps: Collection[SandboxGap] | None) -> bool:
        """Return whether the check failed, and `accepted_gaps` does not waive the failure."""
        return not self.passed and self.gap not in (accepted_gaps or ())


class Job(Protocol):
    """A stage that has started."""

    @property
    def id(self) -> str: ...

    @property
    def peak_memory_bytes(self) -> int | None:
        """The highest memory use so far, or None before the first sample."""

    def wait(self, timeout_seconds: float) -> ExitStatus | None:
        """Return the exit status, or None if the job is still running after `timeout_seconds`."""

    def measure_usage(self) -> ResourceUsage: ...


class PreparedModel(Protocol):
    """A model that is ready to run."""

    @property
    def labels(self) -> Mapping[str, str]: ...

    @property
    def has_train_script(self) -> bool: ...

    def start_stage(self, spec: StageSpec) -> AbstractContextManager[Job]:
        """Start a job. When the block exits, the job is killed and its resources are removed.

        Any wait in a cluster's queue ends before the block begins.
        """


class HostInspector(Protocol):
    """Verifies the sandbox, and tracks whether the host has run on real data."""

    @property
    def marker_removal_command(self) -> str:
        """The shell command that undoes `mark_real_data`."""

    def check_sandbox(
        self, directory: Path, sleep_or_cancel: Callable[[float], None] = time.sleep
    ) -> list[CheckResult]:
        """Test each guarantee of the sandbox, with temporary files under `directory`."""

    def check_real_data_policy(self) -> list[CheckResult]:
        """Check what real data requires besides the sandbox. This starts no container."""

    def mark_real_data(self) -> None:
        """Record that this host has run on real data.

        Every worker of the host sees the marker, even a worker that uses another site store.
        """

    def has_real_data_marker(self) -> bool: ...


class GpuPool(Protocol):
    """Leases each GPU to one run at a time. Checks put temporary files under `directory`."""

    @property
    def gpus(self) -> Sequence[Gpu]: ...

    def check_gpus(self, directory: Path) -> list[CheckResult]:
        """Check each GPU, and remove those that fail from `gpus`."""

    def recover_gpus(self, directory: Path) -> list[Gpu]:
        """Recheck the GPUs that failed in `acquire_gpu`, and return those that are usable again."""

    def has_free_gpu(self) -> bool: ...

    def acquire_gpu(
        self, directory: Path, *, wait_for_gpu: Callable[[], None]
    ) -> AbstractContextManager[Gpu]:
        """Lease a working GPU for the block, calling `wait_for_gpu` while all are in use."""


class ImageStore(Protocol):
    """Removes the images that a runner has loaded or retained."""

    def remove_image(self, digest: str) -> bool:
        """Remove the pushed image with `digest`, and return whether it is absent afterwards."""

    def release_runtimes(self, version_digests: Collection[str]) -> None:
        """Undo `Runner.retain_runtime` for the data versions in `version_digests`."""


class ResourceCleaner(Protocol):
    """Removes the resources, such as containers and GPU leases, that can outlive a run."""

    def remove_orphaned_resources(self, owner_id: str) -> None:
        """Remove all resources of the worker with `owner_id`, which must have no active run."""

    def retry_cleanup(self) -> None:
        """Retry the removals that failed earlier. Raise OSError if the engine does not respond."""


class Runner(Protocol):
    """Executes models. Each optional capability is None on a runner that lacks it."""

    @property
    def host(self) -> HostInfo: ...

    @property
    def host_inspector(self) -> HostInspector | None:
        """If None, the sandbox cannot be verified, and the worker never runs on real data."""

    @property
    def gpu_pool(self) -> GpuPool | None: ...

    @property
    def image_store(self) -> ImageStore | None:
        """If None, the runner takes a ModelDirectory instead of an image."""

    @property
    def resource_cleaner(self) -> ResourceCleaner | None: ...

    def prepare_model(self, source: ModelSource, *, log_sink: LogSink) -> PreparedModel: ...

    def retain_runtime(self, source: ModelSource, *, version_digest: str) -> Runtime:
        """Return the runtime of the bundled model `source`. Call this before the model trains.

        A runtime identifies the code and libraries that a model runs with. If `source` is an image,
        the image is protected from pruning until `ImageStore.release_runtimes` is called with
        `version_digest`.
        """

    def resolve_runtime(
        self, runtime: Runtime, code_directory: Path
    ) -> ModelSource | RetrainReason:
        """Return the `ModelSource` that reproduces `runtime`, or the reason why there is none."""


def resolve_image_runtime(
    runtime: Runtime, *, has_image: Callable[[str], bool]
) -> LocalImage | RetrainReason:
    """Implement `Runner.resolve_runtime` for a runner that stores images by ID."""
    if not isinstance(runtime, ImageRuntime):
        return RetrainReason.RUNNER_CHANGED
    return (
        LocalImage(runtime.image_id) if has_image(runtime.image_id) else RetrainReason.CODE_MISSING
    )


def build_thread_environment(limits: ResourceLimits) -> dict[str, str]:
    """Return the variables that set thread pools to `limits.cpus`, and unbuffer Python's output.

    Without _THREAD_COUNT_VARIABLES, libraries start one thread for each core of the host.
    """
    return dict.fromkeys(_THREAD_COUNT_VARIABLES, str(limits.cpus)) | {"PYTHONUNBUFFERED": "1"}
