import pytest

from housecall_worker.releases.finalize import copy_split_to_version
from tests.support.sandbox_harness import SandboxHarness
from tests.support.stub_server import WorkerHarness


@pytest.fixture(scope="session")
def version(small_split, tmp_path_factory):
    directory = tmp_path_factory.mktemp("store") / "version"
    return copy_split_to_version(
        small_split, directory, synthetic=True, for_dry_runs=True, log_progress=lambda _: None
    )


@pytest.fixture
def site(tmp_path, small_split):
    return WorkerHarness(tmp_path, small_split)


@pytest.fixture
def sandbox(engine, images, version, tmp_path):
    return SandboxHarness(engine, images, version, tmp_path)
