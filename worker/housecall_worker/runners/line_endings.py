"""Warns about shell scripts with Windows line ends, which bash does not report as such."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from housecall_core.units import BYTES_PER_KB
from housecall_worker.run_log import LogSink, format_log_line

_MAX_LISTED_SCRIPT_COUNT = 5
_MAX_SCANNED_BYTES = 64 * BYTES_PER_KB


def is_crlf_script(path: str, content: bytes) -> bool:
    return path.endswith(".sh") and b"\r\n" in content[:_MAX_SCANNED_BYTES]


def list_crlf_scripts(paths: Iterable[Path]) -> list[str]:
    """Return the names of the regular files in `paths` that are scripts with CRLF line ends."""
    names = []
    for path in sorted(paths):
        if path.is_file(follow_symlinks=False):
            with path.open("rb") as file:
                if is_crlf_script(path.name, file.read(_MAX_SCANNED_BYTES)):
                    names.append(path.name)
    return names


def log_crlf_warning(script_names: Sequence[str], log_sink: LogSink) -> None:
    """Write a warning that lists `script_names`, unless there are none."""
    if script_names:
        listed_names = ", ".join(map(ascii, script_names[:_MAX_LISTED_SCRIPT_COUNT]))
        log_sink(
            format_log_line(
                f"Warning: Windows line ends (CRLF) in {listed_names}. Bash reads the carriage "
                "return as part of each line's last word, such as a file name. Convert the line "
                "ends to LF, for example with dos2unix."
            )
        )
