"""Compares a stage on the Slurm runner with a bare `srun apptainer exec` of the same image.

    eval "$(.ci/cluster start)"
    python -m tests.benchmarks.slurm_overhead [REPEAT_COUNT]

The image is already unpacked. The runner's time includes finding the image, writing the sandbox's
files, the job from its submission to its removal, and deleting those files.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from housecall_core import contract
from housecall_core.contract import Contract, ResourceLimits, Stage
from housecall_worker.pipeline import watchdog
from housecall_worker.runners.base import StageSpec
from housecall_worker.runners.slurm.runner import SlurmRunner
from housecall_worker.settings import SiteSettings
from tests.support.tool_images import build_tool_image

LIMITS = ResourceLimits(cpus=1, memory_mb=256)


def run_stage(runner, image, work_directory):
    mounts = {
        mount: work_directory / mount.directory_name
        for mount in contract.list_stage_mounts(Contract.COVID, Stage.INFER)
    }
    for path in mounts.values():
        path.mkdir(parents=True, exist_ok=True)
    spec = StageSpec(
        stage=Stage.INFER,
        kind=None,
        work_directory=work_directory,
        mounts=mounts,
        limits=LIMITS,
        write_output=sys.stderr.buffer.write,
        sleep_or_cancel=time.sleep,
        before_start=lambda: None,
    )
    with runner.prepare_model(image.source, log_sink=str).start_stage(spec) as job:
        watchdog.supervise_job(job, spec, deadline=time.monotonic() + LIMITS.seconds)


def run_bare_command(root_directory):
    srun_command = [
        "srun",
        "--quiet",
        f"--cpus-per-task={LIMITS.cpus}",
        f"--mem={LIMITS.memory_mb}",
    ]
    apptainer_command = [
        "apptainer",
        "--silent",
        "exec",
        "--no-privs",
        root_directory,
        "/bin/bash",
        "/app/infer.sh",
    ]
    subprocess.run([*srun_command, *apptainer_command], check=True)


def get_machine_processor_seconds():
    """Return the busy time of all CPUs, since a job's processes are not children of this one."""
    user, nice, system = map(int, Path("/proc/stat").read_text().split()[1:4])
    return (user + nice + system) / os.sysconf("SC_CLK_TCK")


def main(repeat_count=15):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as temporary_path:
        directory, image = Path(temporary_path), build_tool_image("true")
        runner = SlurmRunner(
            SiteSettings(runner="slurm"),
            owner_id="benchmark",
            layer_cache_directory=directory / "layers",
        )
        root_directory = runner.prepare_model(image.source, log_sink=str).image.root_directory
        functions = {
            "srun apptainer exec": lambda: run_bare_command(root_directory),
            "the Slurm runner": lambda: run_stage(runner, image, directory / "run"),
        }
        samples = {name: [] for name in functions}
        for _ in range(repeat_count):
            for name, function in functions.items():
                started_at, processor_seconds = time.monotonic(), get_machine_processor_seconds()
                function()
                samples[name].append(
                    (
                        time.monotonic() - started_at,
                        get_machine_processor_seconds() - processor_seconds,
                    )
                )
    medians = {
        name: list(map(statistics.median, zip(*rows, strict=True)))
        for name, rows in samples.items()
    }
    for name, (wall_seconds, processor_seconds) in medians.items():
        print(f"{name}: {wall_seconds:.2f} s, and {processor_seconds:.2f} s of processor time")
    (bare_seconds, _), (runner_seconds, _) = medians.values()
    print(f"The runner adds {runner_seconds - bare_seconds:.2f} s (medians of {repeat_count}).")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
