"""What is particular to the Apptainer runner. `test_every_sandbox` has the shared tests."""

import json
import os
import secrets
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from typer.testing import CliRunner

from housecall_cli.main import build_app
from housecall_core.states import RunKind
from housecall_worker.errors import PlatformError
from housecall_worker.runners.apptainer.gpu_leases import SocketGpuLeases
from housecall_worker.runners.apptainer.launcher import LocalLauncher
from housecall_worker.runners.base import Gpu
from tests.support.cluster import CLUSTER_GROUP, RunnerHarness, require_cluster
from tests.support.stack import wait_until
from tests.support.tool_images import BASH_PREDICT_SCRIPT, build_tool_image

pytestmark = CLUSTER_GROUP


@pytest.fixture
def create_harness(version, tmp_path, tmp_path_factory):
    require_cluster()

    def create(**settings):
        directory = tmp_path_factory.mktemp("site")
        return RunnerHarness(version, directory, tmp_path, runner="apptainer", **settings)

    return create


def test_a_hidden_run_needs_a_kernel_limit_on_memory_or_an_accepted_gap(
    create_harness, monkeypatch
):
    monkeypatch.setattr(LocalLauncher, "_has_systemd", False)
    harness = create_harness()
    with pytest.raises(PlatformError, match="Check failed: Memory is limited"):
        harness.run_model(harness.build_image(BASH_PREDICT_SCRIPT), kind=RunKind.HIDDEN)
    assert harness.stages == []


@pytest.mark.parametrize(
    ("removed_option", "expected_descriptions"),
    [
        ("--net", ["There is no network"]),
        ("--security=", ["System calls are filtered"]),
        ("--mount=*=/proc/vmstat", ["The host's counters are hidden"]),
    ],
)
def test_a_weakened_sandbox_fails_the_corresponding_check(
    create_harness, shared_directory, monkeypatch, removed_option, expected_descriptions
):
    harness = create_harness(accepted_gaps="memory swap")
    wrapper = shared_directory / "apptainer"
    wrapper.write_text(
        "#!/bin/bash\n"
        f'for option; do [[ $option == {removed_option}* ]] || options+=("$option"); done\n'
        f'exec {shutil.which("apptainer")} "${{options[@]}}"'
    )
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{shared_directory}:{os.environ['PATH']}")
    checks = harness.runner.host_inspector.check_sandbox(harness.directory)
    accepted_gaps = harness.settings.accepted_gaps
    assert [
        check.description for check in checks if check.is_blocking(accepted_gaps)
    ] == expected_descriptions


@pytest.fixture
def shared_directory():
    """Return a directory that the sandbox's user can read, unlike pytest's directories."""
    with tempfile.TemporaryDirectory() as path:
        Path(path).chmod(0o755)
        yield Path(path)


def test_a_dry_run_waits_for_a_hidden_run_on_the_same_host(create_harness):
    hidden, dry = (create_harness(accepted_gaps="memory swap") for _ in range(2))
    script = "echo started; until [ -e /scratch/go ]; do sleep 0.1; done" + BASH_PREDICT_SCRIPT

    def release_hidden_run(seconds):
        if seconds and not future.done():
            assert dry.stages == []
            next(hidden.directory.glob("run/**/scratch-infer")).joinpath("go").touch()
            future.result()

    dry.sleep_or_cancel = release_hidden_run
    with ThreadPoolExecutor() as executor:
        future = executor.submit(
            hidden.run_model, hidden.build_image(script), kind=RunKind.HIDDEN, seconds=60
        )
        wait_until(lambda: "started" in hidden.log_text)
        dry.run_model(dry.build_image(BASH_PREDICT_SCRIPT), kind=RunKind.DRY)
        assert future.done()


def test_a_gpu_is_leased_to_one_run_at_a_time():
    gpus = [Gpu(f"GPU-{secrets.token_hex(4)}", uses_cdi=False) for _ in range(2)]
    leases = SocketGpuLeases()
    with leases.acquire_gpu(gpus, wait_for_gpu=pytest.fail) as first, ExitStack() as stack:
        second = stack.enter_context(leases.acquire_gpu(gpus, wait_for_gpu=pytest.fail))
        assert ([first, second], leases.list_free_gpus(gpus)) == (gpus, [])
        with leases.acquire_gpu(gpus, wait_for_gpu=stack.close) as third:
            assert third == second
    assert leases.list_free_gpus(gpus) == gpus


def test_the_test_command_runs_an_archive_and_unpacks_it_once(tmp_path, small_split, monkeypatch):
    require_cluster()
    monkeypatch.setenv("HOUSECALL_HOME", str(tmp_path / "home"))
    archive = build_tool_image(BASH_PREDICT_SCRIPT).write_docker_archive(tmp_path / "image.tar")
    options = ["--runner=apptainer", f"--data={small_split}", "--json"]
    first, second = (
        CliRunner().invoke(build_app("test"), ["test", str(archive), *options]) for _ in range(2)
    )
    assert [json.loads(result.stdout)["state"] for result in (first, second)] == ["scored"] * 2
    assert ["Fetching the image" in result.stderr for result in (first, second)] == [True, False]
    result = CliRunner().invoke(build_app("test"), ["test", str(tmp_path), *options])
    assert "must be an image archive" in f"{result.stderr}{result.exception}"
