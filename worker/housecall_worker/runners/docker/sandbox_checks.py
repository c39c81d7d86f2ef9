"""Evaluates the guarantees whose evidence is particular to Docker: its log driver and cgroups."""

from collections.abc import Iterator

from housecall_core.units import BYTES_PER_MB, KB_PER_MB
from housecall_worker.runners.base import CheckResult
from housecall_worker.runners.probe import PROBE_LIMITS, ProbeResult
from housecall_worker.runners.sandbox import SHARED_MEMORY_MB
from housecall_worker.runners.sandbox_checks import (
    build_gap_check,
    check_engine_log,
    check_shared_memory,
    compare_probe_value,
    evaluate_sandbox_probe,
    parse_mount_options,
)
from housecall_worker.settings import SandboxGap

BIND_MOUNT_HINT = (
    "A worker in a container needs its site store on a volume or a bind mount, and the engine "
    "must be on this host."
)

_ENGINE_MOUNTS = {"/sbin/docker-init", "/usr/sbin/docker-init"}


def evaluate_docker_probe(probe_result: ProbeResult, *, as_image_user: bool) -> list[CheckResult]:
    log_driver = probe_result.container_info["HostConfig"]["LogConfig"]["Type"]
    return [
        *evaluate_sandbox_probe(
            probe_result,
            as_image_user=as_image_user,
            engine_mounts=_ENGINE_MOUNTS,
            bind_mount_hint=BIND_MOUNT_HINT,
        ),
        check_engine_log(log_driver == "none", f"log driver: {log_driver}"),
        *_check_resource_limits(probe_result),
    ]


def _check_resource_limits(probe_result: ProbeResult) -> Iterator[CheckResult]:
    """Check the limits as the kernel reports them, under cgroup v1 or v2."""
    output = probe_result.output_by_topic
    memory_bytes = PROBE_LIMITS.memory_mb * BYTES_PER_MB
    yield build_gap_check(
        SandboxGap.MEMORY, *compare_probe_value(probe_result, "memory", memory_bytes, "bytes")
    )
    yield build_gap_check(
        SandboxGap.SWAP,
        *compare_probe_value(probe_result, "swap", 0, "bytes")
        if output["swap"]
        else compare_probe_value(
            probe_result, "memory_and_swap", memory_bytes, "bytes with memory"
        ),
    )

    quota, period, *_ = *" ".join(output["cpu"]).split(), "unknown", "unknown"
    is_one_cpu = quota == period != "unknown"
    yield build_gap_check(SandboxGap.CPUS, is_one_cpu, f"{quota} of every {period} microseconds")

    yield build_gap_check(
        SandboxGap.PROCESSES,
        *compare_probe_value(probe_result, "pids", PROBE_LIMITS.processes, "processes"),
    )

    options = parse_mount_options(probe_result).get("/dev/shm", "").split(",")
    size = next((option for option in options if option.startswith("size=")), "no size")
    yield check_shared_memory(size == f"size={SHARED_MEMORY_MB * KB_PER_MB}k", size)
