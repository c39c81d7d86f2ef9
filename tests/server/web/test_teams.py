"""Creating, joining and leaving teams, and the pages of teams and organizers."""

import re

from sqlmodel import select

from housecall_server.accounts import tokens
from housecall_server.models.accounts import Member
from tests.support.server_fixtures import on_sqlite
from tests.support.server_harness import TeamClient
from tests.support.web_client import WebClient, extract_issued_secret, extract_text


def list_members_by_team(server):
    teams = server.organizer.request_json("GET", "/api/challenges/c/teams")
    return {team["name"]: [member["name"] for member in team["members"]] for team in teams}


def test_a_user_is_in_one_team_per_challenge(server):
    server.add_challenge("d")
    user, link = (
        WebClient(server, "a").create_team("A"),
        WebClient(server, "b").create_team("B").create_invitation(),
    )
    assert user.post_team_form("Second").status_code == 409
    assert "one team per challenge" in extract_text(user.accept_invitation(link))
    user.create_team("Elsewhere", "d")
    # The rejected request did not consume the invitation.
    assert WebClient(server, "c").accept_invitation(link).status_code == 303
    assert list_members_by_team(server) == {"A": ["a"], "B": ["b", "c"]}


def test_an_invitation_works_once_and_for_a_week(server):
    founder, invitee = WebClient(server, "a").create_team("A"), WebClient(server, "c")
    used_link, expired_link = founder.create_invitation(), founder.create_invitation()
    WebClient(server, "b").accept_invitation(used_link)
    assert invitee.accept_invitation(used_link).status_code == 404
    server.advance_clock(days=7)
    assert invitee.accept_invitation(expired_link).status_code == 404


@on_sqlite
def test_joining_needs_the_current_terms(server):
    user = WebClient(server, "a")
    assert "accept the terms" in extract_text(user.post("/challenges/c/team", name="A"))
    server.update_rules(terms="Be kind.")
    stale_response = user.post(
        "/challenges/c/team", name="A", accepted=tokens.compute_sha256_hex("")
    )
    assert "terms changed" in extract_text(stale_response)
    user.create_team("A")
    server.update_rules(terms="Be quick.")
    assert "The terms have changed" in user.get_page_text("/challenges/c/team")
    user.submit_form("/challenges/c/team/terms", accepted=tokens.compute_sha256_hex("Be quick."))
    assert "The terms have changed" not in user.get_page_text("/challenges/c/team")


def test_leaving_revokes_tokens_and_is_rejected_once_the_team_has_used_hidden_data(server):
    founder, teammate = WebClient(server, "a").create_team("A"), WebClient(server, "b")
    teammate.join_team(founder)
    teammate_client, founder_client, unused_link = (
        teammate.create_team_client(),
        founder.create_team_client(),
        founder.create_invitation(),
    )
    teammate.submit_form("/challenges/c/team/leave")
    assert teammate_client("GET", "/api/me").status_code == 401
    assert teammate.accept_invitation(unused_link).status_code == 404
    founder_client.create_submission()
    assert founder.post("/challenges/c/team/leave").status_code == 409
    server.organizer.request_json("DELETE", "/api/challenges/c/teams/a/members/1")
    assert (list_members_by_team(server), founder_client("GET", "/api/me").status_code) == (
        {"A": []},
        401,
    )


def test_a_user_revokes_one_token_and_keeps_the_others(server):
    user = WebClient(server, "a").create_team("A")
    first_client, second_client = user.create_team_client(), user.create_team_client()
    user.submit_form(re.search(r"/account/tokens/\d+/revoke", user.get("/account").text)[0])
    assert [team("GET", "/api/me").status_code for team in (first_client, second_client)] == [
        401,
        200,
    ]


@on_sqlite
def test_users_can_be_invited_into_a_team_that_an_organizer_added(server):
    team = TeamClient(server, "Added")
    submission_id, user = team.create_submission(), WebClient(server, "a")
    user.accept_invitation(
        server.organizer.request_json("POST", "/api/challenges/c/teams/added/invitations")["path"]
    )
    user.put_approval(approved=True)
    assert f"No. {submission_id}" in user.get_page_text("/challenges/c/team")


def test_a_removed_organizer_loses_pages_tokens_and_invitations(server):
    user = WebClient(server, "a").grant_organizer_role("c")
    auth_headers = {"Authorization": f"Bearer {user.create_token('/challenges/c/manage/access')}"}
    link = extract_issued_secret(user.submit_form("/challenges/c/manage/access/invitations"))
    assert user.get("/api/challenges/c/teams", headers=auth_headers).status_code == 200
    server.organizer.request_json("DELETE", "/api/challenges/c/organizers/1")
    assert user.get("/challenges/c/manage").status_code == 403
    assert user.get("/api/challenges/c/teams", headers=auth_headers).status_code == 401
    assert user.post(link).status_code == 404


@on_sqlite
def test_a_removed_organizer_cannot_regain_access_through_links_that_they_created(server):
    removed_organizer, other_organizer = (
        WebClient(server, "a").grant_organizer_role(),
        WebClient(server, "b").grant_organizer_role(),
    )
    slug = TeamClient(server, "A").slug
    reset_link = extract_issued_secret(
        removed_organizer.submit_form("/server/resets", email=other_organizer.email)
    )
    invitation = extract_issued_secret(
        removed_organizer.submit_form(f"/challenges/c/manage/teams/{slug}/invitations")
    )
    other_organizer.submit_form("/server/organizers/1/remove")
    assert [removed_organizer.get(link).status_code for link in (reset_link, invitation)] == [
        404,
        404,
    ]


@on_sqlite
def test_a_challenge_can_be_restricted_to_the_teams_that_organizers_add(server):
    server.update_rules(takes_new_teams=False)
    assert "Only organizers add teams" in extract_text(WebClient(server, "a").post_team_form("A"))
    assert list_members_by_team(server) == {}


@on_sqlite
def test_a_baseline_is_added_under_a_name_and_removed_from_the_leaderboard(server):
    organizer = WebClient(server, "a").grant_organizer_role("c")
    organizer.submit_form(
        "/challenges/c/manage/submissions", bundled_model="age-sex", baseline="Simple"
    )
    server.worker.pass_dry_run()
    server.score_queued_runs(0.6)
    assert server.list_names_and_aurocs() == [("Simple", 0.6)]
    assert "Remove from the leaderboards" in organizer.get_page_text("/challenges/c/manage/teams")
    organizer.submit_form("/challenges/c/manage/teams/simple/standing", standing="disqualified")
    assert server.list_names_and_aurocs() == []


def test_an_unused_team_is_deleted_with_its_last_member(server):
    user = WebClient(server, "a").create_team("Misspelt")
    user.create_token()
    user.create_invitation()
    user.submit_form("/challenges/c/team/leave")
    assert list_members_by_team(server) == {}


@on_sqlite
def test_a_rejected_form_leaves_the_checkboxes_of_other_forms_unchanged(server):
    response = WebClient(server, "a").post("/account/password", old_password="wrong")
    assert 'name="wants_results" value="true" checked' in response.text


@on_sqlite
def test_an_organizer_can_cancel_a_rerun_and_lists_show_the_latest_score(server):
    organizer = WebClient(server, "a").grant_organizer_role("c")
    submission_id = server.submit_and_score(TeamClient(server, "A"), 0.6)
    server.release_data_version("v2")
    assert "Cancel" in organizer.get_page_text(f"/submissions/{submission_id}")
    server.score_queued_runs(0.8)
    assert "scored on v2, and 1 more 0.800" in organizer.get_page_text(
        "/challenges/c/manage/submissions"
    )


@on_sqlite
def test_a_form_that_is_sent_twice_submits_once(server):
    user = WebClient(server, "a").create_team("A")
    team = user.create_team_client()
    team.push_image()
    for _ in range(2):
        user.submit_form("/challenges/c/team/submissions", image="a/model:latest", key="k")
    assert len(team.request_json("GET", "/api/submissions")) == 1


@on_sqlite
def test_a_rejected_submission_says_why_and_keeps_its_description(server):
    server.update_rules(quota={"day": 0})
    user = WebClient(server, "a").create_team("A")
    user.create_team_client().push_image()
    fields = {"image": "a/model:latest", "description": "Two\r\nlines"}
    response = user.post("/challenges/c/team/submissions", **fields)
    assert (response.status_code, "used its quota" in response.text) == (429, True)
    assert "Two\nlines</textarea>" in response.text


@on_sqlite
def test_the_team_page_shows_quota_and_each_failure_has_a_hint(server):
    user = WebClient(server, "a").create_team("A")
    submission_id = user.create_team_client().create_submission()
    server.worker.pass_dry_run()
    server.worker.report_failure(server.worker.start_run("hidden"), "out_of_time")
    assert "one of up to three times, fixed when it starts" in user.get_page_text(
        f"/submissions/{submission_id}"
    )
    server.advance_clock(minutes=15)
    assert "Try fewer features" in user.get_page_text(f"/submissions/{submission_id}")
    assert "2 of 3 One more on 8 Jan 2030, 12:00 UTC" in user.get_page_text("/challenges/c/team")


@on_sqlite
def test_each_confirmation_button_opens_its_own_dialog(server):
    WebClient(server, "a").create_team("A").create_team_client()
    page = WebClient(server, "b").grant_organizer_role("c").get("/challenges/c/manage/teams")
    dialogs = re.findall(r'<div popover id="([^"]+)"[^>]* aria-label="([^"]+)"', page.text)
    assert {"Disqualify", "Withdraw approval"} < {label for _, label in dialogs}
    assert len(dict(dialogs)) == len(dialogs)


def test_the_default_terms_allow_an_export_and_earlier_defaults_are_not_current(server):
    user = WebClient(server, "owner").create_team("A")
    assert "export them" in user.get_page_text("/challenges/c/about")
    assert "The terms have changed" not in user.get_page_text("/challenges/c/team")
    with server.database.open_write_session() as session:
        # Housecall 0.3.0 stored an empty text for its own default terms.
        session.exec(select(Member)).one().terms = ""
    assert "The terms have changed" in user.get_page_text("/challenges/c/team")
