"""Runs a probe in the sandbox, exactly as a submission is run, and collects its output.

The probe is the script `probe.sh`, which prints what is visible from inside a container.
"""

import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from housecall_core import contract
from housecall_core.contract import Contract, ResourceLimits, Stage
from housecall_core.errors import InputError
from housecall_worker.errors import PlatformError, SubmissionError
from housecall_worker.filesystem import remove_tree
from housecall_worker.runners.base import Gpu, Job, PreparedModel, StageSpec

PROBE_LIMITS = ResourceLimits(memory_mb=64, cpus=1, processes=32, disk_mb=8, seconds=60)
PROBE_MOUNTS = contract.list_stage_mounts(Contract.COVID, Stage.INFER)
# The ways in which a probe can fail to run. An unreachable engine raises OSError.
PROBE_ERRORS = (OSError, PlatformError, SubmissionError, InputError)

# The CUDA driver needs more memory and threads than the rest of the probe.
_GPU_PROBE_LIMITS = PROBE_LIMITS.model_copy(update={"memory_mb": 1024, "processes": 256})
_END_MARKER = b"\nend\t\n"


@dataclass
class ProbeResult:
    marker: str  # The worker writes this to /data, and the probe copies it to /output.
    returned_marker: str = ""
    output_by_topic: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    container_info: Mapping[str, Any] = field(default_factory=dict)  # As the runner reports it.
    is_container_leaked: bool = False


class _ProbeFinishedError(Exception):
    """Raised to leave `start_stage`'s block while the container still runs, as a timeout would."""


# Runs the probe. The arguments are the parent directory for its temporary files, and a GPU or None.
type ProbeRunner = Callable[[Path, Gpu | None], ProbeResult]


def run_probe(
    probe_model: PreparedModel,
    parent_directory: Path,
    *,
    gpu: Gpu | None,
    inspect_job: Callable[[Job], Mapping[str, Any]],
    is_job_present: Callable[[Job], bool],
    sleep_or_cancel: Callable[[float], None] = time.sleep,
) -> ProbeResult:
    """Run `probe_model` with its mounts in a temporary directory under `parent_directory`.

    `inspect_job` is called while the probe runs, and `is_job_present` after its removal.
    """
    result, output = ProbeResult(marker=secrets.token_hex(16)), bytearray()
    work_directory = parent_directory / f"probe-{secrets.token_hex(6)}"
    work_directory.mkdir(mode=0o700, parents=True)
    try:
        paths = {mount: work_directory / mount.directory_name for mount in PROBE_MOUNTS}
        for path in paths.values():
            path.mkdir()
            # With these permissions, only a read-only mount can prevent a write.
            path.chmod(0o777)
        paths_by_target = {mount.target: path for mount, path in paths.items()}
        (paths_by_target["/data"] / "marker").write_text(f"{result.marker}\n")
        (paths_by_target["/data"] / "marker").chmod(0o644)
        spec = StageSpec(
            stage=Stage.INFER,
            kind=None,
            work_directory=work_directory,
            mounts=paths,
            limits=_GPU_PROBE_LIMITS if gpu else PROBE_LIMITS,
            write_output=output.extend,
            sleep_or_cancel=sleep_or_cancel,
            before_start=lambda: None,
            gpu=gpu,
        )
        with suppress(_ProbeFinishedError), probe_model.start_stage(spec) as job:
            deadline = time.monotonic() + PROBE_LIMITS.seconds
            while not output.endswith(_END_MARKER):
                if job.wait(0.02) or time.monotonic() > deadline:
                    raise PlatformError(f"The probe did not finish: {bytes(output[-300:])!r}")
            result.container_info = inspect_job(job)
            raise _ProbeFinishedError
        result.is_container_leaked = is_job_present(job)
        with suppress(OSError):
            result.returned_marker = (paths_by_target["/output"] / "marker").read_text().strip()
    finally:
        remove_tree(work_directory)
    for line in output.decode(errors="replace").splitlines():
        topic, _, text = line.partition("\t")
        result.output_by_topic[topic].append(text)
    return result
