import json

import pytest

from housecall_core import oci
from housecall_server.registry import blob_store
from tests.support.images import build_descriptor, build_fake_image, build_tar, compute_digest
from tests.support.server_fixtures import on_sqlite
from tests.support.server_harness import TeamClient


@pytest.fixture
def team(server):
    return TeamClient(server, "A")


def push_index(team, images):
    descriptors = []
    for platform, image in images.items():
        team.push_image(image, tag=image.digest)
        os_name, architecture = platform.split("/")
        platform = {"os": os_name, "architecture": architecture}
        descriptors.append(
            build_descriptor(image.manifest, oci.MANIFEST_MEDIA_TYPE) | {"platform": platform}
        )
    index = json.dumps({"schemaVersion": 2, "manifests": descriptors}).encode()
    team.put_manifest(index, "multi", oci.INDEX_MEDIA_TYPE).raise_for_status()


def test_clients_are_asked_for_the_token_as_a_password(server, team):
    assert server.anonymous_client("GET", "/v2/").headers["WWW-Authenticate"].startswith("Basic")
    assert server.anonymous_client("GET", "/v2/", auth=("anyone", team.token)).status_code == 200
    assert server.anonymous_client("GET", "/v2/", auth=("anyone", "wrong")).status_code == 401
    assert server.anonymous_client("GET", "/api/me", auth=("anyone", team.token)).status_code == 401


def test_a_blob_may_be_uploaded_in_chunks_but_only_in_order(team):
    location = team.begin_upload()
    first_response = team("PATCH", location, content=b"abc", headers={"Content-Range": "0-2"})
    assert (first_response.status_code, first_response.headers["Range"]) == (202, "0-2")
    assert (
        team("PATCH", location, content=b"x", headers={"Content-Range": "9-9"}).status_code == 416
    )
    team("PATCH", location, content=iter([b"d", b"e"])).raise_for_status()
    assert team("GET", location).headers["Range"] == "0-4"
    commit_response = team(
        "PUT", location, content=b"f", params={"digest": compute_digest(b"abcdef")}
    )
    assert team("GET", commit_response.headers["Location"]).content == b"abcdef"
    assert team("HEAD", commit_response.headers["Location"]).headers["Content-Length"] == "6"


def test_a_blob_with_the_wrong_digest_is_not_stored(team):
    claimed_digest = compute_digest(b"real")
    response = team("PUT", team.begin_upload(), content=b"fake", params={"digest": claimed_digest})
    assert response.json()["errors"][0]["code"] == "DIGEST_INVALID"
    assert team("HEAD", f"{team.repository_path}/blobs/{claimed_digest}").status_code == 404


def test_a_cancelled_upload_is_deleted(team):
    location = team.begin_upload()
    assert team("DELETE", location).status_code == 204
    assert team("PATCH", location, content=b"x").status_code == 404


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_layer_past_the_limit_is_rejected(team, is_streamed):
    content = bytes(2**20 + 1)
    response = team(
        "PATCH", team.begin_upload(), content=iter([content]) if is_streamed else content
    )
    assert response.status_code == 413
    assert "limit of 1 MB" in response.text


@pytest.mark.parametrize(
    "content", [b"", b"[]", b"{}", b'{"mediaType": 7}', b"[" * 100_000, b"\xff"]
)
def test_a_malformed_manifest_returns_a_registry_error(team, content):
    response = team.put_manifest(content)
    assert (response.status_code, response.json()["errors"][0]["code"]) == (400, "MANIFEST_INVALID")


def test_a_submission_is_pinned_to_the_digest_that_its_tag_had(server, team):
    first_image = team.push_image(tag="v1")
    names = ["a/model:v1", "host:8000/a/model:v1", f"host/a/model@{first_image.digest}"]
    submission_ids = [team.create_submission(image=name) for name in names]
    team.push_image(tag="v1")
    assert {team.get_submission(submission_id)["image"] for submission_id in submission_ids} == {
        first_image.digest
    }
    assert server.worker.claim_run()["image"] == first_image.digest


def test_an_arm64_image_is_rejected_with_the_flag_that_fixes_it(team):
    team.push_image(build_fake_image(architecture="arm64"))
    push_index(team, {"linux/arm64": team.image})
    for name in ("a/model", "a/model:multi"):
        response = team.post_submission(image=name)
        assert response.status_code == 422
        assert "built for linux/arm64" in response.text
        assert "--platform linux/amd64" in response.text
    assert team.get_remaining_quota() == 3


def test_the_sites_platform_is_picked_from_an_index_with_attestations(team):
    expected_image = build_fake_image()
    other_images = {
        "unknown/unknown": build_fake_image(),
        "linux/arm64": build_fake_image(architecture="arm64"),
    }
    push_index(team, other_images | {"linux/amd64": expected_image})
    assert (
        team.get_submission(team.create_submission(image="a/model:multi"))["image"]
        == expected_image.digest
    )


def test_a_team_finds_its_own_layers_by_their_unpacked_content(server, team):
    uncompressed_layer = build_tar({"a": b"b"})
    image = team.push_image(build_fake_image(uncompressed_layer=uncompressed_layer))
    layers = team.request_json(
        "POST", "/api/layers/search", [compute_digest(uncompressed_layer), compute_digest(b"other")]
    )
    assert {key: layer["digest"] for key, layer in layers.items()} == {
        compute_digest(uncompressed_layer): compute_digest(image.layer)
    }
    assert (
        TeamClient(server, "B").request_json(
            "POST", "/api/layers/search", [compute_digest(uncompressed_layer)]
        )
        == {}
    )


def test_tags_are_listed_in_pages_and_only_for_their_repository(team):
    for tag in ("v2", "latest", "v1"):
        team.push_image(tag=tag)
    path = f"{team.repository_path}/tags/list"
    assert team.request_json("GET", path) == {"name": "a/model", "tags": ["latest", "v1", "v2"]}
    first_page = team("GET", path, params={"n": 2})
    last_page = team("GET", first_page.links["next"]["url"])
    assert (first_page.json()["tags"], last_page.json()["tags"]) == (["latest", "v1"], ["v2"])
    assert last_page.links == {}
    assert team.request_json("GET", "/v2/a/other/tags/list")["tags"] == []


@on_sqlite
@pytest.mark.parametrize(
    ("method", "path", "expected_status"),
    [("GET", "/v2/_catalog", 404), ("DELETE", "/v2/a/model/manifests/latest", 405)],
)
def test_an_unsupported_route_returns_a_registry_error(team, method, path, expected_status):
    response = team(method, path, headers={"Accept": "text/html"})
    assert response.status_code == expected_status
    assert response.json()["errors"][0]["code"] == "UNSUPPORTED"


@on_sqlite
def test_only_its_own_team_resumes_the_upload_of_a_layer(server, team):
    def begin_layer_upload(client):
        path, query = f"{client.repository_path}/blobs/uploads/", {"diff_id": compute_digest(b"a")}
        return client("POST", path, params=query).headers

    team("PATCH", begin_layer_upload(team)["Location"], content=b"x").raise_for_status()
    assert begin_layer_upload(team)["Upload-Offset"] == "1"
    assert begin_layer_upload(TeamClient(server, "B"))["Upload-Offset"] == "0"


@on_sqlite
def test_a_restarted_push_deletes_its_abandoned_upload_and_no_other(server, team, monkeypatch):
    monkeypatch.setattr(blob_store, "_MIN_ABANDONED_SECONDS", 0)
    monkeypatch.setattr(blob_store, "DUPLICATE_PREFIX_BYTES", 4)
    other_team = TeamClient(server, "B")
    uploads = [(team, b"abcde"), (team, b"abxde"), (other_team, b"abcde")]
    locations = [client.begin_upload() for client, _ in uploads]
    for (client, content), location in zip(uploads, locations, strict=True):
        client("PATCH", location, content=content).raise_for_status()
    team("PATCH", team.begin_upload(), content=b"abcd").raise_for_status()
    statuses = [
        client("GET", location).status_code
        for (client, _), location in zip(uploads, locations, strict=True)
    ]
    assert statuses == [404, 204, 204]


@on_sqlite
def test_the_id_of_a_layers_upload_is_never_reused(team):
    path, query = f"{team.repository_path}/blobs/uploads/", {"diff_id": compute_digest(b"a")}
    location = team("POST", path, params=query).headers["Location"]
    team("PUT", location, content=b"a", params={"digest": compute_digest(b"a")}).raise_for_status()
    team("POST", path, params=query).raise_for_status()
    assert team("PATCH", location, content=b"x").status_code == 404


@on_sqlite
def test_a_restarted_push_with_a_content_length_fits_a_quota_for_one_copy(
    team, settings, monkeypatch
):
    monkeypatch.setattr(blob_store, "_MIN_ABANDONED_SECONDS", 0)
    monkeypatch.setattr(blob_store, "DUPLICATE_PREFIX_BYTES", 4)
    settings.max_team_storage_mb = 1
    content = bytes(700_000)
    team("PATCH", team.begin_upload(), content=content[:600_000]).raise_for_status()
    query = {"digest": compute_digest(content)}
    team("PUT", team.begin_upload(), content=content, params=query).raise_for_status()
    assert team.request_json("GET", "/api/me/storage")["used_bytes"] == len(content)
