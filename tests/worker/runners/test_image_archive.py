import gzip
import json

import pytest

from housecall_core import oci
from housecall_core.errors import InputError
from housecall_worker.runners.image_archive import open_image_archive
from housecall_worker.runners.layers import fetch_image_documents, fetch_layers
from tests.support.images import build_descriptor, compute_digest
from tests.support.tool_images import LayeredImage, build_layer

PLATFORM = "linux/amd64"
IMAGE = LayeredImage([build_layer({"base": "1"}), build_layer({"top": "2"})])


def write_compressed_docker_archive(path):
    layers = {f"blobs/{index}": gzip.compress(layer) for index, layer in enumerate(IMAGE.layers)}
    manifest = json.dumps([{"Config": "config", "Layers": list(layers)}])
    content = build_layer({"manifest.json": manifest, "config": IMAGE.config, **layers})
    path.write_bytes(gzip.compress(content))


def write_multi_platform_oci_archive(path):
    manifests = [
        build_descriptor(content, oci.MANIFEST_MEDIA_TYPE)
        | {"platform": {"os": "linux", "architecture": architecture}}
        for content, architecture in ((b"absent", "arm64"), (IMAGE.manifest, "amd64"))
    ]
    inner_index = json.dumps({"manifests": manifests}).encode()
    blobs = IMAGE.blobs | {compute_digest(inner_index): inner_index}
    files = {f"blobs/{digest.replace(':', '/')}": blob for digest, blob in blobs.items()}
    index = {"manifests": [build_descriptor(inner_index, oci.INDEX_MEDIA_TYPE)]}
    path.write_bytes(build_layer({"index.json": json.dumps(index), **files}))


@pytest.mark.parametrize(
    "write_archive",
    [IMAGE.write_docker_archive, write_compressed_docker_archive, write_multi_platform_oci_archive],
)
def test_each_format_gives_the_images_verified_layers(tmp_path, write_archive):
    write_archive(tmp_path / "image")
    with open_image_archive(tmp_path / "image", platform=PLATFORM) as image:
        documents = fetch_image_documents(image, platform=PLATFORM)
        paths = fetch_layers(image, *documents, cache_directory=tmp_path, max_bytes=2**20)
    assert [path.read_bytes() for path in paths] == IMAGE.layers


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"SIF", "is not an image archive"),
        (build_layer({"manifest.json": "[{}]"}), "is not an image archive"),
        (
            build_layer({"manifest.json": "[{}, {}]"}),
            "Expected 1 image in the archive, but found 2",
        ),
        (build_layer({"app/infer.sh": ""}), r"has no file index\.json"),
    ],
    ids=["not a tar file", "no configuration", "two images", "a file system"],
)
def test_another_kind_of_file_is_rejected(tmp_path, content, expected_message):
    (tmp_path / "image").write_bytes(content)
    with (
        pytest.raises(InputError, match=expected_message),
        open_image_archive(tmp_path / "image", platform=PLATFORM),
    ):
        pass
