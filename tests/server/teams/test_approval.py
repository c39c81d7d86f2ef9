"""Nothing is pushed or run until an organizer has approved both the team and the person."""

import json

import pytest
from sqlmodel import select

from housecall_server.models.audit import AuditEntry
from tests.support.images import compute_digest
from tests.support.server_fixtures import on_sqlite
from tests.support.server_harness import TeamClient
from tests.support.web_client import WebClient, set_team_status

pytestmark = on_sqlite

TEAM_MESSAGE = "waits for an organizer's approval"
MEMBER_MESSAGE = "waiting for an organizer to approve you"


def assert_cannot_push_or_submit(client, expected_message):
    for response in (
        client("GET", "/api/me/can-submit?dry_run_only=true"),
        client("POST", f"{client.repository_path}/blobs/uploads/"),
        client.post_submission(image=compute_digest(b""), dry_run_only=True),
    ):
        assert (response.status_code, expected_message in response.text) == (403, True)
    assert expected_message in client.request_json("GET", "/api/me")["blocked_reason"]


@pytest.fixture
def founder(server):
    """Return the creator of the approved team `a`."""
    user = WebClient(server, "founder").create_team("A")
    set_team_status(server, "a", "approved")
    return user


def test_by_default_a_new_team_pushes_and_runs_nothing(server):
    user = WebClient(server, "a").create_team("A")
    team = user.create_team_client(approved=False)
    assert_cannot_push_or_submit(team, TEAM_MESSAGE)
    for path in ("/challenges/c/team", "/challenges/c/start"):
        page_text = user.get_page_text(path)
        assert ("cannot push or submit" in page_text, "--dry-run" in page_text) == (True, False)
    set_team_status(server, team.slug, "approved")
    server.submit_and_score(team)
    assert server.list_names_and_aurocs() == [("A", 0.7)]


def test_with_open_dry_runs_a_new_team_makes_only_dry_runs(server):
    organizer = WebClient(server, "organizer").grant_organizer_role("c")
    organizer.submit_form(
        "/challenges/c/manage/rules", name="c", title="T", takes_new_teams="on", open_dry_runs="on"
    )
    team = WebClient(server, "a").create_team("A").create_team_client(approved=False)
    assert "submit with --dry-run-only" in team.post_submission().text
    team.create_submission(dry_run_only=True)
    server.worker.pass_dry_run()
    assert server.worker.claim_run() is None


def test_closing_dry_runs_stops_those_of_pending_teams_and_no_others(server):
    server.update_rules(open_dry_runs=True)
    team = WebClient(server, "a").create_team("A").create_team_client(approved=False)
    submission_ids = [team.create_submission(dry_run_only=True) for _ in range(3)]
    run = server.worker.start_run("dry")
    approved_team = TeamClient(server, "B")
    approved_ids = [approved_team.create_submission(dry_run_only=True) for _ in range(3)]
    server.update_rules(open_dry_runs=False)
    assert not server.worker.send_heartbeat(run)
    server.worker.report_result(run, state="cancelled")
    for approved_id in approved_ids:
        run = server.worker.start_run("dry")
        assert run["submission"] == approved_id
        server.worker.report_scores(run)
    assert server.worker.claim_run() is None
    assert {team.get_submission(number)["state"] for number in submission_ids} == {"cancelled"}


def test_withdrawing_a_teams_approval_cancels_its_dry_runs(server):
    team = TeamClient(server, "A")
    submission_id = team.create_submission(dry_run_only=True)
    set_team_status(server, team.slug, "pending")
    assert team.get_submission(submission_id)["state"] == "cancelled"
    assert_cannot_push_or_submit(team, TEAM_MESSAGE)


def test_a_new_member_waits_until_an_organizer_approves_them_on_the_page(server, founder):
    server.update_rules(open_dry_runs=True)
    founder.create_team_client().create_submission(description="Our method")
    organizer = WebClient(server, "organizer").grant_organizer_role("c")
    member = WebClient(server, "b").join_team(founder, approved=False)
    client = member.create_team_client(approved=False)
    assert_cannot_push_or_submit(client, MEMBER_MESSAGE)
    assert client.request_json("GET", "/api/me")["quota"] is None
    page_text = member.get_page_text("/challenges/c/team")
    assert "you await approval" in page_text
    assert [text for text in ("No. 1", "a/model", founder.email) if text in page_text] == []
    assert "Until an organizer approves you" in member.get_page_text("/challenges/c/start")
    assert "1 team member awaits" in organizer.get_page_text("/challenges/c/manage")

    organizer.submit_form("/challenges/c/manage/teams/a/members/3/approval", approved="true")
    assert client.post_submission().status_code == 201
    assert "awaits" not in organizer.get_page_text("/challenges/c/manage")
    with server.database.open_read_session() as session:
        record = session.exec(select(AuditEntry).filter_by(action="member.changed")).one()
    details = json.loads(record.details)
    assert (record.actor, details["account_id"], details["approved"]) == ("account 2", 3, True)


def test_approving_or_reinstating_a_team_approves_only_its_creator(server):
    founder = WebClient(server, "a").create_team("A")
    WebClient(server, "b").join_team(founder, approved=False)
    for status in ("approved", "disqualified", "approved", "pending", "approved"):
        team = set_team_status(server, "a", status)
        assert [member["approved"] for member in team["members"]] == [True, False]


def test_an_organizers_invitation_does_not_approve_whoever_opens_it(server):
    TeamClient(server, "A")
    link = server.organizer.request_json("POST", "/api/challenges/c/teams/a/invitations")
    member = WebClient(server, "b")
    member.accept_invitation(link["path"])
    assert_cannot_push_or_submit(member.create_team_client(), MEMBER_MESSAGE)


def test_approval_is_lost_by_leaving_and_is_not_carried_between_teams(server, founder):
    member = WebClient(server, "b").join_team(founder)
    member.submit_form("/challenges/c/team/leave")
    member.create_team("B").create_team_client()
    member.submit_form("/challenges/c/team/leave")
    member.join_team(founder, approved=False)
    assert_cannot_push_or_submit(member.create_team_client(), MEMBER_MESSAGE)


def test_an_approved_account_cannot_take_another_address(server, founder):
    founder.submit_form("/account/profile", name="founder", email="other@example.org")
    assert founder.get_membership()[1]["email"] == "founder@example.org"


def test_a_waiting_member_can_leave_a_team_that_has_used_hidden_data(server, founder):
    founder.create_team_client().create_submission()
    member = WebClient(server, "b").join_team(founder, approved=False)
    assert member.post("/challenges/c/team/leave").status_code == 303


@pytest.mark.parametrize("action", ["unapprove", "remove", "leave"])
@pytest.mark.parametrize(("was_approved", "expected_status_code"), [(True, 401), (False, 200)])
def test_the_shared_token_is_revoked_when_an_approved_member_loses_the_teams_rights(
    server, founder, action, was_approved, expected_status_code
):
    shared_token = server.organizer.request_json("POST", "/api/challenges/c/teams/a/token")["token"]
    founder_client = founder.create_team_client()
    member = WebClient(server, "b").join_team(founder, approved=was_approved)
    if action == "unapprove":
        member.put_approval(approved=False).raise_for_status()
    elif action == "remove":
        server.organizer.request_json("DELETE", "/api/challenges/c/teams/a/members/2")
    else:
        member.submit_form("/challenges/c/team/leave")
    response = founder_client("GET", "/api/me", headers={"Authorization": f"Bearer {shared_token}"})
    assert response.status_code == expected_status_code
    assert founder_client("GET", "/api/me/can-submit").status_code == 204
