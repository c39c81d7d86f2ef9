"""Reports, with a real site store and server. Tests supply the predictions; no container runs."""

import math
import os
from functools import partial

import numpy as np
import pytest

from housecall_core.errors import InputError
from housecall_core.schemas.reports import MAX_REPORT_BYTES
from housecall_core.schemas.teams import TeamStatus
from housecall_server.challenges import data_versions
from housecall_server.challenges import repository as challenge_repository
from housecall_server.leaderboards import ensembles
from housecall_server.teams import repository as team_repository
from housecall_worker.reports import figures
from tests.support.report_site import PHASES, SiteHarness, score_final_phase
from tests.support.server_fixtures import on_sqlite
from tests.support.server_harness import TeamClient, build_scores


@pytest.fixture
def site(server, tmp_path, monkeypatch, request):
    # Rendering figures takes most of a report's time, so only the test of figures does it.
    if "draws" not in request.node.name:
        monkeypatch.setattr(figures, "_render_svg", lambda _: "<svg/>")
    assert server.update_rules(phases=PHASES).status_code == 200
    site = SiteHarness(server, tmp_path / "at-site")
    site.release_version("v2", range(1500))
    return site


def list_reports(client):
    return [
        (report["version"], report["outdated"])
        for report in client.request_json("GET", "/api/challenges/c/reports")
    ]


def disqualify_team(server, team):
    with server.database.open_write_session() as session:
        team_row = team_repository.get_team(
            session, challenge_repository.get_challenge(session, "c"), team.slug
        )
        team_row.standing = TeamStatus.DISQUALIFIED


def test_the_ranking_matches_the_leaderboard_and_omits_ineligible_runs(server, site):
    teams = [
        site.add_scored_team(name, signal)
        for name, signal in {"A": 0.5, "B": 1.2, "C": 1.2, "Out": 3}.items()
    ]
    site.report_scores(site.start_run(teams[1]), 0.1)
    run = site.start_run(teams[0])
    teams[0].cancel_submission(run["submission"])
    site.report_scores(run, 3)
    server.worker.report_failure(site.start_run(teams[2]), "out_of_time")
    server.advance_clock(minutes=30)
    # This failure is not visible yet.
    server.worker.report_failure(site.start_run(teams[2]), "crashed")
    disqualify_team(server, teams[3])
    tables, entries = site.generate_report(), server.list_leaderboard_entries()
    assert [entry["name"] for entry in entries][2:] == ["A"]
    for row, entry in zip(tables["ranking"], entries, strict=True):
        intervals = {
            f"{metric}_ci": [row[f"{metric}_low"], row[f"{metric}_high"]]
            for metric in ("auroc", "auprc")
        }
        common_fields = {key: value for key, value in (row | intervals).items() if key in entry}
        assert len(common_fields) == 12 and common_fields.items() <= entry.items()
    assert tables["failures"] == [{"reason": "out of time", "runs": 1}]


@on_sqlite
def test_a_score_that_the_ladder_withheld_is_not_reported(server, site):
    server.update_rules(phases=[PHASES[0] | {"ladder": True}, PHASES[1]]).raise_for_status()
    team = site.add_scored_team("A", 1.0)
    first_ranking = site.generate_report()["ranking"]
    # The score is higher than the first, but in only half of the resamples.
    site.report_scores(site.start_run(team), 2.0, auroc_resamples=[0, 1_000_000] * 500)
    assert site.generate_report()["ranking"] == first_ranking


@on_sqlite
def test_approval_and_its_directory_entries_are_on_disk_before_the_report_is_sent(
    server, site, monkeypatch
):
    site.add_scored_team("A", 1)
    inodes_synced_before_sending = set()

    def record_sync(descriptor):
        if not server.organizer("GET", "/api/challenges/c/reports/v2").is_success:
            inodes_synced_before_sending.add(os.fstat(descriptor).st_ino)

    site.generate_report()
    monkeypatch.setattr(os, "fsync", record_sync)
    site.send_report()
    [record_path] = site.home.glob("site/reports/c/approved/*.json")
    expected_paths = [record_path, *record_path.parents[:2]]
    assert {path.stat().st_ino for path in expected_paths} <= inodes_synced_before_sending


@on_sqlite
def test_only_the_page_that_was_written_and_approved_is_sent(server, site):
    site.add_scored_team("A", 1)
    site.generate_report()
    assert site.send_report(answer="n") is None
    page = site.report_directory / "report.html"
    html = page.read_bytes()
    page.write_bytes(html + b" ")
    with pytest.raises(InputError, match="changed since"):
        site.send_report()
    assert list_reports(server.organizer) == []
    page.write_bytes(html)
    site.send_report()
    response = server.organizer("GET", "/api/challenges/c/reports/v2")
    assert response.content == html
    policy = response.headers["content-security-policy"]
    assert policy.startswith("sandbox allow-downloads; default-src 'none'")


def test_participants_see_only_the_last_report_after_the_close_unless_it_is_outdated(server, site):
    team, rival = site.add_scored_team("A", 1), site.add_scored_team("B", 0.5)
    server.add_challenge("d")
    other_client = TeamClient(server, "S", "d")
    site.generate_report("--challenge", "c")
    site.send_report()
    assert (list_reports(server.organizer), list_reports(team)) == ([("v2", False)], [])
    score_final_phase(server, site)
    # The final is still sealed.
    assert team("GET", "/api/challenges/c/reports/v2").status_code == 404
    server.organizer.request_json("POST", "/api/challenges/c/unseal")
    site.generate_report("--challenge", "c")
    site.send_report()
    assert team("GET", "/api/challenges/c/reports/last").status_code == 200
    # v2 is not the last leaderboard.
    assert team("GET", "/api/challenges/c/reports/v2").status_code == 404
    assert (list_reports(team), list_reports(other_client)) == ([("last", False)], [])
    disqualify_team(server, rival)
    assert (list_reports(server.organizer), list_reports(team)) == (
        [("v2", True), ("last", True)],
        [],
    )


@on_sqlite
def test_a_sealed_final_is_not_analysed_and_an_open_one_draws_the_drop(server, site):
    site.add_scored_team("A", 1.5)
    site.add_scored_team("B", 1.2)
    score_final_phase(server, site)
    with pytest.raises(InputError, match="sealed"):
        site.generate_report("--version", "last")
    assert "versions" not in site.generate_report()
    server.organizer.request_json("POST", "/api/challenges/c/unseal")
    tables = site.generate_report()
    previous_aurocs = {
        entry["name"]: entry["auroc"] for entry in server.list_leaderboard_entries(version="v2")
    }
    drops = {
        entry["name"]: pytest.approx(entry["auroc"] - previous_aurocs[entry["name"]])
        for entry in server.list_leaderboard_entries()
    }
    assert {row["name"]: row["change"] for row in tables["drop"]} == drops
    assert {"drop.svg", "versions.svg"} <= {
        path.name for path in site.report_directory.glob("figures/*")
    }


@on_sqlite
def test_a_report_is_rejected_once_the_leaderboard_has_changed(server, site):
    site.add_scored_team("A", 1)
    site.generate_report()
    site.add_scored_team("B", 2)
    with pytest.raises(InputError, match="leaderboard of v2 has changed"):
        site.send_report()
    assert (
        list_reports(server.organizer) == list(site.store.root.glob("reports/c/approved/*")) == []
    )


@on_sqlite
def test_predictions_that_do_not_reproduce_the_leaderboard_are_rejected(site):
    site.add_scored_team("A", 1)
    [path] = site.store.root.glob("results/**/predictions.npy")
    np.save(path, np.load(path)[::-1])
    with pytest.raises(InputError, match="do not give the server's leaderboard"):
        site.generate_report()
    path.unlink()
    with pytest.raises(InputError, match="predictions of A are missing"):
        site.generate_report()


@on_sqlite
def test_a_report_is_restricted_by_an_earlier_approved_report(server, site):
    site.add_scored_team("A", 1)
    site.generate_report()
    site.release_version("v3", range(1520))
    site.rerun_all()
    later_report_directory = site.home / "later"
    assert "subgroups" in site.run_command("report", "--out", later_report_directory)["tables"]
    site.send_report()
    with pytest.raises(InputError, match="Another version's report was approved"):
        site.run_command("report", "--send", later_report_directory)
    assert site.generate_report().keys() == {"ranking", "versions"}
    assert not list(site.report_directory.glob("*/subgroups*"))
    # The API rejects this change, but a site must not trust the server.
    with server.database.open_write_session() as session:
        challenge = challenge_repository.get_challenge(session, "c")
        challenge.rules = challenge.rules | {"analysis": {"age_bands": [19]}}
    with pytest.raises(InputError, match=r"analysis\.age_bands"):
        site.generate_report()


def test_an_ensemble_is_shown_with_the_leaderboard_until_a_member_is_disqualified(server, site):
    def find_ensemble():
        with server.database.open_read_session() as session:
            challenge = challenge_repository.get_challenge(session, "c")
            version = data_versions.get_data_version(session, challenge, challenge.site_id, "v2")
            return ensembles.find_leaderboard_ensemble(session, version, server.now)

    teams = [site.add_scored_team(name, 1) for name in "ABC"]
    entries = server.list_leaderboard_entries()
    site.run_command("ensemble")
    site.run_command("ensemble", "--send", answer="n")
    assert find_ensemble() is None
    ensemble = site.run_command("ensemble", "--send")
    assert (find_ensemble().auroc, find_ensemble().teams, find_ensemble().bayes_factor) == (
        ensemble["auroc"],
        3,
        "19 or more",
    )
    assert server.list_leaderboard_entries() == entries
    disqualify_team(server, teams[0])
    assert find_ensemble() is None


@on_sqlite
def test_an_ensemble_of_one_submission_is_not_sent(server, site):
    site.add_scored_team("A", 9)
    site.add_scored_team("B", 0)
    assert site.run_command("ensemble")["teams"] == 1
    with pytest.raises(InputError, match="no ensemble to send"):
        site.run_command("ensemble", "--send")
    request_body = {"challenge": "c", "version": "v2"}
    state = server.site.request_json("POST", "/api/site/rosters", request_body)["state"]
    scores = build_scores()
    message = request_body | {"state": state, "method": "rank average", "scores": scores}
    responses = [
        server.site("POST", "/api/site/ensembles", message | {"teams": team_count})
        for team_count in (1, 2)
    ]
    assert [response.status_code for response in responses] == [422, 204]


@on_sqlite
def test_a_release_says_how_many_charts_the_target_interval_needs(server, tmp_path, small_split):
    site = SiteHarness(server, tmp_path / "at-site")
    server.update_rules(phases=PHASES, analysis={"interval_width": 0.2}).raise_for_status()
    summary = site.run_command(
        "data", "release", small_split, "--synthetic", "--for-dry-runs", "--dry-run"
    )
    patient_count, case_count = summary["evaluation"]["people"], summary["evaluation"]["cases"]
    assert summary["resolution"]["charts_needed"] == math.ceil(61.4656 * patient_count / case_count)


@on_sqlite
def test_another_site_and_an_oversized_or_malformed_report_are_rejected(server, site):
    site.add_scored_team("A", 1)
    request_body = {"challenge": "c", "version": "v2"}
    report = request_body | {
        "state": server.site.request_json("POST", "/api/site/rosters", request_body)["state"],
        "html": "",
    }
    other_client, path = server.add_site("elsewhere"), "/api/site/reports/approved"
    assert other_client("POST", "/api/site/rosters", request_body).status_code == 403
    assert other_client("POST", path, report).status_code == 403
    assert server.site("POST", path, content=b"{").status_code == 422
    assert server.site("POST", path, content=bytes(2 * MAX_REPORT_BYTES)).status_code == 413
    assert list_reports(server.organizer) == []
    assert server.site("POST", path, report | {"html": "x" * 3 * 2**20}).status_code == 204


@on_sqlite
def test_report_gives_the_reason_why_a_frozen_baseline_was_retrained(server, site, monkeypatch):
    server.organizer.request_json("POST", "/api/challenges/c/submissions", {"bundled_model": "m"})
    server.worker.pass_dry_run()
    site.rerun_all()
    site.release_version("v3", range(1500, 3000), rerun="frozen")
    report = partial(server.worker.report_result, retrain_reason="code_missing")
    monkeypatch.setattr(server.worker, "report_result", report)
    site.rerun_all()
    [row] = site.generate_report()["ranking"]
    assert (row["frozen"], row["retrain_reason"]) == (False, "code_missing")
    page = (site.report_directory / "report.html").read_text()
    assert "not frozen, because the site no longer has the image or code" in page
