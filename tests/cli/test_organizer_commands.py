"""The commands with which organizers manage teams, organizers and accounts."""

import json

import pytest
from typer.testing import CliRunner

from housecall_cli.client.credentials import load_credentials
from housecall_cli.main import build_app
from housecall_core.errors import InputError
from tests.support.server_fixtures import on_sqlite
from tests.support.web_client import WebClient, set_team_status

pytestmark = on_sqlite


@pytest.fixture
def run_command(server, monkeypatch):
    """Return a function that runs a command as the organizer and returns its output."""
    monkeypatch.setenv("HOUSECALL_SERVER_URL", server.url)
    monkeypatch.setenv("HOUSECALL_TOKEN", server.organizer.token)

    def run_command(*arguments):
        result = CliRunner().invoke(build_app(arguments[0]), arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.stdout

    return run_command


def test_team_status_and_members_can_be_changed(server, run_command):
    name, slug = "[red]<b>=1", "red-b-1"
    WebClient(server, "a").create_team(name)
    assert all(text in run_command("team", "list") for text in (name, "pending", "a@example.org"))
    assert run_command("team", "approve", slug) == f"{name} is approved.\n"
    assert run_command("team", "unapprove", slug, "--json")["standing"] == "pending"
    WebClient(server, "b").accept_invitation(run_command("team", "invite", slug, "--json")["url"])
    run_command("team", "remove-member", "A@example.org")
    team = run_command("team", "disqualify", slug, "--json")
    assert team["standing"] == "disqualified"
    assert [member["name"] for member in team["members"]] == ["b"]
    with pytest.raises(InputError, match="is in no team"):
        run_command("team", "remove-member", "a@example.org")


@pytest.mark.parametrize(
    ("scope_flags", "admin_path"), [((), "/challenges/c/manage"), (("--server-wide",), "/server")]
)
def test_organizers_are_invited_listed_and_removed(server, run_command, scope_flags, admin_path):
    user = WebClient(server, "a")
    user.submit_form(run_command("organizer", "invite", *scope_flags).strip())
    assert user.get(admin_path).status_code == 200
    assert user.email in run_command("organizer", "list", *scope_flags)
    run_command("organizer", "remove", user.email, *scope_flags)
    assert user.get(admin_path).status_code == 403
    with pytest.raises(InputError, match="is not an organizer"):
        run_command("organizer", "remove", user.email, *scope_flags)


def test_account_reset_creates_a_link_on_a_server_without_mail(server, run_command):
    anonymous_user = WebClient(server)
    assert "Ask an organizer" in anonymous_user.get_page_text("/forgot")
    reset_url = run_command("account", "reset", WebClient(server, "a").email).strip()
    anonymous_user.submit_form(reset_url, password="another long password")
    assert anonymous_user.is_signed_in


@pytest.mark.usefixtures("run_command")
def test_approving_a_team_names_who_can_submit_and_who_waits(server):
    WebClient(server, "b").join_team(WebClient(server, "a").create_team("A"), approved=False)
    result = CliRunner().invoke(build_app("team"), ["team", "approve", "a"])
    message = " ".join(result.stderr.split())
    assert "a <a@example.org> can push and submit." in message
    assert "b <b@example.org> needs a separate approval." in message


def test_members_who_wait_are_listed_approved_and_unapproved(server, run_command):
    member = WebClient(server, "b").join_team(
        WebClient(server, "a").create_team("A"), approved=False
    )
    client = member.create_team_client()
    assert run_command("team", "list").count("awaits") == 1
    assert run_command("team", "approve-member", "B@example.org") == (
        "b is approved as a member of A, which is approved.\n"
    )
    assert client("GET", "/api/me/can-submit").status_code == 204
    run_command("team", "unapprove-member", member.email)
    assert client("GET", "/api/me/can-submit").status_code == 403


@pytest.mark.parametrize("is_founder", [True, False])
def test_a_waiting_participant_is_told_why_before_anything_is_built(
    server, run_command, monkeypatch, tmp_path, is_founder
):
    user = WebClient(server, "a").create_team("A")
    if not is_founder:
        set_team_status(server, "a", "approved")
        user = WebClient(server, "b").join_team(user, approved=False)
    expected_message = "waits for an organizer's approval" if is_founder else "to approve you"
    monkeypatch.delenv("HOUSECALL_TOKEN")
    monkeypatch.setenv("HOUSECALL_HOME", str(tmp_path / "participant"))
    result = CliRunner().invoke(build_app("login"), ["login", server.url], user.create_token())
    assert (result.exit_code, expected_message in " ".join(result.stderr.split())) == (0, True)
    # A build of this directory, which does not exist, would fail with another error.
    with pytest.raises(InputError, match=expected_message):
        run_command("submit", str(tmp_path / "model"), "--dry-run-only")


def test_logging_in_with_a_dry_run_token_removes_the_sites_token_from_the_host(
    server, run_command, monkeypatch, tmp_path
):
    dry_run_token = run_command("site", "add", "local", "--dry-runs-only").strip()
    monkeypatch.setenv("HOUSECALL_HOME", str(tmp_path / "host"))
    run_command("login", server.url, "--token", server.site.token)
    assert "for dry runs only" in run_command("login", server.url, "--token", dry_run_token)
    saved_tokens = {
        role: saved.token for role, saved in load_credentials(tmp_path / "host").items()
    }
    assert saved_tokens == {"site": dry_run_token}
