"""The transactions in which services run, and the actions that follow a commit."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial

from sqlmodel import Session

from housecall_server.infrastructure.change_notifier import SubmissionChangeNotifier
from housecall_server.infrastructure.database import Database
from housecall_server.infrastructure.worker_notifier import WorkerNotifier

# Registers a callable to run after the HTTP response has been sent.
type DeferTask = Callable[[Callable[[], object]], None]


@dataclass(frozen=True)
class Transaction:
    """A database session, and the time at which its transaction began."""

    session: Session
    now: datetime


@dataclass(frozen=True)
class WriteTransaction(Transaction):
    """A transaction that holds the write lock. Its callbacks run only if it commits."""

    _unit_of_work: UnitOfWork
    commit_callbacks: list[Callable[[], object]] = field(default_factory=list)

    def call_after_commit(self, callback: Callable[[], object]) -> None:
        """Register `callback` to run after the commit, once the write lock is released."""
        self.commit_callbacks.append(callback)

    def notify_workers_after_commit(self, *queue_keys: str) -> None:
        """After the commit, tell the workers of `queue_keys` to claim a run."""
        notifier = self._unit_of_work.worker_notifier
        self.call_after_commit(partial(notifier.notify_workers, *queue_keys))

    def notify_subscribers_after_commit(self, submission_id: int) -> None:
        """After the commit, resume the requests that are waiting for the submission to change."""
        notifier = self._unit_of_work.submission_notifier
        self.call_after_commit(partial(notifier.notify_subscribers, submission_id))


@dataclass(frozen=True)
class UnitOfWork:
    """Opens transactions. Every service function takes this as its first argument."""

    database: Database
    clock: Callable[[], datetime]
    worker_notifier: WorkerNotifier
    submission_notifier: SubmissionChangeNotifier

    @contextmanager
    def begin_read(self) -> Iterator[Transaction]:
        """Open a transaction that reads one snapshot of the database."""
        with self.database.open_read_session() as session:
            yield Transaction(session, self.clock())

    @contextmanager
    def begin_write(self) -> Iterator[WriteTransaction]:
        """Open a transaction that commits when the block ends without an exception."""
        with self.database.open_write_session() as session:
            # The clock is read under the write lock, so the transactions' `now` values are in the
            # same order as their commits.
            transaction = WriteTransaction(session, self.clock(), self)
            yield transaction
        for callback in transaction.commit_callbacks:
            callback()
