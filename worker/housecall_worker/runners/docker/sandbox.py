"""The sandbox: the options of a model's container, and a check that the engine applied them."""

from collections.abc import Mapping
from typing import Any

from docker import APIClient
from docker.types import DeviceRequest, LogConfig, Mount, Ulimit

from housecall_core.units import BYTES_PER_MB
from housecall_worker.errors import PlatformError
from housecall_worker.runners import masked_paths
from housecall_worker.runners.base import Gpu, StageSpec
from housecall_worker.runners.docker.host_paths import HostPathMapper
from housecall_worker.runners.sandbox import (
    HOSTNAME,
    SANDBOX_USER_ENVIRONMENT,
    SHARED_MEMORY_MB,
    build_stage_command,
    build_stage_environment,
    get_sandbox_user,
    write_file_overrides,
)

OWNER_LABEL = "housecall.owner"
KIND_LABEL = "housecall.kind"
CDI_PREFIX = "nvidia.com/gpu="

_LIMIT_KEYS = ("Memory", "MemorySwap", "NanoCpus", "PidsLimit")
_IDENTITY_PATH_MAPPER = HostPathMapper()


def build_container_options(
    api: APIClient,
    spec: StageSpec,
    *,
    image: str,
    owner: str,
    as_image_user: bool,
    host_paths: HostPathMapper = _IDENTITY_PATH_MAPPER,
) -> dict[str, Any]:
    """Return the arguments of `api.create_container` for a stage.

    The files that replace /etc/hosts and parts of /proc are written to `spec.work_directory`.
    """
    limits = spec.limits
    mounts = [
        Mount(mount.target, host_paths.to_host_path(path), type="bind", read_only=mount.read_only)
        for mount, path in spec.mounts.items()
    ]
    for target, file in write_file_overrides(spec, spec.work_directory).items():
        mounts.append(Mount(target, host_paths.to_host_path(file), type="bind", read_only=True))
    host_config = api.create_host_config(
        mounts=mounts,
        network_mode="none",
        ipc_mode="private",
        cap_drop=["ALL"],
        security_opt=["no-new-privileges"],
        init=True,
        mem_limit=limits.memory_mb * BYTES_PER_MB,
        memswap_limit=limits.memory_mb * BYTES_PER_MB,
        nano_cpus=limits.cpus * 10**9,
        pids_limit=limits.processes,
        shm_size=SHARED_MEMORY_MB * BYTES_PER_MB,
        device_requests=[_build_device_request(spec.gpu)] if spec.gpu else None,
        ulimits=[
            Ulimit(name="core", soft=0, hard=0),
            Ulimit(
                name="fsize",
                soft=limits.disk_mb * BYTES_PER_MB,
                hard=limits.disk_mb * BYTES_PER_MB,
            ),
        ],
        # The worker reads the output itself, so none reaches the engine's files or a log shipper.
        log_config=LogConfig(type="none"),
    )
    host_config["MaskedPaths"] = masked_paths.list_masked_paths(with_gpu=spec.gpu is not None)
    environment = build_stage_environment(spec)
    if not as_image_user:
        environment |= SANDBOX_USER_ENVIRONMENT
    return {
        "image": image,
        "entrypoint": build_stage_command(spec),
        "user": None if as_image_user else "{}:{}".format(*get_sandbox_user()),
        "hostname": HOSTNAME,
        "environment": environment,
        # Both labels are always set. Otherwise the container would inherit a label's value from its
        # image, which the submission controls.
        "labels": {OWNER_LABEL: owner, KIND_LABEL: spec.kind or "test"},
        "healthcheck": {"test": ["NONE"]},
        "network_disabled": True,
        "use_config_proxy": False,
        "host_config": host_config,
    }


def _build_device_request(gpu: Gpu) -> DeviceRequest:
    if gpu.uses_cdi:
        return DeviceRequest(driver="cdi", device_ids=[CDI_PREFIX + gpu.uuid])
    return DeviceRequest(driver="nvidia", device_ids=[gpu.uuid], capabilities=[["gpu"]])


def check_limits_applied(options: Mapping[str, Any], container: Mapping[str, Any]) -> None:
    """Raise PlatformError if `container` lacks a resource limit that `options` requested.

    If the kernel lacks a cgroup controller, the engine drops that limit with only a warning.
    """
    requested, applied = options["host_config"], container["HostConfig"]
    if dropped_keys := [key for key in _LIMIT_KEYS if applied.get(key) != requested[key]]:
        raise PlatformError(
            f"The Docker engine dropped these limits: {', '.join(dropped_keys)}. "
            "`docker info` shows which cgroup controllers are missing."
        )
