"""Registration, login sessions, passwords and the security headers of pages."""

import pytest
from sqlmodel import select

from housecall_server.accounts.rate_limits import get_client_network
from housecall_server.models.accounts import Account, LoginSession
from tests.support.server_fixtures import on_sqlite
from tests.support.web_client import PASSWORD, WebClient, extract_text


def sign_in(server, email, password=PASSWORD, path="/sign-in"):
    browser = WebClient(server)
    return browser, browser.post(path, email=email, password=password)


def test_a_new_server_has_no_account(server):
    with server.database.open_read_session() as session:
        assert session.exec(select(Account)).all() == []


def test_passwords_are_stored_as_argon2_and_cookies_as_hashes(server):
    user = WebClient(server, "a")
    with server.database.open_read_session() as session:
        assert session.exec(select(Account.password_hash)).one().startswith("$argon2id$")
        assert session.exec(select(LoginSession.digest)).one() != user.cookies["housecall"]


def test_an_address_signs_in_however_it_is_typed_and_registers_once(server):
    WebClient(server, "a")
    assert sign_in(server, " A@Example.ORG ")[0].is_signed_in
    second_response = WebClient(server).post(
        "/register", name="B", email="A@example.org", password=PASSWORD
    )
    assert second_response.status_code == 409


@on_sqlite
def test_a_password_with_accents_works_from_any_keyboard(server):
    WebClient(server).submit_form(
        "/register", name="A", email="a@example.org", password="caf\u00e9 au lait chaud"
    )
    assert sign_in(server, "a@example.org", "cafe\u0301 au lait chaud")[0].is_signed_in


@pytest.mark.parametrize(
    ("field", "value", "expected_message"),
    [
        ("password", "short", "needs 12"),
        ("password", "a" * 20, "too easy"),
        ("email", "nobody", "not an e-mail address"),
        ("email", "a\0@example.org", "not an e-mail address"),
        ("name", "a\0b", "control character"),
    ],
)
@on_sqlite
def test_a_rejected_registration_names_the_cause_and_keeps_all_but_the_password(
    server, field, value, expected_message
):
    fields = {"name": "Ada", "email": "ada@example.org", "password": PASSWORD} | {field: value}
    response = WebClient(server).post("/register", **fields)
    assert (response.status_code, expected_message in extract_text(response)) == (422, True)
    assert f'value="{fields["email"]}"' in response.text
    assert f'value="{fields["password"]}"' not in response.text


@on_sqlite
def test_a_wrong_password_and_an_unknown_address_get_the_same_response(server):
    WebClient(server, "a")
    responses = [sign_in(server, f"{name}@example.org", "wrong")[1] for name in "ab"]
    assert extract_text(responses[0]) == extract_text(responses[1])


@on_sqlite
def test_sign_in_is_blocked_after_five_failures_and_others_can_still_sign_in(server):
    first_user, second_user = WebClient(server, "a"), WebClient(server, "b")
    status_codes = [sign_in(server, first_user.email, "wrong")[1].status_code for _ in range(6)]
    assert status_codes == [422] * 5 + [429]
    assert "Try again in 15 min" in extract_text(sign_in(server, first_user.email)[1])
    assert all(sign_in(server, second_user.email)[0].is_signed_in for _ in range(6))


@on_sqlite
def test_registrations_from_one_address_are_rate_limited(server):
    browser = WebClient(server)
    fields = {"name": "A", "email": "a@example.org", "password": "short"}
    assert [browser.post("/register", **fields).status_code for _ in range(31)][-2:] == [422, 429]


def test_an_ipv6_network_counts_as_one_address():
    assert (
        get_client_network("2001:db8::1")
        == get_client_network("2001:db8::2")
        != get_client_network("2001:db8:1::1")
    )
    assert get_client_network("::ffff:192.0.2.1") == "192.0.2.1"


@on_sqlite
def test_on_a_remote_host_the_cookie_is_secure_and_http_only(server):
    cookie = (
        WebClient(server).get("/sign-in", headers={"Host": "example.org"}).headers["set-cookie"]
    )
    assert cookie.startswith("__Host-")
    assert all(keyword in cookie for keyword in ("Secure", "HttpOnly", "SameSite=lax"))


@on_sqlite
def test_a_form_sent_from_another_site_is_rejected_even_with_its_token(server):
    user = WebClient(server, "a")
    data, headers = {"form_token": user.csrf_token}, {"Sec-Fetch-Site": "same-site"}
    assert user.request("POST", "/sign-out", data=data, headers=headers).status_code == 403


@pytest.mark.parametrize(
    ("next_url", "expected_location"),
    [
        ("/challenges/c/team", "/challenges/c/team"),
        *[(url, "/") for url in ("//example.org", "https://example.org", "/\\example.org")],
        ("/.//example.org", "/"),
    ],
)
@on_sqlite
def test_signing_in_redirects_only_to_this_servers_pages(server, next_url, expected_location):
    email = WebClient(server, "a").email
    assert (
        sign_in(server, email, path=f"/sign-in?next={next_url}")[1].headers["location"]
        == expected_location
    )


def test_a_login_session_ends_on_signing_out_or_after_two_weeks(server):
    user = WebClient(server, "a")
    other_browser, cookie_copy = sign_in(server, user.email)[0], WebClient(server)
    cookie_copy.cookies.update(user.cookies)
    assert "Your account: a" in cookie_copy.get_page_text("/challenges/c")
    user.submit_form("/sign-out")
    assert (cookie_copy.is_signed_in, other_browser.is_signed_in) == (False, True)
    assert "Your account" not in cookie_copy.get_page_text("/challenges/c")
    server.advance_clock(days=14)
    assert not other_browser.is_signed_in


def test_a_new_password_needs_the_old_one_and_signs_other_browsers_out(server):
    user = WebClient(server, "a")
    other_browser, new_password = sign_in(server, user.email)[0], "another long password"
    assert (
        user.post("/account/password", old_password="no", password=new_password).status_code == 422
    )
    user.submit_form("/account/password", old_password=PASSWORD, password=new_password)
    assert (user.is_signed_in, other_browser.is_signed_in) == (True, False)
    assert sign_in(server, user.email, new_password)[0].is_signed_in


def test_a_reset_link_works_once_and_revokes_all_other_credentials(server):
    intruder = WebClient(server, "a").create_team("A")
    team, invitation = intruder.create_team_client(), intruder.create_invitation()
    path = server.organizer.request_json("POST", "/api/resets", {"email": intruder.email})["path"]
    owner = WebClient(server)
    assert owner.post(path, password="short").status_code == 422
    owner.submit_form(path, password="another long password")
    assert (owner.is_signed_in, intruder.is_signed_in) == (True, False)
    assert team("GET", "/api/me").status_code == 401
    assert [owner.get(link).status_code for link in (path, invitation)] == [404, 404]


@on_sqlite
def test_a_reset_link_expires_and_is_not_an_invitation(server):
    user = WebClient(server, "a")
    path = server.organizer.request_json("POST", "/api/resets", {"email": user.email})["path"]
    assert user.post(path.replace("reset", "invitations")).status_code == 404
    server.advance_clock(hours=2)
    assert user.get(path).status_code == 404


@on_sqlite
def test_pages_forbid_inline_code_other_hosts_and_frames(server):
    for path in ("/", "/challenges/c", "/challenges/nope"):
        policy = WebClient(server).get(path).headers["content-security-policy"]
        assert "default-src 'none'" in policy
        assert "frame-ancestors 'none'" in policy
        assert not any(keyword in policy for keyword in ("unsafe", "http", "*", "data:"))
