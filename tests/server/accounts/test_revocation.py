"""A loss of rights takes effect immediately, in every server process and in open requests."""

import copy
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import httpx
import pytest
from sqlmodel import select

from housecall_server.api import registry as registry_routes
from housecall_server.api import uploads
from housecall_server.models.registry import Tag
from housecall_server.submissions import service as submission_service
from tests.support.server_fixtures import on_sqlite
from tests.support.server_harness import ServerHarness, TeamClient
from tests.support.web_client import WebClient, set_team_status


@pytest.fixture
def second_server(server, settings):
    """Yield another application on the same database. Its clock is stopped, so nothing expires."""
    with ServerHarness(settings).run_server() as second_server:
        yield second_server


def copy_client(client, server):
    """Return a client that sends the same token or cookies to `server`."""
    client_copy = copy.copy(client)
    client_copy.server = server
    return client_copy


def test_a_team_member_loses_each_right_at_once_in_another_process(server, second_server):
    user = WebClient(server, "a").create_team("A")
    team = user.create_team_client()
    team.push_image()
    team = copy_client(team, second_server)

    def submit():
        return team.post_submission(dry_run_only=True).status_code

    for status in ("pending", "disqualified"):
        assert submit() == 201
        set_team_status(server, "a", status)
        assert submit() == 403
        set_team_status(server, "a", "approved")
    assert submit() == 201
    user.put_approval(approved=False)
    assert submit() == 403
    user.put_approval(approved=True)
    assert submit() == 201
    user.submit_form(re.search(r"/account/tokens/\d+/revoke", user.get("/account").text)[0])
    assert submit() == 401
    team.token = user.create_token()
    assert submit() == 201
    server.organizer.request_json("DELETE", "/api/challenges/c/teams/a/members/1")
    assert submit() == 401


@on_sqlite
def test_a_replaced_site_token_claims_nothing_in_another_process(server, second_server):
    worker = copy_client(server.worker, second_server)
    assert worker.claim_run() is None
    server.organizer.request_json("POST", "/api/sites?replace=true", {"name": "local"})
    assert worker("POST", "/api/site/claim", {"worker": "w"}).status_code == 401


def test_a_cached_page_is_not_served_after_a_role_or_the_login_session_ends(server, second_server):
    user = WebClient(server, "reader").grant_organizer_role("c")
    remote_user = copy_client(user, second_server)
    remote_user.cookies = httpx.Cookies(user.cookies)
    assert "Manage" in remote_user.get_page_text("/challenges/c")
    server.organizer.request_json("DELETE", "/api/challenges/c/organizers/1")
    page_text = remote_user.get_page_text("/challenges/c")
    assert ("Manage" in page_text, "reader" in page_text) == (False, True)
    user.submit_form("/sign-out")
    assert "reader" not in remote_user.get_page_text("/challenges/c")


def signal_on_call(monkeypatch, module, function_name):
    """Return an event that is set when the function is called."""
    event, function = threading.Event(), getattr(module, function_name)

    def set_event_and_call(*arguments, **options):
        event.set()
        return function(*arguments, **options)

    monkeypatch.setattr(module, function_name, set_event_and_call)
    return event


@on_sqlite
@pytest.mark.parametrize(
    ("method", "path_suffix", "body", "expected_status_code"),
    [("POST", "token", None, 401), ("PUT", "standing", {"standing": "disqualified"}, 403)],
)
def test_a_manifest_whose_upload_began_before_the_revocation_is_not_stored(
    server, monkeypatch, method, path_suffix, body, expected_status_code
):
    team = TeamClient(server, "A")
    manifest = team.push_image().manifest
    authorized_event = signal_on_call(monkeypatch, registry_routes, "read_request_body")

    def stream_manifest():
        yield manifest[:1]
        assert authorized_event.wait(20)
        server.organizer.request_json(method, f"/api/challenges/c/teams/a/{path_suffix}", body)
        yield manifest[1:]

    assert team.put_manifest(stream_manifest(), "new").status_code == expected_status_code
    with server.database.open_read_session() as session:
        assert session.exec(select(Tag.name)).all() == ["latest"]


@on_sqlite
def test_a_blob_upload_stops_at_the_revocation_before_its_body_ends(server, monkeypatch):
    team = TeamClient(server, "A")
    upload_path = team.begin_upload()
    monkeypatch.setattr(uploads, "_MAX_BATCH_SECONDS", 0)
    authorized_event = signal_on_call(monkeypatch, registry_routes, "append_request_body")
    with closing(HTTPConnection(server.url.removeprefix("http://"), timeout=20)) as connection:
        headers = {"Authorization": f"Bearer {team.token}", "Content-Length": "100"}
        connection.request("PATCH", upload_path, headers=headers)
        assert authorized_event.wait(20)
        team.token = server.organizer.request_json("POST", "/api/challenges/c/teams/a/token")[
            "token"
        ]
        connection.send(b"1 of 2 chunks")
        assert connection.getresponse().status == 401
    assert team.request_json("GET", "/api/me/storage")["used_bytes"] == 0


@on_sqlite
def test_a_long_poll_returns_nothing_after_approval_is_withdrawn(server, monkeypatch):
    user = WebClient(server, "a").create_team("A")
    team = user.create_team_client()
    submission = team.get_submission(team.create_submission())
    waiting_event = signal_on_call(monkeypatch, submission_service, "wait_for_submission_change")
    query = {"seen": submission["revision"], "wait": 30}
    with ThreadPoolExecutor() as executor:
        poll = executor.submit(team, "GET", "/api/submissions/1", params=query)
        assert waiting_event.wait(20)
        user.put_approval(approved=False)
        server.worker.pass_dry_run()
        assert poll.result().status_code == 403
