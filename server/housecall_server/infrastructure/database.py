"""Transactions on SQLite or PostgreSQL, with one writer at a time on both.

Every write transaction is short, so serializing them costs little. Serialization prevents races in
"count, then insert" code, such as quota checks and run claims. The audit log's hash chain also
relies on serialization.
"""

import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import Connection, create_engine, event, inspect, make_url
from sqlalchemy.exc import OperationalError
from sqlalchemy.orm import sessionmaker
from sqlmodel import Session

from housecall_core.errors import InputError
from housecall_core.files import is_regular_file

_WRITER_LOCK_KEY = 0x486F757365  # PostgreSQL advisory lock: "House" in ASCII


def _is_wal_safe() -> bool:
    """Return whether this version of SQLite is safe to use in WAL mode.

    In the unsafe versions, a write during a WAL checkpoint can corrupt the database.
    """
    version = sqlite3.sqlite_version_info
    return version >= (3, 51, 3) or any(
        version[:2] == fixed_version[:2] and version >= fixed_version
        for fixed_version in [(3, 44, 6), (3, 50, 7)]
    )


def _configure_sqlite(connection: sqlite3.Connection, _record: Any) -> None:
    # Disable implicit transactions: the driver begins them too late, and never for a SELECT.
    connection.isolation_level = None
    connection.execute("PRAGMA busy_timeout = 30000")
    connection.execute("PRAGMA foreign_keys = ON")
    connection.execute(f"PRAGMA journal_mode = {'WAL' if _is_wal_safe() else 'PERSIST'}")


def build_alembic_config(connection: Connection) -> Config:
    config = Config(attributes={"connection": connection})
    migrations_directory = str(Path(__file__).parents[1] / "migrations")
    config.set_main_option("script_location", migrations_directory.replace("%", "%%"))
    return config


class WriteSession(Session):
    """The session class that the audit listeners observe. `info["clock"]` is the server's clock."""


class Database:
    def __init__(self, url: str) -> None:
        parsed_url = make_url(url)
        self._is_sqlite = parsed_url.get_backend_name() == "sqlite"
        if not self._is_sqlite:
            parsed_url = parsed_url.set(drivername="postgresql+psycopg")
        self.engine = create_engine(
            parsed_url,
            hide_parameters=True,
            pool_pre_ping=not self._is_sqlite,
            connect_args={} if self._is_sqlite else {"connect_timeout": 10},
        )
        # Each `Database` has its own factory, so a listener on the factory observes only writes to
        # this database.
        self.write_session_factory = sessionmaker(
            self.engine, class_=WriteSession, expire_on_commit=False
        )
        self.sqlite_path = Path(parsed_url.database or "") if self._is_sqlite else None
        self.clock: Callable[[], datetime] = lambda: datetime.now(UTC)
        # Writers in this process wait on this lock, so the next writer resumes as soon as the lock
        # is released. SQLite's busy handler would poll instead, and add a delay.
        self._write_lock = threading.Lock()
        if self._is_sqlite:
            event.listen(self.engine, "connect", _configure_sqlite)

    @classmethod
    @contextmanager
    def open_existing(cls, url: str) -> Iterator[Self]:
        """Open a server's database without creating or migrating it."""
        with closing(cls(url)) as database:
            missing_database_error = InputError(
                f"There is no server's database at {database.engine.url}. Run this on the "
                "server's machine with its settings, or at a site with --site."
            )
            if database.sqlite_path and not is_regular_file(database.sqlite_path):
                raise missing_database_error
            with database._translate_errors():
                if not inspect(database.engine).has_table("alembic_version"):
                    raise missing_database_error
                yield database

    def close(self) -> None:
        self.engine.dispose()

    @contextmanager
    def open_read_session(self) -> Iterator[Session]:
        """Yield a session that reads one consistent snapshot."""
        with Session(self.engine) as session:
            session.connection().exec_driver_sql(
                "BEGIN" if self._is_sqlite else "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"
            )
            yield session

    @contextmanager
    def open_write_session(self) -> Iterator[Session]:
        """Yield a session that holds the write lock, and commit it unless the block raises."""
        session = self.write_session_factory(info={"clock": self.clock})
        with self._write_lock, session:
            self._begin_write_transaction(session.connection())
            yield session
            session.commit()

    def apply_migrations(self) -> None:
        with self.open_schema_transaction() as connection:
            command.upgrade(build_alembic_config(connection), "head")

    @contextmanager
    def open_schema_transaction(self) -> Iterator[Connection]:
        """Yield a connection in a write transaction that may change the schema."""
        with self._translate_errors(), closing(self), self.engine.connect() as connection:
            if self._is_sqlite:
                # A migration alters a SQLite table by copying it and dropping the original. With
                # foreign keys on, the drop would cascade to the rows that reference the table. The
                # pragma lasts until the connection is closed, so `closing(self)` discards the
                # pooled connections afterwards.
                connection.exec_driver_sql("PRAGMA foreign_keys = OFF")
            self._begin_write_transaction(connection)
            yield connection
            if self._is_sqlite and connection.exec_driver_sql("PRAGMA foreign_key_check").first():
                raise InputError(
                    "The database has a foreign key violation, so it was left unchanged."
                )
            connection.commit()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OperationalError as error:
            raise InputError(f"Cannot open the database {self.engine.url}: {error.orig}") from None
        except CommandError as error:
            raise InputError(f"The database is from a newer Housecall: {error}") from None

    def _begin_write_transaction(self, connection: Connection) -> None:
        connection.exec_driver_sql(
            "BEGIN IMMEDIATE"
            if self._is_sqlite
            else f"SELECT pg_advisory_xact_lock({_WRITER_LOCK_KEY})"
        )
