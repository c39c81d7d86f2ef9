"""GPU discovery, leases and health checks, on a second engine with fake GPUs."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from housecall_cli.docker_cli import build_or_inspect_image
from housecall_core.contract import Contract, ResourceLimits, Stage, list_stage_mounts
from housecall_models import catalog
from housecall_worker.errors import PlatformError
from housecall_worker.runners.base import Gpu, LocalImage, StageSpec
from housecall_worker.runners.docker.gpus import find_gpus
from housecall_worker.runners.docker.sandbox import build_container_options
from tests.support.sandbox_harness import SandboxHarness
from tests.support.second_engine import (
    GPU_UUIDS,
    build_wait_for_file_script,
    start_second_engine,
)
from tests.support.stack import CliUser, wait_until
from tests.support.tool_images import BASH_PREDICT_SCRIPT


@pytest.fixture(scope="module")
def host():
    with start_second_engine() as engine:
        yield engine


@pytest.fixture
def create_worker(host, version, tmp_path, monkeypatch):
    """Yield a factory of workers that share only the engine."""
    monkeypatch.setenv("PATH", host.environment["PATH"])

    def create_harness(name="worker"):
        (tmp_path / name).mkdir()
        harness = SandboxHarness(host, None, version, tmp_path / name)
        harness.runner = harness.create_runner(gpu_selection="all")
        return harness

    yield create_harness
    assert host.list_volumes() == []


def test_two_runs_get_different_gpus_a_third_waits_and_a_cpu_run_gets_none(host, create_worker):
    print_devices = 'echo "devices:$NVIDIA_VISIBLE_DEVICES" /dev/nvidia*\n'
    image = LocalImage(
        host.build_image(
            print_devices + build_wait_for_file_script("/scratch/go") + BASH_PREDICT_SCRIPT
        )
    )
    first, second, third, cpu_only = workers = [create_worker(name) for name in "abcd"]

    def get_assigned_gpu(worker):
        wait_until(lambda: "devices:" in worker.log_text)
        [container_id] = worker.list_container_ids()
        return host.get_gpu_assignments().get(container_id)

    def finish_run(worker):
        (worker.directory / "run/scratch-infer/go").touch()

    with ThreadPoolExecutor(4) as pool:
        futures = [
            pool.submit(worker.run_model, image, gpu=True, seconds=120)
            for worker in (first, second)
        ]
        assert sorted([get_assigned_gpu(first), get_assigned_gpu(second)]) == GPU_UUIDS
        futures += [pool.submit(third.run_model, image, gpu=True, seconds=120)]
        futures += [pool.submit(cpu_only.run_model, image, seconds=120)]
        assert get_assigned_gpu(cpu_only) is None
        assert "devices:void /dev/nvidia*\n" in cpu_only.log_text
        wait_until(lambda: "Waiting for a GPU" in third.log_text)
        assert (third.list_container_ids(), third.runner.gpu_pool.has_free_gpu()) == ([], False)
        freed_gpu = get_assigned_gpu(first)
        finish_run(first)
        assert get_assigned_gpu(third) == freed_gpu
        assert f"devices:{freed_gpu} /dev/nvidia{GPU_UUIDS.index(freed_gpu)}\n" in third.log_text
        for worker in workers[1:]:
            finish_run(worker)
        assert all(future.result().predictions.size for future in futures)


def test_concurrent_workers_never_hold_the_same_gpu(create_worker):
    held_gpus = []

    def hold_gpu(worker):
        with worker.runner.gpu_pool.acquire_gpu(
            worker.directory, wait_for_gpu=lambda: worker.sleep_or_cancel(0.05)
        ) as gpu:
            held_gpus.append(gpu)
            worker.sleep_or_cancel(0.3)
            holder_count = held_gpus.count(gpu)
            held_gpus.remove(gpu)
        return holder_count

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(hold_gpu, map(create_worker, "abcdef"))) == [1] * 6


def test_a_dead_workers_gpu_is_freed_with_its_containers(create_worker):
    dead_worker, live_worker = create_worker("dead"), create_worker("living")
    dead_worker.runner.gpu_pool.gpus = live_worker.runner.gpu_pool.gpus = (
        live_worker.runner.gpu_pool.gpus[:1]
    )
    with dead_worker.runner.gpu_pool.acquire_gpu(dead_worker.directory, wait_for_gpu=pytest.fail):
        assert not live_worker.runner.gpu_pool.has_free_gpu()
        live_worker.runner.resource_cleaner.remove_orphaned_resources(dead_worker.owner_id)
        assert live_worker.runner.gpu_pool.has_free_gpu()


def test_failed_gpu_is_a_platform_fault_and_the_retry_gets_another(host, create_worker):
    worker, image = create_worker(), LocalImage(host.build_image())
    failure_marker = host.bin_directory / f"broken-{GPU_UUIDS[0]}"
    failure_marker.touch()
    try:
        with pytest.raises(PlatformError, match="Failed to initialize NVML"):
            worker.run_model(image, gpu=True)
        assert worker.stages == []
        worker.run_model(image, gpu=True)
        assert [check.passed for check in worker.runner.gpu_pool.check_gpus(worker.directory)] == [
            False,
            True,
        ]
        assert [gpu.uuid for gpu in worker.runner.gpu_pool.gpus] == GPU_UUIDS[1:]
    finally:
        failure_marker.unlink()


def test_failed_gpu_is_not_offered_until_it_recovers(host, create_worker):
    worker, failure_marker = create_worker(), host.bin_directory / f"broken-{GPU_UUIDS[0]}"
    runner = worker.runner
    runner.gpu_pool.gpus = runner.gpu_pool.gpus[:1]
    failure_marker.touch()
    try:
        with (
            pytest.raises(PlatformError),
            runner.gpu_pool.acquire_gpu(worker.directory, wait_for_gpu=pytest.fail),
        ):
            pass
        assert not runner.gpu_pool.has_free_gpu()
        assert (runner.gpu_pool.recover_gpus(worker.directory), runner.gpu_pool.has_free_gpu()) == (
            [],
            False,
        )
    finally:
        failure_marker.unlink()
    assert (runner.gpu_pool.recover_gpus(worker.directory), runner.gpu_pool.has_free_gpu()) == (
        runner.gpu_pool.gpus,
        True,
    )


def test_a_gpu_run_sees_the_pci_bus_but_not_the_disks_counters(host, create_worker):
    script = """shopt -s nullglob
    for file in /sys/block/*/stat; do read -r _ < $file && echo "counter $file"; done 2>/dev/null
    for device in /sys/devices/pci*/*/vendor; do echo "on the bus"; done
    """
    image = LocalImage(host.build_image(script + BASH_PREDICT_SCRIPT))
    with_gpu, without_gpu = create_worker("gpu"), create_worker("cpu")
    has_bus = any(Path("/sys/devices").glob("pci*/*/vendor"))
    with_gpu.run_model(image, gpu=True)
    without_gpu.run_model(image)
    assert ("on the bus" in with_gpu.log_text, "on the bus" in without_gpu.log_text) == (
        has_bus,
        False,
    )
    assert "counter" not in with_gpu.log_text + without_gpu.log_text


def test_test_command_uses_a_gpu_or_reports_that_there_is_none(host, small_split, tmp_path):
    command = (
        "test",
        host.build_image(f"echo /dev/nvidia*{BASH_PREDICT_SCRIPT}"),
        "--data",
        small_split,
        "--gpu",
    )
    result = CliUser(tmp_path)(*command, "--seconds=99", env=host.environment)
    assert "/dev/nvidia0" in result.stderr
    assert " s of 99" in result.stdout
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho No devices were found; exit 6")
    (tmp_path / "nvidia-smi").chmod(0o755)
    environment_without_gpus = host.environment | {"PATH": f"{tmp_path}:{host.environment['PATH']}"}
    assert (
        "--gpu needs an NVIDIA GPU"
        in CliUser(tmp_path)(*command, env=environment_without_gpus, expected_exit_code=1).stderr
    )


def test_gpus_that_the_engine_lists_through_cdi_are_requested_through_cdi(engine, tmp_path):
    names = ["0", "1", *GPU_UUIDS, "all"]
    devices = [{"Source": "cdi", "ID": f"nvidia.com/gpu={name}"} for name in names]
    engine_info = {"DiscoveredDevices": [*devices, {"Source": "cdi", "ID": "other.com/card=GPU-0"}]}
    gpus = find_gpus(engine_info, gpu_selection="all", driver="auto")
    assert gpus == [Gpu(uuid, uses_cdi=True) for uuid in GPU_UUIDS]
    assert find_gpus(engine_info, gpu_selection=GPU_UUIDS[1], driver="nvidia") == [
        Gpu(GPU_UUIDS[1], uses_cdi=False)
    ]
    assert find_gpus(engine_info, gpu_selection="none", driver="cdi") == []
    paths = dict.fromkeys(list_stage_mounts(Contract.COVID, Stage.INFER), tmp_path)
    spec = StageSpec(
        Stage.INFER, None, tmp_path, paths, ResourceLimits(), None, None, None, gpus[1]
    )
    options = build_container_options(engine.api, spec, image="i", owner="o", as_image_user=False)
    [request] = options["host_config"]["DeviceRequests"]
    assert (request["Driver"], request["DeviceIDs"]) == ("cdi", [f"nvidia.com/gpu={GPU_UUIDS[1]}"])
    assert options["environment"]["NVIDIA_VISIBLE_DEVICES"] == "void"


def test_conan_trains_in_its_container_on_a_real_gpu(request, tmp_path):
    command = ["nvidia-smi", "-L"]
    if not shutil.which(command[0]) or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("This needs a real GPU")
    sandbox = request.getfixturevalue("sandbox")
    # "auto" selects CDI only if the engine lists its CDI devices, which Docker 26 does not.
    gpu_driver = os.environ.get("TEST_GPU_DRIVER", "auto")
    sandbox.runner = sandbox.create_runner(gpu_selection="all", gpu_driver=gpu_driver)
    build_directory = tmp_path / "conan"
    catalog.export_model("conan", build_directory)
    image = build_or_inspect_image(
        str(build_directory), platform=None, network=None, log_sink=print, build_arguments=[]
    )
    result = sandbox.run_model(LocalImage(image["Id"]), gpu=True)
    assert " on cuda:" in sandbox.log_text
    assert result.predictions.std() > 0
