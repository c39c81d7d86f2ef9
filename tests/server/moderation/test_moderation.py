from tests.support.server_harness import TeamClient, build_two_phases


def post_organizer_action(server, action, submission_id):
    return server.organizer("POST", f"/api/submissions/{submission_id}/{action}")


def test_a_pending_teams_code_never_reaches_hidden_data(server):
    server.update_rules(open_dry_runs=True)
    team = TeamClient(server, "A")
    server.submit_and_score(team)
    running_id, dry_run_only_id = (
        team.create_submission(),
        team.create_submission(dry_run_only=True),
    )
    run = server.worker.start_run("dry")
    team.set_status("pending")
    server.worker.report_scores(run)
    assert "waits for an organizer's approval" in team.post_submission().text
    assert "approval" in post_organizer_action(server, "rerun", running_id).text
    server.worker.pass_dry_run()
    server.release_data_version("v2")
    assert server.score_queued_runs() == []
    assert [
        team.get_submission(submission_id)["state"]
        for submission_id in (running_id, dry_run_only_id)
    ] == [
        "cancelled",
        "scored",
    ]
    assert team.post_submission(dry_run_only=True).status_code == 201


def test_a_disqualified_team_leaves_every_leaderboard_until_it_is_reinstated(server):
    cheating_team = TeamClient(server, "Cheat")
    server.submit_and_score(cheating_team, 0.99)
    server.submit_and_score(TeamClient(server, "Fair"), 0.7)
    initial_entries = server.list_leaderboard_entries()
    server.release_data_version("v2")
    server.worker.report_scores(server.worker.start_run("hidden"), 0.5)
    cheating_team.set_status("disqualified")
    assert "disqualified" in cheating_team.post_submission(dry_run_only=True).text
    server.advance_clock(minutes=15)
    server.score_queued_runs(0.71)
    assert server.list_names_and_aurocs() == [("Fair", 0.71)]
    [only_entry] = server.list_leaderboard_entries(version="v1")
    assert (only_entry["rank"], only_entry["bayes_factor"]) == (1, "under 3")
    cheating_team.set_status("approved")
    server.score_queued_runs(0.98)
    assert server.list_leaderboard_entries(version="v1") == initial_entries
    assert server.list_names_and_aurocs() == [("Cheat", 0.98), ("Fair", 0.71)]


def test_neither_a_rerun_nor_reinstating_scores_a_final_twice(server):
    server.update_rules(phases=build_two_phases())
    approved_team, disqualified_team = TeamClient(server, "Kept"), TeamClient(server, "Barred")
    submission_ids = [server.submit_and_score(team) for team in (approved_team, disqualified_team)]
    disqualified_team.set_status("disqualified")
    server.release_data_version("last", phase="final")
    server.advance_clock(days=11)
    server.reconcile_runs()
    sealed_overview = server.get_overview()
    assert (
        sealed_overview["queue"],
        sealed_overview["unfinished"],
        sealed_overview["versions"][-1]["runs"],
    ) == ([], 0, None)
    assert post_organizer_action(server, "cancel", submission_ids[0]).status_code == 409
    assert server.score_queued_runs(0.8)[0]["submission"] == submission_ids[0]
    assert server.get_overview() | {"workers": []} == sealed_overview | {"workers": []}
    approved_team.set_status("disqualified")
    for team in (approved_team, disqualified_team):
        team.set_status("approved")
    post_organizer_action(server, "rerun", submission_ids[0]).raise_for_status()
    executed_runs = [
        (run["submission"], run["version"]) for run in server.score_queued_runs(0.6, 0.99)
    ]
    assert executed_runs == [(submission_ids[1], "last"), (submission_ids[0], "v1")]
    server.organizer.request_json("POST", "/api/challenges/c/unseal")
    assert server.list_names_and_aurocs() == [("Kept", 0.8), ("Barred", 0.6)]


def test_a_rerun_is_free_and_its_rejection_does_not_reveal_that_a_held_run_has_ended(server):
    team = TeamClient(server, "A")
    submission_id = team.create_submission()
    server.worker.pass_dry_run()
    run = server.worker.start_run("hidden")
    response_while_running = post_organizer_action(server, "rerun", submission_id).json()
    server.worker.report_failure(run, "out_of_time")
    assert post_organizer_action(server, "rerun", submission_id).json() == response_while_running
    server.advance_clock(minutes=15)
    assert (
        post_organizer_action(server, "rerun", submission_id).json()["reruns"][0]["state"]
        == "queued"
    )
    server.score_queued_runs(0.8)
    assert (server.list_names_and_aurocs(), team.get_remaining_quota()) == ([("A", 0.8)], 2)


def test_a_rerun_repeats_a_failed_dry_run_and_its_hidden_run_is_free(server):
    team = TeamClient(server, "A")
    submission_id = team.create_submission()
    server.worker.report_failure(server.worker.start_run("dry"), "out_of_memory")
    assert post_organizer_action(server, "rerun", submission_id).json()["state"] == "queued"
    server.worker.pass_dry_run()
    server.score_queued_runs(0.8)
    assert (team.get_submission(submission_id)["state"], team.get_remaining_quota()) == (
        "scored",
        3,
    )


def test_only_an_organizer_cancels_a_rerun_and_it_stays_cancelled(server):
    team = TeamClient(server, "A")
    submission_id = server.submit_and_score(team)
    TeamClient(server, "B").create_submission()
    server.worker.pass_dry_run()
    old_version_run = server.worker.start_run("hidden")
    server.release_data_version("v2")
    assert team("POST", f"/api/submissions/{submission_id}/cancel").status_code == 409
    post_organizer_action(server, "cancel", submission_id).raise_for_status()
    server.worker.report_scores(old_version_run)
    server.advance_clock(minutes=30)
    assert server.score_queued_runs(0.7)[0]["submission"] == old_version_run["submission"]


def test_a_refund_restores_quota_once_and_keeps_the_score(server):
    team = TeamClient(server, "A")
    submission_id = server.submit_and_score(team)
    assert team.get_submission(submission_id)["counts_against_quota"]
    assert not post_organizer_action(server, "refund", submission_id).json()["counts_against_quota"]
    assert (team.get_remaining_quota(), len(server.list_leaderboard_entries())) == (3, 1)
    assert "does not count against" in post_organizer_action(server, "refund", submission_id).text


def test_the_overview_lists_runs_in_progress_first_and_names_only_a_dry_runs_worker(server):
    server.worker.register_worker(slots=2)
    team = TeamClient(server, "A")
    server.submit_and_score(team)
    submission_ids = [team.create_submission(), team.create_submission()]
    run = server.worker.start_run("dry")
    overview = server.get_overview()
    assert [(run["submission"], run["state"], run["worker"]) for run in overview["queue"]] == [
        (submission_ids[0], "running", "w"),
        (submission_ids[1], "queued", None),
    ]
    assert [
        (version["name"], version["current"], version["runs"]["scored"])
        for version in overview["versions"]
    ] == [
        ("dry", True, 1),
        ("v1", True, 1),
    ]
    team.cancel_submission(submission_ids[1])
    server.worker.report_scores(run)
    server.worker.start_run("hidden")
    server.advance_clock(minutes=15)
    [hidden_run] = server.get_overview()["queue"]
    assert (hidden_run["state"], hidden_run["worker"]) == ("running", None)


def test_submissions_are_listed_by_challenge_and_team_a_page_at_a_time(server):
    def list_submission_ids(client=server.organizer, **query):
        return [
            submission["id"]
            for submission in client.request_json("GET", "/api/submissions", params=query)
        ]

    server.add_challenge("d")
    team_a, team_b, other_challenge_team = (
        TeamClient(server, "A"),
        TeamClient(server, "B"),
        TeamClient(server, "C", "d"),
    )
    first_id, _, second_id, third_id = (
        team.create_submission() for team in (team_a, other_challenge_team, team_b, team_a)
    )
    assert list_submission_ids(challenge="c", limit=2) == [third_id, second_id]
    assert list_submission_ids(challenge="c", before=second_id) == [first_id]
    assert (list_submission_ids(team="b"), list_submission_ids(team_a, team="b")) == (
        [second_id],
        [],
    )
