from tests.support.server_harness import TeamClient


def test_a_tie_on_auroc_is_ordered_by_auprc_and_a_clear_loss_is_not(server):
    server.submit_and_score(TeamClient(server, "Best AUROC"), 0.80, 0.30, seed=1)
    server.submit_and_score(TeamClient(server, "Tied"), 0.795, 0.40, seed=2)
    server.submit_and_score(TeamClient(server, "Behind"), 0.60, 0.90, seed=3)
    assert [
        (entry["rank"], entry["tie_group"], entry["name"], entry["bayes_factor"])
        for entry in server.list_leaderboard_entries()
    ] == [
        (1, 1, "Tied", "under 3"),
        (2, 1, "Best AUROC", "under 3"),
        (3, 2, "Behind", "19 or more"),
    ]


def test_a_team_is_ranked_once_with_its_best_auroc(server):
    team = TeamClient(server, "A")
    submission_ids = [server.submit_and_score(team, auroc) for auroc in (0.6, 0.8, 0.7)]
    assert [
        (entry["submission"], entry["auroc"]) for entry in server.list_leaderboard_entries()
    ] == [(submission_ids[1], 0.8)]


def test_equal_scores_are_ordered_by_submission_time(server):
    for name in ("Z", "A"):
        server.submit_and_score(TeamClient(server, name))
    assert [(entry["name"], entry["tie_group"]) for entry in server.list_leaderboard_entries()] == [
        ("Z", 1),
        ("A", 1),
    ]


def test_scores_have_three_decimals_and_intervals_two_that_contain_the_score(server):
    team = TeamClient(server, "A")
    submission_id = server.submit_and_score(team, 0.776543, 0.123456, spread=0.0001)
    expected = {"auroc": 0.777, "auroc_ci": [0.77, 0.78], "auprc": 0.123, "auprc_ci": [0.12, 0.13]}
    assert team.get_submission(submission_id)["hidden_run"]["scores"] == expected
    assert server.list_leaderboard_entries()[0].items() >= expected.items()
    page = server.anonymous_client("GET", "/challenges/c").text
    assert "0.777" in page
    assert "0.7765" not in page


def test_data_versions_are_never_ranked_together(server):
    server.submit_and_score(TeamClient(server, "Old"), 0.9)
    server.release_data_version("v2")
    server.submit_and_score(TeamClient(server, "New"), 0.6)
    assert [entry["name"] for entry in server.list_leaderboard_entries()] == ["New"]
    assert [entry["name"] for entry in server.list_leaderboard_entries(version="v1")] == ["Old"]
    assert (
        server.anonymous_client("GET", "/api/challenges/c/leaderboard?version=dry").status_code
        == 404
    )


def test_a_dry_runs_score_is_not_on_the_leaderboard(server):
    TeamClient(server, "A").create_submission(dry_run_only=True)
    server.worker.pass_dry_run()
    assert server.list_leaderboard_entries() == []


def test_a_name_with_html_is_escaped_on_the_page(server):
    server.update_rules(title="<i>t</i>", description="<script>d</script>")
    server.submit_and_score(TeamClient(server, "<img src=x onerror=alert(1)>"))
    pages = (
        server.anonymous_client("GET", "/challenges/c").text
        + server.anonymous_client("GET", "/").text
    )
    assert "&lt;img src=x" in pages
    assert not any(tag in pages for tag in ("<img src=x", "<script>", "<i>"))


def test_an_unknown_challenge_returns_a_not_found_page(server):
    response = server.anonymous_client("GET", "/challenges/nope")
    assert response.status_code == 404
    assert "no challenge named nope" in response.text
