"""Keeps images, layers and work directories within `disk_budget_mb` and `min_free_disk_mb`.

An image that a stored model needs is never evicted. Like the model, that image does not count
against `disk_budget_mb`. Otherwise such images would fill the budget, and no run could start.
"""

import math
import shutil

from housecall_core.units import BYTES_PER_MB
from housecall_worker.filesystem import DISK_RESERVE_MB, measure_tree_bytes
from housecall_worker.runners.base import Runner
from housecall_worker.runners.image_cache import ImageCache
from housecall_worker.settings import SiteSettings
from housecall_worker.store.run_results import find_required_image_digests
from housecall_worker.store.site_store import SiteStore


class DiskBudget:
    def __init__(self, settings: SiteSettings, store: SiteStore, runner: Runner) -> None:
        self.image_cache = ImageCache(store.layer_cache_directory)
        self._settings = settings
        self._store = store
        self._runner = runner
        self._used_bytes = 0.0  # As of the last call of `evict_images`.

    def get_shortage_reason(self) -> str | None:
        """Return why there is too little disk space to start a run, or None if there is enough.

        This is fast enough to call before every claim.
        """
        min_free_mb = max(self._settings.min_free_disk_mb, DISK_RESERVE_MB)
        budget_mb = self._settings.disk_budget_mb
        for directory in (self._store.root, self._runner.host.engine_disk_path):
            if directory and shutil.disk_usage(directory).free < min_free_mb * BYTES_PER_MB:
                return (
                    f"the disk of {directory} has under {min_free_mb:,} MB free (min_free_disk_mb)"
                )
        if self._used_bytes > budget_mb * BYTES_PER_MB:
            return f"the runs in progress exceed the budget of {budget_mb:,} MB (disk_budget_mb)"
        return None

    def evict_images(self) -> None:
        """Evict unused images and layers until there is enough disk space, or all are evicted."""
        # `measure_tree_bytes` returns infinity for a run's directory that it cannot measure. Such a
        # directory is left out of the sum, because `pipeline.watchdog` will stop that run.
        run_sizes = map(measure_tree_bytes, self._store.root.glob("work/*/*/"))
        run_bytes = sum(filter(math.isfinite, run_sizes))

        self._used_bytes = run_bytes + self.image_cache.measure_used_bytes()
        # Finding the required images reads a file for each model, so it waits for a shortage.
        required_digests: set[str] = set()
        if self.get_shortage_reason():
            required_digests = find_required_image_digests(self._store) or set()

        def is_required(digest: str) -> bool:
            if digest in required_digests:
                return True
            # A run may have stored a model since `required_digests` was read.
            current_digests = find_required_image_digests(self._store)
            return current_digests is None or digest in current_digests

        def update_used_bytes() -> None:
            image_bytes = self.image_cache.measure_used_bytes(excluded_digests=required_digests)
            self._used_bytes = run_bytes + image_bytes

        def has_enough_space() -> bool:
            update_used_bytes()
            return self.get_shortage_reason() is None

        self.image_cache.evict_least_recently_used(
            has_enough_space=has_enough_space,
            image_store=self._runner.image_store,
            is_required=is_required,
        )
        update_used_bytes()
