"""The upload of an image by `housecall submit`: only the changed layers, and resumed if cut off."""

import json
import random
import subprocess
from compression import zstd
from types import SimpleNamespace

import httpx
import pytest

from housecall_cli import docker_cli
from housecall_cli.client import registry
from housecall_cli.client.api import ApiClient
from housecall_cli.images import layer_export
from housecall_cli.images.layer_export import ExportedLayer, export_layers, select_platform
from housecall_cli.images.layer_receiver import LayerReceiver
from housecall_core import oci
from housecall_core.errors import InputError, TransientError
from tests.support.images import compute_digest
from tests.support.server_fixtures import on_sqlite
from tests.support.server_harness import TeamClient

LAYER_CONTENT = random.Random(0).randbytes(600_000)
DIFF_ID = compute_digest(LAYER_CONTENT)


class UnreliableClient(ApiClient):
    """Loses its connection after each number of bytes in `byte_limits`."""

    def __init__(self, server, team, byte_limits=()):
        super().__init__(server.url, team.token)
        self.byte_limits = list(byte_limits)
        self.sent_bytes = 0

    def append_to_blob_upload(self, upload_path, chunks, *, offset):
        content = b"".join(chunks)
        byte_limit = self.byte_limits.pop(0) if self.byte_limits else None
        super().append_to_blob_upload(upload_path, [content[:byte_limit]], offset=offset)
        self.sent_bytes += len(content[:byte_limit])
        if byte_limit is not None:
            raise TransientError("The connection was lost.")

    def upload_layer(self, content=LAYER_CONTENT):
        layer = ExportedLayer(len(content), lambda: iter([content]))
        with self:
            return registry.upload_layer(
                self, "a/entry", DIFF_ID, layer, set_progress=lambda _: None
            )


@pytest.fixture
def team(server, monkeypatch):
    monkeypatch.setattr(registry, "_RETRY_INTERVAL_SECONDS", 0)
    return TeamClient(server, "A")


def assert_layer_is_stored_once(team, descriptor):
    content = team("GET", f"/v2/a/entry/blobs/{descriptor.digest}").content
    assert zstd.decompress(content) == LAYER_CONTENT
    assert team.request_json("GET", "/api/me/storage")["used_bytes"] == descriptor.size


@on_sqlite
def test_upload_resumes_after_each_lost_connection(server, team):
    client = UnreliableClient(server, team, byte_limits=[1, 200_000, 0, 10**6])
    descriptor = client.upload_layer()
    assert client.sent_bytes == descriptor.size
    assert_layer_is_stored_once(team, descriptor)


@on_sqlite
def test_next_command_resumes_within_a_quota_that_fits_one_copy(
    server, team, settings, monkeypatch
):
    settings.max_team_storage_mb = 1
    monkeypatch.setattr(registry, "_RETRY_TIMEOUT_SECONDS", 0)
    with pytest.raises(TransientError, match="Run the command again"):
        UnreliableClient(server, team, byte_limits=[550_000, 0, 0]).upload_layer()
    client = UnreliableClient(server, team)
    descriptor = client.upload_layer()
    assert client.sent_bytes == descriptor.size - 550_000
    assert_layer_is_stored_once(team, descriptor)


@on_sqlite
def test_attempt_that_makes_progress_past_the_deadline_is_resumed(server, team, monkeypatch):
    client = UnreliableClient(server, team, byte_limits=[0, 200_000])
    # The clock advances by one second for each byte sent.
    clock = SimpleNamespace(monotonic=lambda: client.sent_bytes, sleep=lambda _: None)
    monkeypatch.setattr(registry, "time", clock)
    assert_layer_is_stored_once(team, client.upload_layer())


@on_sqlite
def test_upload_restarts_if_its_first_part_has_other_bytes(server, team):
    with ApiClient(server.url, team.token) as client:
        upload_path, _ = client.start_blob_upload("a/entry", diff_id=DIFF_ID)
        client.append_to_blob_upload(upload_path, [b"another compressor"], offset=0)
    assert_layer_is_stored_once(team, UnreliableClient(server, team).upload_layer())


@on_sqlite
def test_layer_over_the_limit_is_not_retried(server, team):
    with pytest.raises(InputError, match=r"over the limit of 1 MB\.$"):
        UnreliableClient(server, team).upload_layer(LAYER_CONTENT + random.randbytes(600_000))


@pytest.mark.parametrize("method", ["PATCH", "PUT"])
def test_received_layer_is_not_changed_by_a_later_request(tmp_path, method):
    with (
        LayerReceiver(tmp_path, [DIFF_ID], present_blob_sizes={}, max_blob_bytes=10**6) as receiver,
        httpx.Client(trust_env=False, verify=False) as client,
    ):
        url = f"http://{receiver.image_name.replace('/', '/v2/')}/blobs/uploads/1"
        for content in (LAYER_CONTENT, b"appended"):
            client.request(method, url, content=content).raise_for_status()
    assert compute_digest(receiver.layer_paths[DIFF_ID].read_bytes()) == DIFF_ID


def test_builds_share_a_tag_only_if_their_arguments_are_equal(tmp_path, monkeypatch):
    monkeypatch.setattr(docker_cli, "build_image", lambda *_, **__: None)
    monkeypatch.setattr(docker_cli, "inspect_local_image", lambda tag: tag)
    tags = [
        docker_cli.build_or_inspect_image(
            str(tmp_path), platform=None, network=None, log_sink=print, build_arguments=[argument]
        )
        for argument in ("SEED=1", "SEED=1", "SEED=2")
    ]
    assert tags[0] == tags[1] != tags[2]


def test_variant_for_the_sites_platform_is_selected_from_a_multi_platform_image(monkeypatch):
    def run_docker(*arguments):
        if "--platform=linux/amd64" not in arguments:
            raise InputError("The image does not provide the specified platform.")
        variant = {"Os": "linux", "Architecture": "amd64", "RootFS": {"Layers": [DIFF_ID]}}
        return json.dumps([{"Id": "manifest", **variant}])

    monkeypatch.setattr(docker_cli, "run_docker", run_docker)
    metadata = {"Id": "index", "Os": "linux", "Architecture": "arm64"}
    image = select_platform(metadata, "linux/amd64")
    assert (image.id, image.platform_flags) == ("index", ["--platform=linux/amd64"])
    config = oci.parse_oci_document(oci.ImageConfig, image.build_config())
    assert (str(config), config.rootfs.diff_ids) == ("linux/amd64", [DIFF_ID])
    with pytest.raises(InputError, match="built for linux/arm64, but the site runs linux/s390x"):
        select_platform(metadata, "linux/s390x")


@pytest.fixture(scope="module")
def edited_image(images):
    """Return an image, and descriptors of all but its top two layers."""
    dockerfile = "FROM scratch\nCOPY app /a\nCOPY app /b\nCOPY app /c"
    metadata = docker_cli.inspect_local_image(images.build_image(dockerfile=dockerfile))
    image = select_platform(metadata, f"linux/{metadata['Architecture']}")
    return image, {
        diff_id: oci.ContentDescriptor(digest=diff_id, size=1) for diff_id in image.diff_ids[:-2]
    }


def assert_top_layers_are_exported(image, uploaded_layers):
    with export_layers(image, uploaded_layers=uploaded_layers) as layers:
        digests = {
            diff_id: compute_digest(b"".join(layer.read_chunks()))
            for diff_id, layer in layers.items()
        }
    assert digests == {diff_id: diff_id for diff_id in image.diff_ids[-2:]}
    assert docker_cli.inspect_local_image(image.id)["RepoTags"] == image.metadata["RepoTags"]


def test_changed_layers_are_exported_without_saving_the_image(edited_image, monkeypatch):
    monkeypatch.delattr(docker_cli, "open_image_archive")
    assert_top_layers_are_exported(*edited_image)


def test_image_is_saved_if_the_engine_cannot_push_to_loopback(edited_image, monkeypatch):
    monkeypatch.setattr(layer_export, "_CONNECT_TIMEOUT_SECONDS", 0.1)
    start_process = subprocess.Popen
    monkeypatch.setattr(
        subprocess,
        "Popen",
        lambda command, **options: start_process(
            ["sleep", "600"] if "push" in command else command, **options
        ),
    )
    assert_top_layers_are_exported(*edited_image)
