"""Helpers that make a PostgreSQL database a source, with its tables in the schema `cdm`."""

import csv

import psycopg

PASSWORD = "hunter2secret"


def load_table(connection, path, column_types=None):
    """Create a table from a CSV file. By default, every column is text."""
    with path.open() as file:
        columns = column_types or dict.fromkeys(next(csv.reader(file)), "text")
    definitions = ", ".join(f'"{name}" {type_name}' for name, type_name in columns.items())
    connection.execute(f"CREATE TABLE cdm.{path.stem} ({definitions})")
    with connection.cursor().copy(f"COPY cdm.{path.stem} FROM STDIN (FORMAT csv, HEADER)") as copy:
        copy.write(path.read_bytes())


def add_password(source):
    """Add a password that the server of the tests does not ask for, if the URL has none."""
    password = psycopg.conninfo.conninfo_to_dict(source.partition("?")[0]).get("password")
    return (source, password) if password else (f"{source}&password={PASSWORD}", PASSWORD)
