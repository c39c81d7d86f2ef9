"""Removes the temporary patient data that a killed command leaves in the site store."""

import time
from contextlib import suppress

from housecall_core import temporary_directories
from housecall_core.files import path_exists
from housecall_core.units import SECONDS_PER_DAY
from housecall_worker.filesystem import remove_tree
from housecall_worker.store.site_store import SiteStore

_STALE_WORKSPACE_AGE_SECONDS = SECONDS_PER_DAY


def remove_stale_workspaces(store: SiteStore) -> None:
    """Remove every abandoned workspace. Also remove `releasing/` unless a release is running."""
    if path_exists(staging_directory := store.root / "releasing"):
        with store.acquire_lock("release") as is_abandoned:
            if is_abandoned:
                remove_tree(staging_directory)
    # The commands `data check`, `data profile`, `rule` and `report` create these directories.
    temporary_directories.remove_abandoned_directories(store.root)
    # A workspace from Housecall 0.3.0 has no lock, so only its age shows that it is abandoned.
    for workspace in store.root.glob(f".housecall-{'?' * 8}"):
        with suppress(FileNotFoundError):
            if workspace.stat().st_mtime < time.time() - _STALE_WORKSPACE_AGE_SECONDS:
                remove_tree(workspace)
