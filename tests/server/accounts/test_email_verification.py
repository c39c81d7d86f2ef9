"""Verification of e-mail addresses, on a server that sends e-mail."""

import pytest

from housecall_server.models.accounts import Account
from tests.support.web_client import WebClient, extract_text, set_team_status


@pytest.fixture
def settings(mail_settings):
    return mail_settings


def test_a_user_creates_a_team_only_after_opening_the_link_which_works_once(server, inbox):
    user = WebClient(server, "a")
    assert "First verify your e-mail address" in user.get_page_text("/challenges/c/team")
    assert user.post_team_form("A").status_code == 403
    link_path = inbox.pop_link(user.email, "/verify")
    # Mail scanners request links, so a GET must not use the link.
    assert "Verify my address" in user.get_page_text(link_path)
    user.submit_form(link_path)
    assert user.post(link_path).status_code == 404
    assert user.create_team("A").get_membership()[1]["email_verified"]


def test_a_link_expires_after_a_day_and_is_sent_again_within_a_rate_limit(server, inbox):
    user = WebClient(server, "a")
    expired_path = inbox.pop_link(user.email, "/verify")
    server.advance_clock(days=1)
    assert user.post(expired_path).status_code == 404
    assert [user.post("/account/verification").status_code for _ in range(3)] == [303, 303, 429]
    user.verify_email(inbox)
    assert user.post(inbox.pop_link(user.email, "/verify")).status_code == 404
    assert "already verified" in extract_text(user.post("/account/verification"))


def test_the_owner_of_an_address_cannot_verify_a_strangers_account_but_can_take_it_over(
    server, inbox
):
    stranger, owner = WebClient(server, "victim"), WebClient(server)
    owner.email = stranger.email
    link_path = inbox.pop_link(owner.email, "/verify")
    assert owner.post(link_path).headers["location"].startswith("/sign-in")
    assert WebClient(server, "other").post(link_path).status_code == 403
    assert stranger.post_team_form("A").status_code == 403

    owner.submit_form("/forgot", email=owner.email)
    owner.submit_form(inbox.pop_link(owner.email, "/reset"), password="another long password")
    owner.submit_form("/account/verification")
    owner.verify_email(inbox).create_team("A")
    assert not stranger.is_signed_in


def test_an_account_from_before_verification_keeps_its_rights_and_gains_none(server, inbox):
    founder = WebClient(server, "a").verify_email(inbox).create_team("A")
    team = founder.create_team_client()
    member = WebClient(server, "b").verify_email(inbox).join_team(founder, approved=False)
    WebClient(server, "c").verify_email(inbox).create_team("C")
    organizer = WebClient(server, "organizer").verify_email(inbox).grant_organizer_role("c")
    with server.database.open_write_session() as session:
        for account_id in (1, 2, 3):
            session.get_one(Account, account_id).email_verified = False

    assert team.post_submission().status_code == 201
    assert organizer.get_page_text("/challenges/c/manage/teams").count("not verified") == 3
    assert "b@example.org is not verified" in member.put_approval(approved=True).text
    for status in ("pending", "disqualified"):
        set_team_status(server, "c", status)
        with pytest.raises(AssertionError, match=r"c@example\.org is not verified"):
            set_team_status(server, "c", "approved")
    member.submit_form("/account/verification")
    assert member.verify_email(inbox).put_approval(approved=True).status_code == 200
