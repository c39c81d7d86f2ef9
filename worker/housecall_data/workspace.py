"""Open DuckDB for patient data: bounded memory, no extensions, and a private spill directory."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import duckdb
import polars as pl

from housecall_core.temporary_directories import create_temporary_directory

Connection = duckdb.DuckDBPyConnection
ProgressLogger = Callable[[str], None]

_SHARED_DATABASE_MAX_BYTES = 8_000_000
_PROGRESS_INTERVAL_SECONDS = 5
_STREAM_BATCH_ROW_COUNT = 500_000
_thread_state = threading.local()


def quote_sql_literal(text: str | Path) -> str:
    return "'" + str(text).replace("'", "''") + "'"


def is_literal_path(path: Path) -> bool:
    """Return whether DuckDB reads `path` literally, and not as a glob pattern."""
    path_text = str(path.absolute())
    return path_text.isprintable() and not re.search(r"[*?\[\\]", path_text)


def connect_in_memory(*, csv_size_bytes: int) -> Connection:
    """Return a connection that never writes to disk, for reading a file of `csv_size_bytes`.

    A thread's small files share one database, since opening a database takes longer than reading
    them. Threads share no database, so one file's fatal error cannot fail another file's query.
    """
    if csv_size_bytes > _SHARED_DATABASE_MAX_BYTES:
        return _open_in_memory_database()
    database: Connection | None = getattr(_thread_state, "database", None)
    if database:
        # After a fatal error, DuckDB refuses every query until the database is opened again.
        with suppress(duckdb.FatalException):
            database.execute("SELECT 1").fetchall()
            return database.cursor()
    _thread_state.database = database = _open_in_memory_database()
    return database.cursor()


def _open_database(**settings: str) -> Connection:
    return duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "enable_external_file_cache": False,
            **settings,
        }
    )


def _open_in_memory_database() -> Connection:
    # With threads=1, each query runs in the calling thread.
    return _open_database(threads="1", memory_limit="1GB", temp_directory="")


@dataclass(frozen=True)
class Workspace:
    """A database, and a private directory for its spill files and for extracted files."""

    db: Connection
    directory: Path
    log_progress: ProgressLogger

    def count_rows(self, from_clause: str) -> int:
        return int(self.db.execute(f"SELECT count(*) FROM {from_clause}").fetchall()[0][0])

    def fetch_dataframe(self, query: str) -> pl.DataFrame:
        return pl.DataFrame(self.db.sql(query))

    def insert_rows(self, table: str, rows: pl.DataFrame) -> None:
        # DuckDB requires PyArrow to read a DataFrame, but not to read a bare Arrow stream.
        self.db.register("new_rows", SimpleNamespace(__arrow_c_stream__=rows.__arrow_c_stream__))
        self.db.execute(f"INSERT INTO {table} BY NAME FROM new_rows")
        self.db.unregister("new_rows")

    def stream_batches(self, query: str) -> Iterator[pl.DataFrame]:
        """Yield the result of `query` in unordered batches. No other query may run meanwhile.

        Joins run as written, with the right side in memory. The optimizer is not allowed to reorder
        them, because it assumes that a file is small, and would put the whole file on the in-memory
        side.
        """
        self.db.execute(
            "SET preserve_insertion_order = false;"
            "SET disabled_optimizers = 'join_order,build_side_probe_side'"
        )
        query_error = None
        try:
            rows = pl.scan_arrow_c_stream(self.db.sql(query))
            yield from rows.collect_batches(chunk_size=_STREAM_BATCH_ROW_COUNT)
        except pl.exceptions.ComputeError as error:
            query_error = error
        # The reset is not in a `finally` block. After any exception other than ComputeError, the
        # query's result is still open, and the workspace is about to be closed anyway.
        self.db.execute("RESET preserve_insertion_order; RESET disabled_optimizers")
        if query_error:
            raise duckdb.Error(str(query_error))

    @contextmanager
    def track_step(self, description: str) -> Iterator[None]:
        """Log `description`, and then the progress of the running query at regular intervals."""

        def log_periodically() -> None:
            while not stop_event.wait(_PROGRESS_INTERVAL_SECONDS):
                percent = self.db.query_progress()
                self.log_progress(
                    f"{description}: {percent:.0f}% of this pass" if percent > 0 else description
                )

        self.log_progress(description)
        stop_event = threading.Event()
        threading.Thread(target=log_periodically, daemon=True).start()
        try:
            yield
        finally:
            stop_event.set()


@contextmanager
def open_workspace(
    parent_directory: Path, *, log_progress: ProgressLogger = lambda _: None
) -> Iterator[Workspace]:
    """Open a workspace in a temporary directory, which is deleted on exit.

    `parent_directory` must be suitable for patient data.
    """
    with create_temporary_directory(parent_directory) as directory:
        db = _open_database(memory_limit="2GB", temp_directory=str(directory / "spill"))
        with closing(db):
            db.execute(
                "SET TimeZone = 'UTC'; SET streaming_buffer_size = '128MB';"
                "SET enable_progress_bar = true;"
                "SET enable_progress_bar_print = false"
            )
            try:
                yield Workspace(db, directory, log_progress)
            except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
                raise OSError(str(error).splitlines()[0]) from None
            except RuntimeError as error:
                # DuckDB replaces the exception of a signal handler with this RuntimeError.
                if str(error) != "Query interrupted":
                    raise
                db.interrupt()
                raise KeyboardInterrupt from None
