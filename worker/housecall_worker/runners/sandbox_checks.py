"""Evaluates the guarantees of the sandbox from the output of the probe.

The evidence for the resource limits differs between engines, so each runner evaluates those.
"""

from collections.abc import Collection, Iterator
from pathlib import Path

from housecall_core.units import KB_PER_MB
from housecall_worker.runners import masked_paths
from housecall_worker.runners.base import BIND_MOUNT_CHECK_DESCRIPTION, CheckResult, Gpu
from housecall_worker.runners.probe import (
    PROBE_ERRORS,
    PROBE_LIMITS,
    PROBE_MOUNTS,
    ProbeResult,
    ProbeRunner,
)
from housecall_worker.settings import SandboxGap

START_CHECK_DESCRIPTION = "A container runs, with all of its limits"

_DESCRIPTIONS_BY_GAP = {
    SandboxGap.MEMORY: "Memory is limited",
    SandboxGap.SWAP: "There is no swap",
    SandboxGap.CPUS: "CPUs are limited",
    SandboxGap.PROCESSES: "Processes are limited",
    SandboxGap.SYSTEM_CALLS: "System calls are filtered",
    SandboxGap.ENGINE_FILES: "The container cannot modify the engine",
    SandboxGap.PRIVATE_JOBS: "Other users cannot see the site's jobs",
    SandboxGap.EXCLUSIVE_NODES: "Other users' jobs do not share a node with a hidden run",
}
_NVIDIA_MAJOR_NUMBER = "195"
# Each tunnel module that the kernel has loaded creates an unused device in every network namespace.
_IDLE_INTERFACES = {
    "lo",
    "tunl0",
    "sit0",
    "gre0",
    "gretap0",
    "erspan0",
    "ip_vti0",
    "ip6_vti0",
    "ip6tnl0",
    "ip6gre0",
}
_EXPECTED_MOUNTS = {
    "/",
    "/proc",
    "/sys",
    "/dev",
    "/etc/hosts",
    "/etc/hostname",
    "/etc/resolv.conf",
    *(mount.target for mount in PROBE_MOUNTS),
}
_EXPECTED_PROCESS_COUNT = 2  # The init process and the probe.
_MAX_LISTED_NAME_COUNT = 5


def evaluate_sandbox_probe(
    probe_result: ProbeResult,
    *,
    as_image_user: bool,
    engine_mounts: Collection[str],
    bind_mount_hint: str,
) -> list[CheckResult]:
    """Check the guarantees that have the same evidence on every runner.

    `engine_mounts` are the mount points that the engine adds to every container.
    """
    file_kb = PROBE_LIMITS.disk_mb * KB_PER_MB
    return [
        *_check_filesystem(probe_result, engine_mounts, bind_mount_hint),
        *_check_isolation(probe_result),
        *_check_privileges(probe_result, as_image_user),
        CheckResult(
            "A file's size is limited", *compare_probe_value(probe_result, "file_kb", file_kb, "KB")
        ),
        CheckResult(
            "There are no core dumps", *compare_probe_value(probe_result, "core_kb", 0, "KB")
        ),
    ]


def build_gap_check(gap: SandboxGap, passed: bool, detail: str) -> CheckResult:
    """Return the result of the check whose failure an operator can accept as `gap`."""
    return CheckResult(_DESCRIPTIONS_BY_GAP[gap], passed, detail, gap=gap)


def check_engine_log(passed: bool, detail: str) -> CheckResult:
    return CheckResult("The engine keeps no log of a run", passed, detail)


def check_shared_memory(passed: bool, detail: str) -> CheckResult:
    return CheckResult("Shared memory is 2 GB", passed, detail)


def check_gpu(run_probe: ProbeRunner, directory: Path, gpu: Gpu) -> CheckResult:
    """Check that a container on `gpu` sees exactly one GPU, and that CUDA starts on it."""
    description = f"A run on {gpu.uuid} sees one GPU"
    try:
        output = run_probe(directory, gpu).output_by_topic
    except PROBE_ERRORS as error:
        return CheckResult(description, False, str(error))
    devices = output["gpus"]
    detail = f"devices: {_format_names(devices)}"
    if len(devices) != 1 or not output["gpu_major_numbers"]:
        return CheckResult(description, False, detail)
    if devices != ["/dev/dxg"] and output["gpu_major_numbers"] != [_NVIDIA_MAJOR_NUMBER]:
        return CheckResult(
            description, True, f"{detail}; not an NVIDIA device, so CUDA is untested"
        )
    if output["cuda_device_count"] == ["1"]:
        return CheckResult(description, True, f"{detail}; the CUDA driver started")
    cause = (
        "".join(output["cuda_error"])
        or f"CUDA devices: {_format_names(output['cuda_device_count'])}"
    )
    return CheckResult(description, False, f"{detail}; {cause}")


def compare_probe_value(
    probe_result: ProbeResult, topic: str, expected_value: int, unit: str
) -> tuple[bool, str]:
    """Return whether the probe printed `expected_value` for `topic`, and a description of both."""
    actual_value = " ".join(probe_result.output_by_topic[topic]) or "unknown"
    return actual_value == str(expected_value), f"{actual_value} {unit}, expected {expected_value}"


def parse_process_status(probe_result: ProbeResult) -> dict[str, str]:
    """Return the fields of the probe's /proc/self/status, by name."""
    fields = (line.partition(":") for line in probe_result.output_by_topic["status"])
    return {name: value.strip() for name, _, value in fields}


def _format_names(names: list[str]) -> str:
    if len(names) > _MAX_LISTED_NAME_COUNT:
        names = [*names[:_MAX_LISTED_NAME_COUNT], "..."]
    return ", ".join(names) or "none"


def parse_mount_options(probe_result: ProbeResult) -> dict[str, str]:
    """Return the options of each mount, by mount point."""
    rows = map(str.split, probe_result.output_by_topic["mounts"])
    return {fields[1]: fields[3] for fields in rows}


def _check_filesystem(
    probe_result: ProbeResult, engine_mounts: Collection[str], bind_mount_hint: str
) -> Iterator[CheckResult]:
    output, marker = probe_result.output_by_topic, probe_result.marker
    is_marker_copied = output["marker"] == [marker] and probe_result.returned_marker == marker
    detail = (
        "a marker file was copied from /data to /output"
        if is_marker_copied
        else f"a marker file was lost. {bind_mount_hint}"
    )
    yield CheckResult(BIND_MOUNT_CHECK_DESCRIPTION, is_marker_copied, detail)

    is_writable = bool(output["writable"])
    detail = "a write succeeded" if is_writable else "a write failed"
    yield CheckResult("The data is read-only", not is_writable, detail)

    unexpected_mounts = [
        target
        for target in parse_mount_options(probe_result)
        if target not in {*_EXPECTED_MOUNTS, *engine_mounts}
        and not target.startswith(("/proc/", "/sys/", "/dev/"))
    ]
    detail = f"other mounts: {_format_names(unexpected_mounts)}"
    yield CheckResult("Nothing else of the host is mounted", not unexpected_mounts, detail)

    is_leaked = probe_result.is_container_leaked
    detail = "the probe still exists" if is_leaked else "the probe was removed"
    yield CheckResult("A container that does not exit is removed", not is_leaked, detail)


def _check_isolation(probe_result: ProbeResult) -> Iterator[CheckResult]:
    output = probe_result.output_by_topic
    interfaces = [line.partition(":")[0] for line in output["interfaces"] if ":" in line]
    route_count = len(output["routes"][1:])
    is_offline = "lo" in interfaces and set(interfaces) <= _IDLE_INTERFACES and not route_count
    detail = f"interfaces: {_format_names(interfaces)}; routes: {route_count}"
    yield CheckResult("There is no network", is_offline, detail)

    has_localhost = any(line.split()[:2] == ["127.0.0.1", "localhost"] for line in output["hosts"])
    detail = "/etc/hosts lists it" if has_localhost else "/etc/hosts does not list it"
    yield CheckResult("localhost resolves", has_localhost, detail)

    process_count = len(output["processes"])
    yield CheckResult(
        "The host's processes are hidden",
        process_count == _EXPECTED_PROCESS_COUNT,
        f"visible processes: {process_count}",
    )

    readable_counters = list(output["counters"])
    expected_uptime = masked_paths.build_proc_file_overrides(PROBE_LIMITS)["/proc/uptime"]
    if output["uptime"] != expected_uptime.splitlines():
        readable_counters.append("/proc/uptime")
    detail = f"readable: {_format_names(readable_counters)}"
    yield CheckResult("The host's counters are hidden", not readable_counters, detail)

    devices = output["gpus"]
    yield CheckResult("A CPU run sees no GPU", not devices, f"devices: {_format_names(devices)}")


def _check_privileges(probe_result: ProbeResult, as_image_user: bool) -> Iterator[CheckResult]:
    output = probe_result.output_by_topic
    uid = "".join(output["user"])
    if as_image_user:
        description = "The user is the image's, as allow_image_user specifies"
        yield CheckResult(description, uid == "0", f"uid {uid}")
    else:
        yield CheckResult("The user is not root", uid not in ("", "0"), f"uid {uid}")

    status = parse_process_status(probe_result)
    capabilities = status.get("CapBnd", "unknown")
    yield CheckResult(
        "The container has no capabilities", set(capabilities) == {"0"}, f"CapBnd: {capabilities}"
    )
    flag = status.get("NoNewPrivs", "unknown")
    yield CheckResult("The container cannot gain privileges", flag == "1", f"NoNewPrivs: {flag}")
