"""The file that shows that a node has run on real data. Every user of the node can see it."""

import os
from contextlib import suppress
from pathlib import Path

from housecall_worker.errors import PlatformError
from housecall_worker.runners.apptainer.node.protocol import ContainerRequest

NODE_MARKER_DIRECTORY = Path("/var/tmp")  # Is local to a node, and survives a restart.


def get_marker_path(directory: Path, node_name: str | None = None) -> Path:
    return directory / "-".join(filter(None, ("housecall-real-data", node_name)))


def create_marker(path: Path) -> None:
    # Another user could have put a symbolic link at `path`, and mkdir does not follow it.
    with suppress(FileExistsError):
        path.mkdir()


def has_marker(path: Path) -> bool:
    """Return whether anything is at `path`. Raise OSError if that cannot be determined."""
    with suppress(FileNotFoundError):
        return bool(path.lstat())
    return False


def apply_marker_policy(request: ContainerRequest) -> None:
    """Mark this node or require that it has no marker, as `request` specifies."""
    path = get_marker_path(Path(request.marker_directory), os.environ.get("SLURMD_NODENAME"))
    if request.sets_real_data_marker:
        create_marker(path)
    if request.rejects_real_data_marker and has_marker(path):
        raise PlatformError(
            "The node has run submissions on real data, so it takes no dry run. Set "
            "slurm.dry_partition to a partition with other nodes. If the real data has been "
            f"deleted permanently, restart the node and run there: rmdir {path}"
        )
