"""Writes the shell script that runs an exported model with plain Docker.

The script's flags are translated from `sandbox.build_container_options`. The translation raises on
an option that it does not know, so a new restriction cannot be missing from the script unnoticed.
"""

import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

from docker import APIClient
from docker.constants import DEFAULT_DOCKER_API_VERSION

from housecall_core.contract import ResourceLimits, Stage, list_stage_mounts
from housecall_core.schemas.stored_models import RunSettings
from housecall_core.states import RunKind
from housecall_worker.runners.base import Gpu, StageSpec
from housecall_worker.runners.docker.sandbox import build_container_options

type _Translator = Callable[[Any], Iterable[str]]


def _translate_value(flag: str) -> _Translator:
    return lambda value: [] if value is None else [f"{flag}={shlex.quote(str(value))}"]


def _translate_list(flag: str) -> _Translator:
    return lambda values: [f"{flag}={shlex.quote(value)}" for value in values]


def _translate_mapping(flag: str) -> _Translator:
    return lambda values: _translate_list(flag)(f"{key}={value}" for key, value in values.items())


def _translate_mounts(mounts: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    """Bind each read-only mount from the script's temporary directory, `$work`.

    A writable mount is an anonymous volume, which Docker removes with the container.
    """
    for mount in mounts:
        target = mount["Target"]
        if mount["ReadOnly"]:
            source = f'"$work"/{Path(mount["Source"]).name}'
            yield f"--mount=type=bind,source={source},target={target},readonly"
        else:
            yield f"--mount=type=volume,target={target},volume-nocopy"


def _omit_option(_value: object) -> list[str]:
    return []


_TRANSLATORS: dict[str, _Translator] = {
    "user": _translate_value("--user"),
    "working_dir": _translate_value("--workdir"),
    "hostname": _translate_value("--hostname"),
    "environment": _translate_mapping("--env"),
    "labels": _translate_mapping("--label"),
    "healthcheck": lambda _: ["--no-healthcheck"],
    "Mounts": _translate_mounts,
    "NetworkMode": _translate_value("--network"),
    "IpcMode": _translate_value("--ipc"),
    "CapDrop": _translate_list("--cap-drop"),
    "SecurityOpt": _translate_list("--security-opt"),
    "Init": lambda is_enabled: ["--init"] if is_enabled else [],
    "Memory": _translate_value("--memory"),
    "MemorySwap": _translate_value("--memory-swap"),
    # Docker refuses more CPUs than its host has.
    "NanoCpus": lambda value: [f'--cpus="$(limit_cpus {value // 10**9})"'],
    "PidsLimit": _translate_value("--pids-limit"),
    "ShmSize": _translate_value("--shm-size"),
    "DeviceRequests": lambda requests: [
        f"--gpus=device={device_id}" for request in requests for device_id in request["DeviceIDs"]
    ],
    "Ulimits": lambda limits: [
        f"--ulimit={limit['Name']}={limit['Soft']}:{limit['Hard']}" for limit in limits
    ],
    "LogConfig": lambda config: [f"--log-driver={config['Type']}"],
    # The script loads the image, and learns its name from Docker.
    "image": _omit_option,
    # `--network=none` has the same effect.
    "network_disabled": _omit_option,
    # This option only stops the Python client from reading its own proxy settings.
    "use_config_proxy": _omit_option,
    # The Docker command has no flag for masks, so Docker's default masks apply. The sandbox's
    # additional masks only close covert channels from a hidden run to a dry run on the same host.
    "MaskedPaths": _omit_option,
}


def write_run_script(
    script_path: Path,
    sandbox_directory: Path,
    settings: RunSettings,
    limits: ResourceLimits,
    *,
    as_image_user: bool,
    working_directory: str | None,
) -> None:
    """Write the script, and put the files that it mounts into the new `sandbox_directory`.

    `working_directory`, if set, replaces the image's own.
    """
    sandbox_directory.mkdir()
    mounts = list_stage_mounts(settings.contract, Stage.INFER)
    spec = StageSpec(
        stage=Stage.INFER,
        kind=RunKind.HIDDEN,
        work_directory=sandbox_directory,
        mounts={mount: Path("/data") for mount in mounts},
        limits=limits,
        write_output=lambda _: None,
        sleep_or_cancel=lambda _: None,
        before_start=lambda: None,
        gpu=Gpu(uuid="0", uses_cdi=False) if settings.gpu else None,
    )
    # With a given version, the client does not connect to an engine.
    with APIClient(version=DEFAULT_DOCKER_API_VERSION) as api:
        options = build_container_options(
            api, spec, image="", owner="exported-model", as_image_user=as_image_user
        )
    program, *arguments = options.pop("entrypoint")
    options |= options.pop("host_config") | {"working_dir": working_directory}
    flags = [flag for name, value in options.items() for flag in _TRANSLATORS[name](value)]
    words = [*flags, f'--entrypoint={program} "$image" {shlex.join(arguments)}']
    template = files("housecall_worker.deployment").joinpath("templates/run.sh").read_text()
    script_path.write_text(template.replace("@CREATE_ARGUMENTS@", " \\\n    ".join(words)))
    script_path.chmod(0o755)
