import gzip
import os
import random
import socket
import time
import tracemalloc
from compression import zstd
from contextlib import closing

import pytest

from housecall_core.schemas.teams import TeamStatus
from housecall_server.errors import ContentTooLargeError
from housecall_server.jobs import log_retention
from housecall_server.models import runs
from housecall_server.models.teams import Team
from housecall_server.registry import blob_store, garbage_collection, storage_quota
from housecall_server.registry.blob_digester import BlobDigester
from tests.support.images import build_fake_image, compute_digest
from tests.support.server_harness import TeamClient

MB = 2**20


@pytest.fixture
def team(server):
    return TeamClient(server, "A")


def list_stored_digests(settings, directory_name="blobs"):
    return {
        f"sha256:{path.name}" for path in (settings.server_directory / directory_name).iterdir()
    }


def compute_image_digests(*images):
    return {compute_digest(blob) for image in images for blob in vars(image).values()}


def generate_random_bytes(size, seed=0):
    return random.Random(seed).randbytes(size)


def collect_garbage(server):
    garbage_collection.collect_garbage(server.database, server.context.blob_store)


@pytest.mark.parametrize("compress", [gzip.compress, zstd.compress, bytes])
@pytest.mark.parametrize("chunk_bytes", [1, 1000, 10 * MB])
def test_the_digester_counts_every_member_for_any_chunk_size(compress, chunk_bytes):
    sizes = (5000, 1, 9000) if chunk_bytes == 1 else (5 * MB, 1, 9000)
    content = b"".join(compress(bytes(size)) for size in sizes)
    digester = BlobDigester(max_unpacked_bytes=100 * MB)
    for start in range(0, len(content), chunk_bytes):
        digester.update(content[start : start + chunk_bytes])
    assert (digester.digest, digester.unpacked_size_bytes) == (compute_digest(content), sum(sizes))


@pytest.mark.parametrize("compress", [gzip.compress, zstd.compress])
def test_a_decompression_bomb_is_stopped_at_the_limit_in_little_memory(compress):
    bomb = compress(bytes(16 * MB)) * 200
    tracemalloc.start()
    with pytest.raises(ContentTooLargeError, match="unpacks to over the limit of 64 MB"):
        BlobDigester(max_unpacked_bytes=64 * MB).update(bomb)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 24 * MB


def test_a_layer_or_an_image_that_unpacks_past_the_limit_is_rejected(team, settings):
    settings.max_unpacked_image_mb = 2
    response = team.upload_blob(gzip.compress(bytes(3 * MB)))
    assert (response.status_code, list_stored_digests(settings, "uploads")) == (413, set())
    assert "layer unpacks to over the limit of 2 MB" in response.text
    image = build_fake_image(uncompressed_layer=bytes(2 * MB))
    for blob in (image.layer, image.config):
        team.upload_blob(blob).raise_for_status()
    assert "image unpacks to over the limit of 2 MB" in team.put_manifest(image.manifest).text


def test_an_upload_completes_after_its_digester_is_evicted(team):
    locations = [team.begin_upload() for _ in range(12)]
    for location in locations:
        team("PATCH", location, content=b"abc").raise_for_status()
    commit_response = team(
        "PUT", locations[0], content=b"d", params={"digest": compute_digest(b"abcd")}
    )
    assert team("GET", commit_response.headers["Location"]).content == b"abcd"


@pytest.mark.parametrize("is_streamed", [False, True])
def test_unfinished_uploads_count_towards_a_teams_own_limit(server, team, settings, is_streamed):
    settings.max_team_storage_mb = 2
    team.upload_blob(generate_random_bytes(MB)).raise_for_status()
    team("PATCH", team.begin_upload(), content=generate_random_bytes(MB - 10, 1)).raise_for_status()
    response = team(
        "PATCH", team.begin_upload(), content=iter([bytes(11)]) if is_streamed else bytes(11)
    )
    assert response.status_code == 413
    assert "limit of 2 MB. `housecall storage --prune`" in response.text
    assert team.request_json("GET", "/api/me/storage")["used_bytes"] == 2 * MB - 10
    TeamClient(server, "B").upload_blob(generate_random_bytes(MB)).raise_for_status()
    assert team.request_json("POST", "/api/me/storage/prune")["freed_bytes"] == 2 * MB - 10
    assert list_stored_digests(settings) == {
        compute_digest(generate_random_bytes(MB))
    }  # Team B also owns this blob.
    team.push_image()


def test_an_excessive_content_length_is_rejected_before_a_byte_is_sent(server, team):
    with closing(
        socket.create_connection(("127.0.0.1", server.http_client.base_url.port), 10)
    ) as connection:
        connection.sendall(
            f"PATCH {team.begin_upload()} HTTP/1.1\r\nHost: x\r\nContent-Length: {2**40}\r\n"
            f"Authorization: Bearer {team.token}\r\n\r\n".encode()
        )
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_the_counts_of_blobs_tags_and_open_uploads_are_limited(team, monkeypatch):
    monkeypatch.setattr(storage_quota, "MAX_BLOB_AND_TAG_COUNT", 5)
    monkeypatch.setattr(blob_store, "MAX_OPEN_UPLOAD_COUNT", 2)
    image = team.push_image()
    assert [team.put_manifest(image.manifest, tag).status_code for tag in "ab"] == [201, 413]
    team.request_json("POST", "/api/me/storage/prune")
    status_codes = [
        team("POST", f"{team.repository_path}/blobs/uploads/").status_code for _ in range(3)
    ]
    assert status_codes == [202, 202, 429]


def test_pushes_stop_before_the_disk_is_full_and_submissions_still_work(server, team, settings):
    image, location = team.push_image(), team.begin_upload()
    settings.min_free_disk_mb = 2**40
    responses = [
        team("POST", f"{team.repository_path}/blobs/uploads/"),
        team("PATCH", location, content=iter([b"x"])),
        team.put_manifest(image.manifest),
    ]
    assert [(response.status_code, "nearly full" in response.text) for response in responses] == [
        (507, True)
    ] * 3
    assert server.anonymous_client.request_json("GET", "/health")["status"] == "degraded"
    team.create_submission()


def test_unreferenced_blobs_are_collected_after_the_retention_period(server, team, settings):
    submitted_image = team.push_image()
    team.create_submission()
    team.push_image()  # The next push replaces this image's tag.
    tagged_image = team.push_image()
    idle_upload, recent_upload = team.begin_upload(), team.begin_upload()
    (path,) = (settings.server_directory / "uploads").glob(f"*{idle_upload[-32:]}")
    os.utime(path, (0, time.time() - garbage_collection.UPLOAD_IDLE_TIMEOUT.total_seconds()))
    unknown_blob_path = server.context.blob_store.get_blob_path(compute_digest(b""))
    unknown_blob_path.touch()
    collect_garbage(server)
    assert [team("GET", location).status_code for location in (idle_upload, recent_upload)] == [
        404,
        204,
    ]
    assert len(list_stored_digests(settings)) == 10
    server.advance_clock(days=8)
    collect_garbage(server)
    assert list_stored_digests(settings) == compute_image_digests(submitted_image, tagged_image) | {
        compute_digest(b"")
    }


def test_a_new_manifest_keeps_the_old_layers_that_it_references(server, team, settings):
    image = build_fake_image()
    for blob in (image.layer, image.config):
        team.upload_blob(blob)
    server.advance_clock(days=6)
    team.put_manifest(image.manifest, image.digest).raise_for_status()
    server.advance_clock(days=2)
    collect_garbage(server)
    assert list_stored_digests(settings) == compute_image_digests(image)


def test_pruning_keeps_rerunnable_images_and_reveals_nothing_about_a_held_run(
    server, team, settings
):
    scored_image = team.push_image()
    server.submit_and_score(team)
    team.push_image()
    team.create_submission()
    server.worker.report_failure(server.worker.start_run("dry"))
    held_image = team.push_image()
    team.create_submission()
    server.worker.pass_dry_run()
    server.worker.report_failure(server.worker.start_run("hidden"))
    team.request_json("POST", "/api/me/storage/prune")
    assert list_stored_digests(settings) == compute_image_digests(scored_image, held_image)
    server.advance_clock(minutes=30)
    team.request_json("POST", "/api/me/storage/prune")
    assert list_stored_digests(settings) == compute_image_digests(scored_image)
    assert team.post_submission(image="a/model").status_code == 404


def test_blobs_pruned_during_a_backup_are_deleted_at_the_next_collection(server, team, settings):
    image = team.push_image()
    with server.context.blob_store.acquire_shared_lock():
        assert team.request_json("POST", "/api/me/storage/prune")["used_bytes"] == 0
        assert list_stored_digests(settings) == compute_image_digests(image)
    collect_garbage(server)
    assert list_stored_digests(settings) == list_stored_digests(settings, "uploads") == set()


def test_pruning_keeps_the_scored_images_of_a_team_that_may_yet_be_reinstated(
    server, team, settings
):
    server.submit_and_score(team)
    with server.database.open_write_session() as session:
        session.get_one(Team, 1).standing = TeamStatus.DISQUALIFIED
    garbage_collection.prune_team_images(server.database, server.context.blob_store, 1)
    assert list_stored_digests(settings) == compute_image_digests(team.image)


def test_pending_teams_share_one_storage_quota(server, team, settings):
    server.update_rules(open_dry_runs=True)
    settings.max_team_storage_mb = 1
    first_team, second_team = TeamClient(server, "B"), TeamClient(server, "C")
    with server.database.open_write_session() as session:
        for team_id in (2, 3):
            session.get_one(Team, team_id).standing = TeamStatus.PENDING
    first_team.upload_blob(generate_random_bytes(MB - 10)).raise_for_status()
    assert (
        "Ask an organizer to approve yours"
        in second_team.upload_blob(generate_random_bytes(11)).text
    )
    team.upload_blob(generate_random_bytes(MB - 10, 1)).raise_for_status()


@pytest.mark.parametrize("status", ["pending", "disqualified"])
def test_an_unapproved_team_permanently_keeps_only_rerunnable_images(
    server, team, settings, status
):
    server.update_rules(open_dry_runs=True)
    scored_image = team.push_image()
    server.submit_and_score(team)
    tagged_image = team.push_image()
    team.set_status(status)
    response = team("POST", f"{team.repository_path}/blobs/uploads/")
    assert response.status_code == {"pending": 202, "disqualified": 403}[status]
    collect_garbage(server)
    assert list_stored_digests(settings) == compute_image_digests(scored_image, tagged_image)
    server.advance_clock(days=8)
    collect_garbage(server)
    assert list_stored_digests(settings) == compute_image_digests(scored_image)


def test_a_team_keeps_only_the_logs_of_its_latest_dry_runs(server, team, monkeypatch):
    monkeypatch.setattr(log_retention, "RETAINED_LOG_COUNT_PER_TEAM", 1)
    for submitting_team in (TeamClient(server, "B"), team, team):
        submitting_team.create_submission(dry_run_only=True)
        server.worker.report_failure(server.worker.start_run("dry"))
    with server.database.open_write_session() as session:
        session.add_all(
            runs.DryRunLog(run_id=run_id, attempt=9, number=chunk_index, text="x")
            for run_id in (1, 2, 3)
            for chunk_index in (0, 1)
        )
    for _ in range(2):
        log_retention.expire_dry_run_logs(server.database)
    logs = [
        server.organizer.request_json("GET", f"/api/submissions/{submission_id}/log")["text"]
        for submission_id in (1, 2, 3)
    ]
    assert logs[::2] == ["xx", "xx"]
    assert logs[1].count("This log is deleted") == 1
