"""The application's in-memory cache of rankings and responses.

All entries expire when the application commits a change that users may see without waiting for a
tick. They also expire whenever the clock reaches a multiple of CACHE_TTL_SECONDS. With the default
`hold_seconds`, every tick is such a multiple, so no entry outlives a tick. A per-entry TTL would
serve stale data after a tick.

The cache is not invalidated when a held run actually ends. An invalidation would make the next
response slower, and that delay would tell a team when its run ended.

Credentials and rights are never cached, because another server process may revoke them.
"""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import Any, cast

from sqlalchemy import event
from sqlalchemy.orm.attributes import instance_state
from sqlmodel import Session, SQLModel

from housecall_core.states import RunKind, RunState
from housecall_server.infrastructure.database import Database
from housecall_server.models.accounts import Account, Member, Organizer
from housecall_server.models.challenges import Challenge, DataVersion
from housecall_server.models.reports import Ensemble, SiteReport
from housecall_server.models.runs import Run, Submission
from housecall_server.models.teams import Team

CACHE_TTL_SECONDS = 5
MAX_ENTRY_COUNT = 400  # per namespace

_IMMEDIATELY_VISIBLE_MODELS = (
    Account,
    Challenge,
    DataVersion,
    Ensemble,
    Member,
    Organizer,
    SiteReport,
    Team,
)
_HAS_VISIBLE_CHANGE_KEY = "has_visible_change"


@dataclass
class CacheEntry:
    """One value, and the lock under which it is computed so that it is computed only once."""

    lock: Any
    value: Any = None


class CacheNamespace:
    """Up to MAX_ENTRY_COUNT entries, which all expire when `get_epoch()` returns a new value."""

    def __init__(self, get_epoch: Callable[[], object]) -> None:
        self._get_epoch = get_epoch
        # One attribute, so that other threads see the epoch and its entries change together.
        self._epoch_and_entries: tuple[object, dict[Hashable, CacheEntry]] = None, {}

    def get(self, key: Hashable) -> Any:
        """Return the cached value or None. This never blocks, so the event loop may call it."""
        entry = self._get_current_entries().get(key)
        return entry.value if entry else None

    def get_or_create_entry(self, key: Hashable, lock_factory: Callable[[], object]) -> CacheEntry:
        """Return the entry for `key`. If the namespace is full, a new entry is not stored."""
        entries = self._get_current_entries()
        if entry := entries.get(key):
            return entry
        entry = CacheEntry(lock_factory())
        return entries.setdefault(key, entry) if len(entries) < MAX_ENTRY_COUNT else entry

    def get_or_create[Value](self, key: Hashable, value_factory: Callable[[], Value]) -> Value:
        """Return the cached value, calling `value_factory` in one thread if there is none."""
        entry = self.get_or_create_entry(key, threading.Lock)
        with entry.lock:
            if entry.value is None:
                try:
                    entry.value = value_factory()
                except Exception:
                    # Evict the key, so that failed lookups cannot fill the namespace.
                    self._get_current_entries().pop(key, None)
                    raise
            value: Value = entry.value
            return value

    def _get_current_entries(self) -> dict[Hashable, CacheEntry]:
        current_epoch = self._get_epoch()
        epoch, entries = self._epoch_and_entries
        if epoch != current_epoch:
            entries = {}
            self._epoch_and_entries = current_epoch, entries
        return entries


class TickAlignedCache:
    """The cache of one application, invalidated by the commits of its `database`.

    Each namespace has its own capacity, so requests that fill `responses` cannot keep a ranking out
    of `rankings`.
    """

    def __init__(self, database: Database, clock: Callable[[], datetime]) -> None:
        self._clock = clock
        self._generation = object()
        self._memoized_functions: dict[object, object] = {}
        self.rankings = CacheNamespace(self._get_epoch)
        self.responses = CacheNamespace(self._get_epoch)
        event.listen(database.write_session_factory, "after_flush", _flag_visible_changes)
        event.listen(database.write_session_factory, "after_commit", self._invalidate_if_flagged)

    def memoize[Function: Callable[..., object]](
        self, function: Function, *, max_entry_count: int
    ) -> Function:
        """Return this application's LRU-cached wrapper of `function`.

        `function` must be a pure, module-level function, since its results never expire.
        """
        if function not in self._memoized_functions:
            self._memoized_functions.setdefault(function, lru_cache(max_entry_count)(function))
        return cast(Function, self._memoized_functions[function])

    def _get_epoch(self) -> object:
        return self._generation, self._clock().timestamp() // CACHE_TTL_SECONDS

    def _invalidate_if_flagged(self, session: Session) -> None:
        if session.info.pop(_HAS_VISIBLE_CHANGE_KEY, False):
            self._generation = object()


def _flag_visible_changes(session: Session, _flush_context: object) -> None:
    if any(
        _is_immediately_visible(row) and (row in session.deleted or session.is_modified(row))
        for row in (*session.new, *session.deleted, *session.dirty)
    ):
        session.info[_HAS_VISIBLE_CHANGE_KEY] = True


def _is_immediately_visible(row: SQLModel) -> bool:
    if isinstance(row, Run):
        return row.kind is RunKind.HIDDEN and row.state is RunState.SCORED and not row.hold_seconds
    if isinstance(row, Submission):
        return bool(instance_state(row).attrs.description.history.deleted)
    return isinstance(row, _IMMEDIATELY_VISIBLE_MODELS)
