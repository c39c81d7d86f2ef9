"""A worker with a stub server, which can send assignments that a real server never would."""

import json

import httpx

from housecall_core.contract import ResourceLimits
from housecall_core.schemas.worker import RunAssignment
from housecall_data.splitting.presplit import PresplitDataset
from housecall_data.workspace import open_workspace
from housecall_worker.daemon.worker import Worker
from housecall_worker.egress.client import ServerClient
from housecall_worker.releases.finalize import finalize_version
from housecall_worker.runners.base import HostInfo, ModelDirectory
from housecall_worker.runners.process import ProcessRunner
from housecall_worker.settings import SiteSettings
from housecall_worker.store.pseudonyms import PseudonymAssigner
from housecall_worker.store.site_store import SiteStore


class MockServerClient(ServerClient):
    """A ServerClient in which only the HTTP transport is replaced."""

    def __init__(self, store, *assignments):
        super().__init__("http://server.invalid", "the_token", store)
        self._http._transport, self._http._mounts = httpx.MockTransport(self._handle_request), {}
        self.queued_assignments = list(assignments)
        self.run_messages = []  # Heartbeats and results, without their empty fields.
        self.claims = []
        self.on_request = lambda _request: None

    def _handle_request(self, request):
        self.on_request(request)
        endpoint = request.url.path.rpartition("/")[2]
        response_body = {"hello": {"site": "s"}, "heartbeat": {"go_on": True}}.get(endpoint)
        if endpoint == "claim":
            self.claims.append(json.loads(request.content))
            if self.queued_assignments:
                response_body = self.queued_assignments.pop().model_dump(mode="json")
        elif endpoint in ("heartbeat", "report"):
            message = json.loads(request.content)
            message.pop("then", None)
            self.run_messages.append(
                {key: value for key, value in message.items() if value not in (None, [])}
            )
        return httpx.Response(200, json=response_body)


class StubHostInspector:
    """Reports `sandbox_checks`, and holds the real-data marker in memory."""

    marker_removal_command = "docker volume rm housecall-real-data"

    def __init__(self):
        self.sandbox_checks = []
        self.policy_checks = []
        self.has_marker = False

    def check_sandbox(self, _directory, _sleep_or_cancel=None):
        return self.sandbox_checks

    def check_real_data_policy(self):
        return self.policy_checks

    def mark_real_data(self):
        self.has_marker = True

    def has_real_data_marker(self):
        return self.has_marker


class WorkerHarness:
    """A site whose process runner poses as a sandbox, so that it is allowed real data."""

    def __init__(self, directory, split_directory):
        self.directory, self.split_directory = directory, split_directory
        self.store = SiteStore(directory / "store")
        self.runner = ProcessRunner()
        self.runner.host = HostInfo(id="h", platform="linux/amd64", cpu_count=1, is_sandboxed=True)
        self.runner.host_inspector = StubHostInspector()

    def create_assignment(self, kind, *, synthetic, **overrides):
        """Store the split as the data version c/v1, and return an assignment on that version."""
        directory = self.store.get_versions_directory("c") / "v1"
        assigner = None if synthetic else PseudonymAssigner(self.store, "c")
        with open_workspace(self.directory) as workspace:
            summary = PresplitDataset(self.split_directory, workspace).write_split(
                directory, is_real_data=False, pseudonymize=assigner and assigner.assign_pseudonyms
            )
        self.version = finalize_version(
            directory, summary, synthetic=synthetic, for_dry_runs=False, pseudonym_assigner=assigner
        )
        return self.build_assignment(kind, **overrides)

    def build_assignment(self, kind, **overrides):
        """Return an assignment on `self.version`, which is c/v1."""
        defaults = {
            "run": "0" * 24,
            "submission": 1,
            "attempt": 1,
            "kind": kind,
            "challenge": "c",
            "version": "v1",
            "version_digest": self.version.metadata.digest,
            "contract": "covid",
            "auprc": "prroc",
            "limits": ResourceLimits(),
            "image": None,
            "bundled_model": "m",
        }
        return RunAssignment(**defaults | overrides)

    def create_worker(self, *assignments, script="", **settings):
        model_directory = self.directory / "model"
        model_directory.mkdir(exist_ok=True)
        (model_directory / "infer.sh").write_text(f"echo >> {self.directory}/executions\n{script}")
        self.server = MockServerClient(self.store, *assignments)
        worker = Worker(
            SiteSettings(**settings),
            store=self.store,
            runner=self.runner,
            server_client=self.server,
            load_bundled_model=lambda _name, _log: ModelDirectory(model_directory),
        )
        worker.stop_event.wait = lambda _seconds: False
        return worker

    def run_assignment(self, assignment, script, **settings):
        """Run `assignment` with `script` as infer.sh, and return the server's `run_messages`."""
        settings = {"allow_shared_host": True} | settings
        worker = self.create_worker(assignment, script=script, **settings)
        with worker.open_session():
            worker.drain_queue()
        return self.server.run_messages

    @property
    def execution_count(self):
        """The number of times that infer.sh has started."""
        path = self.directory / "executions"
        return len(path.read_text()) if path.exists() else 0
