"""The backups that 0.3.0 wrote restore into an empty home."""

import os
import secrets
import shutil
from urllib.parse import urlsplit

import psycopg
import pytest

from tests.released.assertions import assert_includes
from tests.released.installation import load_expected
from tests.released.scenarios import collect_leaderboards

EXPECTED = load_expected("outputs")["values"]


@pytest.fixture(params=["sqlite", "postgresql"])
def database_environment(request):
    if request.param == "sqlite":
        yield {}
        return
    url = os.environ.get("TEST_POSTGRES_URL")
    if not url:
        pytest.skip("PostgreSQL tests: TEST_POSTGRES_URL is not set")
    name = f"test_{secrets.token_hex(6)}"
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
        yield {"HOUSECALL_DATABASE_URL": urlsplit(url)._replace(path=f"/{name}").geturl()}
        connection.execute(f"DROP DATABASE {name} WITH (FORCE)")


def read_tree(directory):
    """Return the mode and content of each path under `directory`, except for lock files."""
    return {
        path.relative_to(directory): (path.stat().st_mode, path.is_file() and path.read_bytes())
        for path in directory.rglob("*")
        if path.suffix not in (".lock", ".alive")
    }


def test_server_backup_restores_leaderboards_and_audit_log(installation, database_environment):
    installation.environment |= database_environment
    shutil.rmtree(installation.home / "server")
    installation.run_command("restore server-backup")
    assert_includes(installation.run_json("audit verify"), EXPECTED["server audit log"])
    with installation.run_server():
        assert_includes(collect_leaderboards(installation), EXPECTED["leaderboards"])


def test_site_backup_restores_files_and_audit_log(installation):
    site_store = installation.home / "site"
    original_store = site_store.rename(installation.directory / "original-site")
    installation.run_command("restore site-backup")
    for name in ("versions", "results", "halves", "reports"):
        actual, expected = read_tree(site_store / name), read_tree(original_store / name)
        assert expected
        assert actual == expected
    assert_includes(installation.run_json("audit verify --site"), EXPECTED["site audit log"])
