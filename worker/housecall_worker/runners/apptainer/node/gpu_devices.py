"""Finds the device file of a stage's GPU."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from housecall_core.files import path_exists
from housecall_worker.errors import PlatformError

_DRIVER_DIRECTORY = Path("/proc/driver/nvidia/gpus")
_DRIVER_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class GpuDevices:
    assigned: Path
    others: list[Path]  # `apptainer --nv` shows every NVIDIA device, so these must be masked.


def find_gpu_devices(uuid: str | None) -> GpuDevices:
    """Return the device of the GPU with `uuid`, or of the GPU that Slurm allocated if None."""
    nvidia_devices = set(Path("/dev").glob("nvidia[0-9]*"))
    assigned = _find_device_by_uuid(uuid) if uuid else _find_allocated_device(nvidia_devices)
    if assigned in nvidia_devices:
        _check_driver()
    return GpuDevices(assigned, sorted(nvidia_devices - {assigned}))


def _find_device_by_uuid(uuid: str) -> Path:
    for path in _DRIVER_DIRECTORY.glob("*/information"):
        text = path.read_text()
        if uuid in text and (match := re.search(r"Device Minor:\s*(\d+)", text)):
            return Path(f"/dev/nvidia{match[1]}")
    raise PlatformError(
        f"{_DRIVER_DIRECTORY} lists no GPU with the UUID {uuid}. A MIG device needs the Slurm or "
        "the Docker runner."
    )


def _find_allocated_device(nvidia_devices: set[Path]) -> Path:
    """Return the one GPU device that the job's cgroup lets this process open."""
    devices = nvidia_devices | _list_configured_devices()
    allowed_devices = [device for device in devices if os.access(device, os.R_OK | os.W_OK)]
    if len(allowed_devices) != 1:
        raise PlatformError(
            f"Expected the job to have access to 1 GPU, but it has access to "
            f"{len(allowed_devices)}. Slurm needs ConstrainDevices=yes in cgroup.conf."
        )
    return allowed_devices[0]


def _list_configured_devices() -> set[Path]:
    """Return the GPU devices in Slurm's gres.conf. A device's name can have a range, as [0-3]."""
    path = Path(os.environ.get("SLURM_CONF", "/etc/slurm/slurm.conf")).with_name("gres.conf")
    text = path.read_text() if path_exists(path) else ""
    patterns = re.findall(r"^[^#\n]*\bName=gpu\b[^#\n]*\bFile=/(\S+)", text, re.M | re.I)
    return {device for pattern in patterns for device in Path("/").glob(pattern)}


def _check_driver() -> None:
    """Raise PlatformError if the driver fails, which would otherwise look like a model's crash."""
    if not shutil.which("nvidia-smi"):
        return
    result = subprocess.run(
        ["nvidia-smi", "--list-gpus"],
        capture_output=True,
        text=True,
        timeout=_DRIVER_TIMEOUT_SECONDS,
        check=False,
    )
    if result.returncode:
        raise PlatformError(f"nvidia-smi failed: {(result.stdout + result.stderr).strip()}")
