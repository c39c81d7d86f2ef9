"""Runs images in the Docker sandbox."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

import docker
from docker import APIClient
from docker.errors import APIError, DockerException

from housecall_core.errors import InputError
from housecall_core.states import FailureReason, RetrainReason
from housecall_worker.errors import PlatformError, SubmissionError
from housecall_worker.run_log import LogSink
from housecall_worker.runners.base import (
    HostInfo,
    Job,
    LocalImage,
    ModelSource,
    PushedImage,
    StageSpec,
    resolve_image_runtime,
)
from housecall_worker.runners.docker import container, engine_storage, image_loading, probe, sandbox
from housecall_worker.runners.docker.gpu_leases import GpuLeaseManager
from housecall_worker.runners.docker.gpus import find_gpus
from housecall_worker.runners.docker.host_inspector import DockerHostInspector
from housecall_worker.runners.docker.host_paths import HostPathMapper
from housecall_worker.runners.docker.image_inspection import ImageInspection, inspect_image
from housecall_worker.runners.docker.image_store import DockerImageStore
from housecall_worker.runners.docker.resource_cleaner import DockerResourceCleaner
from housecall_worker.runners.gpu_pool import LocalGpuPool
from housecall_worker.runners.image_cache import ImageCache
from housecall_worker.runners.line_endings import log_crlf_warning
from housecall_worker.runtimes import ImageRuntime, Runtime

# Loading or removing a large image can take minutes.
_ENGINE_TIMEOUT_SECONDS = 600
_MAX_PREPARED_IMAGE_COUNT = 16


def connect_to_docker() -> APIClient:
    try:
        api = docker.from_env(timeout=_ENGINE_TIMEOUT_SECONDS, max_pool_size=64).api
    except DockerException as error:
        raise InputError(f"No Docker engine answers. Is it running? ({error})") from None
    # A run's output must not pass through a proxy. Looking up the proxy settings would also double
    # the time of each call.
    api.trust_env = False
    return api


@dataclass(frozen=True, kw_only=True)
class _PreparedImage:
    api: APIClient
    owner_id: str
    image_id: str
    labels: Mapping[str, str]
    inspection: ImageInspection
    as_image_user: bool
    containers_pending_removal: set[str]
    host_paths: HostPathMapper

    @property
    def has_train_script(self) -> bool:
        return self.inspection.has_train_script

    def start_stage(self, spec: StageSpec) -> AbstractContextManager[Job]:
        options = sandbox.build_container_options(
            self.api,
            spec,
            image=self.image_id,
            owner=self.owner_id,
            as_image_user=self.as_image_user,
            host_paths=self.host_paths,
        )
        if not self.as_image_user:
            options["working_dir"] = self.inspection.working_directory
        return container.run_container(
            self.api,
            spec,
            options,
            ownership_archive=None if self.as_image_user else self.inspection.ownership_archive,
            containers_pending_removal=self.containers_pending_removal,
        )


class DockerRunner:
    """A Runner with every optional capability."""

    def __init__(
        self,
        api: APIClient,
        *,
        owner_id: str,
        layer_cache_directory: Path,
        max_image_bytes: int,
        allow_image_user: bool = False,
        gpu_selection: str = "none",
        gpu_driver: str = "auto",
    ) -> None:
        if allow_image_user and os.getuid():
            raise InputError(
                "allow_image_user needs a worker that runs as root: no other user could remove "
                "the patient files that such a container writes."
            )
        self._api = api
        self._owner_id = owner_id
        self._layer_cache_directory = layer_cache_directory
        self._max_image_bytes = max_image_bytes
        self._allow_image_user = allow_image_user
        self._host_paths = HostPathMapper.from_current_process(api)
        self._get_prepared_image = lru_cache(_MAX_PREPARED_IMAGE_COUNT)(self._prepare_image)

        engine_info = api.info()
        # If the worker is in a container, that container's root directory is on the engine's disk.
        disk_path = (
            Path("/")
            if self._host_paths.mounts
            else engine_storage.find_storage_directory(engine_info)
        )
        self._layer_copy_count = engine_storage.get_layer_copy_count(engine_info)
        self.host = HostInfo(
            id=engine_info["ID"],
            platform=f"linux/{api.version()['Arch']}",
            cpu_count=engine_info["NCPU"],
            is_sandboxed=True,
            engine_disk_path=disk_path if os.access(disk_path, os.F_OK) else None,
        )
        run_probe = partial(probe.run_docker_probe, api, self._get_prepared_image)
        gpus = find_gpus(engine_info, gpu_selection=gpu_selection, driver=gpu_driver)
        gpu_leases = GpuLeaseManager(api, owner_id)
        self.gpu_pool = LocalGpuPool(gpus, gpu_leases, run_probe)
        self.host_inspector = DockerHostInspector(api, run_probe, as_image_user=allow_image_user)
        self.image_store = DockerImageStore(api)
        self.resource_cleaner = DockerResourceCleaner(api, gpu_leases)

    def prepare_model(self, source: ModelSource, *, log_sink: LogSink) -> _PreparedImage:
        self.resource_cleaner.remove_pending_resources()
        try:
            if isinstance(source, LocalImage):
                image = self._get_prepared_image(source.id)
            elif isinstance(source, PushedImage):
                image = self._get_prepared_image(self._load_image(source, log_sink))
            else:
                raise PlatformError("The Docker runner needs an image, not a directory.")
        except InputError as error:
            raise SubmissionError(FailureReason.BAD_IMAGE, str(error)) from None
        log_crlf_warning(image.inspection.crlf_scripts, log_sink)
        return image

    def retain_runtime(self, source: ModelSource, *, version_digest: str) -> Runtime:
        if not isinstance(source, LocalImage):
            raise PlatformError(f"Expected a LocalImage as source, got {type(source).__name__}.")
        self.image_store.retain_image(source.id, version_digest=version_digest)
        return ImageRuntime(image_id=source.id)

    def resolve_runtime(
        self, runtime: Runtime, code_directory: Path
    ) -> ModelSource | RetrainReason:
        return resolve_image_runtime(runtime, has_image=self.image_store.has_image)

    def _load_image(self, image: PushedImage, log_sink: LogSink) -> str:
        return image_loading.load_image(
            self._api,
            image,
            platform=self.host.platform,
            cache=ImageCache(self._layer_cache_directory),
            max_bytes=self._max_image_bytes,
            log_sink=log_sink,
            layer_copy_count=self._layer_copy_count,
        )

    def _prepare_image(self, image_id: str) -> _PreparedImage:
        image_info = self._api.inspect_image(image_id)
        config, diff_ids = image_info["Config"], image_info["RootFS"].get("Layers") or []
        cache = ImageCache(self._layer_cache_directory)
        if config.get("Volumes"):
            raise PlatformError("An image that declares volumes must be loaded without them.")
        try:
            with cache.pin_layers():
                inspection = inspect_image(
                    self._api,
                    image_id,
                    working_directory=config.get("WorkingDir", ""),
                    owner=self._owner_id,
                    temporary_directory=self._layer_cache_directory.parent,
                    layer_paths=image_loading.find_cached_layers(cache, diff_ids),
                )
        except APIError as error:
            raise InputError(f"Docker cannot use the image: {error.explanation}") from None
        return _PreparedImage(
            api=self._api,
            owner_id=self._owner_id,
            image_id=image_id,
            labels=config.get("Labels") or {},
            inspection=inspection,
            as_image_user=self._allow_image_user,
            containers_pending_removal=self.resource_cleaner.containers_pending_removal,
            host_paths=self._host_paths,
        )
