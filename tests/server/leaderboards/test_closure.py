"""Pairwise comparisons are shown only for a leaderboard that takes no more runs."""

import pytest

from tests.support.held_runs import set_clock_and_renew_leases
from tests.support.server_fixtures import on_sqlite
from tests.support.server_harness import TeamClient, build_two_phases, format_day_timestamp
from tests.support.web_client import WebClient

ONE_PHASE = [{"name": "open", "closes": format_day_timestamp(10)}]


def has_comparisons(server, version="v1"):
    """Return whether the comparisons are shown, and assert that the API and the page agree."""
    path, query = "/challenges/c/comparisons", f"?version={version}"
    status_code = server.anonymous_client("GET", f"/api{path}{query}").status_code
    page_text = WebClient(server).get_page_text(path + query)
    leaderboard = server.anonymous_client.request_json(
        "GET", f"/api/challenges/c/leaderboard{query}"
    )
    is_shown = leaderboard["closed"]
    assert status_code == (200 if is_shown else 409)
    assert ("itself" in page_text, "still takes runs" in page_text) == (is_shown, not is_shown)
    return is_shown


@pytest.fixture
def team(server):
    """Return one of two teams that have a score on v1."""
    teams = [TeamClient(server, name) for name in "AB"]
    for team in teams:
        server.submit_and_score(team)
    return teams[0]


def test_a_replaced_version_closes_when_its_last_run_is_shown(server, team):
    assert not has_comparisons(server)
    team.create_submission()
    server.worker.pass_dry_run()
    run = server.worker.start_run("hidden")
    server.release_data_version("v2", rerun="none")
    server.worker.report_scores(run)
    server.advance_clock(minutes=14)
    assert not has_comparisons(server)
    server.advance_clock(minutes=1)
    assert (has_comparisons(server), has_comparisons(server, "v2")) == (True, False)


@on_sqlite
def test_a_closed_phase_waits_for_a_submission_that_is_still_in_its_dry_run(server, team):
    server.update_rules(phases=ONE_PHASE).raise_for_status()
    team.create_submission()
    server.advance_clock(days=10)
    assert not has_comparisons(server)
    server.worker.pass_dry_run()
    server.score_queued_runs(0.8)
    team.create_submission(dry_run_only=True)
    assert has_comparisons(server)


@on_sqlite
def test_a_version_that_a_later_phase_will_use_is_not_closed(server, team):
    later_phase = {"name": "later", "opens": format_day_timestamp(20)}
    server.update_rules(phases=[*ONE_PHASE, later_phase]).raise_for_status()
    server.advance_clock(days=15)
    assert not has_comparisons(server)


@on_sqlite
def test_a_late_score_on_an_earlier_version_keeps_the_current_version_open(server, team):
    server.update_rules(phases=ONE_PHASE).raise_for_status()
    server.worker.register_worker(slots=3)
    team.create_submission()
    server.worker.pass_dry_run()
    late_run = server.worker.start_run("hidden")
    server.release_data_version("v2")
    server.worker.report_scores(server.worker.start_run("hidden"))
    set_clock_and_renew_leases(server, server.now.replace(day=20))
    server.worker.report_scores(late_run, 0.9)
    assert not has_comparisons(server, "v2")
    server.advance_clock(hours=3)
    server.score_queued_runs(0.7, 0.9)
    assert has_comparisons(server, "v2")


@on_sqlite
@pytest.mark.parametrize("action", ["extend", "rerun", "withdraw"])
def test_a_reopened_leaderboard_hides_its_comparisons_again(server, team, action):
    if action == "withdraw":
        server.release_data_version("v2", rerun="none")
    else:
        server.update_rules(phases=ONE_PHASE).raise_for_status()
    server.advance_clock(days=10)
    server.reconcile_runs()
    assert has_comparisons(server)
    if action == "extend":
        server.update_rules(phases=[{"name": "open"}]).raise_for_status()
    elif action == "rerun":
        server.organizer.request_json("POST", "/api/submissions/1/rerun")
    else:
        server.site.request_json("POST", "/api/site/versions/c/v2/withdraw")
    server.advance_clock(seconds=5)
    assert not has_comparisons(server)


@on_sqlite
@pytest.mark.usefixtures("team")
def test_an_unsealed_final_is_closed(server):
    server.update_rules(phases=build_two_phases()).raise_for_status()
    server.release_data_version("last", phase="final")
    server.advance_clock(days=12)
    server.score_queued_runs(0.7, 0.8)
    server.organizer.request_json("POST", "/api/challenges/c/unseal")
    assert has_comparisons(server, "last")
