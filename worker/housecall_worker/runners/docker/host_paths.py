"""Translates the paths of a containerized worker into host paths.

The engine resolves the source of a bind mount on the host, not in the worker's container.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from docker import APIClient
from docker.errors import NotFound

# Docker mounts /etc/hostname into every container, from a directory whose name is the container's
# ID.
_HOSTNAME_MOUNT_PATTERN = re.compile(r"/([0-9a-f]{64})/hostname /etc/hostname ")


@dataclass(frozen=True)
class HostPathMapper:
    mounts: Mapping[Path, Path] = field(default_factory=dict)  # Host paths, by worker path.

    @classmethod
    def from_current_process(cls, api: APIClient) -> Self:
        """Return the mapping given by the mounts of the container that this process runs in.

        The mapping leaves paths unchanged if this process runs outside a container, or in a
        container that is unknown to the engine of `api`.
        """
        with suppress(FileNotFoundError, NotFound):
            mount_info = Path("/proc/self/mountinfo").read_text(errors="ignore")
            if match := _HOSTNAME_MOUNT_PATTERN.search(mount_info):
                mounts = api.inspect_container(match[1])["Mounts"]
                return cls(
                    {
                        Path(mount["Destination"]): Path(mount["Source"])
                        for mount in mounts
                        if mount["Source"]
                    }
                )
        return cls()

    def to_host_path(self, path: Path) -> str:
        for ancestor in (path, *path.parents) if self.mounts else ():
            if ancestor in self.mounts:
                return str(self.mounts[ancestor] / path.relative_to(ancestor))
        return str(path)
