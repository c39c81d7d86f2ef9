"""Dumps and loads the whole database as JSON Lines, portably between SQLite and PostgreSQL.

Tables are reflected from the database, not taken from this release's models. So a database can be
dumped before it is migrated, and an old dump is loaded at its own revision and then migrated.
"""

import base64
import json
import sqlite3
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import command
from sqlalchemy.schema import AddConstraint, DropConstraint
from sqlmodel import Session

from housecall_core.errors import InputError
from housecall_server.infrastructure.database import Database, build_alembic_config

_ALEMBIC_VERSION_TABLE = "alembic_version"
_BATCH_ROW_COUNT = 200


@contextmanager
def open_snapshot_session(database: Database, *, scratch_directory: Path) -> Iterator[Session]:
    """Yield a session on a consistent snapshot, without blocking the server's writes."""
    if database.sqlite_path is None:
        with database.open_read_session() as session:
            yield session
        return
    # Without WAL, a SQLite reader blocks writers, so the slow dump reads from a copy.
    with tempfile.TemporaryDirectory(dir=scratch_directory) as copy_directory:
        path = Path(copy_directory) / "copy.db"
        with database.open_read_session() as session, closing(sqlite3.connect(path)) as target:
            source: Any = session.connection().connection.driver_connection
            source.backup(target)
        with closing(Database(f"sqlite:///{path}")) as copy, copy.open_read_session() as session:
            yield session


def _reflect_tables(connection: sa.Connection) -> dict[str, sa.Table]:
    metadata = sa.MetaData()
    metadata.reflect(connection)
    return {
        name: table
        for name, table in sorted(metadata.tables.items())
        if name != _ALEMBIC_VERSION_TABLE
    }


def _encode_json_value(value: object) -> str:
    if isinstance(value, datetime):
        # SQLite stores UTC, and returns naive datetimes.
        return (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC)).isoformat()
    assert isinstance(value, bytes)
    return base64.b64encode(value).decode()


def _decode_json_value(value: Any, column: sa.Column[Any]) -> object:
    if value is None:
        return None
    if isinstance(column.type, sa.JSON):
        return sa.JSON.NULL if value == "null" else json.loads(value)
    if isinstance(column.type, sa.DateTime):
        return datetime.fromisoformat(value)
    return base64.b64decode(value) if column.type.python_type is bytes else value


def iterate_dump_lines(session: Session) -> Iterator[bytes]:
    """Yield the Alembic revision, then for each table a header object and one array per row."""

    def encode_line(value: object) -> bytes:
        return json.dumps(value, default=_encode_json_value).encode() + b"\n"

    connection = session.connection()
    revision = connection.exec_driver_sql(
        f"SELECT version_num FROM {_ALEMBIC_VERSION_TABLE}"
    ).scalar_one()
    yield encode_line({"revision": revision})
    for table in _reflect_tables(connection).values():
        yield encode_line({"table": table.name, "columns": table.c.keys()})
        # Casting to text keeps JSON null distinct from SQL NULL.
        columns = (
            column.cast(sa.Text) if isinstance(column.type, sa.JSON) else column
            for column in table.c
        )
        query = sa.select(*columns).order_by(*table.primary_key)
        for row in connection.execute(query.execution_options(yield_per=_BATCH_ROW_COUNT)):
            yield encode_line(list(row))


def load_dump(connection: sa.Connection, dump_lines: Iterable[bytes]) -> None:
    """Load a dump into an empty database. Call this within `Database.open_schema_transaction`."""
    if sa.inspect(connection).get_table_names():
        raise InputError(
            f"The database {connection.engine.url} is not empty. A backup is restored only into "
            "a new one, before a server has started on it."
        )
    values = map(json.loads, dump_lines)
    command.upgrade(build_alembic_config(connection), next(values)["revision"])
    tables = _reflect_tables(connection)
    is_postgres = connection.dialect.name != "sqlite"
    # PostgreSQL checks foreign keys after each insert, and a row may be loaded before the row that
    # it references. So the foreign keys are dropped during the load.
    foreign_keys = [
        key for table in tables.values() for key in table.foreign_key_constraints if is_postgres
    ]
    for foreign_key in foreign_keys:
        connection.execute(DropConstraint(foreign_key))
    for table in tables.values():
        connection.execute(table.delete())  # Remove the rows that migrations inserted.
        for column in table.c:
            if isinstance(column.type, sa.JSON):
                column.type.none_as_null = True
    for table, rows in _iterate_row_batches(values, tables):
        connection.execute(table.insert(), rows)
    for foreign_key in foreign_keys:
        connection.execute(AddConstraint(foreign_key))
    for table in tables.values():
        if is_postgres and (id_column := table.autoincrement_column) is not None:
            sequence = sa.func.pg_get_serial_sequence(f'"{table.name}"', id_column.name)
            connection.execute(sa.select(sa.func.setval(sequence, sa.func.max(id_column))))
    command.upgrade(build_alembic_config(connection), "head")


def _iterate_row_batches(
    values: Iterator[Any], tables: dict[str, sa.Table]
) -> Iterator[tuple[sa.Table, list[dict[str, object]]]]:
    columns: list[sa.Column[Any]] = []
    rows: list[dict[str, object]] = []
    for value in values:
        if rows and (isinstance(value, dict) or len(rows) == _BATCH_ROW_COUNT):
            yield columns[0].table, rows
            rows = []
        if isinstance(value, dict):
            columns = [tables[value["table"]].c[name] for name in value["columns"]]
        else:
            rows.append(
                {
                    column.name: _decode_json_value(cell, column)
                    for column, cell in zip(columns, value, strict=True)
                }
            )
    if rows:
        yield columns[0].table, rows
