"""Copy the OMOP tables of a PostgreSQL database to CSV files, from one read-only snapshot."""

import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psycopg
from psycopg import sql

from housecall_core.errors import InputError
from housecall_core.omop import ALL_TABLE_COLUMNS
from housecall_data.readers.database_url import DatabaseUrl
from housecall_data.readers.schema import COHORT_TABLE, VOCABULARY_TABLES
from housecall_data.workspace import ProgressLogger

type _Connection = psycopg.Connection[tuple[Any, ...]]

# No command uses notes, and they are often the largest table.
_COPIED_TABLES = (*(table for table in ALL_TABLE_COLUMNS if table != "note"), COHORT_TABLE)
_PROGRESS_INTERVAL_SECONDS = 5
# The output must not depend on the role's settings, and a long copy must not time out.
_SESSION_SETTINGS_SQL = """SET DateStyle = 'ISO'; SET extra_float_digits = 3;
    SET statement_timeout = 0; SET default_transaction_read_only = on"""
# In pg_class.relkind: tables, partitioned tables and views. LOCK TABLE accepts no other relation.
_LOCKABLE_KINDS = "rpv"


@dataclass(frozen=True)
class _Relation:
    schema: str
    name: str
    kind: str

    @property
    def identifier(self) -> sql.Identifier:
        return sql.Identifier(self.schema, self.name)

    def __str__(self) -> str:
        return f"{self.schema}.{self.name}"


def copy_snapshot(
    url: DatabaseUrl,
    directory: Path,
    log_progress: ProgressLogger,
    *,
    excluded_tables: Collection[str] = (),
) -> dict[str, str]:
    """Write each table to `directory`, and return the tables' qualified names by file name.

    Raise InputError if the database cannot be read.
    """
    tables = [table for table in _COPIED_TABLES if table not in excluded_tables]
    try:
        with psycopg.connect(
            url.conninfo,
            autocommit=True,
            client_encoding="UTF8",
            fallback_application_name="housecall",
        ) as connection:
            connection.execute(_SESSION_SETTINGS_SQL)
            relations = _find_relations(connection, url, tables)
            log_progress(f"Taking a snapshot of {url.public_url}")
            connection.execute("BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY")
            _lock_relations(connection, relations.values())
            for number, (table, relation) in enumerate(relations.items(), start=1):
                description = f"Copying {relation} (table {number} of {len(relations)})"
                path = directory / f"{table}.csv"
                _copy_relation(connection, relation, path, description, log_progress)
    except psycopg.Error as error:
        reason = error.diag.message_primary or " ".join(str(error).split())
        raise InputError(f"Cannot read {url.public_url}: {reason.rstrip('.')}.") from None
    return {f"{table}.csv": str(relation) for table, relation in relations.items()}


def _find_relations(
    connection: _Connection, url: DatabaseUrl, tables: Collection[str]
) -> dict[str, _Relation]:
    """Return the relation of each of `tables` that exists, whatever the case of its name."""
    schemas = [
        name
        for (name,) in connection.execute(
            "SELECT nspname FROM pg_namespace WHERE nspname !~ '^pg_|^information_schema$' "
            "ORDER BY 1"
        )
    ]
    relations = {}
    for table in tables:
        schema = url.cohort_schema if table == COHORT_TABLE else url.schema
        if table in VOCABULARY_TABLES:
            schema = url.vocabulary_schema
        if schema not in schemas:
            raise InputError(
                f"{url.public_url}: the database has no schema {schema}. Its schemas are: "
                f"{', '.join(schemas)}."
            )
        # information_schema would omit a table that the role cannot read, with no error.
        rows = connection.execute(
            """SELECT nspname, relname, relkind::text
            FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
            WHERE nspname = %s AND lower(relname) = %s AND relkind IN ('r', 'p', 'v', 'm', 'f')
            ORDER BY relname""",
            (schema, table),
        )
        match [_Relation(*row) for row in rows]:
            case [relation]:
                relations[table] = relation
            case [first, second, *_]:
                raise InputError(
                    f"{url.public_url}: both {first} and {second} are the table {table}. Give a "
                    "schema with one table or view for each OMOP table."
                )
    return relations


def _lock_relations(connection: _Connection, relations: Collection[_Relation]) -> None:
    """Take the weakest lock on each relation. The lock does not block INSERT, UPDATE or DELETE.

    A table that is truncated after the snapshot would appear empty in the snapshot. The first
    SELECT takes the snapshot, so every LOCK TABLE comes before it.
    """
    for relation in sorted(relations, key=lambda relation: relation.kind not in _LOCKABLE_KINDS):
        statement = (
            sql.SQL("LOCK TABLE {} IN ACCESS SHARE MODE")
            if relation.kind in _LOCKABLE_KINDS
            else sql.SQL("SELECT FROM {} LIMIT 0")
        )
        connection.execute(statement.format(relation.identifier))


def _copy_relation(
    connection: _Connection,
    relation: _Relation,
    path: Path,
    description: str,
    log_progress: ProgressLogger,
) -> None:
    statement = sql.SQL("COPY (SELECT * FROM {}) TO STDOUT (FORMAT csv, HEADER)")
    next_log_time = time.monotonic() + _PROGRESS_INTERVAL_SECONDS
    path.touch(mode=0o600)
    with connection.cursor() as cursor, path.open("wb") as file:
        with cursor.copy(statement.format(relation.identifier)) as copy:
            # Each block is one line of the file, and the first block is the header.
            for row_count, block in enumerate(copy):
                file.write(block)
                if time.monotonic() >= next_log_time:
                    log_progress(f"{description}: {row_count:,} rows so far")
                    next_log_time = time.monotonic() + _PROGRESS_INTERVAL_SECONDS
        log_progress(f"{description}: {cursor.rowcount:,} rows")
