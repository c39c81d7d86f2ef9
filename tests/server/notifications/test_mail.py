import re

import pytest

from housecall_server.notifications import run_results
from housecall_server.settings import ServerSettings
from tests.support.server_harness import format_day_timestamp
from tests.support.web_client import WebClient, extract_text, set_team_status


@pytest.fixture
def settings(mail_settings):
    return mail_settings


def send_results(server):
    run_results.send_pending_result_emails(server.database, server.context.mailer, server.now)


def create_approved_team(server, inbox, name="A"):
    user = WebClient(server, "a").verify_email(inbox).create_team(name)
    team = user.create_team_client()
    assert inbox.pop_emails()[0]["Subject"] == "[c] Your team is approved"
    return user, team


def test_a_reset_link_is_emailed_with_the_public_url(server, inbox):
    user, browser = WebClient(server, "a").verify_email(inbox), WebClient(server)
    responses = [
        browser.submit_form("/forgot", email=recipient)
        for recipient in ("nobody@example.org", user.email)
    ]
    assert responses[0].headers["location"] == responses[1].headers["location"]
    (message,) = inbox.pop_emails()
    assert (message["To"], inbox) == (user.email, [])
    path = re.search(r"http://challenge.example.org(/reset/\w+)", message.get_content())[1]
    browser.submit_form(path, password="another long password")
    assert browser.is_signed_in


def test_reset_emails_are_rate_limited_per_account(server):
    user = WebClient(server, "a")
    responses = [user.post("/forgot", email=user.email) for _ in range(4)]
    assert "too many reset requests" in extract_text(responses[-1])


def test_a_result_is_mailed_once_at_its_tick_rounded_and_as_text(server, inbox):
    name = "<b>=?utf-8?q?=0ABcc:_x@example.org?="
    _, team = create_approved_team(server, inbox, name)
    team.create_submission()
    server.worker.pass_dry_run()
    server.worker.report_scores(
        server.worker.start_run("hidden"), 0.776543, 0.123456, spread=0.0001
    )
    send_results(server)
    assert inbox == []
    server.advance_clock(minutes=15)
    send_results(server)
    send_results(server)
    (message,) = inbox
    assert message["Subject"] == "[c] Submission 1 is scored"
    assert (message.get_content_type(), message["Bcc"]) == ("text/plain", None)
    assert f"Team: {name}" in message.get_content()
    assert "AUROC 0.777 (0.77-0.78)" in message.get_content()


def test_a_failure_is_mailed_with_a_hint_once_the_smtp_server_recovers(server, inbox):
    create_approved_team(server, inbox)[1].create_submission()
    server.worker.report_failure(server.worker.start_run("dry"), "out_of_memory")
    inbox.is_busy = True
    send_results(server)
    inbox.is_busy = False
    send_results(server)
    assert ["only the columns" in message.get_content() for message in inbox] == [True]


def test_nothing_is_mailed_for_a_sealed_final_or_to_someone_who_opted_out(server, inbox):
    phases = [
        {"name": "open", "closes": format_day_timestamp(2)},
        {"name": "end", "closes": format_day_timestamp(3), "final": True},
    ]
    server.update_rules(phases=phases)
    user, team = create_approved_team(server, inbox)
    user.submit_form("/account/profile", name="a")
    server.submit_and_score(team)
    send_results(server)
    user.submit_form("/account/profile", name="a", wants_results="true")
    server.advance_clock(days=4)
    server.release_data_version("last", phase="end")
    assert len(server.score_queued_runs(0.6)) == 1
    send_results(server)
    set_team_status(server, team.slug, "approved")
    assert inbox == []


def test_a_member_is_mailed_nothing_until_approved(server, inbox):
    founder, team = create_approved_team(server, inbox)
    member = WebClient(server, "b").verify_email(inbox).join_team(founder, approved=False)
    server.submit_and_score(team)
    send_results(server)
    assert [message["To"] for message in inbox] == [founder.email]
    member.put_approval(approved=True)
    message = inbox.pop_emails(2)[1]
    assert (message["To"], message["Subject"]) == (member.email, "[c] You are approved")


def test_smtp_url_requires_public_url():
    with pytest.raises(ValueError, match="needs public_url"):
        ServerSettings(smtp_url="smtp://127.0.0.1", mail_from="a@example.org")
