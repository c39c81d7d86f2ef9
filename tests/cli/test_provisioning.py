"""Tokens that `serve`, `token` and the Compose set-up issue directly in the database."""

import json
import stat
from contextlib import closing

import pytest
from typer.testing import CliRunner

from housecall_cli import compose
from housecall_cli.client.credentials import Credentials, load_credentials, save_credentials
from housecall_cli.commands import serve
from housecall_cli.main import build_app
from housecall_cli.settings import load_settings
from housecall_core.schemas.accounts import Role
from housecall_core.validation import read_toml
from housecall_server.accounts.provisioning import get_or_issue_local_token, is_valid_local_token
from housecall_server.app import open_database

SERVER_URL = "http://127.0.0.1:8000"


@pytest.fixture
def local_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("HOUSECALL_HOME", str(tmp_path))
    return load_settings()


@pytest.fixture
def database(local_settings):
    with closing(open_database(local_settings)) as database:
        yield database


@pytest.mark.parametrize(
    ("role", "other_role"), [(Role.ORGANIZER, Role.SITE), (Role.SITE, Role.ORGANIZER)]
)
def test_saved_token_is_reused_only_if_it_is_valid_for_the_role(database, role, other_role):
    token = get_or_issue_local_token(database, role, "hc_unknown")
    assert is_valid_local_token(database, role, token)
    assert get_or_issue_local_token(database, role, token) == token
    assert get_or_issue_local_token(database, other_role, token) != token


def test_token_command_revokes_other_tokens_only_with_replace(database):
    def issue_token(*flags):
        result = CliRunner().invoke(build_app("token"), ["token", "--json", *flags])
        return json.loads(result.stdout)["token"]

    def list_valid_tokens():
        return [token for token in tokens if is_valid_local_token(database, Role.ORGANIZER, token)]

    tokens = [issue_token(), issue_token()]
    assert list_valid_tokens() == tokens
    tokens.append(issue_token("--replace"))
    assert list_valid_tokens() == tokens[-1:]


@pytest.mark.parametrize(
    ("saved_url", "is_replaced"), [("http://127.0.0.1:1", True), ("https://other.test", False)]
)
def test_serve_replaces_unknown_credentials_only_if_they_are_for_this_machine(
    local_settings, database, saved_url, is_replaced
):
    saved_credentials = Credentials(server_url=saved_url, token="hc_unknown")
    save_credentials(local_settings.home, Role.SITE, saved_credentials)
    environment = serve._build_worker_environment(local_settings, database, SERVER_URL)
    token = environment["HOUSECALL_SITE_TOKEN"]
    assert is_valid_local_token(database, Role.SITE, token)
    expected = Credentials(server_url=SERVER_URL, token=token) if is_replaced else saved_credentials
    assert load_credentials(local_settings.home)[Role.SITE] == expected


def test_compose_steps_are_idempotent_and_write_world_readable_files(
    database, tmp_path, monkeypatch
):
    secrets_directory = tmp_path / "secrets"
    monkeypatch.setattr(compose, "_SECRETS_DIRECTORY", secrets_directory)
    for name in ("postgres", "redis", "server", "worker"):
        (secrets_directory / name).mkdir(parents=True)

    def run_steps():
        compose.create_secrets()
        compose.provision_site_token()
        return {path: path.read_text() for path in secrets_directory.glob("*/*")}

    text_by_path = run_steps()
    assert run_steps() == text_by_path
    assert {stat.S_IMODE(path.stat().st_mode) for path in text_by_path} == {0o644}
    token = read_toml(secrets_directory / "worker/housecall.toml")["site_token"]
    assert is_valid_local_token(database, Role.SITE, token)


def test_a_local_worker_that_takes_only_dry_runs_gets_the_dry_run_token(
    database, tmp_path, monkeypatch
):
    monkeypatch.setattr(compose, "_SECRETS_DIRECTORY", tmp_path)
    (tmp_path / "worker").mkdir()
    compose.provision_site_token()
    monkeypatch.setenv("HOUSECALL_TAKES", "dry")
    compose.provision_site_token()
    environment = serve._build_worker_environment(load_settings(), database, SERVER_URL)
    for token in (
        read_toml(tmp_path / "worker/housecall.toml")["site_token"],
        environment["HOUSECALL_SITE_TOKEN"],
    ):
        assert is_valid_local_token(database, Role.DRY_RUN_HOST, token)
