"""A dry-run token gives access only to dry runs and their data.

`tests/server/test_every_route.py` checks the token on every route.
"""

import pytest

from tests.support.images import compute_digest
from tests.support.server_fixtures import on_sqlite
from tests.support.server_harness import ApiClient, TeamClient, WorkerClient, build_scores
from tests.support.web_client import WebClient, extract_issued_secret


@pytest.fixture
def dry_run_worker(server):
    return WorkerClient(server, "dry", takes=["dry"])


@on_sqlite
def test_a_dry_run_worker_is_never_assigned_a_hidden_run(server, dry_run_worker):
    team = TeamClient(server, "A")
    team.create_submission()
    run = dry_run_worker.start_run("dry")
    run_path = f"/api/site/runs/{run['run']}"
    assert dry_run_worker("GET", f"{run_path}/blobs/{run['image']}").content == team.image.manifest
    result = {"attempt": 1, "state": "scored", "scores": build_scores()}
    # "w" is the name of the site's worker for hidden runs.
    for path, body in [
        ("/api/site/claim", {"worker": "w"}),
        (f"{run_path}/report", result | {"then": {"worker": "w"}}),
    ]:
        assert dry_run_worker("POST", path, body).status_code == 409
    next_claim = {"then": {"worker": "dry", "hidden": True}}
    assert dry_run_worker.request_json("POST", f"{run_path}/report", result | next_claim) is None
    assert dry_run_worker("GET", f"{run_path}/blobs/{run['image']}").status_code == 404
    assert server.worker.claim_run()["kind"] == "hidden"


def test_a_dry_run_token_cannot_replace_a_worker_or_change_the_sites_settings(server):
    TeamClient(server, "A").create_submission()
    server.worker.pass_dry_run()
    hidden_run = server.worker.start_run("hidden")
    WorkerClient(server, "w", takes=["dry"], platform="linux/arm64", hold_seconds=0)
    assert server.worker.send_heartbeat(hidden_run)
    workers = [(worker["name"], worker["takes"]) for worker in server.get_overview()["workers"]]
    assert sorted(workers) == [("w", ["dry"]), ("w", ["dry", "hidden"])]
    assert server.organizer.request_json("GET", "/api/challenges/c")["platform"] == "linux/amd64"


@on_sqlite
@pytest.mark.parametrize(
    ("token_owner", "takes", "expected_remedy"),
    [
        ("site", ["dry"], "housecall site add local --dry-runs-only"),
        ("dry_run_host", ["hidden"], "log in with the site's token"),
        ("dry_run_host", ["dry", "hidden"], "HOUSECALL_TAKES=dry"),
    ],
)
def test_a_worker_with_the_wrong_kind_of_token_is_told_the_remedy(
    server, token_owner, takes, expected_remedy
):
    registration = server.worker.registration | {"worker": "new", "takes": takes}
    response = getattr(server, token_owner)("POST", "/api/site/hello", registration)
    assert (response.status_code, expected_remedy in response.text) == (403, True)
    assert len(server.get_overview()["workers"]) == 1


@on_sqlite
def test_a_dry_run_token_registers_only_new_synthetic_versions_for_dry_runs(server):
    def register_version(name, **fields):
        registration = {"challenge": "c", "name": name, "digest": compute_digest(b"")}
        registration |= {"synthetic": True, "for_dry_runs": True} | fields
        return server.dry_run_host("POST", "/api/site/versions", registration).status_code

    assert register_version("v2", for_dry_runs=False) == 403
    assert register_version("v2", synthetic=False) == 403
    assert register_version("v1") == 403
    assert register_version("dry-2") == 204


@on_sqlite
def test_withdrawing_the_data_for_dry_runs_queues_no_hidden_run(server):
    submission_id = server.submit_and_score(TeamClient(server, "A"))
    server.release_data_version("v2")
    server.organizer.request_json("POST", f"/api/submissions/{submission_id}/cancel")
    server.advance_clock(minutes=30)
    server.dry_run_host.request_json("POST", "/api/site/versions/c/dry/withdraw")
    assert server.worker.claim_run() is None


@on_sqlite
def test_each_kind_of_token_is_replaced_without_the_other(server):
    old_client, organizer = server.dry_run_host, WebClient(server, "a").grant_organizer_role()
    fields = {"name": "local", "dry_runs_only": "true"}
    assert "has a dry-run token" in organizer.post("/server/sites", **fields).text
    response = organizer.submit_form("/server/sites", replace="true", **fields)
    new_client = ApiClient(server, extract_issued_secret(response))
    assert [client("GET", "/api/me").status_code for client in (old_client, server.site)] == [
        401,
        200,
    ]
    server.organizer.request_json("POST", "/api/sites?replace=true", {"name": "local"})
    identity = new_client.request_json("GET", "/api/me")
    assert (identity["role"], identity["site"]) == ("dry_run_host", "local")
