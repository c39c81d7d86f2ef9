"""Evaluates the guarantees whose evidence is particular to Apptainer."""

from collections.abc import Iterator

from housecall_core.units import BYTES_PER_MB
from housecall_worker.runners.apptainer.node.protocol import (
    MEMORY_OVERHEAD_MB,
    PROCESS_OVERHEAD_COUNT,
    NodeReport,
)
from housecall_worker.runners.apptainer.sandbox_files import STARTUP_SCRIPT_TARGET
from housecall_worker.runners.base import CheckResult
from housecall_worker.runners.probe import PROBE_LIMITS, ProbeResult
from housecall_worker.runners.sandbox import SHARED_MEMORY_MB
from housecall_worker.runners.sandbox_checks import (
    build_gap_check,
    check_engine_log,
    check_shared_memory,
    compare_probe_value,
    evaluate_sandbox_probe,
    parse_process_status,
)
from housecall_worker.settings import SandboxGap

_ENGINE_MOUNTS = {"/etc/group", "/etc/passwd", STARTUP_SCRIPT_TARGET}
_BIND_MOUNT_HINT = "The site store must have the same path on every node that runs containers."
_SECCOMP_FILTER_COUNT = 2  # See `node.seccomp`.


def evaluate_apptainer_probe(
    probe_result: ProbeResult, *, memory_limit_hint: str
) -> list[CheckResult]:
    report = NodeReport(**probe_result.container_info)
    is_pipe = probe_result.output_by_topic["output"] == ["pipe"]
    shared_memory_mb = report.shared_memory_bytes // BYTES_PER_MB
    return [
        *evaluate_sandbox_probe(
            probe_result,
            as_image_user=False,
            engine_mounts=_ENGINE_MOUNTS,
            bind_mount_hint=_BIND_MOUNT_HINT,
        ),
        check_engine_log(is_pipe, f"the output goes to {'a pipe' if is_pipe else 'a file'}"),
        *check_memory_limits(report, PROBE_LIMITS.memory_mb, hint=memory_limit_hint),
        *_check_process_limits(probe_result),
        _check_engine_files(report),
        check_shared_memory(
            shared_memory_mb >= SHARED_MEMORY_MB,
            f"up to {shared_memory_mb:,} MB, within the memory limit",
        ),
    ]


def check_memory_limits(report: NodeReport, memory_mb: int, *, hint: str) -> list[CheckResult]:
    """Check that the kernel of the node in `report` limits a container to about `memory_mb`."""
    max_limit_mb = memory_mb + MEMORY_OVERHEAD_MB
    limit_mb = report.memory_limit_bytes and report.memory_limit_bytes // BYTES_PER_MB
    is_limited = limit_mb is not None and limit_mb <= max_limit_mb
    detail = (
        f"{limit_mb} MB on {report.node_name}, of which {MEMORY_OVERHEAD_MB} MB are the runner's"
    )
    if not is_limited:
        detail = (
            f"the kernel of {report.node_name} sets no limit of {max_limit_mb:,} MB, so the limit "
            f"is enforced only by sampling; {hint}"
        )
    swap_detail = f"{report.node_name} {'lets' if report.can_swap else 'does not let'} a job swap"
    return [
        build_gap_check(SandboxGap.MEMORY, is_limited, detail),
        build_gap_check(SandboxGap.SWAP, not report.can_swap, swap_detail),
    ]


def _check_engine_files(report: NodeReport) -> CheckResult:
    is_writable = report.can_modify_engine
    detail = f"Apptainer's files belong to {'the worker' if is_writable else 'another user'}"
    return build_gap_check(SandboxGap.ENGINE_FILES, not is_writable, detail)


def _check_process_limits(probe_result: ProbeResult) -> Iterator[CheckResult]:
    status = parse_process_status(probe_result)
    filter_count = int(status.get("Seccomp_filters", 0))
    is_filtered = filter_count >= _SECCOMP_FILTER_COUNT
    detail = f"seccomp filters: {filter_count}, expected {_SECCOMP_FILTER_COUNT}"
    yield build_gap_check(SandboxGap.SYSTEM_CALLS, is_filtered, detail)

    cpus = status.get("Cpus_allowed_list", "unknown")
    yield build_gap_check(SandboxGap.CPUS, cpus.isdigit(), f"allowed CPUs: {cpus}")

    max_count = PROBE_LIMITS.processes + PROCESS_OVERHEAD_COUNT
    passed, detail = compare_probe_value(probe_result, "user_processes", max_count, "processes")
    detail += " with the runner's threads" if passed else "; the limit needs Linux 5.14 or later"
    yield build_gap_check(SandboxGap.PROCESSES, passed, detail)
