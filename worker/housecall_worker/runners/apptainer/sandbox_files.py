"""Writes the files that a container needs besides its image."""

import json
import os
import re
import shlex
from contextlib import suppress
from pathlib import Path, PurePosixPath

from housecall_core.errors import InputError
from housecall_worker.runners.apptainer.image_store import UnpackedImage
from housecall_worker.runners.apptainer.node import command, seccomp
from housecall_worker.runners.apptainer.node.container import READY_LINE
from housecall_worker.runners.apptainer.node.protocol import BindMount
from housecall_worker.runners.apptainer.unpacking import ensure_directory
from housecall_worker.runners.base import StageSpec
from housecall_worker.runners.sandbox import (
    HOSTNAME,
    SANDBOX_USER_ENVIRONMENT,
    build_stage_command,
    build_stage_environment,
    get_sandbox_user,
    write_file_overrides,
)

# Apptainer's interpreter runs each script in this directory, and adds its own variables afterwards.
STARTUP_SCRIPT_TARGET = "/.singularity.d/env/10-housecall.sh"

_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"  # As in Docker.
_DRIVER_LIBRARY_DIRECTORY = "/.singularity.d/libs"
# The interpreter cannot set a name that is not an identifier, or a variable that it reserves.
_SETTABLE_NAME_PATTERN = re.compile(
    r"(?!(E?UID|GID|IFS|OPTIND|PWD|__\w+__|APPTAINER_\w+)$)[A-Za-z_]\w*", re.A
)


def write_sandbox_files(directory: Path, spec: StageSpec, image: UnpackedImage) -> list[BindMount]:
    """Fill the new `directory`, and return the container's mounts."""
    overlay_directory = directory / command.OVERLAY_DIRECTORY
    for path in (
        directory,
        directory / command.EMPTY_DIRECTORY,
        *(overlay_directory / name for name in ("", "upper", "work")),
    ):
        path.mkdir()
        path.chmod(0o755)
        if not os.getuid():
            os.chown(path, *get_sandbox_user())
    startup_script_path = directory / "startup.sh"
    for path, content, mode in (
        (startup_script_path, _build_startup_script(spec, image), 0o644),
        (directory / command.SECCOMP_FILE, json.dumps(seccomp.PROFILE), 0o644),
        (directory / command.EMPTY_FILE, "", 0o644),
        (directory / command.UNREADABLE_FILE, "", 0),
    ):
        path.write_text(content, encoding="utf-8", errors="replace")
        path.chmod(mode)
    _create_working_directory(spec, image.working_directory)
    files = write_file_overrides(spec, directory) | {STARTUP_SCRIPT_TARGET: startup_script_path}
    return [
        *(
            BindMount(source=str(path.absolute()), target=mount.target, read_only=mount.read_only)
            for mount, path in spec.mounts.items()
        ),
        *(BindMount(source=str(path), target=target) for target, path in files.items()),
    ]


def build_container_command(spec: StageSpec, image: UnpackedImage) -> list[str]:
    """Return the stage's command, preceded by a change to the image's working directory.

    Training can remove that directory. With Apptainer's --pwd, that would be a platform fault.
    """
    script = 'cd -- "$0" || { echo "The container did not start."; exit 1; }; exec "$@"'
    return ["bash", "-c", script, image.working_directory, *build_stage_command(spec)]


def _create_working_directory(spec: StageSpec, working_directory: str) -> None:
    """Create `working_directory` if it is under a writable mount, as Docker does."""
    for mount, source in spec.mounts.items():
        if not mount.read_only and PurePosixPath(working_directory).is_relative_to(mount.target):
            # If the files that training left are in the way, the stage fails when it starts.
            with suppress(InputError, OSError):
                ensure_directory(source, working_directory.removeprefix(mount.target))


def _build_startup_script(spec: StageSpec, image: UnpackedImage) -> str:
    """Return the script that waits for the supervisor, and then sets the image's environment.

    The image's values never pass through the host's environment, where variables such as
    LD_PRELOAD and APPTAINER_BIND would act on Apptainer itself.
    """
    environment = {
        "PATH": _DEFAULT_PATH,
        "HOSTNAME": HOSTNAME,
        **image.environment,
        **build_stage_environment(spec),
        **SANDBOX_USER_ENVIRONMENT,
    }
    if spec.gpu:
        library_paths = (environment.get("LD_LIBRARY_PATH"), _DRIVER_LIBRARY_DIRECTORY)
        environment["LD_LIBRARY_PATH"] = ":".join(filter(None, library_paths))
    lines = [
        f"echo {shlex.quote(READY_LINE)}",
        "read -r __mig_device__ || exit 1",
        *(
            f"export {name}={_quote(value)}"
            for name, value in environment.items()
            if _SETTABLE_NAME_PATTERN.fullmatch(name)
        ),
        'if test -n "$__mig_device__"; then export CUDA_VISIBLE_DEVICES="$__mig_device__"; fi',
    ]
    return "\n".join(lines) + "\n"


def _quote(text: str) -> str:
    return shlex.quote(text.replace("\0", ""))
