"""What needs a Dockerfile, Python or Docker's API. `test_every_sandbox` has the shared tests."""

import os
import socket
import threading

import docker
import pytest

from housecall_core.states import FailureReason, RunKind
from housecall_core.units import BYTES_PER_MB
from housecall_worker.errors import PlatformError
from tests.support.images import BASE_IMAGE, PREDICT_SCRIPT


def test_a_container_cannot_reach_a_listener_on_the_hosts_loopback(sandbox):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        probe_script = f"""
import socket
assert [name for _, name in socket.if_nameindex()] == ["lo"]
assert socket.gethostbyname("localhost") == "127.0.0.1"
assert socket.socket().connect_ex(("127.0.0.1", {port})) != 0
server = socket.create_server(("localhost", 0))
socket.create_connection(server.getsockname())
"""
        sandbox.assert_script_succeeds("python3 /app/probe.py", files={"probe.py": probe_script})
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize("workdir", ["/", "/app", "/opt/submission", "/scratch"])
def test_submission_can_write_into_its_root_owned_app_and_working_directory(sandbox, workdir):
    sandbox.assert_script_succeeds(
        f'test "$PWD" = {workdir}; touch here /app/new /app/cache/new; echo more >> /app/cache/db',
        dockerfile=f"RUN chmod 600 /app/infer.sh\nWORKDIR {workdir}",
        files={"cache/db": "rows"},
    )
    assert sandbox.stages == ["infer", "score"]


def test_app_directory_may_be_a_symbolic_link(sandbox):
    dockerfile = "RUN mv /app /srv/code && ln -s /srv/code /app"
    sandbox.assert_script_succeeds(
        "touch /app/new", train_script="touch /app/new", dockerfile=dockerfile
    )
    assert "train" in sandbox.stages


def test_an_images_entrypoint_command_and_health_check_are_not_run(sandbox):
    dockerfile = (
        'ENTRYPOINT ["false"]\nCMD ["x"]\nHEALTHCHECK --interval=1ms CMD touch /scratch/ran'
    )
    assert sandbox.assert_script_succeeds(
        "sleep 0.5; test $# = 0 -a ! -e /scratch/ran", dockerfile=dockerfile
    )


@pytest.mark.skipif(os.getuid() != 0, reason="allow_image_user needs root")
def test_a_site_may_allow_the_images_own_user(sandbox):
    sandbox.runner = sandbox.create_runner(allow_image_user=True)
    assert sandbox.assert_script_succeeds('test "$(id -u)" = 0; touch /root/mine')


def test_peak_memory_includes_a_short_spike_and_excludes_the_page_cache(sandbox):
    spike_script = "python3 -c 'import time; x = b\"x\" * 200 * 2**20; del x; time.sleep(1)'"
    page_cache_script = "head -c 300M /dev/zero > /scratch/file; sleep 1.5"
    sandbox.run_model(
        sandbox.build_image(page_cache_script + PREDICT_SCRIPT, train_script=spike_script)
    )
    train, infer = sandbox.stage_usages
    assert (train.stage, infer.stage) == ("train", "infer")
    assert 200 <= train.memory_mb < 240
    assert 0 < infer.memory_mb < 40
    assert infer.seconds >= 1.5


def test_peak_memory_is_summed_over_processes(sandbox):
    allocate_in_background = "python3 -c 'import time; x = b\"x\" * 60 * 2**20; time.sleep(4)' &"
    sandbox.run_model(sandbox.build_image(f"{allocate_in_background * 3} wait{PREDICT_SCRIPT}"))
    assert 180 <= sandbox.stage_usages[0].memory_mb < 240


def test_rapid_file_creation_and_deletion_is_not_reported_as_out_of_disk(sandbox):
    create_and_delete = "mkdir -p /{tmp,scratch}/d/{1..30}/{1..9}; rm -r /{tmp,scratch}/d"
    assert sandbox.assert_script_succeeds(
        f"set +x; while [ $SECONDS -lt 3 ]; do {create_and_delete}; done"
    )


@pytest.mark.parametrize(
    ("script", "expected_message"),
    [
        ("true", "was not written"),
        ("ln -s {gold} predictions.csv", "must be a regular file"),
        ("mkfifo predictions.csv", "must be a regular file"),
        ("mkdir predictions.csv", "must be a regular file"),
        (f"{PREDICT_SCRIPT} ln predictions.csv hard-link", "must be a regular file"),
        ("truncate -s 5G predictions.csv", "the limit is"),
        (f"{PREDICT_SCRIPT} sed -i '3s/,.*/,1.5/' predictions.csv", "row 3, column score"),
        (f"{PREDICT_SCRIPT} sed -i 3d predictions.csv", "no row for 1 of"),
    ],
)
def test_invalid_or_non_regular_output_is_rejected_with_the_cause(
    sandbox, script, expected_message
):
    error = sandbox.assert_script_fails(
        "cd /output\n" + script.replace("{gold}", str(sandbox.version.gold_standard_path))
    )
    assert error.reason is FailureReason.BAD_PREDICTIONS
    assert expected_message in str(error)


def test_unreadable_and_deep_directories_are_removed_without_following_links(sandbox):
    nesting_script = "import os\nfor _ in range(3000): os.mkdir('deep'); os.chdir('deep')"
    image = sandbox.build_image(
        f"cd /scratch; ln -s {sandbox.version.directory} out; mkdir a; touch a/b; chmod 0 a\n"
        "python3 /app/nest.py",
        files={"nest.py": nesting_script},
    )
    with pytest.raises(Exception, match="cannot be measured"):
        sandbox.run_model(image)
    assert sandbox.version.gold_standard_path.exists()


def test_oversized_output_keeps_its_start_and_its_end(sandbox):
    sandbox.run_model(
        sandbox.build_image(f"echo first; yes | head -c 30M; echo last{PREDICT_SCRIPT}"), log_mb=1
    )
    assert len(sandbox.log_text) < 1.01 * BYTES_PER_MB
    assert all(
        phrase in sandbox.log_text
        for phrase in ("first\n", "bytes of output are omitted", "y\nlast\n")
    )


def test_run_is_rejected_if_the_engine_drops_a_limit(sandbox):
    class LimitDroppingClient(docker.APIClient):
        def create_container_from_config(self, config, *arguments):
            if config["HostConfig"]:
                config = config | {"HostConfig": config["HostConfig"] | {"PidsLimit": None}}
            return super().create_container_from_config(config, *arguments)

    with LimitDroppingClient(**docker.utils.kwargs_from_env()) as api:
        sandbox.runner = sandbox.create_runner(api)
        with pytest.raises(PlatformError, match="dropped these limits: PidsLimit"):
            sandbox.run_model(sandbox.build_image())
    assert sandbox.stages == []


@pytest.mark.parametrize("signal", ["TERM", "KILL"])
def test_container_killed_by_the_engine_is_a_platform_fault(sandbox, engine, signal):
    def sleep_or_cancel(_seconds):
        if "started" in sandbox.log_text:
            sandbox.log_text = ""
            engine.api.kill(*sandbox.list_container_ids(), signal)

    sandbox.sleep_or_cancel = sleep_or_cancel
    with pytest.raises(PlatformError, match="someone stopped the container"):
        sandbox.run_model(sandbox.build_image("echo started; sleep 600"))


def test_dry_run_waits_for_a_hidden_run_on_the_same_host(sandbox, engine):
    image = sandbox.build_image()
    labels = {"housecall.kind": "hidden"}
    hidden_container = engine.containers.run(
        BASE_IMAGE, "sleep 60", labels=labels, detach=True, network_disabled=True
    )
    killed_event = threading.Event()

    def sleep_or_cancel(seconds):
        if seconds and not killed_event.is_set():
            assert sandbox.stages == []
            hidden_container.kill()
            killed_event.set()

    sandbox.sleep_or_cancel = sleep_or_cancel
    try:
        sandbox.run_model(image, kind=RunKind.DRY)
    finally:
        hidden_container.remove(force=True)
    assert killed_event.is_set()
