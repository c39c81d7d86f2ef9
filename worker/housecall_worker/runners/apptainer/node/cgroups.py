"""Reads the memory cgroup of this process, which Slurm or systemd has set up. Changes nothing."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_UNLIMITED_BYTES = 2**62  # Cgroup v1 shows a number above this if there is no limit.


@dataclass(frozen=True)
class MemoryCgroup:
    directories: list[Path]  # The cgroup and its ancestors. The lowest limit among them applies.

    @classmethod
    def from_current_process(cls) -> Self:
        entries = (
            line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()
        )
        paths = {controllers: path.lstrip("/") for _, controllers, path in entries}
        root = _CGROUP_ROOT / "memory" if "memory" in paths else _CGROUP_ROOT
        path = Path(paths.get("memory", paths.get("", "")))
        return cls([root / ancestor for ancestor in (path, *path.parents)])

    def get_limit_bytes(self) -> int | None:
        return self._get_lowest_limit("memory.max", "memory.limit_in_bytes")

    def can_swap(self) -> bool:
        has_swap_device = len(_read_text(Path("/proc/swaps")).splitlines()) > 1
        combined_limit = self._get_lowest_limit("memory.memsw.limit_in_bytes")
        return (
            has_swap_device
            and self._get_lowest_limit("memory.swap.max") != 0
            and (combined_limit is None or combined_limit != self.get_limit_bytes())
        )

    def count_out_of_memory_kills(self) -> int:
        """Return how many processes of the cgroup the kernel has killed for lack of memory.

        A cgroup with no limit is shared with unrelated processes, so its count is given as 0.
        """
        if self.get_limit_bytes() is None:
            return 0
        for name in ("memory.events", "memory.oom_control"):
            if match := re.search(r"^oom_kill (\d+)", _read_text(self.directories[0] / name), re.M):
                return int(match[1])
        return 0

    def _get_lowest_limit(self, *file_names: str) -> int | None:
        texts = (
            _read_text(path / name).strip() for path in self.directories for name in file_names
        )
        limits = (int(text) for text in texts if text.isdigit())
        return min((limit for limit in limits if limit < _UNLIMITED_BYTES), default=None)


def _read_text(path: Path) -> str:
    with suppress(FileNotFoundError):
        return path.read_text()
    return ""
