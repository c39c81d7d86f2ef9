"""The site's audit log records each disclosure first, and reveals tampering."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from housecall_core import audit_chain
from housecall_core.schemas.worker import ClaimRequest
from housecall_worker.egress import audit_log
from housecall_worker.egress.audit_log import AuditLog
from housecall_worker.egress.client import ServerUnavailableError
from housecall_worker.releases.finalize import copy_split_to_version
from tests.support.images import PREDICT_SCRIPT
from tests.support.stack import CliUser
from tests.support.stub_server import MockServerClient


def read_verified_records(store):
    audit_chain.verify_audit_chain(
        audit_log.read_audit_records(store), audit_log.read_audit_checkpoints(store)
    )
    return list(audit_log.read_audit_records(store))


def append_records(store, record_count=5):
    """Append `record_count` records, and return the path of the log."""
    for number in range(record_count):
        AuditLog(store).append_record("sent", {"number": number})
    return store.root / audit_log.AUDIT_LOG_FILE


def test_every_request_of_a_hidden_run_is_recorded_before_it_is_sent(site):
    worker = site.create_worker(
        site.create_assignment("hidden", synthetic=False), script=PREDICT_SCRIPT, takes="hidden"
    )
    requests_with_last_record = []
    site.server.on_request = lambda request: requests_with_last_record.append(
        (request, read_verified_records(site.store)[-1])
    )
    with worker.open_session():
        worker.drain_queue()
    assert [request.url.path.rpartition("/")[2] for request, _ in requests_with_last_record][
        -1
    ] == "report"
    for request, record in requests_with_last_record:
        assert record.details["message"] == json.loads(request.content)
        assert request.url.path.endswith(record.details["request"].removeprefix("POST "))
    assert audit_log.read_audit_checkpoints(site.store) == [
        requests_with_last_record[-1][1].checkpoint
    ]
    assert "the_token" not in (site.store.root / audit_log.AUDIT_LOG_FILE).read_text()


def test_dry_run_log_and_synthetic_upload_are_recorded_by_their_digests(site, small_split):
    run_messages = site.run_assignment(site.create_assignment("dry", synthetic=True), "echo hello")
    log_digest = hashlib.sha256(run_messages[-1]["log"]["text"].encode()).hexdigest()
    assert read_verified_records(site.store)[-1].details["message"]["log"]["sha256"] == log_digest
    version_directory = site.store.get_versions_directory("c") / "dry"
    request_bodies = []
    version = copy_split_to_version(
        small_split, version_directory, synthetic=True, for_dry_runs=True, log_progress=str
    )
    site.server.on_request = lambda request: request_bodies.append(request.read())
    site.server.upload_synthetic_data("c", version)
    expected_digest = f"sha256:{hashlib.sha256(request_bodies[0]).hexdigest()}"
    assert read_verified_records(site.store)[-1].details["digest"] == expected_digest


def test_repeated_message_adds_no_record_and_changed_message_does(site):
    server_client = MockServerClient(site.store)
    for is_hidden in (True, True, False, False, True):
        server_client.claim_run(ClaimRequest(worker="w", hidden=is_hidden))
    assert [
        record.details["message"]["hidden"] for record in read_verified_records(site.store)
    ] == [True, False, True]


def test_request_is_not_sent_if_the_log_cannot_be_written(site):
    (site.store.root / audit_log.AUDIT_LOG_FILE).mkdir()
    server_client = MockServerClient(site.store)
    with pytest.raises(ServerUnavailableError, match="audit log"):
        server_client.claim_run(ClaimRequest(worker="w"))
    assert server_client.claims == []


def test_concurrent_writers_produce_one_valid_chain(site):
    def append_from_one_writer(_):
        log = AuditLog(site.store)
        for number in range(25):
            log.append_record("sent", {}, sync=number % 10 == 0)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(append_from_one_writer, range(4)))
    assert len(read_verified_records(site.store)) == 100


@pytest.mark.parametrize(
    "tamper_with_lines",
    [
        lambda lines: [line.replace('{"number": 2}', '{"number": 7}') for line in lines],
        lambda lines: lines[:2] + lines[3:],
        lambda lines: lines[:-1],
        lambda lines: [*lines[:-1], lines[-1][:30]],
        lambda _lines: [],
    ],
)
def test_tampering_is_detected_even_after_more_records_are_appended(site, tamper_with_lines):
    path = append_records(site.store)
    path.write_text("".join(tamper_with_lines(path.read_text().splitlines(keepends=True))))
    for _ in range(2):
        with pytest.raises(audit_chain.AuditChainError):
            read_verified_records(site.store)
        append_records(site.store)


@pytest.mark.parametrize("corrupt_text", [lambda text: text + '{"number": 6, "at', str.rstrip])
def test_partial_write_or_missing_line_ending_passes_verification(site, corrupt_text):
    path = append_records(site.store)
    path.write_text(corrupt_text(path.read_text()))
    assert len(read_verified_records(site.store)) == 5
    append_records(site.store, 1)
    assert len(read_verified_records(site.store)) == 6


def test_exported_profile_is_recorded_with_its_digest(site, small_split):
    output_path = site.directory / "profile.json"
    CliUser(site.directory, site_store=site.store.root)(
        "data", "profile", small_split, "--out", output_path
    )
    [record] = read_verified_records(site.store)
    assert record.details["sha256"] == hashlib.sha256(output_path.read_bytes()).hexdigest()
