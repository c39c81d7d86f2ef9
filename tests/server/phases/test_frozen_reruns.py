"""Which model a frozen rerun loads, and how leaderboards name that model's data version."""

import csv

from tests.support.server_fixtures import on_sqlite
from tests.support.server_harness import TeamClient, build_two_phases


def list_models(runs):
    return [(run["submission"], run["frozen_from"]["version"]) for run in runs]


def release_final(server):
    server.release_data_version("last", phase="final")
    server.advance_clock(days=11)


def unseal_final(server):
    server.organizer.request_json("POST", "/api/challenges/c/unseal")


def test_after_a_final_the_finalists_run_with_the_models_of_the_final(server):
    server.update_rules(phases=build_two_phases())
    team = TeamClient(server, "A")
    server.submit_and_score(team, 0.9)
    chosen_id = server.submit_and_score(team, 0.7)
    team.request_json("POST", f"/api/submissions/{chosen_id}/choose")
    release_final(server)
    server.score_queued_runs(0.8)
    server.release_data_version("later", rerun="frozen")
    assert server.score_queued_runs() == []
    unseal_final(server)
    assert list_models(server.score_queued_runs(0.75)) == [(chosen_id, "last")]
    server.release_data_version("latest", rerun="frozen")
    assert list_models(server.score_queued_runs(0.74)) == [(chosen_id, "last")]

    get = server.anonymous_client
    challenge = get("GET", "/api/challenges/c").json()
    assert challenge["versions"] == ["v1", "last", "later", "latest"]
    assert server.list_names_and_aurocs() == [("A", 0.8)]
    trained_on = [
        server.list_leaderboard_entries(version=name)[0]["trained_on"]
        for name in challenge["versions"]
    ]
    assert trained_on == ["v1", "last", "last", "last"]
    page = get("GET", "/challenges/c?version=later").text
    assert all(text in page for text in ("trained on last", "After the final", "Finished"))
    csv_lines = get("GET", "/api/challenges/c/leaderboard.csv?version=later").text.splitlines()
    assert [row["trained_on"] for row in csv.DictReader(csv_lines)] == ["last"]


@on_sqlite
def test_a_finalist_that_failed_keeps_its_earlier_model(server):
    server.update_rules(phases=build_two_phases())
    submission_id = server.submit_and_score(TeamClient(server, "A"))
    release_final(server)
    server.reconcile_runs()
    server.worker.report_failure(server.worker.start_run("hidden"))
    server.advance_clock(minutes=30)
    unseal_final(server)
    server.release_data_version("later", rerun="frozen")
    assert list_models(server.score_queued_runs(0.7)) == [(submission_id, "v1")]


@on_sqlite
def test_an_early_release_of_the_finals_data_delays_no_rerun(server):
    server.update_rules(phases=build_two_phases())
    submission_id = server.submit_and_score(TeamClient(server, "A"))
    server.release_data_version("last", phase="final")
    server.release_data_version("v2", rerun="frozen")
    assert list_models(server.score_queued_runs(0.7)) == [(submission_id, "v1")]


@on_sqlite
def test_the_last_training_counts_and_not_the_best(server):
    team = TeamClient(server, "A")
    submission_id = server.submit_and_score(team, 0.9)
    server.release_data_version("v2")
    server.score_queued_runs(0.8)
    server.organizer.request_json("POST", f"/api/submissions/{submission_id}/rerun")
    [last_run] = server.score_queued_runs(0.6)
    server.release_data_version("v3", rerun="frozen")
    [rerun] = server.score_queued_runs(0.7)
    assert rerun["frozen_from"]["run"] == last_run["run"]
