"""A challenge that is scored at two sites."""

import pytest

from tests.support.server_harness import TeamClient, WorkerClient, build_two_phases

RULES = {"further_sites": ["north"], "phases": build_two_phases()}


@pytest.fixture
def north_worker(server):
    server.update_rules(**RULES).raise_for_status()
    return WorkerClient(server, "n", token=server.add_site("north").token)


def score_at_both_sites(server, north_worker, team, local_auroc, north_auroc):
    submission_id = team.create_submission()
    server.worker.pass_dry_run()
    workers_and_runs = [
        (worker, worker.start_run("hidden")) for worker in (server.worker, north_worker)
    ]
    for (worker, run), auroc in zip(workers_and_runs, (local_auroc, north_auroc), strict=True):
        worker.report_scores(run, auroc)
    server.advance_clock(minutes=30)
    return submission_id


def test_one_submission_counts_once_and_is_ranked_at_each_site(server, north_worker):
    server.release_data_version("v1", site_client=north_worker)
    team = TeamClient(server, "A")
    submission_id = score_at_both_sites(server, north_worker, team, 0.8, 0.6)
    score_at_both_sites(server, north_worker, TeamClient(server, "B"), 0.7, 0.9)
    assert server.list_names_and_aurocs() == [("A", 0.8), ("B", 0.7)]
    assert server.list_names_and_aurocs(site="north") == [("B", 0.9), ("A", 0.6)]
    submission = team.get_submission(submission_id)
    assert (submission["hidden_run"]["scores"]["auroc"], team.get_remaining_quota()) == (0.8, 2)
    assert [(run["site"], run["scores"]["auroc"]) for run in submission["further_runs"]] == [
        ("north", 0.6)
    ]
    response = server.anonymous_client("GET", "/api/challenges/c/leaderboard?site=south")
    assert "Choose from: local, north" in response.text
    assert "north has released data" in server.update_rules(phases=RULES["phases"]).text


def test_a_sites_token_accesses_only_its_own_runs_and_versions(server, north_worker):
    server.release_data_version("v2")
    server.release_data_version("v1", site_client=north_worker)
    TeamClient(server, "A").create_submission()
    assert north_worker.claim_run() is None
    server.worker.pass_dry_run()
    path = f"/api/site/runs/{server.worker.start_run('hidden')['run']}/heartbeat"
    assert north_worker("POST", path, {"attempt": 1}).status_code == 404
    assert north_worker("POST", "/api/site/versions/c/v2/withdraw").status_code == 404
    north_worker.request_json("POST", "/api/site/versions/c/v1/withdraw")
    sites = server.anonymous_client.request_json("GET", "/api/challenges/c")["sites"]
    assert [[version["withdrawn"] for version in site["versions"]] for site in sites] == [
        [False, False],
        [True],
    ]
    assert [site["current_version"] for site in sites] == ["v2", None]


def test_a_sites_token_identifies_its_site(server, north_worker):
    clients = (server.site, north_worker, server.organizer)
    assert [client.request_json("GET", "/api/me")["site"] for client in clients] == [
        "local",
        "north",
        None,
    ]


def test_a_rerun_for_one_site_never_reaches_another(server, north_worker):
    server.release_data_version("v1", site_client=north_worker)
    submission_id = TeamClient(server, "A").create_submission()
    server.worker.report_failure(server.worker.start_run("dry"), "out_of_memory")
    path = f"/api/submissions/{submission_id}/rerun"
    assert "every site" in server.organizer("POST", f"{path}?site=north").json()["detail"]
    assert server.organizer("POST", path).json()["state"] == "queued"


def test_each_site_rotates_alone_and_reruns_its_own_best_with_its_own_model(server, north_worker):
    server.release_data_version("v1", site_client=north_worker)
    team = TeamClient(server, "A")
    score_at_both_sites(server, north_worker, team, 0.9, 0.6)
    north_best_id = score_at_both_sites(server, north_worker, team, 0.7, 0.8)
    server.release_data_version("v2", site_client=north_worker, rerun="frozen")
    assert server.score_queued_runs() == []
    run = north_worker.start_run("hidden")
    assert (run["submission"], run["version"]) == (north_best_id, "v2")
    assert north_worker(
        "POST", f"/api/site/runs/{run['frozen_from']['run']}/heartbeat", {"attempt": 1}
    ).is_success


def test_a_site_that_joins_late_retrains_each_teams_best_from_the_first(server, north_worker):
    team = TeamClient(server, "A")
    best_id, _ = server.submit_and_score(team, 0.8), server.submit_and_score(team, 0.7)
    server.release_data_version("v1", site_client=north_worker, rerun="frozen")
    north_worker.report_scores(run := north_worker.start_run("hidden"), 0.75)
    assert (run["submission"], run["frozen_from"]) == (best_id, None)
    server.advance_clock(minutes=30)
    assert (server.score_queued_runs(), north_worker.claim_run()) == ([], None)
    assert server.list_names_and_aurocs(site="north") == [("A", 0.75)]


def test_quota_is_refunded_only_if_no_site_starts_a_container(server, north_worker):
    server.release_data_version("v1", site_client=north_worker)
    charged_team, refunded_team = TeamClient(server, "Spent"), TeamClient(server, "Unspent")
    for team in (charged_team, refunded_team):
        submission_id = team.create_submission()
        server.worker.pass_dry_run()
        server.worker.report_failure(server.worker.claim_run(), "bad_image")
        server.advance_clock(minutes=15)
        assert team.get_remaining_quota() == 2
        if team is charged_team:
            north_worker.report_failure(north_worker.start_run("hidden"))
        else:
            assert team.cancel_submission(submission_id)["further_runs"][0]["cancelling"]
        server.advance_clock(minutes=30)
    assert (charged_team.get_remaining_quota(), refunded_team.get_remaining_quota()) == (2, 3)


def test_each_site_scores_and_opens_its_own_final(server, north_worker):
    server.release_data_version("v1", site_client=north_worker)
    team = TeamClient(server, "A")
    local_best_id, north_best_id = (
        score_at_both_sites(server, north_worker, team, 0.9, 0.6),
        score_at_both_sites(server, north_worker, team, 0.7, 0.8),
    )
    for site in (server.site, north_worker):
        server.release_data_version("last", site_client=site, phase="final")
    server.advance_clock(days=11)
    assert server.score_queued_runs(0.85)[0]["submission"] == local_best_id
    assert "1 of the final runs" in server.organizer("POST", "/api/challenges/c/unseal").text
    server.organizer.request_json("POST", "/api/challenges/c/unseal?site=local")
    north_worker.report_scores(north_worker.start_run("hidden"), 0.77)
    server.advance_clock(minutes=30)
    assert (server.list_names_and_aurocs(), server.list_names_and_aurocs(site="north")) == (
        [("A", 0.85)],
        [("A", 0.8)],
    )
    [entry] = server.organizer.request_json("POST", "/api/challenges/c/unseal?site=north")[
        "entries"
    ]
    assert (entry["submission"], entry["auroc"]) == (north_best_id, 0.77)
