"""The runs that a site rejects, whatever the server assigns."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import Mock

import pytest

from housecall_core.errors import InputError
from housecall_worker.daemon.admission import AdmissionController, RunDeclinedError
from housecall_worker.daemon.daily_limit import DailyRunLimiter
from housecall_worker.host.isolation import SharedHostError, check_no_dry_run_workers
from housecall_worker.runners.base import BIND_MOUNT_CHECK_DESCRIPTION, CheckResult
from housecall_worker.settings import SandboxGap, SiteSettings
from tests.support.images import PREDICT_SCRIPT

REQUEUED_MESSAGES = [{"attempt": 1, "state": "cancelled"}]


def test_daily_limit_survives_a_restart_and_rejects_an_unrequested_hidden_run(site, caplog):
    assignment = site.create_assignment("hidden", synthetic=False)
    for name in ("one", "two"):
        next_assignment = assignment.model_copy(update={"run": name.encode().hex() * 4})
        messages = site.run_assignment(
            next_assignment, PREDICT_SCRIPT, hidden_runs_per_day=2, worker_name=name
        )
        assert messages[-1]["scores"]
        assert site.server.claims[0]["hidden"]
    messages = site.run_assignment(
        assignment, PREDICT_SCRIPT, hidden_runs_per_day=2, worker_name="one"
    )
    assert messages == REQUEUED_MESSAGES
    assert (site.execution_count, site.server.claims[0]["hidden"]) == (2, False)
    assert "limit of 2 per day is reached until" in caplog.text


def test_dry_runs_continue_after_the_daily_limit_is_reached(site):
    messages = site.run_assignment(
        site.create_assignment("dry", synthetic=True), PREDICT_SCRIPT, hidden_runs_per_day=0
    )
    assert messages[-1]["state"] == "scored"


def test_daily_limit_counts_the_last_24_hours(site):
    def try_acquire_at(hour):
        return DailyRunLimiter(site.store, 2, clock=lambda: 1.7e9 + hour * 3600).try_acquire()

    expected_by_hour = {0: True, 10: True, 23.9: False, 24: True, 33: False, 34: True}
    assert {hour: try_acquire_at(hour) for hour in expected_by_hour} == expected_by_hour


def test_runs_that_started_while_the_clock_was_a_year_ahead_do_not_block_the_site(site):
    def try_acquire_at(day):
        return DailyRunLimiter(site.store, 1, clock=lambda: 1.7e9 + day * 86_400).try_acquire()

    assert [try_acquire_at(day) for day in (365, 364.5, 0, 0.5)] == [True, False, True, False]


def test_concurrent_workers_cannot_exceed_the_daily_limit(site):
    with ThreadPoolExecutor(8) as pool:
        assert (
            sum(pool.map(lambda _: DailyRunLimiter(site.store, 50).try_acquire(), range(200))) == 50
        )


def test_a_worker_whose_sandbox_fails_a_check_takes_no_hidden_run(site, caplog):
    site.runner.host_inspector.sandbox_checks = [
        CheckResult("There is no network", False, "routes: 1")
    ]
    assert (
        site.run_assignment(site.create_assignment("hidden", synthetic=True), PREDICT_SCRIPT)
        == REQUEUED_MESSAGES
    )
    assert (site.execution_count, site.server.claims[0]["hidden"]) == (0, False)
    assert "There is no network (routes: 1)" in caplog.text


@pytest.mark.parametrize(
    ("accepted_gaps", "execution_count"), [(None, 0), ("swap", 0), ("swap, memory", 1)]
)
def test_a_gap_blocks_hidden_runs_unless_it_is_accepted_by_name(
    site, caplog, accepted_gaps, execution_count
):
    check = CheckResult("Memory is limited", False, "no cgroup", gap=SandboxGap.MEMORY)
    site.runner.host_inspector.sandbox_checks = [check]
    assignment = site.create_assignment("hidden", synthetic=True)
    site.run_assignment(assignment, PREDICT_SCRIPT, accepted_gaps=accepted_gaps)
    assert site.execution_count == execution_count
    assert ("add memory to accepted_gaps" in caplog.text) is not bool(execution_count)


@pytest.mark.parametrize("synthetic", [True, False])
def test_only_real_data_needs_the_clusters_policy(site, synthetic):
    check = CheckResult("Jobs are private", False, "none", gap=SandboxGap.PRIVATE_JOBS)
    site.runner.host_inspector.policy_checks = [check]
    assignment = site.create_assignment("hidden", synthetic=synthetic)
    site.run_assignment(assignment, PREDICT_SCRIPT, takes="hidden")
    assert (site.execution_count, site.server.claims[0]["hidden"]) == (int(synthetic), synthetic)


def test_a_policy_that_changes_after_the_check_stops_the_next_run_on_real_data(site):
    assignment = site.create_assignment("hidden", synthetic=False)
    admission = AdmissionController(
        SiteSettings(takes="hidden"), site.store, site.runner, threading.Event()
    )
    admission.check_sandbox()
    site.runner.host_inspector.policy_checks = [CheckResult("Jobs are private", False, "none")]
    with pytest.raises(RunDeclinedError):
        admission.admit_assignment(assignment)
    assert not admission.build_claim().hidden


def test_a_probe_that_waits_in_a_queue_does_not_stop_maintenance(site, monkeypatch):
    site.runner.host = replace(site.runner.host, has_job_queue=True)
    worker, waiting_event = site.create_worker(), threading.Event()

    def wait_in_queue(_directory, sleep_or_cancel):
        waiting_event.set()
        sleep_or_cancel(600)

    with worker.open_session():
        site.runner.host_inspector.check_sandbox = wait_in_queue
        later = time.monotonic() + 600
        monkeypatch.setattr(
            "housecall_worker.daemon.maintenance.time", Mock(monotonic=lambda: later)
        )
        worker.run_maintenance()
        assert waiting_event.wait(60)
        worker.stop_event.set()


@pytest.mark.parametrize(("minutes", "takes_hidden"), [(9, True), (10, False)])
def test_running_worker_detects_a_broken_sandbox_after_ten_minutes(
    site, monkeypatch, minutes, takes_hidden
):
    worker = site.create_worker()
    with worker.open_session():
        site.runner.host_inspector.sandbox_checks = [
            CheckResult("There is no network", False, "routes: 1")
        ]
        later = time.monotonic() + minutes * 60
        monkeypatch.setattr(
            "housecall_worker.daemon.maintenance.time", Mock(monotonic=lambda: later)
        )
        worker.run_maintenance()
        worker.drain_queue()
    assert site.server.claims[0]["hidden"] is takes_hidden


def test_worker_does_not_start_if_the_engine_cannot_mount_its_directories(site):
    site.runner.host_inspector.sandbox_checks = [
        CheckResult(BIND_MOUNT_CHECK_DESCRIPTION, False, "a marker file was lost")
    ]
    with (
        pytest.raises(InputError, match="The engine cannot mount"),
        site.create_worker().open_session(),
    ):
        pass


def test_worker_claims_nothing_after_a_fault_until_the_engine_responds(site):
    site.runner.resource_cleaner = cleaner = Mock()
    worker = site.create_worker(site.create_assignment("dry", synthetic=True))
    with worker.open_session():
        site.runner.prepare_model = Mock(side_effect=ConnectionError)
        cleaner.retry_cleanup.side_effect = ConnectionError
        worker.drain_queue()
        worker.drain_queue()
        assert site.server.run_messages[-1]["reason"] == "platform_fault"
        assert len(site.server.claims) == 1
        cleaner.retry_cleanup.side_effect = None
        worker.drain_queue()
        assert len(site.server.claims) == 2


def test_runner_that_cannot_check_its_sandbox_takes_no_real_data(site):
    site.runner.host_inspector = None
    assert site.runner.host.is_sandboxed
    messages = site.run_assignment(
        site.create_assignment("hidden", synthetic=False), PREDICT_SCRIPT
    )
    assert messages == [{"attempt": 1, "state": "failed", "reason": "platform_fault"}]
    assert site.execution_count == 0


def test_gpu_run_is_a_platform_fault_on_a_runner_with_no_gpu_pool(site):
    assignment = site.create_assignment("dry", synthetic=True, gpu=True)
    assert site.run_assignment(assignment, PREDICT_SCRIPT)[-1]["reason"] == "platform_fault"
    assert (site.execution_count, site.server.claims[0]["gpu_free"]) == (0, False)


def test_worker_with_too_little_free_disk_claims_nothing(site, caplog):
    assert (
        site.run_assignment(
            site.create_assignment("dry", synthetic=True), "", min_free_disk_mb=2**40
        )
        == []
    )
    assert site.server.claims == []
    assert "min_free_disk_mb" in caplog.text


@pytest.mark.parametrize("takes", ["all", "dry"])
def test_dry_run_worker_does_not_start_with_real_data_in_its_store(site, takes):
    site.create_assignment("hidden", synthetic=False)
    with (
        pytest.raises(SharedHostError, match="TAKES=hidden"),
        site.create_worker(takes=takes).open_session(),
    ):
        pass


@pytest.mark.parametrize("method_name", ["drain_queue", "run_maintenance"])
def test_dry_run_worker_stops_when_real_data_is_released(site, method_name):
    worker = site.create_worker(script=PREDICT_SCRIPT)
    with pytest.raises(SharedHostError, match="has real data"), worker.open_session():
        site.server.queued_assignments.append(site.create_assignment("hidden", synthetic=False))
        getattr(worker, method_name)()
        assert worker.stop_event.is_set()
    expected_messages = REQUEUED_MESSAGES if method_name == "drain_queue" else []
    assert (site.execution_count, site.server.run_messages) == (0, expected_messages)


def test_a_dry_run_does_not_start_once_another_store_has_used_real_data_on_the_host(site):
    worker = site.create_worker(site.create_assignment("dry", synthetic=True), takes="dry")
    with pytest.raises(SharedHostError, match="docker volume rm"), worker.open_session():
        site.runner.host_inspector.has_marker = True
        worker.drain_queue()
    assert (site.execution_count, site.server.run_messages[-1]["state"]) == (0, "cancelled")


def test_real_data_is_not_released_while_a_dry_run_worker_is_running(site):
    with (
        site.create_worker().open_session(),
        pytest.raises(SharedHostError, match="is not released here"),
    ):
        check_no_dry_run_workers(site.store)
    for settings in ({"takes": "hidden"}, {"allow_shared_host": True}):
        with site.create_worker(**settings).open_session():
            check_no_dry_run_workers(site.store)


def test_one_host_takes_both_kinds_of_run_while_all_data_is_synthetic(site):
    messages = site.run_assignment(
        site.create_assignment("hidden", synthetic=True), PREDICT_SCRIPT, allow_shared_host=False
    )
    assert messages[-1]["state"] == "scored"


def test_worker_cleans_up_a_dead_worker_and_touches_its_liveness_file(site):
    with site.create_worker(worker_name="dead").open_session():
        pass
    worker = site.create_worker(worker_name="live")
    liveness_path = site.store.root / "worker-live.alive"
    with worker.open_session():
        orphaned_directory = site.store.get_work_directory("dead") / "run"
        orphaned_directory.mkdir(parents=True)
        worker.run_maintenance()
        assert (orphaned_directory.exists(), liveness_path.exists()) == (False, True)
    assert not liveness_path.exists()
