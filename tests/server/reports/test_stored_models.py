"""What the server keeps and serves for the models that a site stores."""

from tests.support.server_fixtures import on_sqlite
from tests.support.server_harness import TeamClient, WorkerClient, build_two_phases


def get_blob_status(server, run, image):
    return server.site("GET", f"/api/site/models/{run['run']}/blobs/{image.digest}").status_code


def test_a_site_learns_only_about_its_own_hidden_runs(server):
    team = TeamClient(server, "A")
    team.create_submission(description="Trees.")
    dry_run = server.worker.start_run("dry")
    server.worker.report_scores(dry_run)
    [run] = server.score_queued_runs(0.8)
    body = {"runs": [dry_run["run"], run["run"], "0" * 24]}
    [description] = server.site.request_json("POST", "/api/site/models", body)
    assert (description["team"], description["description"]) == ("A", "Trees.")
    assert description["settings"] == {key: run[key] for key in description["settings"]}
    assert server.add_site("other").request_json("POST", "/api/site/models", body) == []
    assert get_blob_status(server, dry_run, team.image) == 404
    assert get_blob_status(server, run, team.push_image()) == 404


@on_sqlite
def test_the_score_of_a_final_is_public_only_once_unsealed(server):
    def is_score_public(run):
        body = {"runs": [run["run"]]}
        return server.site.request_json("POST", "/api/site/models", body)[0]["is_score_public"]

    server.update_rules(phases=build_two_phases())
    server.submit_and_score(TeamClient(server, "A"))
    server.release_data_version("last", phase="final")
    server.advance_clock(days=11)
    [run] = server.score_queued_runs(0.8)
    assert not is_score_public(run)
    server.organizer.request_json("POST", "/api/challenges/c/unseal")
    assert is_score_public(run)


@on_sqlite
def test_pruning_keeps_the_image_of_every_stored_model(server):
    """The site stores a model even if the run is cancelled before its score is shown."""
    team, worker = TeamClient(server, "A"), WorkerClient(server, "w")
    images_and_runs = []
    for is_reported, is_cancelled in ((True, False), (True, True), (False, True)):
        image, submission_id = team.push_image(), team.create_submission()
        worker.pass_dry_run()
        run = worker.start_run("hidden")
        if is_reported:
            worker.report_scores(run)
        if is_cancelled:
            team.cancel_submission(submission_id)
        server.advance_clock(minutes=30)
        images_and_runs.append((image, run))
    team.request_json("POST", "/api/me/storage/prune")
    assert [get_blob_status(server, run, image) for image, run in images_and_runs] == [200] * 3
