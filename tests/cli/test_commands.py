"""Commands that call the API, run as processes against one real server, without Docker."""

import os
import pty
import stat

import pytest

from housecall_cli.sample_data import write_synthetic_split
from tests.support.stack import CliUser, Stack


@pytest.fixture(scope="module")
def stack(tmp_path_factory, small_split):
    hidden_split = tmp_path_factory.mktemp("hidden")
    write_synthetic_split(hidden_split, patient_count=400, seed=2)
    with Stack(tmp_path_factory.mktemp("stack")).start_services() as stack:
        stack.create_challenge(dry_run_split=small_split, hidden_split=hidden_split)
        yield stack


@pytest.fixture
def user(tmp_path):
    return CliUser(tmp_path / "home")


def test_login_verifies_the_token_and_saves_it_in_a_private_file(stack, user):
    token = stack.add_team("Pasters").token
    result = user("login", stack.url, "--token", "hc_wrong", expected_exit_code=1)
    assert "not known" in result.stderr
    result = user("login", f"{stack.url}/challenges/c", input=f" {token}\r\n")
    assert "team Pasters" in result.stdout
    assert stat.S_IMODE((user.home / "logins.json").stat().st_mode) == 0o600
    assert "3 of 3 left" in user("status").stdout


@pytest.mark.parametrize("url", ["example.org", "http://[::1", "http://a..b", "{url}/api"])
def test_login_reports_an_invalid_address(stack, user, url):
    result = user("login", url.format(url=stack.url), "--token", "t", expected_exit_code=1)
    assert "address" in result.stderr


def test_saved_token_is_not_sent_to_another_server(stack, user):
    user("login", stack.url, "--token", stack.add_team("Careful").token)
    environment = {"HOUSECALL_SERVER_URL": stack.url.replace("127.0.0.1", "localhost")}
    assert "Log in first" in user("status", expected_exit_code=1, env=environment).stderr


def test_leaderboard_needs_no_login(stack, user):
    assert user.run_json("leaderboard", "--server", stack.url) == {
        "challenge": "c",
        "site": stack.site_name,
        "version": "v1",
        "final": False,
        "withdrawn": False,
        "closed": False,
        "entries": [],
        "ensemble": None,
    }


def test_name_that_resembles_rich_markup_is_printed_verbatim(stack):
    stack.add_team("[red]:smile:[/]")
    assert "[red]:smile:[/]" in stack.organizer("team", "list").stdout


def test_challenge_file_may_have_a_byte_order_mark_and_crlf(stack, tmp_path):
    text = f'\ufeffname = "c"\r\ntitle = "Défi"\r\nsite = "{stack.site_name}"\r\n'
    (tmp_path / "challenge.toml").write_bytes(text.encode())
    assert stack.organizer.run_json("challenge", "update", cwd=tmp_path)["title"] == "Défi"


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b'name = "c\n', "line 1"),
        (b'name = "c"\ntitle = "T"\n[quota]\nday = -1\n', "quota.day"),
        ('name = "c"\ntitle = "Défi"\n'.encode("cp1252"), "not UTF-8"),
    ],
)
def test_invalid_challenge_file_is_reported_with_the_cause(
    stack, tmp_path, content, expected_message
):
    (tmp_path / "c.toml").write_bytes(content)
    result = stack.organizer("challenge", "create", tmp_path / "c.toml", expected_exit_code=1)
    assert expected_message in result.stderr


def test_challenge_update_warns_of_a_site_without_a_worker(stack, tmp_path):
    text = f'name = "c"\ntitle = "T"\nsite = "{stack.site_name}"\n'
    (tmp_path / "challenge.toml").write_text(f'{text}further_sites = ["nroth"]\n')
    assert "site add nroth" in stack.organizer("challenge", "update", cwd=tmp_path).stderr
    (tmp_path / "challenge.toml").write_text(text)
    assert "nroth" not in stack.organizer("challenge", "update", cwd=tmp_path).stderr


def test_withdraw_asks_for_confirmation_on_a_terminal(stack):
    original_listing = stack.operator.run_json("data", "list")
    version_name = original_listing["versions"][-1]["name"]
    controller_descriptor, terminal_descriptor = pty.openpty()
    with (
        os.fdopen(controller_descriptor, "wb", buffering=0) as controller,
        os.fdopen(terminal_descriptor) as stdin,
    ):
        controller.write(b"n\n")
        result = stack.operator("data", "withdraw", version_name, stdin=stdin, expected_exit_code=1)
    assert "Permanently withdraw" in result.stderr
    assert stack.operator.run_json("data", "list") == original_listing


def test_variable_overrides_the_settings_file_and_an_unknown_key_is_reported(stack, user, tmp_path):
    settings_path = tmp_path / "housecall.toml"
    settings_path.write_text('server_url = "not a url"\n')
    environment = {"HOUSECALL_CONFIG": str(settings_path), "HOUSECALL_SERVER_URL": stack.url}
    assert user.run_json("leaderboard", env=environment)["challenge"] == "c"
    settings_path.write_text("hold_second = 0\n")
    result = user("leaderboard", env=environment, expected_exit_code=1)
    assert "hold_second: there is no such key" in result.stderr
