"""Runs images in the Apptainer sandbox. A Launcher decides on which host each container runs."""

import os
import platform
import secrets
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from housecall_core.contract import Stage, get_script_name
from housecall_core.errors import InputError
from housecall_core.files import path_exists
from housecall_core.states import FailureReason, RetrainReason, RunKind
from housecall_core.units import BYTES_PER_MB
from housecall_worker.errors import PlatformError, SubmissionError
from housecall_worker.filesystem import remove_tree
from housecall_worker.run_log import LogSink
from housecall_worker.runners import probe, sandbox
from housecall_worker.runners.apptainer.gpu_leases import SocketGpuLeases
from housecall_worker.runners.apptainer.host_inspector import ApptainerHostInspector
from housecall_worker.runners.apptainer.image_store import RootfsImageStore, UnpackedImage
from housecall_worker.runners.apptainer.job import SupervisedJob
from housecall_worker.runners.apptainer.launcher import Launcher, LocalLauncher
from housecall_worker.runners.apptainer.node.protocol import BindMount, ContainerRequest
from housecall_worker.runners.apptainer.node.real_data_marker import (
    NODE_MARKER_DIRECTORY,
    get_marker_path,
)
from housecall_worker.runners.apptainer.sandbox_checks import check_memory_limits
from housecall_worker.runners.apptainer.sandbox_files import (
    build_container_command,
    write_sandbox_files,
)
from housecall_worker.runners.apptainer.unpacking import merge_layers, resolve_in_root, unpack_layer
from housecall_worker.runners.base import (
    CheckResult,
    Gpu,
    GpuPool,
    HostInfo,
    Job,
    LocalImage,
    ModelSource,
    PushedImage,
    ResourceCleaner,
    StageSpec,
    resolve_image_runtime,
)
from housecall_worker.runners.gpu_pool import LocalGpuPool, select_gpu_uuids
from housecall_worker.runners.image_cache import ImageCache
from housecall_worker.runners.line_endings import list_crlf_scripts, log_crlf_warning
from housecall_worker.runners.probe_image import build_probe_image
from housecall_worker.runtimes import ImageRuntime, Runtime
from housecall_worker.settings import SiteSettings

_ARCHITECTURES_BY_MACHINE = {"x86_64": "amd64", "aarch64": "arm64"}


@dataclass(frozen=True)
class PreparedRootfs:
    runner: RootfsRunner
    image: UnpackedImage
    has_train_script: bool = False

    @property
    def labels(self) -> Mapping[str, str]:
        return self.image.labels

    @contextmanager
    def start_stage(self, spec: StageSpec) -> Iterator[SupervisedJob]:
        # The container's own writes go here, so they count towards the run's disk limit.
        directory = spec.work_directory.absolute() / f"sandbox-{secrets.token_hex(4)}"
        # A launcher may call `before_start` earlier, and the second call must then do nothing.
        spec = replace(spec, before_start=cache(spec.before_start))
        try:
            mounts = write_sandbox_files(directory, spec, self.image)
            with self.runner.launch_container(spec, self.image, directory, mounts) as job:
                spec.before_start()
                job.start()
                yield job
        finally:
            remove_tree(directory)


class RootfsRunner:
    """The part of a Runner that the Apptainer runner and the Slurm runner share."""

    gpu_pool: GpuPool | None = None
    resource_cleaner: ResourceCleaner | None = None

    def __init__(
        self,
        settings: SiteSettings,
        launcher: Launcher,
        host: HostInfo,
        *,
        layer_cache_directory: Path,
        marker_path: Path,
        node_marker_directory: Path,
    ) -> None:
        if settings.allow_image_user:
            raise InputError(
                f"allow_image_user needs the docker runner. The {settings.runner} runner gives the "
                "sandbox's user all of an image's files, so most images need no other user."
            )
        if not {":", ","}.isdisjoint(str(layer_cache_directory.absolute())):
            raise InputError(
                f"Apptainer cannot use {layer_cache_directory.parent}, since the path has a colon "
                "or a comma. Choose another directory."
            )
        self.host = host
        self.host_inspector = ApptainerHostInspector(
            self.run_probe,
            marker_path=marker_path,
            memory_limit_hint=launcher.memory_limit_hint,
            check_policy=self.check_real_data_policy,
        )
        self.image_store = RootfsImageStore(
            ImageCache(layer_cache_directory.absolute()),
            platform=host.platform,
            max_image_bytes=settings.max_unpacked_image_mb * BYTES_PER_MB,
        )
        self._settings = settings
        self._launcher = launcher
        self._node_marker_directory = node_marker_directory

    def prepare_model(self, source: ModelSource, *, log_sink: LogSink) -> PreparedRootfs:
        if not isinstance(source, PushedImage | LocalImage):
            raise PlatformError("Apptainer needs an image, not a directory.")
        try:
            if isinstance(source, PushedImage):
                self.image_store.load_image(source, log_sink=log_sink)
            digest = source.digest if isinstance(source, PushedImage) else source.id
            image = self.image_store.get_image(digest)
            train_script = f"/app/{get_script_name(Stage.TRAIN)}"
            has_train_script = path_exists(resolve_in_root(image.root_directory, train_script))
            app_directory = resolve_in_root(image.root_directory, "/app")
            log_crlf_warning(list_crlf_scripts(app_directory.glob("*.sh")), log_sink)
        except InputError as error:
            raise SubmissionError(FailureReason.BAD_IMAGE, str(error)) from None
        return PreparedRootfs(self, image, has_train_script)

    def retain_runtime(self, source: ModelSource, *, version_digest: str) -> Runtime:
        if not isinstance(source, LocalImage):
            raise PlatformError(f"Expected a LocalImage as source, got {type(source).__name__}.")
        return ImageRuntime(image_id=source.id)

    def resolve_runtime(
        self, runtime: Runtime, code_directory: Path
    ) -> ModelSource | RetrainReason:
        return resolve_image_runtime(runtime, has_image=self.image_store.has_image)

    def check_real_data_policy(self) -> list[CheckResult]:
        return []

    @contextmanager
    def launch_container(
        self, spec: StageSpec, image: UnpackedImage, directory: Path, mounts: list[BindMount]
    ) -> Iterator[SupervisedJob]:
        """Yield a job whose container is ready to start, and remove the job afterwards."""
        user_id, group_id = sandbox.get_sandbox_user()
        is_dry_run = spec.kind is RunKind.DRY
        is_on_hidden_node = not is_dry_run and RunKind.HIDDEN in self._settings.run_kinds
        request = ContainerRequest(
            root_directory=str(image.root_directory),
            sandbox_directory=str(directory),
            mounts=mounts,
            command=build_container_command(spec, image),
            hostname=sandbox.HOSTNAME,
            user_id=user_id,
            group_id=group_id,
            memory_mb=spec.limits.memory_mb,
            cpus=spec.limits.cpus,
            processes=spec.limits.processes,
            disk_mb=spec.limits.disk_mb,
            needs_gpu=spec.gpu is not None,
            gpu_uuid=spec.gpu.uuid if spec.gpu and not self.host.has_job_queue else None,
            marker_directory=str(self._node_marker_directory),
            sets_real_data_marker=is_on_hidden_node and self.host_inspector.has_real_data_marker(),
            rejects_real_data_marker=is_dry_run and not self._settings.allow_shared_host,
        )
        with self._launcher.launch_job(request, spec) as job:
            if spec.kind is RunKind.HIDDEN:
                self._check_node(job, spec)
            yield job

    def run_probe(
        self,
        directory: Path,
        gpu: Gpu | None,
        sleep_or_cancel: Callable[[float], None] = time.sleep,
    ) -> probe.ProbeResult:
        """Run the probe. The result's `container_info` has the fields of its NodeReport."""
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        probe_image = build_probe_image(with_cuda_check=gpu is not None)
        with tempfile.TemporaryDirectory(prefix="probe-image-", dir=directory) as temporary_path:
            layer_path, layer_directory, root = (
                Path(temporary_path, name).absolute() for name in ("layer.tar", "layer", "rootfs")
            )
            layer_path.write_bytes(probe_image.layer)
            unpack_layer(layer_path, layer_directory)
            merge_layers([layer_directory], root, working_directory="/")
            return probe.run_probe(
                PreparedRootfs(self, UnpackedImage(root, probe_image.environment, "/", {})),
                directory,
                gpu=gpu,
                inspect_job=_get_node_report_fields,
                is_job_present=self._launcher.is_job_present,
                sleep_or_cancel=sleep_or_cancel,
            )

    def _check_node(self, job: SupervisedJob, spec: StageSpec) -> None:
        """Raise PlatformError if the node lacks a limit. The probe may have run on another node."""
        assert job.node_report
        for check in check_memory_limits(
            job.node_report, spec.limits.memory_mb, hint=self._launcher.memory_limit_hint
        ):
            if check.is_blocking(self._settings.accepted_gaps):
                raise PlatformError(f"Check failed: {check.description} ({check.detail}).")


class ApptainerRunner(RootfsRunner):
    """A Runner that starts containers on the worker's own host."""

    def __init__(
        self,
        settings: SiteSettings,
        *,
        layer_cache_directory: Path,
        marker_directory: Path = NODE_MARKER_DIRECTORY,
    ) -> None:
        if not shutil.which("apptainer"):
            raise InputError("The apptainer runner needs the `apptainer` command on PATH.")
        host = HostInfo(
            id=f"apptainer:{socket.gethostname()}",
            platform=get_host_platform(),
            cpu_count=os.process_cpu_count() or 1,
            is_sandboxed=True,
        )
        super().__init__(
            settings,
            LocalLauncher(),
            host,
            layer_cache_directory=layer_cache_directory,
            marker_path=get_marker_path(marker_directory),
            node_marker_directory=marker_directory,
        )
        gpus = [Gpu(uuid, uses_cdi=False) for uuid in select_gpu_uuids(settings.gpus)]
        self.gpu_pool = LocalGpuPool(gpus, SocketGpuLeases(), self.run_probe)


def get_host_platform() -> str:
    machine = platform.machine()
    return f"linux/{_ARCHITECTURES_BY_MACHINE.get(machine, machine)}"


def _get_node_report_fields(job: Job) -> dict[str, Any]:
    assert isinstance(job, SupervisedJob) and job.node_report
    return asdict(job.node_report)
