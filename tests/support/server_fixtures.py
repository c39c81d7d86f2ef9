"""Fixtures that provide a running server and a browser."""

import os
import secrets
import shutil
from contextlib import contextmanager

import psycopg
import pytest
from sqlalchemy import make_url

from housecall_server.app import open_database
from housecall_server.settings import ServerSettings
from tests.support import browser as support_browser
from tests.support.server_harness import ServerHarness

_dialects_by_name = {}
_compiled_statements = {}


@contextmanager
def create_postgres_database(template="template1"):
    """Yield the URL of a new copy of the database `template`, and drop the copy afterwards."""
    admin_url = os.environ.get("TEST_POSTGRES_URL")
    if not admin_url:
        pytest.skip("PostgreSQL tests: TEST_POSTGRES_URL is not set")
    name = f"test_{secrets.token_hex(6)}"
    with psycopg.connect(admin_url, autocommit=True) as admin_connection:
        admin_connection.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
        yield make_url(admin_url).set(database=name).render_as_string(hide_password=False)
        admin_connection.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture(scope="session")
def migrated_server_directory(tmp_path_factory):
    settings = ServerSettings(home=tmp_path_factory.mktemp("migrated"))
    open_database(settings).close()
    return settings.server_directory


@pytest.fixture(scope="session")
def migrated_postgres_name(tmp_path_factory):
    with create_postgres_database() as url:
        settings = ServerSettings(home=tmp_path_factory.mktemp("migrated"), database_url=url)
        open_database(settings).close()
        yield make_url(url).database


@pytest.fixture(params=["sqlite", "postgresql"])
def settings(request, tmp_path):
    """Yield a server's settings. The database is empty unless the test also uses `server`.

    For `server`, the database is a copy of a migrated one, since copying is faster than migrating.
    """
    needs_schema = "server" in request.fixturenames
    if request.param == "sqlite":
        settings = ServerSettings(home=tmp_path, max_image_mb=1)
        if needs_schema:
            template_directory = request.getfixturevalue("migrated_server_directory")
            shutil.copytree(template_directory, settings.server_directory)
        yield settings
        return
    template = request.getfixturevalue("migrated_postgres_name") if needs_schema else "template1"
    with create_postgres_database(template) as url:
        yield ServerSettings(home=tmp_path, max_image_mb=1, database_url=url)


def share_compiled_statements(engine):
    """Make `engine` reuse the SQL statements that the engines of earlier tests compiled.

    The dialect object is part of the cache's key, so the engines share that object too.
    """
    engine.dialect = _dialects_by_name.setdefault(engine.name, engine.dialect)
    engine.update_execution_options(compiled_cache=_compiled_statements)


@pytest.fixture
def server(settings):
    """Yield a server with an open challenge on real data and one registered worker."""
    harness = ServerHarness(settings)
    share_compiled_statements(harness.database.engine)
    with harness.run_server() as server:
        server.create_default_challenge()
        yield server


on_sqlite = pytest.mark.parametrize("settings", ["sqlite"], indirect=True)


@pytest.fixture(scope="module")
def browser():
    if not support_browser.find_chromium_executable():
        pytest.skip("Browser tests: chromium is not on PATH")
    with support_browser.launch_browser() as browser:
        yield browser
