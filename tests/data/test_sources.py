"""A PostgreSQL source equals its files, and its password and its copy are never left behind."""

import re
import stat
import traceback

import duckdb
import psycopg
import pytest
from psycopg import sql
from typer.testing import CliRunner

from housecall_cli.main import build_app
from housecall_core.errors import InputError
from housecall_core.omop import PRIMARY_TABLE_COLUMNS
from housecall_data.questions.loading import load_question
from housecall_data.readers.database_url import parse_database_url
from housecall_data.readers.omop_export import OmopExport
from housecall_data.readers.schema import VOCABULARY_TABLES
from housecall_data.readers.sources import open_source
from housecall_data.splitting.service import split_export
from housecall_data.workspace import open_workspace
from housecall_worker.egress.profile import export_profile
from tests.support.atlas_factories import build_definition, write_question
from tests.support.export_files import write_files
from tests.support.omop_factories import (
    build_bleeding_records,
    build_question,
    build_question_toml,
    write_export,
)
from tests.support.release_harness import ReleaseHarness
from tests.support.sample_factories import read_files
from tests.support.server_fixtures import create_postgres_database
from tests.support.source_database import PASSWORD, add_password, load_table


@pytest.fixture
def database_url():
    with create_postgres_database() as url:
        yield url


@pytest.fixture
def connection(database_url):
    with psycopg.connect(database_url, autocommit=True) as connection:
        connection.execute("CREATE SCHEMA cdm")
        yield connection


@pytest.fixture
def source(database_url):
    return f"{database_url}?schema=cdm"


def test_postgresql_gives_the_bytes_of_the_files_while_another_connection_writes(
    shared_data, connection, source, tmp_path
):
    export = shared_data / "omop/gibleed"
    for path in export.glob("*.parquet"):
        # A split does not read the large era tables.
        if path.stem not in (*PRIMARY_TABLE_COLUMNS, *VOCABULARY_TABLES):
            continue
        rows = duckdb.read_parquet(str(path))
        csv_path = tmp_path / f"{path.stem}.csv"
        # The order of a database's rows is arbitrary.
        rows.order("ALL DESC").write_csv(str(csv_path))
        types = [str(type_).replace("DOUBLE", "float8") for type_ in rows.types]
        load_table(connection, csv_path, dict(zip(rows.columns, types, strict=True)))
    question = load_question(str(shared_data / "gibleed-question.toml"))
    messages = []

    def write_after_first_table(message):
        messages.append(message)
        if message.startswith("Copying cdm.person "):
            connection.execute(
                """DELETE FROM cdm.condition_occurrence WHERE condition_concept_id = 192671;
                UPDATE cdm.visit_occurrence SET visit_concept_id = 0;
                INSERT INTO cdm.measurement SELECT * FROM cdm.measurement LIMIT 5000"""
            )

    with open_source(source, tmp_path, log_progress=write_after_first_table) as source_path:
        split_export(source_path, question, tmp_path / "database")
    split_export(export, question, tmp_path / "files")
    assert read_files(tmp_path / "database") == read_files(tmp_path / "files")
    assert messages[1].startswith("Copying cdm.person (table 1 of")
    assert messages[1].endswith(": 2,694 rows")
    assert connection.execute(
        "SELECT max(visit_concept_id) FROM cdm.visit_occurrence"
    ).fetchall() == [(0,)]


def test_postgresql_tables_cannot_be_truncated_during_the_copy(connection, source, tmp_path):
    connection.execute(
        """CREATE TABLE cdm.person AS SELECT 1 AS person_id;
        CREATE TABLE cdm.death AS SELECT 1 AS person_id; SET lock_timeout = '50ms'"""
    )
    blocked_messages = []

    def truncate_after_first_table(message):
        if message.startswith("Copying cdm.person "):
            with pytest.raises(psycopg.errors.LockNotAvailable):
                connection.execute("TRUNCATE cdm.death")
            blocked_messages.append(message)

    with open_source(source, tmp_path, log_progress=truncate_after_first_table) as source_path:
        assert (source_path / "death.csv").read_text() == "person_id\n1\n"
    assert blocked_messages


def test_postgresql_is_read_only_even_through_a_view(connection, source, tmp_path):
    connection.execute(
        "CREATE SEQUENCE ids; CREATE VIEW cdm.person AS SELECT nextval('ids') AS person_id"
    )
    with pytest.raises(InputError, match="read-only transaction"), open_source(source, tmp_path):
        pass
    assert list(tmp_path.iterdir()) == []


def test_postgresql_schemas_views_and_types_are_read(connection, source, tmp_path):
    connection.execute(
        sql.SQL("ALTER DATABASE {} SET DateStyle = 'SQL, DMY'").format(
            sql.Identifier(connection.info.dbname)
        )
    )
    connection.execute(
        """CREATE MATERIALIZED VIEW cdm."MEASUREMENT" AS SELECT 1::numeric(9, 0) AS person_id,
            5 AS measurement_concept_id, DATE '2020-03-04' AS measurement_date,
            2.5::numeric(9, 3) AS value_as_number, E'é,"\\n' AS value_source_value;
        CREATE SCHEMA "v"" x"; CREATE VIEW "v"" x".concept AS SELECT 5 AS concept_id;
        CREATE SCHEMA results; CREATE TABLE results.cohort (subject_id int)"""
    )
    source += "&vocabulary_schema=v%22%20x&cohort_schema=results"
    with open_source(source, tmp_path) as source_path, open_workspace(tmp_path) as workspace:
        assert stat.S_IMODE(source_path.stat().st_mode) == 0o700
        export = OmopExport(source_path, workspace, encoding="latin-1")
        assert set(export.table_sources) == {"measurement", "concept"}
        assert [file.name for file in export.cohort_files] == ["The table results.cohort"]
        query = "SELECT measurement_date::TEXT, value_as_number, value_source_value FROM @rows"
        assert export.query_table("measurement", query).fetchall() == [("2020-03-04", 2.5, 'é,"\n')]
        with pytest.raises(InputError, match=r"^postgresql://\S+schema=cdm has no person table"):
            export.require_table("person")
    assert list(tmp_path.iterdir()) == []


def test_postgresql_password_is_in_no_stored_file_or_message(connection, source, tmp_path):
    export = write_export(
        tmp_path / "files", build_bleeding_records(range(1, 121)), is_minimal=True
    )
    for path in export.iterdir():
        load_table(connection, path)
    source, password = add_password(source)
    harness = ReleaseHarness(tmp_path)
    log_progress = harness.progress_messages.append
    with open_source(source, harness.store.root, log_progress=log_progress) as source_path:
        question = build_question("split.evaluation_share = 0.5")
        version = harness.release_source(source_path, question=question, synthetic=False)
        export_profile(harness.store, source_path, tmp_path / "a.json", log_progress=log_progress)
    assert "person.csv" in version.metadata.provenance.source_files
    stored_bytes = b"".join(read_files(tmp_path).values())
    assert b"?schema=cdm" in stored_bytes
    assert password.encode() not in stored_bytes
    assert password not in " ".join(harness.progress_messages)


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        ("schema=cdm", "schema=omop", "no schema omop. Its schemas are: cdm, public"),
        ("schema=cdm", "sslmode=disable", "names no schema"),
        ("schema=cdm", "schema=cdm&options=-crole%3Dpg_monitor", "permission denied"),
        ("/test_", "/absent_", "does not exist"),
        ("postgresql://", "mssql://", "must be a directory, a zip, or a URL"),
    ],
)
def test_postgresql_errors_name_the_cause_and_not_the_password(
    connection, source, tmp_path, old, new, expected_message
):
    connection.execute("CREATE TABLE cdm.person (person_id int)")
    source, password = add_password(source)
    source = source.replace(old, new)
    with pytest.raises(InputError, match=expected_message) as error, open_source(source, tmp_path):
        pass
    assert password not in "".join(traceback.format_exception(error.value))


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://user:a@{}@host/db?schema=cdm",
        "postgresql://user:a/{}@host/db?schema=cdm",
        "postgresql://user:1/{}@host/db?schema=cdm",
        "postgresql://user:a?{}@host/db?schema=cdm",
        "postgresql://user:%{}@host/db?schema=cdm",
        "postgresql://user:{}/db?schema=cdm",
        "postgresql://user:{}@[::1/db?schema=cdm",
        "postgresql://host/db?schema=cdm&password=a&{}",
        "postgresql://host/db?schema=cdm&pasword={}",
        "postgresql://host/db?schema=cdm?password={}",
        "postgresql://host/db;password={}?schema=cdm",
        "postgresql://host;password={}/db?schema=cdm",
    ],
)
def test_an_invalid_url_is_not_quoted(template):
    with pytest.raises(InputError, match="The database URL is not valid") as error:
        parse_database_url(template.format(PASSWORD))
    assert PASSWORD not in "".join(traceback.format_exception(error.value))


@pytest.mark.parametrize(
    ("template", "expected_url"),
    [
        ("postgresql://user:%40{}@host:5432/db?schema=cdm", "postgresql://host:5432/db?schema=cdm"),
        ("postgres://[::1]:1,b/db?password={}&schema=cdm", "postgres://[::1]:1,b/db?schema=cdm"),
        ("postgresql:///db?schema=cdm&host=/run&sslpassword={}", "postgresql:///db?schema=cdm"),
    ],
)
def test_the_public_url_has_no_credentials(template, expected_url):
    url = parse_database_url(template.format(PASSWORD))
    assert url.public_url == expected_url
    assert PASSWORD in url.conninfo
    assert PASSWORD not in repr(url)


@pytest.mark.parametrize(
    ("file_names", "expected_message"),
    [
        (["readme.txt"], "has none of the tables concept, "),
        (["CONCEPT.csv", "CONCEPT_ANCESTOR (1).csv"], r"CONCEPT_ANCESTOR \(1\).csv is not read"),
    ],
)
def test_an_unusable_vocabulary_is_rejected(tmp_path, file_names, expected_message):
    vocabulary = write_files(tmp_path / "vocabulary", dict.fromkeys(file_names, "concept_id\n1\n"))
    export = write_files(tmp_path / "export", {"person.csv": "person_id\n1\n"})
    with (
        open_source(str(export), tmp_path, vocabulary_path=vocabulary) as source_path,
        open_workspace(tmp_path) as workspace,
        pytest.raises(InputError, match=expected_message),
    ):
        OmopExport(source_path, workspace)


def test_postgresql_and_a_vocabulary_are_read_by_a_command(connection, source, tmp_path):
    connection.execute(
        """CREATE TABLE cdm.person AS SELECT 1 AS person_id, 1970 AS year_of_birth;
        CREATE TABLE cdm.concept AS SELECT 1 AS concept_id"""
    )
    vocabulary = write_files(tmp_path / "vocabulary", {"CONCEPT.csv": "concept_id\n1\n2\n3\n"})
    source, password = add_password(source)
    # As a file name, this URL would be too long.
    source += f"&application_name={'a' * 300}"
    result = CliRunner().invoke(
        build_app("data"),
        ["data", "check", source, "--vocabulary", str(vocabulary)],
        env={"HOUSECALL_SITE_STORE": str(tmp_path / "store")},
        catch_exceptions=False,
    )
    assert re.search(r"person\s+1\s+concept\s+3", result.stdout), result.output
    assert "Copying cdm.person (table 1 of 1): 1 rows" in result.output
    assert password not in result.output
    assert list((tmp_path / "store").iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("split --question mortality --out .", "is not empty"),
        ("split --question mortality --out split --vocabulary absent", "absent does not exist"),
        ("split --question question.toml --out split", "requires 3 later days"),
        ("split --question labels.toml --out split", "labels file, absent.csv, does not exist"),
        ("profile --out question.toml", "already a file"),
        ("twin --out twin", "not a URL"),
    ],
)
def test_arguments_are_checked_before_a_database_is_read(
    tmp_path, monkeypatch, arguments, expected_message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOUSECALL_SITE_STORE", str(tmp_path / "store"))
    monkeypatch.setattr(psycopg, "connect", lambda *_, **__: pytest.fail("The copy started."))
    write_question(tmp_path, build_definition(post_days=3))
    (tmp_path / "labels.toml").write_text(build_question_toml(outcome='labels = "absent.csv"'))
    arguments = ["data", *arguments.split(), f"postgresql://user:{PASSWORD}@host/db?schema=cdm"]
    with pytest.raises(InputError, match=expected_message) as error:
        CliRunner().invoke(build_app("data"), arguments, catch_exceptions=False)
    assert PASSWORD not in str(error.value)
