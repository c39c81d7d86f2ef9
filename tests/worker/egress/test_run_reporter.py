"""What a worker sends about a run, even for assignments that a real server never makes."""

import json
import shutil

import httpx
import pytest

from housecall_core.schemas.worker import MAX_LOG_CHUNK_CHARS
from housecall_worker.egress.client import ServerUnavailableError
from housecall_worker.egress.run_reporter import RunReporter
from housecall_worker.runners.process import ProcessRunner
from tests.support.images import PREDICT_SCRIPT
from tests.support.stub_server import MockServerClient

MARKER = "PATIENT-ZERO"


@pytest.mark.parametrize("synthetic", [False, True])
def test_a_failed_hidden_run_sends_its_reason_and_nothing_else(site, synthetic, caplog):
    caplog.set_level("INFO")
    script = f"echo {MARKER}; echo {MARKER} > $OUTPUT_DIR/predictions.csv"
    assert site.run_assignment(site.create_assignment("hidden", synthetic=synthetic), script) == [
        {"attempt": 1, "starting": True},
        {"attempt": 1, "state": "failed", "reason": "bad_predictions"},
    ]
    assert "bad_predictions" in caplog.text
    assert MARKER not in caplog.text
    assert MARKER in next(site.store.root.glob("results/c/v1/*/log.txt")).read_text()


def test_a_scored_hidden_run_sends_only_numbers_and_keeps_its_predictions(site):
    report = site.run_assignment(
        site.create_assignment("hidden", synthetic=False), f"echo {MARKER}{PREDICT_SCRIPT}"
    )[-1]
    assert set(report) == {"attempt", "state", "scores"}
    assert len(report["scores"].pop("auroc_resamples")) == 1000
    assert {name: type(value) for name, value in report["scores"].items()} == dict.fromkeys(
        ["auroc", "auprc", "auprc_low", "auprc_high"], int
    )
    assert list(site.store.root.glob("results/c/v1/*/predictions.npy"))


def test_an_unexpected_error_that_quotes_a_patient_stays_in_the_site_store(
    site, caplog, monkeypatch
):
    def raise_patient_error(*_arguments, **_options):
        raise ValueError(MARKER)

    monkeypatch.setattr(
        "housecall_worker.pipeline.predictions.read_predictions", raise_patient_error
    )
    messages = site.run_assignment(
        site.create_assignment("hidden", synthetic=False), PREDICT_SCRIPT
    )
    assert messages[-1] == {"attempt": 1, "state": "failed", "reason": "platform_fault"}
    assert "ValueError" in caplog.text
    assert MARKER not in caplog.text
    assert MARKER in next(site.store.root.glob("results/c/v1/*/log.txt")).read_text()


def test_a_dry_run_sends_its_log_and_the_cause(site):
    messages = site.run_assignment(
        site.create_assignment("dry", synthetic=True), f"echo {MARKER}; exit 4"
    )
    assert MARKER in json.dumps(messages)
    assert messages[-1]["detail"] == "infer.sh exited with code 4."
    assert [stage["stage"] for stage in messages[-1]["usage"]] == ["infer"]


def test_dry_run_on_real_data_is_rejected_before_anything_runs(site):
    messages = site.run_assignment(site.create_assignment("dry", synthetic=False), "")
    assert messages == [{"attempt": 1, "state": "failed", "reason": "platform_fault"}]
    assert site.execution_count == 0


def test_real_data_is_rejected_without_the_sandbox(site):
    site.runner = ProcessRunner()
    messages = site.run_assignment(site.create_assignment("hidden", synthetic=False), "")
    assert messages[-1]["reason"] == "platform_fault"
    assert not site.execution_count


def test_version_that_was_released_again_with_another_plan_is_rejected(site):
    original_assignment = site.create_assignment("hidden", synthetic=False)
    shutil.rmtree(site.version.directory)
    site.create_assignment("hidden", synthetic=False)
    assert site.run_assignment(original_assignment, "")[-1]["reason"] == "platform_fault"
    assert not site.execution_count


def test_site_caps_override_the_limits_from_the_server(site):
    messages = site.run_assignment(
        site.create_assignment("hidden", synthetic=False), "sleep 60", caps={"seconds": 1}
    )
    assert messages[-1]["reason"] == "out_of_time"


def test_long_log_arrives_complete_after_a_dropped_connection(site):
    server = MockServerClient(site.store)
    reporter = RunReporter(server, site.create_assignment("dry", synthetic=True), site.version)
    text = "".join(f"{number}\n" for number in range(MAX_LOG_CHUNK_CHARS // 2))
    reporter.append_log_text(text)
    dropped_requests = []

    def drop_first_request(request):
        if not dropped_requests:
            dropped_requests.append(request)
            raise httpx.ConnectError("gone")

    server.on_request = drop_first_request
    with pytest.raises(ServerUnavailableError):
        reporter.send_heartbeat(stage=None)
    reporter.send_result(ValueError())
    assert "".join(message["log"]["text"] for message in server.run_messages) == text
