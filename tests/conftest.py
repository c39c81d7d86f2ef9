import ctypes.util
import gc
import importlib.util
import os
import sys
from collections import Counter
from pathlib import Path

import docker
import pytest
from hypothesis import settings

from housecall_cli.docker_cli import is_docker_available
from housecall_cli.sample_data import write_synthetic_split
from tests.support.images import BASE_IMAGE, ImageFactory
from tests.support.paths import SHARED_DATA

pytest_plugins = [
    "tests.support.database_selection",
    "tests.support.mail",
    "tests.support.server_fixtures",
    "tests.support.synth_fixtures",
]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Test processes share the cores, so an idle OpenMP thread must sleep instead of spinning.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

if sys.platform == "linux" and not ctypes.util.find_library("gomp"):
    # LightGBM needs an OpenMP runtime, which a machine with only Python lacks. PyTorch has one.
    _libraries = Path(importlib.util.find_spec("torch").origin).with_name("lib")
    ctypes.CDLL(_libraries / "libgomp.so.1", ctypes.RTLD_GLOBAL)
    _search_path = f"{os.environ.get('LD_LIBRARY_PATH', '')}:{_libraries}"
    os.environ["LD_LIBRARY_PATH"] = _search_path.lstrip(":")

OUTSIDE_DATA = "outside data"
CONTAINER_GROUPS = {"engine", "cluster"}
SLOW_FILE_NAMES = {"test_demo.py", "test_schema.py", "test_pages.py", "test_bad_input.py"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Assign each test to an xdist group, whose tests run serially in one process.

    The Docker tests form one group, since they count the engine's containers. Any other test is
    grouped by its file, unless it names a group. The longest groups start first, so that all
    processes finish at about the same time.
    """
    docker_test_paths = {item.path for item in items if "engine" in item.fixturenames}
    for item in items:
        if item.get_closest_marker("xdist_group") is None:
            group = "engine" if item.path in docker_test_paths else item.nodeid.partition("::")[0]
            item.add_marker(pytest.mark.xdist_group(group))
        if item.get_closest_marker("xdist_group").args[0] in CONTAINER_GROUPS:
            item.add_marker(pytest.mark.containers)
    items.sort(
        key=lambda item: (
            item.get_closest_marker("containers") is None,
            item.path.name not in SLOW_FILE_NAMES,
        )
    )


def pytest_collection_finish():
    # The imported libraries hold about a million objects, which every full collection would scan.
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    # CI provides every service. Only outside data and a GPU may be missing there.
    may_skip = any(reason in str(report.longrepr) for reason in (OUTSIDE_DATA, "real GPU"))
    if report.skipped and os.environ.get("CI") and not may_skip:
        report.outcome = "failed"
        report.longrepr = f"In CI a skip is a failure. {report.longrepr[-1]}"
    return report


def pytest_terminal_summary(terminalreporter):
    reasons = Counter(report.longrepr[-1] for report in terminalreporter.stats.get("skipped", []))
    for reason, count in reasons.items():
        terminalreporter.line(f"{reason} ({count} tests)", yellow=True)


@pytest.fixture(autouse=True, scope="session")
def _isolate_settings(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("HOUSECALL_") and name != "HOUSECALL_BUILD_NETWORK":
                patch.delenv(name)
        patch.setenv("HOUSECALL_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip(f"{OUTSIDE_DATA}: ../shared/data is absent")
    return SHARED_DATA


@pytest.fixture(scope="session")
def gibleed_split(shared_data):
    return shared_data / "gibleed-split"


@pytest.fixture(scope="session")
def small_split(tmp_path_factory):
    """Return a split that all tests share. A test that modifies it must copy it first."""
    directory = tmp_path_factory.mktemp("small-split")
    write_synthetic_split(directory, patient_count=400, seed=1)
    return directory


@pytest.fixture(scope="session")
def engine():
    # The SDK leaves a socket open when it cannot connect, so the `docker` command is tried first.
    if not is_docker_available():
        pytest.skip("Docker tests: no engine is running")
    client = docker.from_env(timeout=300)
    if not client.images.list(BASE_IMAGE):
        client.images.pull(BASE_IMAGE)
    yield client
    client.close()


@pytest.fixture(scope="session")
def images(engine, tmp_path_factory):
    factory = ImageFactory(engine, tmp_path_factory.mktemp("images"))
    yield factory
    factory.remove_images()


@pytest.fixture(scope="session")
def redis_url():
    return os.environ.get("TEST_REDIS_URL") or pytest.skip("Redis tests: TEST_REDIS_URL is not set")
