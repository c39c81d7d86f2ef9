"""The system calls that a container may not make, as two filters that both apply.

Apptainer loads PROFILE just before the container starts. It returns EPERM for every rule of a
profile, so the supervisor itself loads a second filter for the calls that need another result.
"""

import ctypes
import errno
import os
import platform
import socket
import struct

# Docker's default profile denies these too. They would give a container a persistent store (the
# keyring), new namespaces, or parts of the kernel that a model has no use for.
_DENIED_NAMES = [
    "add_key",
    "bpf",
    "fanotify_init",
    "io_uring_setup",
    "keyctl",
    "perf_event_open",
    "request_key",
    "setns",
    "syslog",
    "unshare",
    "userfaultfd",
]


def _build_first_argument_rule(name: str, *, mask: int, value: int) -> dict[str, object]:
    condition = {"index": 0, "op": "SCMP_CMP_MASKED_EQ", "value": mask, "valueTwo": value}
    return {"names": [name], "action": "SCMP_ACT_ERRNO", "args": [condition]}


# The profile lists no other architecture, so a system call of a 32-bit program kills that program.
PROFILE = {
    "defaultAction": "SCMP_ACT_ALLOW",
    "syscalls": [
        {"names": _DENIED_NAMES, "action": "SCMP_ACT_ERRNO"},
        _build_first_argument_rule("clone", mask=os.CLONE_NEWUSER, value=os.CLONE_NEWUSER),
        # A virtual machine's sockets reach the hypervisor from any network namespace.
        _build_first_argument_rule("socket", mask=0xFFFFFFFF, value=socket.AF_VSOCK),
    ],
}

_CLONE3_NUMBER = 435
_SCHED_SETAFFINITY_NUMBERS = {"x86_64": 203, "aarch64": 122, "ppc64le": 222}
# From <linux/filter.h>, <linux/seccomp.h> and <sys/prctl.h>.
_LOAD_WORD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_RESULT_ERRNO, _RESULT_ALLOW = 0x00050000, 0x7FFF0000
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _SECCOMP_MODE_FILTER = 22, 38, 2


def load_supervisor_filter() -> None:
    """Load the second filter into this process. Its children inherit the filter."""
    error_numbers = {
        # A filter cannot read the flags of clone3. ENOSYS makes the C library call clone.
        _CLONE3_NUMBER: errno.ENOSYS,
        # The CPU limit is an affinity mask, so a container must not change its mask. Intel's OpenMP
        # aborts if that call fails, so the call succeeds and has no effect.
        _SCHED_SETAFFINITY_NUMBERS[platform.machine()]: 0,
    }
    # An instruction has an operation, the jump offsets for true and for false, and an operand.
    instructions = [(_LOAD_WORD, 0, 0, 0)]  # Loads the number of the system call.
    for call_number, error_number in error_numbers.items():
        instructions.append((_JUMP_IF_EQUAL, 0, 1, call_number))
        instructions.append((_RETURN, 0, 0, _RESULT_ERRNO | error_number))
    instructions.append((_RETURN, 0, 0, _RESULT_ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *row) for row in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) or libc.prctl(
        _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, program, 0, 0
    ):
        raise OSError(ctypes.get_errno(), "The kernel refused a seccomp filter")
