"""The Ladder, and the final that selects each team's best submission on any version."""

import pytest

from tests.support.server_harness import TeamClient, build_two_phases


@pytest.fixture
def team(server):
    rules = {"quota": {"day": 9}, "phases": build_two_phases(first_overrides={"ladder": True})}
    server.update_rules(**rules).raise_for_status()
    return TeamClient(server, "A")


def test_a_score_is_shown_only_if_it_clearly_beats_the_teams_best_shown_score(server, team):
    # Resamples with different seeds differ with SD 0.028, so a Bayes factor of 3 needs +0.019.
    aurocs_and_seeds = [(0.70, 0), (0.60, 1), (0.712, 2), (0.724, 3), (0.724, 3)]
    submission_ids = [
        server.submit_and_score(team, auroc, seed=seed) for auroc, seed in aurocs_and_seeds
    ]
    hidden_runs = [
        team.get_submission(submission_id)["hidden_run"] for submission_id in submission_ids
    ]
    assert [run["withheld"] for run in hidden_runs] == [False, True, True, False, True]
    assert [run["scores"] is None for run in hidden_runs] == [
        run["withheld"] for run in hidden_runs
    ]
    server.submit_and_score(TeamClient(server, "B"), 0.5)
    assert server.list_names_and_aurocs() == [("A", 0.724), ("B", 0.5)]


def test_a_withheld_score_reaches_no_leaderboard_rerun_choice_or_final(server, team):
    published_id = server.submit_and_score(team, 0.70, 0.3, seed=0)
    server.submit_and_score(TeamClient(server, "B"), 0.705, 0.4, seed=1)
    initial_entries = server.list_leaderboard_entries()
    withheld_id = server.submit_and_score(team, 0.712, 0.987, seed=2)
    assert server.list_leaderboard_entries() == initial_entries
    assert "0.987" not in server.organizer("GET", "/api/submissions").text
    assert "cannot be chosen" in team("POST", f"/api/submissions/{withheld_id}/choose").text
    server.release_data_version("v2")
    assert server.score_queued_runs(0.7, 0.7)[0]["submission"] == published_id
    assert "withheld" in server.organizer("POST", f"/api/submissions/{withheld_id}/rerun").text
    server.release_data_version("last", phase="final")
    server.advance_clock(days=11)
    assert server.score_queued_runs(0.7, 0.7)[0]["submission"] == published_id


def test_the_decision_is_held_and_a_cancelled_score_sets_no_threshold(server, team):
    server.submit_and_score(team, 0.7)
    for auroc in (0.6, 0.99):
        submission_id = team.create_submission()
        server.worker.pass_dry_run()
        server.worker.report_scores(server.worker.start_run("hidden"), auroc)
        assert not team.cancel_submission(submission_id)["hidden_run"]["withheld"]
        server.advance_clock(minutes=30)
        assert not team.get_submission(submission_id)["hidden_run"]["withheld"]
    server.submit_and_score(team, 0.8)
    assert server.list_names_and_aurocs() == [("A", 0.8)]


def test_a_best_ever_final_retrains_the_best_on_any_version_that_beat_chance(server):
    server.update_rules(
        phases=build_two_phases(final_overrides={"finalists": "best-ever"})
    ).raise_for_status()
    team = TeamClient(server, "A")
    best_ever_id = server.submit_and_score(team, 0.9)
    server.submit_and_score(TeamClient(server, "Coin"), 0.5)
    server.release_data_version("v2")
    server.score_queued_runs(0.6, 0.5)
    latest_id = server.submit_and_score(team, 0.8)
    assert "any data version" in team("POST", f"/api/submissions/{latest_id}/choose").text
    server.release_data_version("last", phase="final", rerun="frozen")
    server.advance_clock(days=11)
    [run] = server.score_queued_runs(0.7)
    assert (run["submission"], run["frozen_from"]) == (best_ever_id, None)
    assert "cannot change" in server.update_rules(phases=build_two_phases()).text


def test_a_published_submission_can_be_rerun_again_after_a_withheld_rerun(server, team):
    rerun_path = f"/api/submissions/{server.submit_and_score(team, 0.7)}/rerun"
    server.organizer.request_json("POST", rerun_path)
    server.score_queued_runs(0.7)
    reruns = server.organizer.request_json("POST", rerun_path)["reruns"]
    assert [(run["state"], run["withheld"]) for run in reruns] == [
        ("scored", True),
        ("queued", False),
    ]
