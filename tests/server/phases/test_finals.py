"""Conditions that delay the final phase, or that could make its result wrong."""

from tests.support.server_harness import TeamClient, build_two_phases, format_day_timestamp


def post_unseal(server, **query):
    return server.organizer("POST", "/api/challenges/c/unseal", params=query)


def close_final_phase(server):
    server.release_data_version("last", phase="final")
    server.advance_clock(days=11)
    server.reconcile_runs()


def test_a_deadline_moves_only_until_the_finalists_are_selected(server):
    extended_phases = build_two_phases(
        first_overrides={"closes": format_day_timestamp(20)},
        final_overrides={"closes": format_day_timestamp(21)},
    )
    server.update_rules(phases=build_two_phases())
    team = TeamClient(server, "A")
    server.submit_and_score(team, 0.7)
    close_final_phase(server)
    assert "cannot open again" in server.update_rules(phases=extended_phases).text
    server.update_rules(phases=build_two_phases(), description="Closed.").raise_for_status()
    server.site.request_json("POST", "/api/site/versions/c/last/withdraw")
    server.update_rules(phases=extended_phases).raise_for_status()
    better_id = server.submit_and_score(team, 0.9)
    server.release_data_version("again", phase="final")
    server.advance_clock(days=11)
    assert server.score_queued_runs(0.9)[0]["submission"] == better_id


def test_a_final_that_waits_for_an_earlier_run_names_it(server):
    server.update_rules(phases=build_two_phases())
    submission_id = TeamClient(server, "A").create_submission()
    assert "when it has closed" in post_unseal(server).text
    close_final_phase(server)
    assert f"or cancel them: {submission_id}." in post_unseal(server).text


def test_a_run_that_no_worker_can_execute_does_not_block_unsealing(server):
    server.update_rules(phases=build_two_phases(), allow_gpu=True)
    server.worker.register_worker(gpus=1)
    TeamClient(server, "GPU").create_submission(gpu=True)
    for kind in ("dry", "hidden"):
        server.worker.report_scores(server.worker.start_run(kind, gpu_free=True))
    server.advance_clock(minutes=30)
    server.submit_and_score(TeamClient(server, "CPU"))
    server.worker.register_worker(gpus=0)
    close_final_phase(server)
    assert "1 of the final runs have not ended" in post_unseal(server, despite_faults=True).text
    server.score_queued_runs(0.8)
    assert "has no worker with a GPU" in post_unseal(server).text
    post_unseal(server, despite_faults=True).raise_for_status()
    assert server.list_names_and_aurocs() == [("CPU", 0.8)]


def test_a_fault_is_retried_though_its_first_retry_was_cancelled(server):
    server.update_rules(phases=build_two_phases())
    team = TeamClient(server, "A")
    server.submit_and_score(team)
    close_final_phase(server)
    for _ in range(3):
        server.worker.report_failure(server.worker.start_run("hidden"), "platform_fault")
    server.advance_clock(minutes=30)
    assert "queued again" in post_unseal(server).text
    for status in ("disqualified", "approved"):
        team.set_status(status)
    server.advance_clock(minutes=30)
    assert "queued again" in post_unseal(server).text
    server.score_queued_runs(0.8)
    assert [entry["auroc"] for entry in post_unseal(server).json()["entries"]] == [0.8]


def test_a_choice_is_not_shown_once_the_final_no_longer_uses_it(server):
    server.update_rules(phases=build_two_phases())
    team = TeamClient(server, "A")
    submission_id = server.submit_and_score(team)
    assert team.request_json("POST", f"/api/submissions/{submission_id}/choose")["chosen"]
    server.update_rules(
        phases=build_two_phases(final_overrides={"finalists": "best-ever"})
    ).raise_for_status()
    assert not team.get_submission(submission_id)["chosen"]
