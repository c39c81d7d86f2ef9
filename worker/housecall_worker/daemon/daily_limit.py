"""The site's own limit on hidden runs per day.

The server enforces quotas too, but the server is exposed to the internet and could be compromised.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from housecall_core.units import SECONDS_PER_DAY
from housecall_worker.store.site_store import SiteStore

_START_TIMES_FILE = "hidden-runs.txt"
_LINE_BYTES = len("0000000000\n")


@dataclass(frozen=True)
class DailyRunLimiter:
    """Limits the runs in any 24 hours, across all workers of a store.

    Each hidden run appends its Unix start time to `_START_TIMES_FILE`, as a fixed-width line.
    """

    store: SiteStore
    max_runs_per_day: int
    clock: Callable[[], float] = time.time

    def get_next_available_time(self) -> float | None:
        """Return the Unix time at which the next run may start, or None if it may start now."""
        if not self.max_runs_per_day:
            return math.inf
        with (self.store.root / _START_TIMES_FILE).open("a+b") as file:
            line_index = file.tell() // _LINE_BYTES - self.max_runs_per_day
            if line_index < 0:
                return None
            file.seek(line_index * _LINE_BYTES)
            start_time = file.read(_LINE_BYTES).strip()
        # A power failure can leave null bytes instead of digits.
        available_at = int(start_time) + SECONDS_PER_DAY if start_time.isdigit() else 0
        # A clock that was ahead leaves future start times. The upper bound ignores a start time
        # that is a day or more in the future, so that it cannot block runs for long.
        is_blocked = 0 < available_at - self.clock() < 2 * SECONDS_PER_DAY
        return available_at if is_blocked else None

    def try_acquire(self) -> bool:
        """Record the start of a run and return True, or return False if the limit is reached."""
        with self.store.acquire_lock("hidden-runs", blocking=True):
            if self.get_next_available_time() is not None:
                return False
            with (self.store.root / _START_TIMES_FILE).open("ab") as file:
                # A full disk can leave a partial line.
                if partial_line_bytes := file.tell() % _LINE_BYTES:
                    file.truncate(file.tell() - partial_line_bytes)
                file.write(b"%010d\n" % self.clock())
        return True
