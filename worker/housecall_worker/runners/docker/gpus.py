"""Finds the GPUs of a Docker engine."""

from collections.abc import Mapping
from typing import Any

from housecall_worker.runners.base import Gpu
from housecall_worker.runners.docker.sandbox import CDI_PREFIX
from housecall_worker.runners.gpu_pool import GPU_UUID_PATTERN, select_gpu_uuids


def find_gpus(engine_info: Mapping[str, Any], *, gpu_selection: str, driver: str) -> list[Gpu]:
    """Return the GPUs to use.

    `gpu_selection` is the value of the setting `gpus`, and `driver` is the value of `gpu_driver`.
    """
    device_ids = (device["ID"] for device in engine_info.get("DiscoveredDevices") or [])
    names = (name.removeprefix(CDI_PREFIX) for name in device_ids if name.startswith(CDI_PREFIX))
    # The Container Device Interface (CDI) lists each GPU twice: by UUID and by index.
    cdi_uuids = [name for name in names if GPU_UUID_PATTERN.fullmatch(name)]
    return [
        Gpu(uuid, uses_cdi=driver == "cdi" or (driver == "auto" and uuid in cdi_uuids))
        for uuid in select_gpu_uuids(gpu_selection, discovered_uuids=cdi_uuids)
    ]
