"""The parts of the sandbox that are the same on every runner."""

import os
from pathlib import Path

from housecall_core.contract import get_script_name
from housecall_worker.runners import masked_paths
from housecall_worker.runners.base import StageSpec, build_thread_environment

SHARED_MEMORY_MB = 2048
HOSTNAME = "sandbox"
# The variables of a container that runs as `get_sandbox_user`.
SANDBOX_USER_ENVIRONMENT = {"HOME": "/tmp", "USER": "sandbox"}

_NOBODY_ID = 65534
_HOSTS_FILE_CONTENT = f"127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n"


def get_sandbox_user() -> tuple[int, int]:
    """Return the UID and GID that containers run as. Both are always nonzero (not root).

    The IDs are the worker's own where possible, so that the worker can read and remove what
    containers write.
    """
    return (os.getuid(), os.getgid() or _NOBODY_ID) if os.getuid() else (_NOBODY_ID, _NOBODY_ID)


def build_stage_command(spec: StageSpec) -> list[str]:
    return ["bash", f"/app/{get_script_name(spec.stage)}"]


def build_stage_environment(spec: StageSpec) -> dict[str, str]:
    """Return the variables that override those of the image."""
    return {
        **build_thread_environment(spec.limits),
        **{mount.environment_variable: mount.target for mount in spec.mounts},
        # CUDA base images set this variable to request every GPU, and NVIDIA's runtime grants that
        # request if it is the engine's default runtime. The variable is therefore always
        # overridden.
        "NVIDIA_VISIBLE_DEVICES": spec.gpu.uuid if spec.gpu and not spec.gpu.uses_cdi else "void",
        "NVIDIA_DRIVER_CAPABILITIES": "compute,utility",
    }


def write_file_overrides(spec: StageSpec, directory: Path) -> dict[str, Path]:
    """Write the files that replace /etc/hosts and parts of /proc, and return them by target."""
    # Without a network, an engine leaves /etc/hosts empty or copies the host's file.
    contents = {
        "/etc/hosts": _HOSTS_FILE_CONTENT,
        **masked_paths.build_proc_file_overrides(spec.limits),
    }
    files = {target: directory / target.rpartition("/")[2] for target in contents}
    for target, file in files.items():
        file.write_text(contents[target])
        file.chmod(0o644)
    return files
