"""The sandbox: the command line of `apptainer exec` for a container."""

import csv
import io
import os
import shutil
from pathlib import Path

from housecall_core.files import is_directory
from housecall_worker.errors import PlatformError
from housecall_worker.runners import masked_paths
from housecall_worker.runners.apptainer.node.gpu_devices import GpuDevices
from housecall_worker.runners.apptainer.node.protocol import BindMount, ContainerRequest

# The entries of `ContainerRequest.sandbox_directory`.
OVERLAY_DIRECTORY = "overlay"
SECCOMP_FILE = "seccomp.json"
EMPTY_DIRECTORY = "empty-directory"
EMPTY_FILE = "empty-file"
UNREADABLE_FILE = "unreadable-file"

# Docker mounts a new /sys, but Apptainer shows the host's, with the file systems mounted under it.
_HOST_SYSFS_PATHS = ("/sys/fs", "/sys/kernel", "/sys/class/infiniband")


def build_apptainer_command(request: ContainerRequest, gpu: GpuDevices | None) -> list[str]:
    if not (executable := shutil.which("apptainer")):
        raise PlatformError("The `apptainer` command is not on the worker's PATH.")
    sandbox_directory = Path(request.sandbox_directory)
    mounts = [*request.mounts, *_build_masks(sandbox_directory, gpu)]
    if gpu and gpu.assigned.parent != Path("/dev"):
        # --nv adds only NVIDIA's own devices, and Apptainer creates no other entry in /dev.
        target = f"/gpu/{gpu.assigned.name}"
        mounts.append(BindMount(source=str(gpu.assigned), target=target, read_only=False))
    return [
        executable,
        "--silent",
        "exec",
        "--userns",
        "--containall",
        "--no-eval",
        "--no-home",
        "--no-mount=bind-paths,cwd,home,hostfs,tmp",
        "--no-privs",
        "--no-rocm",
        "--nv" if gpu else "--no-nv",
        "--net",
        "--network=none",
        f"--hostname={request.hostname}",
        "--pwd=/",
        f"--security=seccomp:{sandbox_directory / SECCOMP_FILE}",
        f"--overlay={sandbox_directory / OVERLAY_DIRECTORY}",
        *map(_format_mount_option, mounts),
        request.root_directory,
        *request.command,
    ]


def _build_masks(sandbox_directory: Path, gpu: GpuDevices | None) -> list[BindMount]:
    """Return the mounts that hide the host's counters, and the GPUs of other runs."""
    # The host's network devices have traffic counters.
    network_devices = (str(link.resolve()) for link in Path("/sys/class/net").glob("*"))
    paths = {
        *masked_paths.list_masked_paths(with_gpu=gpu is not None),
        *_HOST_SYSFS_PATHS,
        *network_devices,
    }
    masks = [
        BindMount(
            source=str(sandbox_directory / (EMPTY_DIRECTORY if is_directory(path) else EMPTY_FILE)),
            target=str(path),
        )
        for path in sorted(map(Path, paths))
        if os.access(path, os.F_OK) and paths.isdisjoint(map(str, path.parents))
    ]
    unreadable_file = str(sandbox_directory / UNREADABLE_FILE)
    other_devices = gpu.others if gpu else []
    return masks + [BindMount(source=unreadable_file, target=str(path)) for path in other_devices]


def _format_mount_option(mount: BindMount) -> str:
    """Return a --mount option. Unlike --bind, it allows the colons that paths in /sys have."""
    fields = ["type=bind", f"source={mount.source}", f"destination={mount.target}"]
    row = io.StringIO()
    csv.writer(row, lineterminator="").writerow([*fields, "ro"] if mount.read_only else fields)
    return f"--mount={row.getvalue()}"
