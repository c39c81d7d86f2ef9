"""The verification of pushed images, and their loading into the engine."""

import gzip
import io
import json
import secrets
import tarfile
from compression import zstd

import pytest

from housecall_cli import docker_cli
from housecall_cli.bundled_models import open_local_image_source
from housecall_core import oci
from housecall_core.states import FailureReason
from housecall_core.units import BYTES_PER_MB
from housecall_worker.errors import PlatformError, SubmissionError
from housecall_worker.runners.base import LocalImage, PushedImage
from housecall_worker.runners.docker import image_loading
from housecall_worker.runners.docker.probe import import_image
from housecall_worker.runners.probe_image import build_bash_image
from tests.support.images import PREDICT_SCRIPT, build_fake_image, build_tar, compute_digest
from tests.support.second_engine import BASH_PREDICT_SCRIPT


@pytest.fixture
def load_image(sandbox, engine):
    existing_ids = {image.id for image in engine.images.list("housecall-entry")}
    yield lambda image: sandbox.runner.prepare_model(
        PushedImage(image.digest, image.fetch_blob), log_sink=sandbox.write_log
    )
    for image in engine.images.list("housecall-entry"):
        if image.id not in existing_ids:
            image.remove(force=True)


def get_image_ids_by_tag(engine):
    return {tag: image.id for image in engine.images.list() for tag in image.tags}


@pytest.mark.parametrize("compress", [bytes, gzip.compress, zstd.compress])
def test_image_is_loaded_under_the_workers_own_tag_and_changes_no_other_tag(
    load_image, engine, compress
):
    layer = build_tar({"app/train.sh": b"", "app/infer.sh": compress.__name__.encode()})
    image = build_fake_image(
        uncompressed_layer=layer, layer=compress(layer), container_config={"Labels": {"a": "b"}}
    )
    tags_before = get_image_ids_by_tag(engine)
    model = load_image(image)
    assert (model.labels, model.has_train_script) == ({"a": "b"}, True)
    assert get_image_ids_by_tag(engine) == tags_before | {
        f"housecall-entry:{image.digest[7:]}": model.image_id
    }


def test_image_cannot_claim_the_diff_id_of_another_teams_layer(load_image):
    other_team_layer = build_tar({"app/infer.sh": b"their secret method"})
    load_image(build_fake_image(uncompressed_layer=other_team_layer))
    with pytest.raises(SubmissionError, match="Diff ID mismatch"):
        load_image(build_fake_image(diff_id=compute_digest(other_team_layer)))


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (
            build_fake_image(uncompressed_layer=build_tar({"zeros": bytes(3 * BYTES_PER_MB)})),
            "unpacks to more",
        ),
        (
            build_fake_image(uncompressed_layer=b"no tar file" * 100),
            "not a plain, gzip or zstd tar file",
        ),
        (
            build_fake_image(layer=gzip.compress(build_tar({"a": b"b"}))[:-12]),
            "not a plain, gzip or zstd",
        ),
        (build_fake_image(architecture="s390x"), "--platform linux/"),
        (build_fake_image(container_config={"Env": 7}), "Docker could not load"),
    ],
)
def test_invalid_image_fails_with_its_cause(load_image, sandbox, image, message):
    sandbox.runner = sandbox.create_runner(max_image_bytes=BYTES_PER_MB)
    with pytest.raises(SubmissionError, match=message) as exc_info:
        load_image(image)
    assert exc_info.value.reason is FailureReason.BAD_IMAGE


def test_blob_digest_mismatch_is_a_platform_fault(load_image):
    image = build_fake_image()
    image.fetch_blob = lambda _digest: [build_fake_image().manifest]
    with pytest.raises(PlatformError, match="Blob digest mismatch"):
        load_image(image)


def test_an_image_with_volumes_keeps_its_files_and_gets_no_volume(
    load_image, sandbox, images, engine
):
    tag = images.build_image(
        f"set -e; if grep -E ' /(app|spill) ' /proc/mounts; then exit 1; fi{PREDICT_SCRIPT}",
        dockerfile="VOLUME /app /spill /output",
    )
    volumes_before = engine.volumes.list()
    with open_local_image_source(docker_cli.inspect_local_image(tag)) as source:
        assert sandbox.run_model(source).evaluation.auroc > 0.5
    assert engine.volumes.list() == volumes_before


def build_layered_image(*layers):
    """Return a `PushedImage` with the uncompressed `layers`."""
    rootfs = {"type": "layers", "diff_ids": list(map(compute_digest, layers))}
    config = json.dumps({"os": "linux", "architecture": "amd64", "rootfs": rootfs}).encode()
    manifest = docker_cli.build_image_manifest(
        config, [docker_cli.compute_descriptor([layer], oci.LAYER_MEDIA_TYPE) for layer in layers]
    )
    blobs = {compute_digest(blob): blob for blob in (manifest, config, *layers)}
    return PushedImage(compute_digest(manifest), lambda digest: [blobs[digest]])


def build_script_layer(script=""):
    return build_tar({"app/infer.sh": f"# {secrets.token_hex()}\n{script}".encode()})


@pytest.fixture
def archive_sizes(engine, monkeypatch):
    """Return a list that gets the size of each archive that the engine loads."""
    sizes, load_archive = [], engine.api.load_image

    def record_and_load(chunks, **options):
        archive = b"".join(chunks)
        sizes.append(len(archive))
        return load_archive(archive, **options)

    monkeypatch.setattr(engine.api, "load_image", record_and_load)
    return sizes


def test_edit_sends_only_the_changed_layer_to_the_engine_and_reads_none_back(
    load_image, engine, archive_sizes, monkeypatch
):
    monkeypatch.setattr(engine.api, "get_archive", None)
    weights = build_tar({"app/weights": secrets.token_bytes(2 * BYTES_PER_MB)})
    for script in ("first", "second"):
        model = load_image(build_layered_image(weights, build_script_layer(script)))
    assert archive_sizes[0] > len(weights) > 20 * archive_sizes[1]
    assert b"\nsecond" in model.inspection.ownership_archive


def test_whole_image_is_loaded_if_the_engine_has_lost_an_omitted_layer(
    load_image, archive_sizes, monkeypatch
):
    monkeypatch.setattr(image_loading, "_count_loaded_layers", lambda *_: 1)
    image = build_layered_image(build_tar({"app/train.sh": secrets.token_bytes(20_000)}))
    assert load_image(image).has_train_script
    assert len(archive_sizes) == 2


@pytest.mark.parametrize(
    ("cause", "error_type"),
    [("no space left on device", PlatformError), ("invalid tar header", SubmissionError)],
)
def test_containerd_failure_to_unpack_is_detected_and_leaves_no_image(
    load_image, engine, monkeypatch, cause, error_type
):
    load_archive = engine.api.load_image
    failure = {"stream": f"Error unpacking image x: apply layer error: {cause}\n"}
    monkeypatch.setattr(
        engine.api, "load_image", lambda chunks, **_: [*load_archive(chunks), failure]
    )
    image = build_fake_image()
    with pytest.raises(error_type):
        load_image(image)
    assert not engine.images.list(image_loading.get_image_tag(image.digest))


def test_relative_paths_work_without_workdir_if_the_engine_cannot_change_the_root(
    load_image, sandbox, engine, monkeypatch
):
    put_archive = engine.api.put_archive

    def put_archive_without_root(container, path, content):
        buffer = io.BytesIO()
        with (
            tarfile.open(fileobj=io.BytesIO(content)) as source,
            tarfile.open(fileobj=buffer, mode="w") as destination,
        ):
            for member in source:
                if member.name.strip("/"):
                    destination.addfile(member, member.isreg() and source.extractfile(member))
        return put_archive(container, path, buffer.getvalue())

    monkeypatch.setattr(engine.api, "put_archive", put_archive_without_root)
    script = f"set -e; : > new; test -f app/infer.sh -a -f data/person.csv{BASH_PREDICT_SCRIPT}"
    image = build_bash_image(script.encode(), extra_files={})
    sandbox.run_model(LocalImage(import_image(engine.api, image, repository="housecall-entry")))
    assert load_image(build_fake_image()).inspection.working_directory == "/.workdir"


def test_log_names_the_scripts_with_windows_line_ends(load_image, sandbox):
    files = {"app/infer.sh": b"true\r\n", "app/train.sh": b"true\n", "app/a.csv": b"1\r\n"}
    load_image(build_fake_image(uncompressed_layer=build_tar(files)))
    assert "Windows line ends (CRLF) in '/app/infer.sh'. " in sandbox.log_text
