"""The queue, GPUs, policy and faults of the Slurm runner, on a real cluster."""

import json
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from housecall_cli.commands.doctor import check_host
from housecall_core.errors import InputError
from housecall_core.states import RunKind
from housecall_worker.errors import PlatformError, RunCancelledError
from housecall_worker.runners.slurm import commands, launcher
from tests.support.cluster import CLUSTER_GROUP, RunnerHarness, list_jobs, require_cluster
from tests.support.stack import wait_until
from tests.support.tool_images import BASH_PREDICT_SCRIPT

pytestmark = CLUSTER_GROUP

WAIT_FOR_GO = "echo started; until [ -e /scratch/go ]; do sleep 0.2; done\n"


@pytest.fixture(scope="module")
def layer_cache_directory(tmp_path_factory):
    require_cluster()
    return tmp_path_factory.mktemp("layers")


@pytest.fixture
def create_harness(version, tmp_path_factory, layer_cache_directory, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("unix-home")))

    def create(directory=None, **settings):
        directory = directory or tmp_path_factory.mktemp("site")
        return RunnerHarness(version, directory, layer_cache_directory, runner="slurm", **settings)

    return create


@contextmanager
def change_partition(name, setting, value, *, original_value):
    command = ["scontrol", "update", f"PartitionName={name}"]
    subprocess.run([*command, f"{setting}={value}"], check=True)
    try:
        yield
    finally:
        subprocess.run([*command, f"{setting}={original_value}"], check=True)


def release_container(harness):
    [scratch_directory] = harness.directory.glob("run/**/scratch-infer")
    (scratch_directory / "go").touch()


def list_job_states(harness):
    return [job.state for job in list_jobs(harness.owner_id)]


def test_two_gpu_runs_get_different_devices_a_third_waits_and_a_cpu_run_gets_none(create_harness):
    script = 'shopt -s nullglob; echo "devices:" /gpu/* /dev/nvidia* "."\n' + WAIT_FOR_GO
    first, second, third, cpu_only = harnesses = [create_harness() for _ in range(4)]
    image = first.build_image(script + BASH_PREDICT_SCRIPT)

    def get_devices(harness):
        wait_until(lambda: "started" in harness.log_text)
        return harness.log_text.partition("devices:")[2].partition(".\n")[0].split()

    with ThreadPoolExecutor(4) as executor:
        options = {"seconds": 120}
        futures = [
            executor.submit(run.run_model, image, gpu=True, **options) for run in harnesses[:2]
        ]
        futures.append(executor.submit(cpu_only.run_model, image, **options))
        assert sorted(get_devices(first) + get_devices(second)) == ["/gpu/gpu0", "/gpu/gpu1"]
        assert get_devices(cpu_only) == []
        futures.append(executor.submit(third.run_model, image, gpu=True, **options))
        wait_until(lambda: list_job_states(third) == ["PENDING"])
        assert third.stages == []
        release_container(second)
        assert get_devices(third) == get_devices(second)
        for harness in (first, third, cpu_only):
            release_container(harness)
        assert len({future.result().evaluation.auroc for future in futures}) == 1


def test_time_in_the_queue_is_logged_and_is_not_the_entrys_time(create_harness):
    harness = create_harness()
    image = harness.build_image(BASH_PREDICT_SCRIPT)
    with ThreadPoolExecutor() as executor:
        with change_partition("hidden", "State", "DOWN", original_value="UP"):
            future = executor.submit(harness.run_model, image, seconds=4)
            wait_until(lambda: list_job_states(harness) == ["PENDING"])
            time.sleep(4.5)
            assert harness.stages == []
        future.result()
    assert harness.stage_usages[0].seconds < 4
    assert "s in Slurm's queue" in harness.log_text


def test_a_held_run_starts_its_clock_in_the_queue_and_a_cancel_leaves_no_job(create_harness):
    harness = create_harness()
    harness.runner.host_inspector.mark_real_data()

    def sleep_or_cancel(_seconds):
        if harness.stages:
            assert list_job_states(harness) == ["PENDING"]
            raise RunCancelledError

    harness.sleep_or_cancel = sleep_or_cancel
    with (
        change_partition("hidden", "State", "DOWN", original_value="UP"),
        pytest.raises(RunCancelledError),
    ):
        harness.run_model(harness.build_image(""), kind=RunKind.HIDDEN)


@pytest.mark.parametrize(
    "command",
    [["scancel"], ["scancel", "--signal=TERM"], ["scancel", "--signal=KILL"]],
    ids=["cancelled or preempted", "given a grace time", "killed"],
)
def test_a_job_that_slurm_ends_is_a_platform_fault(create_harness, command):
    harness = create_harness()

    def sleep_or_cancel(_seconds):
        if "started" in harness.log_text:
            harness.log_text = ""
            subprocess.run([*command, list_jobs(harness.owner_id)[0].id], check=True)

    harness.sleep_or_cancel = sleep_or_cancel
    with pytest.raises(PlatformError):
        harness.run_model(harness.build_image(f"trap 'exit 1' TERM; {WAIT_FOR_GO}"))


def test_a_job_whose_srun_is_killed_cancels_itself(create_harness, monkeypatch):
    harness = create_harness()
    monkeypatch.setattr(commands, "cancel_jobs", lambda _: None)  # As if the worker died too.

    def sleep_or_cancel(_seconds):
        if "started" in harness.log_text:
            harness.log_text = ""
            command = ["pgrep", "--oldest", f"--parent={os.getpid()}", "--exact", "srun"]
            os.kill(int(subprocess.check_output(command)), signal.SIGKILL)
            wait_until(lambda: not harness.list_container_ids(), timeout_seconds=90)

    harness.sleep_or_cancel = sleep_or_cancel
    with pytest.raises(PlatformError, match="ended without a result"):
        harness.run_model(harness.build_image(WAIT_FOR_GO))


def test_a_job_that_the_controller_has_lost_is_submitted_again(
    create_harness, tmp_path, monkeypatch
):
    # The first `srun` waits for a job that does not exist, as it does after a controller's crash.
    (tmp_path / "srun").write_text('#!/bin/sh\nrm "$0"; exec sleep 600')
    (tmp_path / "srun").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(launcher, "_QUEUE_DETECTION_SECONDS", 1)
    harness = create_harness()
    harness.run_model(harness.build_image(BASH_PREDICT_SCRIPT), kind=RunKind.HIDDEN)
    assert harness.stages == ["infer", "score"]
    assert not (tmp_path / "srun").exists()


def test_a_job_that_can_never_start_names_the_cause(create_harness):
    harness = create_harness()
    image = harness.build_image("")
    with pytest.raises(PlatformError, match="Memory specification can not be satisfied"):
        harness.run_model(image, memory_mb=60_000)
    with (
        change_partition("hidden", "MaxTime", "1", original_value="UNLIMITED"),
        pytest.raises(PlatformError, match="never start the job: PartitionTimeLimit"),
    ):
        harness.run_model(image)
    assert harness.stages == []


def test_a_job_has_the_sites_options_and_a_name_that_identifies_no_run(create_harness):
    harness = create_harness(slurm={"dry_partition": "dry", "account": "lab"})
    descriptions = []

    def begin_stage(stage):
        if stage == "infer":
            command = ["scontrol", "show", "job", list_jobs(harness.owner_id)[0].id]
            descriptions.append(subprocess.check_output(command, text=True))

    harness.begin_stage = begin_stage
    for kind in (RunKind.DRY, RunKind.HIDDEN):
        harness.run_model(harness.build_image(BASH_PREDICT_SCRIPT), kind=kind)
    dry_fields, hidden_fields = (set(description.split()) for description in descriptions)
    assert {"Partition=dry", "Account=lab", "NumCPUs=1", "MinMemoryNode=384M"} <= dry_fields
    assert {"Partition=hidden", "OverSubscribe=USER"} <= hidden_fields
    assert str(harness.directory) not in "".join(descriptions)


def test_a_node_that_has_run_real_data_takes_no_dry_run_of_another_user(
    create_harness, monkeypatch, tmp_path
):
    site = create_harness(takes="hidden")
    site.runner.host_inspector.mark_real_data()
    image = site.build_image(BASH_PREDICT_SCRIPT)
    site.run_model(image, kind=RunKind.HIDDEN)
    assert create_harness(takes="dry").runner.host_inspector.has_real_data_marker()

    monkeypatch.setenv("HOME", str(tmp_path))
    other_user = create_harness(site.directory, takes="dry")
    assert not other_user.runner.host_inspector.has_real_data_marker()
    with pytest.raises(PlatformError, match="has run submissions on real data"):
        other_user.run_model(image, kind=RunKind.DRY)
    other_user = create_harness(site.directory, takes="dry", slurm={"partition": "dry"})
    other_user.run_model(image, kind=RunKind.DRY)


def test_each_check_of_the_clusters_policy_can_fail(create_harness, monkeypatch):
    def list_failures(**slurm_settings):
        inspector = create_harness(slurm=slurm_settings).runner.host_inspector
        return [
            check.gap or check.detail
            for check in inspector.check_real_data_policy()
            if not check.passed
        ]

    assert list_failures(dry_partition="dry") == []
    assert list_failures(partition="dry") == ["exclusive_nodes"]
    assert list_failures(dry_partition="hidden") == ["nodes that are also in hidden: n1"]
    monkeypatch.setattr(commands, "read_configuration", lambda: {"PrivateData": "usage,users"})
    assert list_failures() == ["private_jobs"]


@pytest.mark.parametrize(
    ("slurm_settings", "expected_message"),
    [
        ({"partition": "gpus"}, "no partition gpus with nodes. Its partitions are: hidden, dry"),
        ({"gpu_partition": "dry"}, "that partition has no GPU"),
        ({"gpu_partition": "hidden", "gpu_type": "a100"}, "no GPU of the type a100"),
    ],
)
def test_an_unusable_partition_is_named(create_harness, slurm_settings, expected_message):
    with pytest.raises(InputError, match=expected_message):
        create_harness(slurm=slurm_settings)


def test_doctor_passes_with_only_the_runner_set(create_harness, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("HOUSECALL_HOME", str(tmp_path))
    monkeypatch.setenv("HOUSECALL_RUNNER", "slurm")
    check_host(as_json=True)
    checks = json.loads(capsys.readouterr().out)["checks"]
    assert all(check["holds"] for check in checks)
    details = {check["section"]: check["found"] for check in checks}
    assert "not an NVIDIA device, so CUDA is untested" in details["gpus"]
    assert any("MB on n1" in check["found"] for check in checks)
