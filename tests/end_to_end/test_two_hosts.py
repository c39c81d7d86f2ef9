"""Real data under default settings: one engine takes the dry runs, and a second the hidden runs."""

import pytest

from housecall_cli.sample_data import write_synthetic_split
from housecall_core import audit_chain
from housecall_worker.egress import audit_log
from housecall_worker.store.site_store import SiteStore
from tests.support.second_engine import start_second_engine
from tests.support.stack import HOUSECALL_COMMAND, CliUser, Stack, wait_until
from tests.support.tool_images import BASH_PREDICT_SCRIPT


@pytest.fixture(scope="module")
def stack(engine, redis_url, small_split, tmp_path_factory):
    directory = tmp_path_factory.mktemp("stack")
    write_synthetic_split(directory / "real", patient_count=400, seed=2)
    with start_second_engine() as second, Stack(directory, redis_url).start_services() as stack:
        stack.second = second
        stack.operator.settings |= {"allow_shared_host": False, "hold_seconds": 0}
        stack.create_challenge(
            dry_run_split=small_split, hidden_split=None, extra_spec_toml="allow_gpu = true"
        )
        separate_store = {"site_store": directory / "real-store"}
        stack.hospital = CliUser(**stack.operator.settings | separate_store)
        stack.hospital("data", "release", directory / "real")
        yield stack


def test_a_worker_that_would_take_both_kinds_of_run_fails_with_a_remedy(stack):
    stderr = stack.hospital("worker", env=stack.second.environment, expected_exit_code=1).stderr
    assert all(phrase in stderr for phrase in ("has real data", "TAKES=hidden", "TAKES=dry"))


def test_the_host_with_real_data_can_check_a_split_declared_synthetic(stack, small_split):
    check_options = "--synthetic", "--for-dry-runs", "--dry-run"
    assert (
        "would be released" in stack.hospital("data", "release", small_split, *check_options).stdout
    )
    stderr = stack.hospital(
        "data", "release", stack.directory / "real", *check_options, expected_exit_code=1
    ).stderr
    assert "were released as real data" in stderr


def test_a_submission_runs_on_both_hosts_and_the_hidden_host_then_rejects_dry_runs(stack):
    second = stack.second

    def start_worker(user, **settings):
        environment = user.build_environment(worker_name=settings["takes"], **settings)
        environment |= second.environment
        return stack.spawn_process([*HOUSECALL_COMMAND, "worker"], environment, "second.log")

    # The dry-run worker is on the wrong engine. That is detected only after the first hidden run.
    misconfigured_worker, _ = (
        start_worker(stack.operator, **stack.dry_run_settings),
        start_worker(stack.hospital, takes="hidden"),
    )
    log = stack.directory / "second.log"
    wait_until(lambda: log.read_text().count("is ready") == 2)
    team = stack.add_team("A")
    image = second.build_image(f"echo /dev/nvidia*{BASH_PREDICT_SCRIPT}")
    submission_id = team.run_json("submit", image, "--gpu", env=second.environment)["id"]
    assert "/dev/nvidia0" in team("logs", submission_id).stdout
    assert "/dev/nvidia0" in stack.hospital("data", "log", submission_id).stdout

    assert misconfigured_worker.wait(timeout=60) == 1
    assert "has run submissions on real data" in log.read_text()

    stack.start_worker(takes="dry")
    submission = team.run_json("submit", image, env=second.environment)
    assert (submission["state"], submission["dry_run"]["usage"][0]["stage"]) == ("scored", "infer")
    assert "/dev/nvidia*" in stack.hospital("data", "log", submission["id"]).stdout

    store = SiteStore(stack.directory / "real-store")
    audit_chain.verify_audit_chain(
        audit_log.read_audit_records(store), audit_log.read_audit_checkpoints(store)
    )
    requests = [record.details.get("request", "") for record in audit_log.read_audit_records(store)]
    assert sum(request.endswith("/report") for request in requests) == 2
    assert "POST /versions" in requests
