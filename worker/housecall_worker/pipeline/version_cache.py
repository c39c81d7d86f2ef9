"""Caches the work that would otherwise be repeated for every run on a data version."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from housecall_stats.bootstrap.evaluation import BootstrapPlan, draw_bootstrap_plan
from housecall_worker.store.data_version import DataVersion, VerifiedFileStats
from housecall_worker.store.source_ids import read_evaluation_labels

# A version's `stat` results are small and avoid rehashing the whole version, so they are cached for
# many versions. Scoring inputs include a large plan of resamples, so only a few are cached.
_MAX_VERIFIED_VERSION_COUNT = 256
_MAX_LOADED_VERSION_COUNT = 4


@dataclass(frozen=True)
class ScoringInputs:
    # The `person_id` of each evaluation sample in the version's tables, in the plan's order.
    person_ids: NDArray[np.int64]
    # The batch of each sample, as an index into `DataVersion.batch_directories`.
    batch_indexes: NDArray[np.intp]
    draw_plan: Callable[[], BootstrapPlan]

    @cached_property
    def plan(self) -> BootstrapPlan:
        """The plan of resamples. It is drawn on first use, so that containers start sooner."""
        return self.draw_plan()


def load_scoring_inputs(version: DataVersion) -> ScoringInputs:
    labels = read_evaluation_labels(version)
    gold_standard = labels.gold_standard
    draw_plan = partial(
        draw_bootstrap_plan,
        gold_standard.labels,
        version.metadata.seed,
        patient_ids=gold_standard.patient_ids,
    )
    return ScoringInputs(labels.table_person_ids, labels.batch_indexes, draw_plan)


class VersionCache:
    """A worker's bounded, thread-safe cache of verified `stat` results and scoring inputs."""

    def __init__(self) -> None:
        self._verified_stats = _LruCache[VerifiedFileStats](_MAX_VERIFIED_VERSION_COUNT)
        self._scoring_inputs = _LruCache[ScoringInputs](_MAX_LOADED_VERSION_COUNT)

    def verify_integrity(self, version: DataVersion) -> None:
        """Verify `version`. Skip hashing a file whose `stat` result is as when last verified."""
        version.verify_integrity(self._verified_stats.get_or_create(version, lambda _: {}))

    def get_scoring_inputs(self, version: DataVersion) -> ScoringInputs:
        return self._scoring_inputs.get_or_create(version, load_scoring_inputs)

    def evict_purged_versions(self) -> None:
        """Evict purged versions, so that their labels do not remain in memory."""
        self._verified_stats.evict_purged_versions()
        self._scoring_inputs.evict_purged_versions()


class _LruCache[Value]:
    """Holds one value for each of the `max_size` most recently used data versions."""

    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        # The key includes the digest, because different data can later be in the same directory.
        self._items: OrderedDict[tuple[Path, str], tuple[DataVersion, Value]] = OrderedDict()
        self._lock = threading.Lock()

    def get_or_create(
        self, version: DataVersion, create_value: Callable[[DataVersion], Value]
    ) -> Value:
        key = version.directory, version.metadata.digest
        with self._lock:
            if key in self._items:
                self._items.move_to_end(key)
                return self._items[key][1]
        # The lock is not held here, so that loading one version does not delay runs on another.
        value = create_value(version)
        with self._lock:
            self._items[key] = version, value
            if len(self._items) > self._max_size:
                self._items.popitem(last=False)
        return value

    def evict_purged_versions(self) -> None:
        with self._lock:
            for key, (version, _) in list(self._items.items()):
                if version.is_purged:
                    del self._items[key]
