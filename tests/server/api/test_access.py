"""Teams and sites have no access to one another's runs, images and uploads."""

import pytest

from housecall_core.units import BYTES_PER_MB
from housecall_server.models.accounts import Token
from tests.support.images import compute_digest
from tests.support.server_harness import TeamClient, WorkerClient


def test_a_team_cannot_read_or_cancel_another_teams_runs(server):
    owner, other_team = TeamClient(server, "Owner"), TeamClient(server, "Other")
    submission_id = owner.create_submission()
    server.worker.send_heartbeat(server.worker.start_run("dry"), log={"number": 0, "text": "ours"})
    for method, path_suffix in [("GET", ""), ("GET", "/log"), ("POST", "/cancel")]:
        assert (
            other_team(method, f"/api/submissions/{submission_id}{path_suffix}").status_code == 404
        )
        assert (
            server.anonymous_client(
                method, f"/api/submissions/{submission_id}{path_suffix}"
            ).status_code
            == 401
        )
        assert owner(method, f"/api/submissions/{submission_id}{path_suffix}").status_code == 200
    assert other_team.request_json("GET", "/api/submissions") == []


def test_a_team_cannot_read_or_use_another_teams_image_by_its_digest(server):
    owner, other_team = TeamClient(server, "Owner"), TeamClient(server, "Other")
    image = owner.push_image()
    layer_digest = compute_digest(image.layer)
    for path in (f"blobs/{layer_digest}", f"manifests/{image.digest}", "manifests/latest"):
        assert owner("GET", f"{owner.repository_path}/{path}").status_code == 200
        assert other_team("GET", f"{owner.repository_path}/{path}").status_code == 403
        assert other_team("HEAD", f"{other_team.repository_path}/{path}").status_code == 404
    mount_params = {"mount": layer_digest, "from": f"{owner.slug}/model"}
    assert (
        other_team(
            "POST", f"{other_team.repository_path}/blobs/uploads/", params=mount_params
        ).status_code
        == 202
    )
    assert (
        other_team.put_manifest(image.manifest).json()["errors"][0]["code"]
        == "MANIFEST_BLOB_UNKNOWN"
    )
    for name in (image.digest, f"{owner.slug}/model:latest"):
        assert other_team.post_submission(image=name).status_code == 404


def test_a_team_cannot_write_to_another_teams_upload(server):
    owner, other_team = TeamClient(server, "Owner"), TeamClient(server, "Other")
    location = owner.begin_upload().replace(owner.slug, other_team.slug)
    assert other_team("PATCH", location, content=b"x").status_code == 404


def test_a_team_cannot_submit_to_another_challenge_or_name_a_bundled_model(server):
    server.add_challenge("d")
    team = TeamClient(server, "A")
    body = {"image": team.push_image().digest}
    assert team("POST", "/api/challenges/d/submissions", body).status_code == 403
    bundled_body = {"bundled_model": "age-sex"}
    assert team("POST", "/api/challenges/c/submissions", bundled_body).status_code == 403


def test_a_site_token_gives_access_only_to_its_own_runs_and_challenges(server):
    team = TeamClient(server, "A")
    team.create_submission()
    other_site_worker = WorkerClient(server, "x", token=server.add_site("elsewhere").token)
    assert other_site_worker.claim_run() is None
    run = server.worker.start_run("dry")
    path = f"/api/site/runs/{run['run']}"
    assert other_site_worker("POST", f"{path}/heartbeat", {"attempt": 1}).status_code == 404
    assert other_site_worker("GET", f"{path}/blobs/{run['image']}").status_code == 404
    assert server.worker("GET", f"{path}/blobs/{run['image']}").content == team.image.manifest
    other_digest = TeamClient(server, "B").push_image().digest
    assert server.worker("GET", f"{path}/blobs/{other_digest}").status_code == 404
    with pytest.raises(AssertionError, match="another site's"):
        server.release_data_version("v9", site_client=other_site_worker)


def test_tokens_are_stored_hashed_and_a_replaced_one_stops_working(server):
    team = TeamClient(server, "A")
    with server.database.open_read_session() as session:
        stored_rows = str(session.connection().execute(Token.__table__.select()).all())
    assert team.token[-20:] not in stored_rows
    new_token = server.organizer.request_json("POST", "/api/challenges/c/teams/a/token")["token"]
    assert team("GET", "/api/me").status_code == 401
    team.token = new_token
    assert team.request_json("GET", "/api/me")["team"]["name"] == "A"


def test_a_request_over_the_size_limit_is_rejected(server):
    response = server.anonymous_client("POST", "/api/challenges", content=bytes(3 * BYTES_PER_MB))
    assert response.status_code == 413
