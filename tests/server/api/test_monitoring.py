"""The health and metrics endpoints."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.server_harness import ApiClient, ServerHarness, TeamClient

METRICS_TOKEN = "sixteen-letters-or-more"


@pytest.fixture
def monitored_server(settings):
    settings.metrics_token = METRICS_TOKEN
    with ServerHarness(settings).run_server() as server:
        server.create_default_challenge()
        yield server


def scrape_metrics(server):
    text = ApiClient(server, METRICS_TOKEN)("GET", "/metrics").raise_for_status().text
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.labels.get("route") != "/metrics"
    }


def test_health_is_public_and_metrics_are_off_by_default(server):
    healthy = {"status": "ok", "database": True, "broker": True, "disk": True}
    assert server.anonymous_client.request_json("GET", "/health") == healthy
    assert server.organizer("GET", "/metrics").status_code == 404


def test_metrics_need_their_own_token_and_name_routes_by_their_pattern(monitored_server):
    for client in (monitored_server.anonymous_client, monitored_server.organizer):
        assert client("GET", "/metrics").status_code == 401
    monitored_server.anonymous_client("GET", "/api/challenges/secret-word")
    monitored_server.anonymous_client("GET", "/secret-word")
    metrics = scrape_metrics(monitored_server)
    assert metrics["housecall_request_seconds_count", "GET", "/api/challenges/{name}", "404"] == 1
    assert "secret-word" not in str(metrics)


def test_no_metric_changes_when_a_held_run_starts_or_ends(monitored_server):
    TeamClient(monitored_server, "A").create_submission()
    monitored_server.worker.pass_dry_run()
    monitored_server.advance_clock(seconds=90)
    metrics_while_queued = scrape_metrics(monitored_server)
    assert metrics_while_queued["housecall_runs", "hidden", "local", "queued"] == 1
    assert metrics_while_queued["housecall_oldest_queued_seconds", "hidden", "local"] == 90
    monitored_server.worker.report_scores(monitored_server.worker.start_run("hidden"))
    assert scrape_metrics(monitored_server) == metrics_while_queued
    monitored_server.advance_clock(minutes=15)
    assert scrape_metrics(monitored_server)["housecall_runs", "hidden", "local", "scored"] == 1
