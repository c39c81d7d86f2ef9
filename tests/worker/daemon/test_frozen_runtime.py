"""A frozen rerun of a bundled model uses its original runtime, or retrains and reports why."""

import json
import secrets
import shutil
import subprocess

import pytest

from housecall_cli.bundled_models import BundledModelProvider
from housecall_core.contract import ResourceLimits
from housecall_core.schemas.worker import RunAssignment, RunReference
from housecall_core.states import RetrainReason
from housecall_models import catalog
from housecall_worker import runtimes
from housecall_worker.daemon.worker import Worker
from housecall_worker.egress import audit_log
from housecall_worker.egress.run_reporter import RunReporter
from housecall_worker.errors import RunCancelledError
from housecall_worker.releases import retirement
from housecall_worker.runners.base import ModelDirectory
from housecall_worker.runners.docker.image_store import TRAINED_REPOSITORY
from housecall_worker.settings import SiteSettings
from housecall_worker.store import backup as site_backup
from housecall_worker.store import run_results
from housecall_worker.store.data_version import VERSION_METADATA_FILE, DataVersion
from housecall_worker.store.site_store import SiteStore
from tests.support.images import BASE_IMAGE, PREDICT_SCRIPT, compute_digest
from tests.support.stub_server import MockServerClient


def write_model_code(directory, release, *, train_exit_code=0):
    """Write a model that logs the release that trained it and the release that loads it."""
    directory.mkdir(parents=True, exist_ok=True)
    files = {
        "train.sh": f"echo {release} > $MODEL_DIR/release; exit {train_exit_code}",
        "infer.sh": f'echo "model=$(cat $MODEL_DIR/release) code={release}"{PREDICT_SCRIPT}',
        "requirements.txt": "example-library==1.0\n",
        "nonce": secrets.token_hex(8),  # Prevents a hit in the build cache.
        "Dockerfile": f"FROM {BASE_IMAGE}\nCOPY . /app\n",
    }
    for name, content in files.items():
        (directory / name).write_text(content)


class RerunHarness:
    """Runs each assignment on a new data version, with a new worker."""

    def __init__(self, site, source_version):
        self.site, self.source_version = site, source_version
        self.model_name = f"test-{secrets.token_hex(4)}"
        self.code_directory = site.directory / "code"
        self.bundled_models = lambda _name, _log: ModelDirectory(self.code_directory)
        self.versions = []

    def create_worker(self, *assignments):
        self.server = MockServerClient(self.site.store, *assignments)
        return Worker(
            SiteSettings(allow_shared_host=True),
            store=self.site.store,
            runner=self.site.runner,
            server_client=self.server,
            load_bundled_model=self.bundled_models,
        )

    def create_assignment(self, **overrides):
        """Return a hidden run on a new copy of `source_version`, which has its own digest."""
        directory = self.site.store.get_versions_directory("c") / f"v{len(self.versions) + 1}"
        shutil.copytree(
            self.source_version.directory, directory, ignore=lambda *_: [VERSION_METADATA_FILE]
        )
        metadata = self.source_version.metadata.model_copy(
            update={"seed": secrets.randbits(32), "for_dry_runs": False}
        )
        (directory / VERSION_METADATA_FILE).write_text(metadata.model_dump_json())
        self.versions.append(DataVersion.from_directory(directory))
        fields = {"run": secrets.token_hex(12), "submission": 1, "attempt": 1, "kind": "hidden"}
        fields |= {"challenge": "c", "version": directory.name, "version_digest": metadata.digest}
        fields |= {"contract": "covid", "auprc": "prroc", "limits": ResourceLimits()}
        fields |= {"image": None, "bundled_model": self.model_name}
        return RunAssignment(**fields | overrides)

    def run_model(self, frozen_from=None):
        assignment = self.create_assignment(frozen_from=frozen_from)
        worker = self.create_worker(assignment)
        with worker.open_session():
            worker.drain_queue()
        self.report = self.server.run_messages[-1]
        self.results_directory = run_results.ensure_results_directory(self.site.store, assignment)
        return RunReference(version=assignment.version, run=assignment.run, attempt=1)

    def assert_scored(self, expected_output, retrain_reason=None):
        log = (self.results_directory / "log.txt").read_text()
        assert self.report["state"] == "scored", log
        assert self.report.get("retrain_reason") == retrain_reason
        assert expected_output in log


@pytest.fixture
def library_metadata(tmp_path, monkeypatch):
    """Return the METADATA file of an installed distribution that the model pins."""
    path = tmp_path / "site-packages" / "example_library-1.0.dist-info" / "METADATA"
    path.parent.mkdir(parents=True)
    path.write_text("Name: example-library\nVersion: 1.0\n")
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    return path


@pytest.fixture
def harness(site, version, library_metadata):
    harness = RerunHarness(site, version)
    write_model_code(harness.code_directory, "old")
    return harness


def test_process_rerun_uses_the_recorded_code_after_an_upgrade(harness):
    training_run = harness.run_model()
    runtime = run_results.read_runtime(harness.results_directory)
    assert runtime.library_versions == {"example-library": "1.0"}
    write_model_code(harness.code_directory, "new")
    for _ in range(2):
        harness.run_model(training_run)
        harness.assert_scored("model=old code=old")
    stored_names = {path.name for path in harness.results_directory.iterdir()}
    assert stored_names == {"log.txt", "predictions.npy", "settings.json"}


@pytest.mark.parametrize(
    ("change", "expected_reason"),
    [
        ("record deleted", "runtime_unrecorded"),
        ("record truncated", "runtime_unrecorded"),
        ("code deleted", "code_missing"),
        ("code altered", "code_missing"),
        ("library upgraded", "libraries_changed"),
        ("library uninstalled", "libraries_changed"),
        ("python upgraded", "libraries_changed"),
        ("trained under docker", "runner_changed"),
    ],
)
def test_process_rerun_retrains_once_if_the_runtime_is_unavailable(
    harness, library_metadata, monkeypatch, change, expected_reason
):
    training_run = harness.run_model()
    runtime_directory = harness.results_directory / "runtime"
    record_path = runtime_directory / "runtime.json"
    match change:
        case "record deleted":
            shutil.rmtree(runtime_directory)
        case "record truncated":
            record_path.write_text("{")
        case "code deleted":
            shutil.rmtree(runtime_directory / "code")
        case "code altered":
            (runtime_directory / "code" / "infer.sh").write_text("exit 1")
        case "library upgraded":
            library_metadata.write_text("Name: example-library\nVersion: 1.1\n")
        case "library uninstalled":
            shutil.rmtree(library_metadata.parent)
        case "python upgraded":
            monkeypatch.setattr(runtimes, "get_python_version", lambda: "3.99")
        case "trained under docker":
            record_path.write_text(
                json.dumps({"runner": "docker", "image_id": compute_digest(b"")})
            )
    write_model_code(harness.code_directory, "new")
    retraining_run = harness.run_model(training_run)
    harness.assert_scored("model=new code=new", expected_reason)
    messages = [
        record.details.get("message", {})
        for record in audit_log.read_audit_records(harness.site.store)
    ]
    assert [message["retrain_reason"] for message in messages if message.get("retrain_reason")] == [
        expected_reason
    ]

    write_model_code(harness.code_directory, "newest")
    harness.run_model(retraining_run)
    harness.assert_scored("model=new code=new")


def test_failed_retraining_reports_the_reason_and_stores_no_runtime(harness):
    training_run = harness.run_model()
    shutil.rmtree(harness.results_directory / "runtime")
    write_model_code(harness.code_directory, "new", train_exit_code=1)
    harness.run_model(training_run)
    assert harness.server.run_messages == [
        {"attempt": 1, "starting": True},
        {"attempt": 1, "state": "failed", "reason": "crashed"}
        | {"retrain_reason": "runtime_unrecorded"},
    ]
    assert [path.name for path in harness.results_directory.iterdir()] == ["log.txt"]


def test_restored_site_backup_includes_the_runtime(harness, tmp_path):
    training_run = harness.run_model()
    site_backup.back_up_site(harness.site.store.root, tmp_path / "backup")
    shutil.rmtree(harness.site.store.root)
    harness.site.store = SiteStore(
        site_backup.restore_site(tmp_path / "restored", tmp_path / "backup")
    )
    write_model_code(harness.code_directory, "new")
    harness.run_model(training_run)
    harness.assert_scored("model=old code=old")


def test_reporter_sends_no_retrain_reason_for_a_pushed_image(site, harness):
    frozen_from = RunReference(version="v0", run="1" * 24, attempt=1)
    assignment = harness.create_assignment(
        image=compute_digest(b""), bundled_model=None, frozen_from=frozen_from
    )
    server = MockServerClient(site.store)
    reporter = RunReporter(server, assignment, harness.versions[0])
    reporter.set_retrain_reason(RetrainReason.CODE_MISSING)
    reporter.send_result(RunCancelledError())
    assert server.run_messages == [{"attempt": 1, "state": "cancelled"}]


@pytest.mark.parametrize(
    ("model_name", "expected_libraries"),
    [
        ("age-sex", set()),
        ("conan", {"torch"}),
        ("uwisc", {"lightgbm"}),
        ("boosted-search", {"catboost"}),
        ("case-definition", {"xgboost", "xgboost-cpu"}),
    ],
)
def test_pinned_libraries_come_from_the_build_files(tmp_path, model_name, expected_libraries):
    catalog.export_model(model_name, tmp_path / "code")
    libraries = set(runtimes.find_pinned_libraries(tmp_path / "code"))
    assert {"numpy", "scikit-learn"} <= libraries
    assert libraries & {"torch", "lightgbm", "catboost", "xgboost", "xgboost-cpu"} == (
        expected_libraries
    )


class DockerHarness(RerunHarness):
    def __init__(self, site, source_version, engine, monkeypatch):
        super().__init__(site, source_version)
        self.engine, self.monkeypatch = engine, monkeypatch
        self.image_ids = []

    def install_release(self, release):
        """Simulate an upgrade of the bundled model, and return the id of its rebuilt image."""
        self.monkeypatch.setattr(
            catalog, "export_model", lambda _, directory: write_model_code(directory, release)
        )
        self.bundled_models = BundledModelProvider(
            self.code_directory, build_images=True, build_network="none", base_image=None
        )
        self.image_ids.append(self.bundled_models(self.model_name, str).id)
        return self.image_ids[-1]

    def get_tags(self, image_id):
        return self.engine.api.inspect_image(image_id)["RepoTags"]

    def remove_images(self):
        self.site.runner.image_store.release_runtimes(
            [version.metadata.digest for version in self.versions]
        )
        command = ["docker", "image", "rm", f"housecall-bundled:{self.model_name}", *self.image_ids]
        subprocess.run(command, check=False, capture_output=True)


@pytest.fixture
def docker_harness(site, sandbox, engine, monkeypatch):
    site.runner = sandbox.runner
    harness = DockerHarness(site, sandbox.version, engine, monkeypatch)
    yield harness
    harness.remove_images()


def test_docker_rerun_uses_the_recorded_image_until_its_versions_are_purged(docker_harness):
    harness = docker_harness
    old_image_id = harness.install_release("old")
    training_run = harness.run_model()
    harness.run_model()
    harness.install_release("new")
    repositories = [tag.partition(":")[0] for tag in harness.get_tags(old_image_id)]
    assert repositories == [TRAINED_REPOSITORY] * 2  # The image is not dangling.
    harness.run_model(training_run)
    harness.assert_scored("model=old code=old")

    retirement.purge_version(harness.site.store, harness.server, "c", harness.versions[0])
    harness.create_worker().run_maintenance()
    assert len(harness.get_tags(old_image_id)) == 1
    retirement.purge_version(harness.site.store, harness.server, "c", harness.versions[1])
    harness.create_worker().run_maintenance()
    assert old_image_id not in harness.engine.api.images(all=True, quiet=True)


def test_docker_rerun_rebuilds_and_retrains_once_if_the_image_is_removed(docker_harness):
    harness = docker_harness
    old_image_id = harness.install_release("old")
    training_run = harness.run_model()
    harness.engine.api.remove_image(old_image_id, force=True)
    # BundledModelProvider still has old_image_id in its cache.
    harness.monkeypatch.setattr(
        catalog, "export_model", lambda _, directory: write_model_code(directory, "new")
    )
    retraining_run = harness.run_model(training_run)
    harness.assert_scored("model=new code=new", "code_missing")

    harness.install_release("newest")
    harness.run_model(retraining_run)
    harness.assert_scored("model=new code=new")


def test_docker_runner_rejects_a_process_runtime(sandbox, tmp_path):
    runtime = runtimes.ProcessRuntime(
        code_digest=compute_digest(b""), python_version="3.14", library_versions={}
    )
    assert sandbox.runner.resolve_runtime(runtime, tmp_path) is RetrainReason.RUNNER_CHANGED
