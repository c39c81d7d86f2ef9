import pytest

from tests.support.images import compute_digest
from tests.support.server_harness import TeamClient, format_day_timestamp


def post_version_action(server, action, version):
    return server.site("POST", f"/api/site/versions/c/{version}/{action}")


def test_a_release_reruns_each_teams_best_submission_and_the_baselines_for_free(server):
    team = TeamClient(server, "A")
    best_id = [server.submit_and_score(team, auroc) for auroc in (0.6, 0.8, 0.7)][1]
    server.organizer.request_json(
        "POST", "/api/challenges/c/submissions", {"bundled_model": "base"}
    )
    server.worker.pass_dry_run()
    server.score_queued_runs(0.55)
    server.release_data_version("v2")
    first_run, second_run = server.score_queued_runs(0.75, 0.52)
    assert (first_run["submission"], first_run["version"], first_run["frozen_from"]) == (
        best_id,
        "v2",
        None,
    )
    assert second_run["bundled_model"] == "base"
    assert server.list_names_and_aurocs() == [("A", 0.75), ("base", 0.52)]
    assert server.list_names_and_aurocs(version="v1") == [("A", 0.8), ("base", 0.55)]
    assert team.get_remaining_quota("total") == 97
    assert [run["scores"]["auroc"] for run in team.get_submission(best_id)["reruns"]] == [0.75]


def test_reruns_wait_behind_a_fresh_submission_even_while_its_dry_run_is_blocked(server):
    for name in "AB":
        server.submit_and_score(TeamClient(server, name))
    server.release_data_version("v2")
    server.worker.report_scores(server.worker.start_run("hidden"))
    new_submission_id = TeamClient(server, "C").create_submission()
    assert server.worker.claim_run() is None
    server.advance_clock(minutes=15)
    server.worker.pass_dry_run()
    assert server.worker.claim_run()["submission"] == new_submission_id


def test_a_run_in_flight_finishes_on_its_version_and_is_rerun_only_once_it_is_visible(server):
    team = TeamClient(server, "A")
    submission_id = team.create_submission()
    server.worker.pass_dry_run()
    run = server.worker.start_run("hidden")
    server.release_data_version("v2")
    server.worker.report_scores(run, 0.8)
    server.reconcile_runs()
    assert team.get_submission(submission_id)["reruns"] == []
    server.advance_clock(minutes=15)
    server.score_queued_runs(0.7)
    assert (server.list_names_and_aurocs(version="v1"), server.list_names_and_aurocs()) == (
        [("A", 0.8)],
        [("A", 0.7)],
    )


def test_a_frozen_rerun_names_the_run_that_trained_the_model_and_is_marked_as_frozen(server):
    TeamClient(server, "A").create_submission()
    server.worker.pass_dry_run()
    [training_run] = server.score_queued_runs(0.8)
    for version in ("v2", "v3"):
        server.release_data_version(version, rerun="frozen")
        [rerun] = server.score_queued_runs(0.7)
        assert rerun["frozen_from"] == {"version": "v1", "run": training_run["run"], "attempt": 1}
    assert server.list_leaderboard_entries()[0]["frozen"]
    assert "not retrained" in server.anonymous_client("GET", "/challenges/c").text


def test_a_release_may_rerun_nothing(server):
    server.submit_and_score(TeamClient(server, "A"))
    server.release_data_version("v2", rerun="none")
    assert server.score_queued_runs() == []


def test_a_failed_rerun_is_not_tried_again_and_refunds_nothing(server):
    team = TeamClient(server, "A")
    server.submit_and_score(team)
    server.release_data_version("v2")
    server.worker.report_failure(server.worker.claim_run(), "bad_image")
    server.advance_clock(minutes=30)
    assert (server.score_queued_runs(), team.get_remaining_quota()) == ([], 2)


def test_withdrawing_reactivates_the_earlier_version_and_keeps_the_leaderboard(server):
    server.submit_and_score(TeamClient(server, "A"), 0.8)
    server.release_data_version("v2")
    server.score_queued_runs(0.99)
    server.submit_and_score(TeamClient(server, "B"), 0.98)
    queued_team = TeamClient(server, "C")
    queued_team.create_submission()
    server.worker.pass_dry_run()
    post_version_action(server, "withdraw", "v2").raise_for_status()
    assert {run["version"] for run in server.score_queued_runs(0.6, 0.7)} == {"v1"}
    assert server.list_names_and_aurocs() == [("A", 0.8), ("B", 0.7), ("C", 0.6)]
    assert "was withdrawn" in server.anonymous_client("GET", "/challenges/c?version=v2").text


def test_scores_on_withdrawn_data_do_not_decide_which_submission_is_rerun(server):
    team = TeamClient(server, "A")
    best_valid_id = server.submit_and_score(team, 0.9)
    server.release_data_version("bad")
    server.score_queued_runs(0.5)
    server.submit_and_score(team, 0.6)
    post_version_action(server, "withdraw", "bad")
    server.score_queued_runs(0.4)
    server.release_data_version("v3")
    # The second run is the one that the withdrawal entitles the later submission to.
    assert server.score_queued_runs(0.9, 0.4)[0]["submission"] == best_valid_id


def test_a_submission_scored_on_withdrawn_data_is_rerun_even_with_policy_none(server):
    server.release_data_version("v2", rerun="none")
    server.release_data_version("bad")
    server.submit_and_score(TeamClient(server, "A"))
    post_version_action(server, "withdraw", "bad")
    assert server.score_queued_runs(0.7)[0]["version"] == "v2"


def test_a_withdrawal_after_the_next_release_also_reruns_the_best_valid_submission(server):
    team = TeamClient(server, "A")
    best_valid_id = server.submit_and_score(team, 0.9)
    server.release_data_version("bad")
    server.score_queued_runs(0.5)
    server.submit_and_score(team, 0.99)
    server.release_data_version("v3")
    server.score_queued_runs(0.4)
    post_version_action(server, "withdraw", "bad")
    assert server.score_queued_runs(0.9)[0]["submission"] == best_valid_id


def test_withdrawing_the_only_version_cancels_and_refunds_queued_submissions(server):
    team = TeamClient(server, "A")
    submission_ids = [team.create_submission(), team.create_submission()]
    server.worker.pass_dry_run()
    post_version_action(server, "withdraw", "v1").raise_for_status()
    server.advance_clock(minutes=30)
    assert [team.get_submission(submission_id)["state"] for submission_id in submission_ids] == [
        "cancelled"
    ] * 2
    assert team.get_remaining_quota() == 3
    assert "no hidden data" in team.post_submission().text


def test_a_version_cannot_be_purged_while_it_or_its_models_are_needed(server):
    server.submit_and_score(TeamClient(server, "A"), 0.8)
    assert "still in use" in post_version_action(server, "purge", "v1").text
    server.release_data_version("v2", rerun="frozen")
    assert "Runs still need" in post_version_action(server, "purge", "v1").text
    server.score_queued_runs(0.7)
    post_version_action(server, "purge", "v1").raise_for_status()
    assert server.list_names_and_aurocs(version="v1") == [("A", 0.8)]
    server.release_data_version("v3", rerun="frozen")
    assert server.score_queued_runs(0.6)[0]["frozen_from"] is None
    post_version_action(server, "withdraw", "v3")
    post_version_action(server, "withdraw", "v2")
    assert (
        server.anonymous_client.request_json("GET", "/api/challenges/c")["current_version"] is None
    )


def test_only_the_data_of_dry_runs_can_be_offered_for_download(server):
    def upload_download(version):
        path = f"/api/site/versions/c/{version}/synthetic.zip"
        return server.site("PUT", path, content=b"zip", params={"digest": compute_digest(b"zip")})

    download_path = "/api/challenges/c/synthetic.zip"
    assert (
        upload_download("v1").status_code,
        server.anonymous_client("GET", download_path).status_code,
    ) == (
        403,
        404,
    )
    upload_download("dry").raise_for_status()
    assert server.anonymous_client("GET", download_path).content == b"zip"
    post_version_action(server, "withdraw", "dry")
    assert server.anonymous_client("GET", download_path).status_code == 404


@pytest.fixture
def phased_server(server):
    phases = [
        {
            "name": "first",
            "opens": format_day_timestamp(1),
            "closes": format_day_timestamp(10),
            "quota": {"total": 2},
        },
        {"name": "second", "closes": format_day_timestamp(20)},
        {"name": "final", "closes": format_day_timestamp(21), "final": True},
    ]
    server.update_rules(phases=phases).raise_for_status()
    server.advance_clock(days=1)
    return server


def test_submissions_are_accepted_only_within_a_phase_and_its_quota(phased_server):
    team = TeamClient(phased_server, "A")
    phased_server.advance_clock(seconds=-1)
    assert "first opens at 2030-01-08 12:00 UTC" in team.post_submission().text
    phased_server.advance_clock(seconds=1)
    phased_server.submit_and_score(team)
    phased_server.submit_and_score(team)
    assert "2 in this phase" in team.post_submission().text
    phased_server.advance_clock(days=9)
    phased_server.submit_and_score(team)
    phased_server.advance_clock(days=10)
    assert "has closed" in team.post_submission().text
    assert team.post_submission(dry_run_only=True).status_code == 201


def test_a_phases_data_is_hidden_until_it_opens_and_a_late_submission_keeps_its_phase(
    phased_server,
):
    phased_server.release_data_version("v2", phase="second")
    assert phased_server.anonymous_client.request_json("GET", "/api/challenges/c")["versions"] == [
        "v1"
    ]
    phased_server.advance_clock(days=9, seconds=-1)
    TeamClient(phased_server, "A").create_submission()
    phased_server.advance_clock(minutes=5)
    phased_server.worker.pass_dry_run()
    assert phased_server.score_queued_runs(0.8)[0]["version"] == "v1"
    assert phased_server.score_queued_runs(0.7)[0]["version"] == "v2"


def test_a_final_scores_one_chosen_submission_per_team_once_and_stays_sealed(phased_server):
    choosing_team, default_team = (
        TeamClient(phased_server, "Chooser"),
        TeamClient(phased_server, "Idler"),
    )
    chosen_id, _ = (phased_server.submit_and_score(choosing_team, auroc) for auroc in (0.6, 0.9))
    _, best_id = (phased_server.submit_and_score(default_team, auroc) for auroc in (0.7, 0.8))
    assert choosing_team.request_json("POST", f"/api/submissions/{chosen_id}/choose")["chosen"]
    assert default_team("POST", f"/api/submissions/{chosen_id}/choose").status_code == 404

    def get_visible_responses():
        paths = ["/api/submissions", "/api/challenges", "/api/challenges/c/leaderboard"]
        paths += ["/challenges/c", "/api/challenges/c/leaderboard?version=last"]
        # Skip `closed` and the status text above the leaderboard, which change with the date.
        texts = [
            choosing_team("GET", path).text.rpartition('id="leaderboard"')[2] for path in paths
        ]
        return [text.replace('"closed":true', '"closed":false') for text in texts]

    initial_responses = get_visible_responses()
    phased_server.release_data_version("last", phase="final")
    assert phased_server.score_queued_runs() == []
    assert phased_server.organizer("POST", "/api/challenges/c/unseal").status_code == 409
    phased_server.advance_clock(days=20)
    assert choosing_team("POST", f"/api/submissions/{chosen_id}/choose").status_code == 409
    phased_server.reconcile_runs()
    assert "2 of the final runs" in phased_server.organizer("POST", "/api/challenges/c/unseal").text
    assert [run["submission"] for run in phased_server.score_queued_runs(0.61, 0.71)] == [
        chosen_id,
        best_id,
    ]
    assert phased_server.score_queued_runs() == []
    assert get_visible_responses() == initial_responses
    with pytest.raises(AssertionError, match="scored once"):
        phased_server.release_data_version("again", phase="final")

    assert phased_server.organizer.request_json("POST", "/api/challenges/c/unseal")["final"]
    assert phased_server.list_names_and_aurocs() == [("Idler", 0.71), ("Chooser", 0.61)]


def test_the_final_takes_the_best_of_the_last_phase_whatever_the_order_of_release(phased_server):
    team = TeamClient(phased_server, "A")
    phased_server.release_data_version("late-phase", phase="second")
    phased_server.release_data_version("early-phase")
    phased_server.submit_and_score(team, 0.7)
    phased_server.advance_clock(days=9)
    phased_server.score_queued_runs(0.6)
    best_id = phased_server.submit_and_score(team, 0.9)
    phased_server.release_data_version("last", phase="final")
    phased_server.advance_clock(days=12)
    assert phased_server.score_queued_runs(0.8)[0]["submission"] == best_id


def test_a_platform_fault_does_not_drop_a_team_from_the_final(phased_server):
    phased_server.submit_and_score(TeamClient(phased_server, "A"))
    phased_server.release_data_version("last", phase="final")
    phased_server.advance_clock(days=20)
    phased_server.reconcile_runs()
    for _ in range(3):
        phased_server.worker.report_failure(phased_server.worker.claim_run(), "platform_fault")
    phased_server.advance_clock(minutes=30)
    assert "queued again" in phased_server.organizer("POST", "/api/challenges/c/unseal").text
    phased_server.score_queued_runs(0.8)
    assert (
        len(phased_server.organizer.request_json("POST", "/api/challenges/c/unseal")["entries"])
        == 1
    )


def test_purging_after_the_close_changes_no_earlier_leaderboard(phased_server):
    phased_server.release_data_version("v2")
    phased_server.submit_and_score(TeamClient(phased_server, "A"))
    phased_server.advance_clock(days=30)
    for version in ("v2", "v1", "never-announced"):
        post_version_action(phased_server, "purge", version).raise_for_status()
        assert phased_server.score_queued_runs() == []


def test_a_submission_without_a_visible_score_cannot_be_chosen(phased_server):
    team = TeamClient(phased_server, "A")
    submission_id = team.create_submission()
    phased_server.worker.pass_dry_run()
    phased_server.worker.report_scores(phased_server.worker.start_run("hidden"))
    assert "no score" in team("POST", f"/api/submissions/{submission_id}/choose").text


def test_a_phase_with_data_cannot_be_removed(phased_server):
    phased_server.release_data_version("last", phase="final")
    assert "final has data" in phased_server.update_rules().text


@pytest.mark.parametrize(
    ("phases", "message"),
    [
        ([{"name": "a"}, {"name": "b"}], "a needs `closes`"),
        (
            [
                {"name": "a", "closes": format_day_timestamp(2)},
                {"name": "b", "opens": format_day_timestamp(1)},
            ],
            "opens before a closes",
        ),
        (
            [{"name": "a", "closes": format_day_timestamp(2)}, {"name": "b", "final": True}],
            "final phase needs",
        ),
        ([{"name": "a", "closes": "2030-01-01T00:00:00"}], "closes: give a time and its zone"),
    ],
)
def test_invalid_phases_are_rejected(server, phases, message):
    assert message in server.update_rules(phases=phases).text
