"""A real server on loopback with a fake clock, and API clients for each role."""

import asyncio
import secrets
import socket
import threading
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import cached_property

import httpx
import numpy as np
import uvicorn

from housecall_core import oci
from housecall_core.schemas.accounts import Role
from housecall_core.schemas.teams import TeamStatus
from housecall_server.accounts import tokens
from housecall_server.app import create_app
from housecall_server.challenges import repository as challenge_repository
from housecall_server.moderation import actions as moderation_actions
from housecall_server.phases import rotation
from housecall_server.runs import lifecycle
from housecall_server.teams import repository as team_repository
from housecall_stats.bootstrap.evaluation import BootstrapScores
from housecall_worker.egress.run_reporter import serialize_scores
from tests.support.images import build_fake_image, compute_digest

START_TIME = datetime(2030, 1, 7, 12, tzinfo=UTC)


def format_day_timestamp(day_offset):
    return (START_TIME + timedelta(days=day_offset)).isoformat()


def build_two_phases(*, first_overrides=None, final_overrides=None):
    return [
        {"name": "open", "closes": format_day_timestamp(10), **(first_overrides or {})},
        {
            "name": "final",
            "closes": format_day_timestamp(11),
            "final": True,
            **(final_overrides or {}),
        },
    ]


class _EventDrivenServer(uvicorn.Server):
    async def main_loop(self):
        """Wait for `stop_event`, which returns sooner than uvicorn's polling loop."""
        await asyncio.to_thread(self.stop_event.wait)


class ApiClient:
    def __init__(self, server, token=None):
        self.server = server
        self.token = token

    def __call__(self, method, path, json=None, *, headers=None, **options):
        authorization_header = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        headers = authorization_header | (headers or {})
        return self.server.http_client.request(method, path, json=json, headers=headers, **options)

    def request_json(self, method, path, json=None, **options):
        response = self(method, path, json, **options)
        assert response.is_success, response.text
        return response.json() if response.content else None


class TeamClient(ApiClient):
    def __init__(self, server, name, challenge="c"):
        team = server.organizer.request_json(
            "POST", f"/api/challenges/{challenge}/teams", {"name": name}
        )
        super().__init__(server, team["token"])
        self.slug, self.challenge = team["slug"], challenge
        self.repository_path = f"/v2/{self.slug}/model"
        self.image = None

    def begin_upload(self):
        return self("POST", f"{self.repository_path}/blobs/uploads/").headers["Location"]

    def upload_blob(self, content):
        return self(
            "PUT", self.begin_upload(), content=content, params={"digest": compute_digest(content)}
        )

    def put_manifest(self, content, reference="latest", media_type=oci.MANIFEST_MEDIA_TYPE):
        path = f"{self.repository_path}/manifests/{reference}"
        return self("PUT", path, content=content, headers={"Content-Type": media_type})

    def push_image(self, image=None, tag="latest"):
        image = image or build_fake_image()
        self.upload_blob(image.layer).raise_for_status()
        self.upload_blob(image.config).raise_for_status()
        self.put_manifest(image.manifest, tag).raise_for_status()
        self.image = image
        return image

    def post_submission(self, **fields):
        fields["image"] = fields.get("image") or (self.image or self.push_image()).digest
        return self("POST", f"/api/challenges/{self.challenge}/submissions", fields)

    def create_submission(self, **fields):
        response = self.post_submission(**fields)
        assert response.status_code == 201, response.text
        return response.json()["id"]

    def get_submission(self, submission_id):
        return self.request_json("GET", f"/api/submissions/{submission_id}")

    def cancel_submission(self, submission_id):
        return self.request_json("POST", f"/api/submissions/{submission_id}/cancel")

    def set_status(self, status):
        with self.server.database.open_write_session() as session:
            team = team_repository.get_team(
                session, challenge_repository.get_challenge(session, self.challenge), self.slug
            )
            moderation_actions.apply_team_status(session, team, TeamStatus(status), self.server.now)

    def get_remaining_quota(self, window="day"):
        return self.request_json("GET", "/api/me")["quota"][window]["left"]


def build_scores(auroc=0.7, auprc=0.3, *, seed=0, spread=0.02):
    noise = np.random.default_rng(seed).normal(0, spread, 1000)
    scores = BootstrapScores(auroc, auprc, (auroc + noise).clip(0, 1), (auprc + noise).clip(0, 1))
    return serialize_scores(scores).model_dump()


class WorkerClient(ApiClient):
    def __init__(self, server, name="w", *, token=None, host=None, **registration_fields):
        if token is None:
            takes_only_dry_runs = registration_fields.get("takes") == ["dry"]
            token = (server.dry_run_host if takes_only_dry_runs else server.site).token
        super().__init__(server, token)
        self.name = name
        self.registration = {
            "worker": name,
            "host": compute_digest((host or name).encode()),
            "platform": "linux/amd64",
            "slots": 1,
            "takes": ["dry", "hidden"],
            "sandboxed": True,
            "hold_seconds": 900,
        } | registration_fields
        self.register_worker()

    def register_worker(self, **registration_fields):
        self.registration |= registration_fields
        self.request_json("POST", "/api/site/hello", self.registration)

    def claim_run(self, **fields):
        return self.request_json("POST", "/api/site/claim", {"worker": self.name, **fields})

    def send_heartbeat(self, run, **fields):
        path = f"/api/site/runs/{run['run']}/heartbeat"
        return self.request_json("POST", path, {"attempt": run["attempt"], **fields})["go_on"]

    def start_run(self, kind, **fields):
        run = self.claim_run(**fields)
        assert run["kind"] == kind
        assert self.send_heartbeat(run, starting=True)
        return run

    def report_result(self, run, **fields):
        path = f"/api/site/runs/{run['run']}/report"
        self.request_json("POST", path, {"attempt": run["attempt"], **fields})

    def report_scores(self, run, *values, **options):
        self.report_result(run, state="scored", scores=build_scores(*values, **options))

    def report_failure(self, run, reason="crashed", **fields):
        self.report_result(run, state="failed", reason=reason, **fields)

    def pass_dry_run(self):
        self.report_scores(self.start_run("dry"))


class ServerHarness:
    def __init__(self, settings):
        self.now = START_TIME
        self.app = create_app(settings, clock=lambda: self.now)
        self.database = self.context.unit_of_work.database

    @property
    def context(self):
        return self.app.state.context

    @contextmanager
    def run_server(self):
        server = _EventDrivenServer(uvicorn.Config(self.app, log_config=None, access_log=False))
        server.stop_event = threading.Event()
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            thread = threading.Thread(target=server.run, args=([listener],))
            thread.start()
            try:
                with httpx.Client(base_url=self.url, timeout=60, verify=False) as self.http_client:
                    yield self
            finally:
                server.stop_event.set()
                thread.join()

    def create_organizer_and_site(self):
        with self.database.open_write_session() as session:
            self.organizer = ApiClient(self, tokens.issue_token(session, Role.ORGANIZER))
        self.anonymous_client = ApiClient(self)
        self.site = self.add_site("local")

    def create_default_challenge(self):
        self.create_organizer_and_site()
        self.add_challenge("c")
        self.worker = WorkerClient(self)

    @cached_property
    def dry_run_host(self):
        """A client with the dry-run token of the site `local`."""
        return self.add_site("local", dry_runs_only=True)

    def add_site(self, name, **fields):
        site = self.organizer.request_json("POST", "/api/sites", {"name": name, **fields})
        return ApiClient(self, site["token"])

    def add_challenge(self, name, *, site_client=None, **rules):
        self.organizer.request_json(
            "POST", "/api/challenges", {"name": name, "title": "A title", **rules}
        )
        self.release_data_version(
            "dry", challenge=name, site_client=site_client, synthetic=True, for_dry_runs=True
        )
        self.release_data_version("v1", challenge=name, site_client=site_client)

    def release_data_version(
        self,
        name,
        *,
        challenge="c",
        site_client=None,
        synthetic=False,
        for_dry_runs=False,
        **notice_fields,
    ):
        notice = {
            "challenge": challenge,
            "name": name,
            "digest": compute_digest(secrets.token_bytes()),
        }
        flags = {"synthetic": synthetic, "for_dry_runs": for_dry_runs}
        (site_client or self.site).request_json(
            "POST", "/api/site/versions", notice | flags | notice_fields
        )

    def update_rules(self, **rules):
        return self.organizer("PUT", "/api/challenges/c", {"name": "c", "title": "T", **rules})

    def advance_clock(self, **duration):
        self.now += timedelta(**duration)

    def reclaim_expired_leases(self):
        with self.database.open_write_session() as session:
            lifecycle.reclaim_expired_leases(session, self.now)

    def submit_and_score(self, team, *values, **options):
        """Submit, pass the dry run, score the hidden run and advance past its hold."""
        submission_id = team.create_submission()
        self.worker.pass_dry_run()
        self.worker.report_scores(self.worker.start_run("hidden"), *values, **options)
        self.advance_clock(minutes=30)
        return submission_id

    def reconcile_runs(self):
        with self.database.open_write_session() as session:
            rotation.reconcile_runs(
                session, challenge_repository.get_challenge(session, "c"), self.now
            )

    def score_queued_runs(self, *aurocs):
        """Score every queued hidden run, and advance the clock until the results are visible."""
        self.reconcile_runs()
        scored_runs = []
        for auroc in aurocs:
            if scored_runs:
                self.advance_clock(minutes=30)  # A held run occupies its slot until it is shown.
            scored_runs.append(self.worker.start_run("hidden"))
            self.worker.report_scores(scored_runs[-1], auroc)
        self.advance_clock(minutes=30)
        assert self.worker.claim_run() is None
        return scored_runs

    def list_names_and_aurocs(self, **query):
        return [(entry["name"], entry["auroc"]) for entry in self.list_leaderboard_entries(**query)]

    def get_overview(self, challenge="c"):
        return self.organizer.request_json("GET", f"/api/challenges/{challenge}/overview")

    def list_leaderboard_entries(self, **query):
        return self.anonymous_client.request_json(
            "GET", "/api/challenges/c/leaderboard", params=query
        )["entries"]
