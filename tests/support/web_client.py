"""An HTTP client that acts as a user's browser: it keeps cookies and submits forms."""

import html
import re

import httpx

from housecall_server.accounts import tokens
from tests.support.server_harness import ApiClient, TeamClient

PASSWORD = "four unrelated words here"


def extract_text(response):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.text)).split())


def extract_issued_secret(response):
    """Return the token or link that the page has just issued."""
    return html.unescape(re.search(r'<div class="command"><pre>(.*?)</pre>', response.text)[1])


class WebClient:
    def __init__(self, server, name=None):
        self.server = server
        self.cookies = httpx.Cookies()
        if name:
            self.email = f"{name}@example.org"
            self.submit_form("/register", name=name, email=self.email, password=PASSWORD)

    def request(self, method, path, **options):
        request = httpx.Request(
            method, httpx.URL(self.server.url).join(path), cookies=self.cookies, **options
        )
        response = self.server.http_client.send(request)
        # All users share the harness's HTTP client, so it must not keep cookies.
        self.server.http_client.cookies.clear()
        self.cookies.extract_cookies(response)
        return response

    def get(self, path, **options):
        return self.request("GET", path, **options)

    def get_page_text(self, path):
        response = self.get(path)
        assert response.status_code == 200, extract_text(response)
        return extract_text(response)

    @property
    def csrf_token(self):
        return re.search(r'name="form_token" value="(\w+)"', self.get("/sign-in").text)[1]

    def post(self, path, /, **fields):
        return self.request("POST", path, data={"form_token": self.csrf_token} | fields)

    def submit_form(self, path, /, **fields):
        response = self.post(path, **fields)
        assert response.status_code in (200, 303), extract_text(response)
        return response

    @property
    def is_signed_in(self):
        return self.get("/account").status_code == 200

    def _build_terms_acceptance_fields(self, challenge):
        rules = self.server.anonymous_client.request_json("GET", f"/api/challenges/{challenge}")
        return {"accepted": tokens.compute_sha256_hex(rules["terms"])}

    def post_team_form(self, name, challenge="c"):
        return self.post(
            f"/challenges/{challenge}/team",
            name=name,
            **self._build_terms_acceptance_fields(challenge),
        )

    def create_team(self, name, challenge="c"):
        assert self.post_team_form(name, challenge).status_code == 303
        return self

    def create_invitation(self, challenge="c"):
        """Return the path of a new invitation to the user's team."""
        response = self.submit_form(f"/challenges/{challenge}/team/invitations")
        return httpx.URL(extract_issued_secret(response)).path

    def accept_invitation(self, invitation_url, challenge="c"):
        return self.post(invitation_url, **self._build_terms_acceptance_fields(challenge))

    def join_team(self, teammate, *, approved=True):
        """Accept an invitation from `teammate`, and have an organizer approve the user."""
        assert self.accept_invitation(teammate.create_invitation()).status_code == 303
        if approved:
            self.put_approval(approved=True).raise_for_status()
        return self

    def get_membership(self):
        """Return the user's team in the challenge `c`, and the user's entry among its members."""
        teams = self.server.organizer.request_json("GET", "/api/challenges/c/teams")
        return next(
            (team, member)
            for team in teams
            for member in team["members"]
            if member["email"] == self.email
        )

    def put_approval(self, *, approved):
        """Set the user's approval as an organizer, and return the response."""
        team, member = self.get_membership()
        path = f"/api/challenges/c/teams/{team['slug']}/members/{member['id']}/approval"
        return self.server.organizer("PUT", path, {"approved": approved})

    def verify_email(self, inbox):
        self.submit_form(inbox.pop_link(self.email, "/verify"))
        return self

    def grant_organizer_role(self, challenge=None):
        scope = f"/challenges/{challenge}" if challenge else ""
        link = self.server.organizer.request_json("POST", f"/api{scope}/organizers/invitations")
        self.submit_form(link["path"])
        return self

    def create_token(self, page_path="/challenges/c/team"):
        return extract_issued_secret(self.submit_form(f"{page_path}/tokens", token_name="laptop"))

    def create_team_client(self, challenge="c", *, approved=True):
        """Return an API client for the user's team, with a new personal token."""
        team = MemberTeamClient(self.server, self.create_token(f"/challenges/{challenge}/team"))
        if approved:
            set_team_status(self.server, team.slug, "approved", challenge)
        return team


class MemberTeamClient(TeamClient):
    def __init__(self, server, token):
        ApiClient.__init__(self, server, token)
        team = self.request_json("GET", "/api/me")["team"]
        self.slug, self.challenge = team["slug"], team["challenge"]
        self.repository_path, self.image = f"/v2/{self.slug}/model", None


def set_team_status(server, slug, status, challenge="c"):
    path = f"/api/challenges/{challenge}/teams/{slug}/standing"
    return server.organizer.request_json("PUT", path, {"standing": status})
