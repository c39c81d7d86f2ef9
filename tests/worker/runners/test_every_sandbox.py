"""The guarantees that the Docker, Apptainer and Slurm runners all make, on the real engines."""

import secrets
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from housecall_core.contract import Contract
from housecall_core.states import FailureReason, RunKind
from housecall_core.units import BYTES_PER_MB
from housecall_worker.errors import RunCancelledError, SubmissionError
from housecall_worker.settings import SandboxGap
from tests.support.cluster import CLUSTER_GROUP, RunnerHarness, require_cluster
from tests.support.tool_images import BASH_PREDICT_SCRIPT, describe_directory, describe_symlink


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("docker", marks=pytest.mark.xdist_group("engine")),
        pytest.param("apptainer", marks=CLUSTER_GROUP),
        pytest.param("slurm", marks=CLUSTER_GROUP),
    ],
)
def runner_name(request):
    if request.param == "docker":
        request.getfixturevalue("engine")
    else:
        require_cluster()
    return request.param


@pytest.fixture(scope="module")
def layer_cache_directory(runner_name, tmp_path_factory):
    return tmp_path_factory.mktemp(f"{runner_name}-layers")


@pytest.fixture
def sandbox(runner_name, version, tmp_path, layer_cache_directory):
    # Without systemd, nothing gives the Apptainer runner a cgroup.
    accepted_gaps = [SandboxGap.MEMORY, SandboxGap.SWAP] if runner_name == "apptainer" else []
    harness = RunnerHarness(
        version, tmp_path, layer_cache_directory, runner=runner_name, accepted_gaps=accepted_gaps
    )
    yield harness
    if runner_name == "docker":
        for image in harness.images:
            harness.runner.image_store.remove_image(image.digest)


def test_every_check_of_the_probe_passes(sandbox):
    checks = sandbox.runner.host_inspector.check_sandbox(sandbox.directory)
    assert [check for check in checks if check.is_blocking(sandbox.settings.accepted_gaps)] == []
    assert len(checks) >= 20


def test_a_container_has_no_privileges_and_only_its_own_variables(sandbox, monkeypatch):
    monkeypatch.setenv("HOUSECALL_SITE_TOKEN", "the-site-token")
    sandbox.assert_script_succeeds(
        """
        test "$(id -u)" != 0
        grep -qP '^CapBnd:\\t0+$' /proc/self/status
        grep -qP '^NoNewPrivs:\\t1$' /proc/self/status
        test "$NVIDIA_VISIBLE_DEVICES" = void
        test "$(df --output=size -m /dev/shm | tail -1)" -ge 2048
        test "$(ulimit -c)" = 0
        if unshare --user id; then exit 1; fi
        touch "$HOME/writable"
        test "$QUOTED" = "it's \\$(not) run" -a "$OMP_NUM_THREADS" = 1 -a "$HOSTNAME" = sandbox
        if grep -a -e SLURM_ -e the-site-token /proc/[0-9]*/environ; then exit 1; fi
        """,
        User="root",
        Env=["NVIDIA_VISIBLE_DEVICES=all", "QUOTED=it's $(not) run", "APPTAINER_BIND=/root"],
    )


def test_a_container_has_no_network(sandbox):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        sandbox.assert_script_succeeds(
            f"""
            test "$(grep -c . /proc/net/route)" -le 1
            error=$( (: >/dev/tcp/127.0.0.1/{listener.getsockname()[1]}) 2>&1) && exit 1
            [[ $error == *"Connection refused"* ]]
            """
        )
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_no_stage_sees_the_evaluation_labels_and_none_can_change_the_data(sandbox):
    find_labels = "find / -name 'goldstandard*' -not -path '/proc/*' -type f 2>/dev/null || true"
    labels_path = sandbox.version.gold_standard_path
    sandbox.assert_script_succeeds(
        f"""
        test -z "$({find_labels})"
        if touch /data/new; then exit 1; fi
        if grep -s person_id,status /etc/* /data/../* /proc/1/root{labels_path}; then exit 1; fi
        """,
        train_script=f"""set -ex
        test "$({find_labels})" = /data/goldstandard.csv
        test "$(grep -c '' /data/goldstandard.csv)" = {sandbox.version.metadata.training.people + 1}
        test -z "$(ls -A /output 2>/dev/null)"
        """,
        # An engine that follows these links on the host would copy the labels into the container.
        files={f"etc/{name}": describe_symlink(labels_path) for name in ("group", "passwd")},
    )
    assert labels_path.read_text().startswith("person_id,status")
    assert sandbox.stages == ["train", "infer", "score"]


def test_a_planted_marker_reaches_only_the_runs_log(sandbox, runner_name, layer_cache_directory):
    # The script joins two halves, so that the marker is not in the image itself.
    prefix, suffix = "marker-", secrets.token_hex(8)
    directories = "/tmp /app /dev/shm /scratch /model /output"
    image = sandbox.build_image(
        f"""
        marker={prefix}; marker+={suffix}
        grep -rs "$marker" {directories} && exit 1
        for directory in {directories}; do echo "$marker" > "$directory/$marker" || exit 1; done
        test -z "$(ls /dev/mqueue)" || exit 1
        touch /dev/mqueue/queue
        echo "$marker" >> /app/infer.sh.d/existing
        echo "$marker"; echo "$marker" >&2
        {BASH_PREDICT_SCRIPT}""",
        files={"app/infer.sh.d": describe_directory(), "app/infer.sh.d/existing": ""},
    )
    for _ in range(2):
        sandbox.run_model(image, kind=RunKind.HIDDEN)
    assert sandbox.log_text.count(prefix + suffix) == 4
    searched_paths = [sandbox.directory, layer_cache_directory, Path("/dev/shm")]
    searched_paths += Path(tempfile.gettempdir()).glob(f"{prefix}*")
    if runner_name == "slurm":
        searched_paths += (path for path in require_cluster().iterdir() if path.name != "apptainer")
    command = ["grep", "-rls", "--devices=skip", prefix + suffix, *searched_paths]
    assert subprocess.run(command, capture_output=True, text=True).stdout == ""


def test_the_hosts_counters_cannot_carry_a_number_from_one_run_to_the_next(sandbox):
    files = (
        "/proc/{stat,vmstat,diskstats,interrupts,softirqs,loadavg,meminfo,uptime,pressure/*} "
        "/sys/block/*/stat /proc/sys/fs/*-nr /sys/class/net/*/statistics/*"
    )
    image = sandbox.build_image(
        f'echo "checksum:$(cat {files} 2>/dev/null | md5sum)"{BASH_PREDICT_SCRIPT}'
    )
    for _ in range(2):
        sandbox.run_model(image)
    first, second = (line for line in sandbox.log_text.splitlines() if line.startswith("checksum:"))
    assert first == second


def test_model_directory_persists_between_stages_and_scratch_and_app_do_not(sandbox):
    sandbox.assert_script_succeeds(
        'test -f /model/persistent; test -z "$(ls -A /scratch)"; test ! -e /app/transient\n'
        'test "$PWD" = /opt/code; touch here; echo more >> /app/infer.sh.txt',
        train_script="touch /model/persistent /scratch/transient /app/transient",
        files={
            "opt": describe_directory(),
            "opt/code": describe_directory(),
            "app/infer.sh.txt": "",
        },
        WorkingDir="/opt/code",
    )
    assert "train" in sandbox.stages


def test_the_mortality_contract_has_its_own_mounts_and_keeps_scratch(sandbox):
    image = sandbox.build_image(
        "set -ex; test -f /infer/person.csv -a -f /scratch/persistent -a ! -e /train"
        + BASH_PREDICT_SCRIPT,
        train_script=(
            "set -ex; test -f /train/person.csv -a ! -e /infer; touch /scratch/persistent /output/x"
        ),
        Labels={"enable_training": "false"},
    )
    sandbox.run_model(image, contract=Contract.MORTALITY)
    assert sandbox.stages == ["train", "infer", "score"]


ENTER_DEEP_DIRECTORY = "cd /tmp; n=$(printf %0200d 0); for i in {1..25}; do mkdir $n; cd $n; done\n"
WRITE_30_FILES = "head -c 30M /dev/zero | split -b 1M -"
WRITE_UNLINKED_FILES = (
    "for i in 1 2 3; do exec {f}>/tmp/$i; rm /tmp/$i; head -c 9M /dev/zero >&$f; done\n"
)
ALLOCATE_400_MB = "head -c 400M /dev/zero | tail >/dev/null"  # `tail` keeps its one line in memory.
FAILURES = {
    "exit code": (f"{BASH_PREDICT_SCRIPT}exit 3", FailureReason.CRASHED),
    "own signal": ("kill -TERM $$", FailureReason.CRASHED),
    "processes": ("for i in {1..99}; do sleep 600 & done; wait", FailureReason.CRASHED),
    "memory": (ALLOCATE_400_MB, FailureReason.OUT_OF_MEMORY),
    "memory of a child": (f"{ALLOCATE_400_MB}; sleep 0.5; echo done", FailureReason.OUT_OF_MEMORY),
    "shared memory": (
        "for i in {1..30}; do head -c 15M /dev/zero >/dev/shm/$i || exit; done",
        FailureReason.OUT_OF_MEMORY,
    ),
    "time": ("trap '' TERM; sleep 600", FailureReason.OUT_OF_TIME),
    "one large file": ("cat /dev/zero > /scratch/one", FailureReason.OUT_OF_DISK),
    "files in a mount": (f"{WRITE_30_FILES} /model/", FailureReason.OUT_OF_DISK),
    "files in the image": (f"{WRITE_30_FILES} /tmp/; sleep 600", FailureReason.OUT_OF_DISK),
    "deep directory": (ENTER_DEEP_DIRECTORY + WRITE_30_FILES, FailureReason.OUT_OF_DISK),
    "unlinked files": (WRITE_UNLINKED_FILES + "sleep 600", FailureReason.OUT_OF_DISK),
    "empty files": ("cd /scratch; touch {1..9999}; sleep 600", FailureReason.OUT_OF_DISK),
}


@pytest.mark.parametrize("cause", FAILURES)
def test_each_kind_of_failure_reports_its_reason(sandbox, cause):
    script, expected_reason = FAILURES[cause]
    seconds = 1 if cause == "time" else 60
    error = sandbox.assert_script_fails(
        script, seconds=seconds, memory_mb=64, disk_mb=20, processes=32
    )
    assert error.reason is expected_reason, sandbox.log_text
    if expected_reason is FailureReason.OUT_OF_MEMORY:
        assert [usage.memory_mb for usage in sandbox.stage_usages] == [64]


def test_the_page_cache_does_not_count_as_memory_and_long_output_keeps_both_ends(sandbox):
    script = "echo first; head -c 3M /dev/zero; head -c 300M /dev/zero >/scratch/file; echo last"
    sandbox.run_model(sandbox.build_image(script + BASH_PREDICT_SCRIPT), memory_mb=64, log_mb=1)
    assert (sandbox.stage_usages[0].memory_mb or 0) < 40
    assert len(sandbox.log_text) < 1.01 * BYTES_PER_MB
    assert all(text in sandbox.log_text for text in ("first\n", "output are omitted", "last\n"))


def test_a_failed_training_ends_the_run(sandbox):
    error = sandbox.assert_script_fails(BASH_PREDICT_SCRIPT, train_script="echo why >&2; exit 2")
    assert str(error) == "train.sh exited with code 2."
    assert sandbox.stages == ["train"]
    assert "why\n" in sandbox.log_text


def test_submission_that_cannot_start_has_crashed(sandbox):
    image = sandbox.build_image(
        BASH_PREDICT_SCRIPT, train_script="rmdir /model/in; touch /model/in", WorkingDir="/model/in"
    )
    with pytest.raises(SubmissionError) as exc_info:
        sandbox.run_model(image)
    assert sandbox.stages == ["train", "infer"]
    assert "The container did not start" in f"{exc_info.value} {sandbox.log_text}"


def test_cancelled_run_is_killed(sandbox):
    def sleep_or_cancel(_seconds):
        if "started" in sandbox.log_text:
            raise RunCancelledError

    sandbox.sleep_or_cancel = sleep_or_cancel
    with pytest.raises(RunCancelledError):
        sandbox.run_model(sandbox.build_image("echo started; sleep 600"))
