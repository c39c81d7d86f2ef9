"""The roles that may use each route, and a client for each role.

A role is a kind of token, or a user in one state of approval. The server must send e-mail.
"""

import re

from sqlmodel import select

from housecall_server.models.accounts import Token
from housecall_server.models.challenges import DataVersion
from housecall_server.models.reports import SiteReport
from housecall_server.models.runs import Run
from tests.support.images import compute_digest
from tests.support.server_harness import WorkerClient
from tests.support.web_client import WebClient, set_team_status

OWNER, OTHER_TEAM = {"participant"}, {"another team"}
TEAMS, SERVER_ORGANIZER = OWNER | OTHER_TEAM, {"server's organizer"}
ORGANIZERS = {"organizer"} | SERVER_ORGANIZER
ANY_ORGANIZER = ORGANIZERS | {"another challenge's organizer"}
SITE = {"site"}
ANY_SITE = SITE | {"another site"}
DRY_RUN_HOST = {"dry-run host"}
WORKERS = ANY_SITE | DRY_RUN_HOST | {"another site's dry-run host"}
# Both are in the participant's team, which is approved.
WAITING_MEMBERS = {"new member", "member whose approval was withdrawn"}
BLOCKED_TEAMS = {"pending team", "disqualified team"}
MEMBERS = TEAMS | BLOCKED_TEAMS | WAITING_MEMBERS
UNVERIFIED_USER = {"user with an unverified address"}
VERIFIED_USERS = MEMBERS | ANY_ORGANIZER
ALL_ROLES = VERIFIED_USERS | UNVERIFIED_USER | WORKERS | {"visitor"}

# Upper-case path segments are placeholders, which `RoleClients.resolve_path` fills in.
_ROUTES_BY_ROLES = [
    (
        ALL_ROLES,
        """
        GET /api/openapi.json  GET /health  GET /static  GET /api/challenges  GET /api/challenges/c
        GET /api/challenges/c/synthetic.zip  GET /api/challenges/c/leaderboard
        GET /api/challenges/c/leaderboard.csv  GET /api/challenges/c/comparisons
        GET /api/challenges/c/entries/N
        GET /  GET /challenges/c  GET /challenges/c/comparisons  GET /challenges/c/history
        GET /challenges/c/entries/N  GET /challenges/c/about  GET /challenges/c/start
        GET /register  POST /register  GET /sign-in  POST /sign-in  POST /sign-out
        GET /forgot  POST /forgot  GET /reset/SECRET  POST /reset/SECRET  GET /invitations/SECRET
        """,
    ),
    (set(), "GET /metrics"),
    (VERIFIED_USERS | WORKERS, "GET /api/me"),
    (
        VERIFIED_USERS | UNVERIFIED_USER,
        """
        GET /account  POST /account/profile  POST /account/password  POST /account/verification
        GET /challenges/c/team
        """,
    ),
    (UNVERIFIED_USER, "GET /verify/SECRET  POST /verify/SECRET"),
    (VERIFIED_USERS, "POST /invitations/SECRET  POST /challenges/c/team"),
    # A user who may read no report gets an empty list.
    (VERIFIED_USERS - WAITING_MEMBERS, "GET /api/submissions  GET /api/challenges/c/reports"),
    (
        MEMBERS,
        """
        GET /v2/  POST /challenges/c/team/terms  POST /challenges/c/team/tokens
        POST /challenges/c/team/leave
        """,
    ),
    (
        TEAMS | BLOCKED_TEAMS,
        """
        POST /api/layers/search  GET /api/me/storage  POST /api/me/storage/prune
        POST /challenges/c/team/about  POST /challenges/c/team/invitations
        POST /challenges/c/team/prune
        """,
    ),
    (TEAMS, "GET /api/me/can-submit  POST /challenges/c/team/submissions"),
    (TEAMS | ORGANIZERS, "POST /api/challenges/c/submissions"),
    (
        OWNER,
        """
        POST /account/tokens/N/revoke  POST /v2/REPO/blobs/uploads/  GET /v2/REPO/blobs/uploads/ID
        DELETE /v2/REPO/blobs/uploads/ID  PATCH /v2/REPO/blobs/uploads/ID
        PUT /v2/REPO/blobs/uploads/ID  GET /v2/REPO/blobs/DIGEST  GET /v2/REPO/manifests/latest
        PUT /v2/REPO/manifests/latest  GET /v2/REPO/tags/list
        """,
    ),
    (
        OWNER | ORGANIZERS,
        """
        GET /api/submissions/N  GET /api/submissions/N/log  POST /api/submissions/N/cancel
        POST /api/submissions/N/choose  PUT /api/submissions/N/description
        GET /submissions/N  GET /submissions/N/log  POST /submissions/N/cancel
        POST /submissions/N/choose  POST /submissions/N/description
        """,
    ),
    (
        ORGANIZERS,
        """
        PUT /api/challenges/c  POST /api/challenges/c/unseal  GET /api/challenges/c/overview
        GET /api/challenges/c/teams  POST /api/challenges/c/teams
        POST /api/challenges/c/teams/ours/token  PUT /api/challenges/c/teams/ours/standing
        POST /api/challenges/c/teams/ours/invitations  DELETE /api/challenges/c/teams/ours/members/N
        PUT /api/challenges/c/teams/ours/members/N/approval
        GET /api/challenges/c/organizers  POST /api/challenges/c/organizers/invitations
        DELETE /api/challenges/c/organizers/N  GET /api/challenges/c/reports/v1
        POST /api/submissions/N/rerun  POST /api/submissions/N/refund
        POST /submissions/N/rerun  POST /submissions/N/refund  GET /challenges/c/reports/local/v1
        GET /challenges/c/manage  POST /challenges/c/manage/unseal
        GET /challenges/c/manage/teams  POST /challenges/c/manage/teams
        POST /challenges/c/manage/teams/ours/standing  POST /challenges/c/manage/teams/ours/token
        POST /challenges/c/manage/teams/ours/invitations
        POST /challenges/c/manage/teams/ours/members/N/remove
        POST /challenges/c/manage/teams/ours/members/N/approval
        GET /challenges/c/manage/submissions  POST /challenges/c/manage/submissions
        GET /challenges/c/manage/rules  POST /challenges/c/manage/rules
        GET /challenges/c/manage/access  POST /challenges/c/manage/access/invitations
        POST /challenges/c/manage/access/organizers/N/remove
        POST /challenges/c/manage/access/tokens
        """,
    ),
    (
        SERVER_ORGANIZER,
        """
        POST /api/challenges  POST /api/sites  GET /api/organizers  POST /api/organizers/invitations
        DELETE /api/organizers/N  POST /api/resets  GET /server  GET /server/new  POST /server/new
        POST /server/sites  POST /server/resets  POST /server/invitations
        POST /server/organizers/N/remove  POST /server/tokens
        """,
    ),
    (WORKERS, "POST /api/site/hello  POST /api/site/claim"),
    (ANY_SITE, "POST /api/site/models"),
    (SITE | DRY_RUN_HOST, "PUT /api/site/versions/c/v1/synthetic.zip"),
    (
        SITE,
        """
        POST /api/site/runs/RUN/heartbeat  POST /api/site/runs/RUN/report
        GET /api/site/runs/RUN/blobs/DIGEST  POST /api/site/versions
        POST /api/site/versions/c/v1/withdraw  POST /api/site/versions/c/v1/purge
        POST /api/site/rosters  POST /api/site/reports/approved  POST /api/site/ensembles
        POST /api/site/ensembles/manifest  GET /api/site/models/SCOREDRUN/blobs/DIGEST
        """,
    ),
]
# Routes of the table above, for other resources. `RUN` is a dry run that a worker with the site's
# token holds, and `OWNRUN` is a dry run that the dry-run host holds.
_ROUTE_VARIANTS_BY_ROLES = [
    (
        SITE | DRY_RUN_HOST,
        """
        POST /api/site/runs/OWNRUN/heartbeat  POST /api/site/runs/OWNRUN/report
        GET /api/site/runs/OWNRUN/blobs/DIGEST  POST /api/site/versions?for-dry-runs
        POST /api/site/versions/c/dry/withdraw  POST /api/site/versions/c/dry/purge
        """,
    ),
    (
        SITE,
        """
        POST /api/site/runs/HIDDENRUN/heartbeat  POST /api/site/runs/HIDDENRUN/report
        GET /api/site/runs/HIDDENRUN/blobs/DIGEST
        """,
    ),
    ({"another team"}, "POST /v2/theirs/model/blobs/uploads/"),
    (set(), "POST /v2/pending/model/blobs/uploads/  POST /v2/disqualified/model/blobs/uploads/"),
]


def _index_roles_by_route(routes_by_roles):
    return {
        route: roles
        for roles, routes in routes_by_roles
        for route in re.findall(r"[A-Z]+ /\S*", routes)
    }


ALLOWED_ROLES_BY_ROUTE = _index_roles_by_route(_ROUTES_BY_ROLES)
ALLOWED_ROLES_BY_ROUTE_VARIANT = _index_roles_by_route(_ROUTE_VARIANTS_BY_ROLES)


class RoleClients:
    """A web client and an API token for each role, and a resource for each route's path."""

    def __init__(self, server, inbox):
        def register_user(name):
            return WebClient(server, name).verify_email(inbox)

        server.add_challenge("d")
        owner = register_user("owner").create_team("Ours")
        rival = register_user("rival").create_team("Theirs")
        self._team = owner.create_team_client()
        self._api_tokens = {
            "participant": self._team.token,
            "another team": rival.create_team_client().token,
            "site": server.site.token,
            "another site": server.add_site("elsewhere").token,
            "dry-run host": server.dry_run_host.token,
            "another site's dry-run host": server.add_site("elsewhere", dry_runs_only=True).token,
        }
        self.web_clients = {role: WebClient(server) for role in WORKERS | {"visitor"}}
        self.web_clients |= {"participant": owner, "another team": rival}
        for role, challenge_name, token_page_path in [
            ("organizer", "c", "/challenges/c/manage/access"),
            ("another challenge's organizer", "d", "/challenges/d/manage/access"),
            ("server's organizer", None, "/server"),
        ]:
            user = register_user(f"of-{challenge_name}".lower()).grant_organizer_role(
                challenge_name
            )
            self.web_clients[role] = user
            self._api_tokens[role] = user.create_token(token_page_path)
        withdrawn_member = register_user("withdrawn").join_team(owner)
        for role, user in {
            "new member": register_user("new").join_team(owner, approved=False),
            "member whose approval was withdrawn": withdrawn_member,
            "pending team": register_user("pending").create_team("Pending"),
            "disqualified team": register_user("disqualified").create_team("Disqualified"),
        }.items():
            self.web_clients[role], self._api_tokens[role] = user, user.create_token()
        withdrawn_member.put_approval(approved=False).raise_for_status()
        set_team_status(server, "disqualified", "disqualified")
        unverified_user = WebClient(server, "unverified")
        self.web_clients["user with an unverified address"] = unverified_user
        self._link_paths = {"verify": inbox.pop_link(unverified_user.email, "/verify")}
        self._csrf_tokens = {role: client.csrf_token for role, client in self.web_clients.items()}
        self._create_resources(server, owner, rival)

    def _create_resources(self, server, owner, rival):
        server.update_rules(quota={"day": 10})
        assert server.submit_and_score(self._team) == 1
        for _ in range(3):
            self._team.create_submission()
        server.worker.pass_dry_run()
        with server.database.open_read_session() as session:
            scored_run_name = session.exec(select(Run.name).filter_by(kind="hidden")).first()
        self._runs = {
            "SCOREDRUN": {"run": scored_run_name},
            "HIDDENRUN": WorkerClient(server, "hidden", takes=["hidden"]).start_run("hidden"),
            "RUN": server.worker.start_run("dry"),
            "OWNRUN": WorkerClient(server, "dry", takes=["dry"]).start_run("dry"),
        }
        reset_link = server.organizer.request_json("POST", "/api/resets", {"email": rival.email})
        self._link_paths["reset"] = reset_link["path"]
        self._link_paths["invitations"] = owner.create_invitation()
        self._zip_upload = {"content": b"zip", "params": {"digest": compute_digest(b"zip")}}
        server.site.request_json(
            "PUT", "/api/site/versions/c/dry/synthetic.zip", **self._zip_upload
        )
        with server.database.open_write_session() as session:
            self._token_id = session.exec(select(Token.id).filter_by(account_id=1)).one()
            version_id = session.exec(select(DataVersion.id).filter_by(name="v1")).first()
            session.add(
                SiteReport(
                    version_id=version_id,
                    approved_at=server.now,
                    state="",
                    digest=compute_digest(b""),
                    html=b"<p>",
                )
            )

    def resolve_path(self, path):
        """Return `path` with its placeholders replaced, so that it names an existing resource."""
        if "/ID" in path:
            return self._team.begin_upload()
        if "SECRET" in path:
            return self._link_paths[path.split("/")[1]]
        # The owner's account and first submission both have the ID 1.
        resource_id = 1
        if "/tokens/N" in path:
            resource_id = self._token_id
        elif "/organizers/N" in path:
            resource_id = 3 if "/challenges/" in path else 5
        values = {
            "N": resource_id,
            "REPO": "ours/model",
            **{placeholder: run["run"] for placeholder, run in self._runs.items()},
            "DIGEST": self._team.image.digest,
        }
        path = path.replace("/static", "/static/style.css").replace("v1/synth", "dry/synth")
        return re.sub(r"\b[A-Z]+\b", lambda match: str(values[match[0]]), path)

    def is_denied(self, route, role):
        """Request the route with the role's cookie and token, and return whether it is denied."""
        method, path = route.split()
        client, token = self.web_clients[role], self._api_tokens.get(role)
        options = {"json": _build_request_body(path, role)}
        if path.endswith("synthetic.zip") and method == "PUT":
            options = self._zip_upload
        elif method == "POST" and not path.startswith(("/api/", "/v2/")):
            options = {"data": {"form_token": self._csrf_tokens[role], **_build_form(path)}}
        original_cookies = dict(client.cookies)
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        response = client.request(method, self.resolve_path(path), headers=headers, **options)
        client.cookies.clear()
        client.cookies.update(original_cookies)
        assert response.status_code < 500, (route, role)
        is_sent_to_sign_in = response.headers.get("location", "").startswith("/sign-in?next")
        return response.status_code in (401, 403, 404) or is_sent_to_sign_in


def _build_form(path):
    """Return a valid form for a page whose service denies access only after validation."""
    form_by_path_suffix = {
        "c/team": {"name": "New"},
        "team/about": {"team_description": "Ours"},
        "team/submissions": {"image": "x!"},
    }
    return next((form for suffix, form in form_by_path_suffix.items() if path.endswith(suffix)), {})


def _build_request_body(path, role):
    """Return a valid body for a route whose service denies access only after validation."""
    digest = compute_digest(b"")
    version = {"challenge": "c", "version": "v1"}
    scores = {
        "auroc": 1,
        "auprc": 1,
        "auroc_resamples": [1] * 1000,
        "auprc_low": 0,
        "auprc_high": 0,
    }
    ensemble = {"state": digest, "method": "rank average", "teams": 2, "scores": scores}
    registration = {"name": "v9", "digest": digest, "synthetic": True, "for_dry_runs": False}
    body_by_path_suffix = {
        "c/submissions": {"image": "x!"} if role in MEMBERS else {"bundled_model": "m"},
        "description": {"description": ""},
        "heartbeat": {"attempt": 1},
        "RUN/report": {"attempt": 1, "state": "cancelled"},
        "site/versions": {"challenge": "c"} | registration,
        "for-dry-runs": {"challenge": "c"} | registration | {"for_dry_runs": True},
        "rosters": version,
        "ensembles/manifest": version,
        "approved": version | {"state": digest, "html": "<p>"},
        "ensembles": version | ensemble,
    }
    return next(
        (body for suffix, body in body_by_path_suffix.items() if path.endswith(suffix)), None
    )
