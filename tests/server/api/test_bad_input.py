"""Oversized input under a memory limit, and seeded fuzzing of manifests, layers and CSV."""

import gzip
import json
import random
import resource
import subprocess
import sys
from compression import zstd
from contextlib import suppress
from functools import reduce
from itertools import repeat
from operator import getitem
from pathlib import Path

import numpy as np
import pytest

from housecall_core import oci
from housecall_core.errors import InputError
from housecall_core.units import BYTES_PER_MB
from housecall_data.readers.person_files import read_predictions
from housecall_server.registry.blob_digester import BlobDigester
from housecall_worker.runners.layers import fetch_layer
from tests.support.images import build_descriptor, build_fake_image, build_tar, compute_digest
from tests.support.server_harness import TeamClient
from tests.support.stack import Stack


def read_memory_bytes(pid, field):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) * 1024


def test_oversized_input_is_rejected_by_a_server_with_a_memory_limit(tmp_path):
    stack = Stack(tmp_path)
    stack.organizer.settings |= {"max_image_mb": 40, "max_unpacked_image_mb": 200}
    with stack.start_services():
        (tmp_path / "c.toml").write_text('name = "c"\ntitle = "T"\n')
        stack.organizer("challenge", "create", tmp_path / "c.toml")
        pid = stack.server.pid
        initial_peak_bytes, limit_bytes = (
            read_memory_bytes(pid, "VmHWM"),
            read_memory_bytes(pid, "VmData") + 200 * BYTES_PER_MB,
        )
        resource.prlimit(pid, resource.RLIMIT_DATA, (limit_bytes, limit_bytes))

        with stack.create_http_client(stack.add_team("A")) as client:
            client.timeout = 60

            def upload_blob(content):
                location = client.post("/v2/a/model/blobs/uploads/").headers["Location"]
                digest = compute_digest(content if isinstance(content, bytes) else b"")
                return client.put(location, content=content, params={"digest": digest})

            def generate_large_body():
                return repeat(b" " * BYTES_PER_MB, 400)

            image, layer = build_fake_image(), bytes(30 * BYTES_PER_MB)
            for blob in (layer, image.config):
                upload_blob(blob).raise_for_status()
            manifest = json.loads(image.manifest) | {"layers": [build_descriptor(layer, "")] * 2}
            responses = [
                (upload_blob(generate_large_body()), "upload is over the limit of 40 MB"),
                (
                    upload_blob(gzip.compress(bytes(BYTES_PER_MB)) * 10_000),
                    "unpacks to over the limit of 200",
                ),
                (
                    upload_blob(zstd.compress(bytes(64 * BYTES_PER_MB)) * 10_000),
                    "unpacks to over the limit",
                ),
                (client.put("/v2/a/model/manifests/v1", json=manifest), "image is over the limit"),
                (
                    client.put("/v2/a/model/manifests/v1", content=generate_large_body()),
                    "manifest is over 4 MB",
                ),
                (
                    client.post("/api/challenges/c/submissions", content=generate_large_body()),
                    "Too Large",
                ),
            ]
            assert [
                (response.status_code, message in response.text) for response, message in responses
            ] == [(413, True)] * 6
            assert client.get("/health").status_code == 200
        assert read_memory_bytes(pid, "VmHWM") - initial_peak_bytes < 100 * BYTES_PER_MB


MEMORY_LIMITED_READER_SCRIPT = """
import re, resource, sys, pathlib, numpy
from housecall_core.errors import InputError
from housecall_data.readers.person_files import read_predictions
used_bytes = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
resource.setrlimit(resource.RLIMIT_DATA, (used_bytes + 500 * 2**20,) * 2)
for path in sys.argv[1:]:
    try:
        read_predictions(pathlib.Path(path), numpy.arange(3), name="predictions.csv")
    except InputError as error:
        print(error)
"""


def test_oversized_predictions_are_rejected_within_a_memory_limit(tmp_path):
    size_by_path = {tmp_path / "huge.csv": 50 * 2**30, tmp_path / "one-line.csv": 800 * 10**6}
    for path, size in size_by_path.items():
        with path.open("wb") as file:
            file.write(b"person_id,score\n0,0.5\n1,")
            file.truncate(size)
    command = [sys.executable, "-c", MEMORY_LIMITED_READER_SCRIPT, *size_by_path]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert process.returncode == 0, process.stderr
    huge_file_error, long_line_error = process.stdout.splitlines()
    assert huge_file_error == "predictions.csv is over 900 MB: got 53,687,091,200 bytes."
    assert long_line_error.startswith("predictions.csv")


SPECIAL_BYTES = [
    b"\0",
    b"\xff",
    b'"',
    b",",
    b"\n",
    b"\r",
    b";",
    b"\t",
    b"-",
    b"e999",
    b"nan",
    b"\\",
]
SPECIAL_VALUES = [None, [], {}, -1, 2**63, 1e308, True, "", "\0", "\ud800", "sha256:", "../x", [[]]]


def mutate_bytes(content, rng):
    content = bytearray(content)
    for _ in range(rng.randint(1, 4)):
        start = rng.randrange(len(content) + 1)
        replacement = rng.choice(
            [*SPECIAL_BYTES, b"", rng.randbytes(2), content[: rng.randrange(40)]]
        )
        content[start : start + rng.choice([0, 1, 1, 8])] = replacement
    return bytes(content)


def iterate_json_paths(value, path=()):
    keys = value if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
    for key in keys:
        yield (*path, key)
        yield from iterate_json_paths(value[key], (*path, key))


def mutate_json(content, rng):
    if rng.random() < 0.25:
        return mutate_bytes(content, rng)
    document = json.loads(content)
    *path, last_key = rng.choice(list(iterate_json_paths(document)))
    reduce(getitem, path, document)[last_key] = rng.choice(SPECIAL_VALUES)
    return json.dumps(document).encode()


def test_no_mutated_manifest_index_or_configuration_crashes_the_server(server):
    rng, team = random.Random(1), TeamClient(server, "A")
    image = team.push_image(
        build_fake_image(
            uncompressed_layer=build_tar({"a": b""}), container_config={"Labels": {"a": "b"}}
        )
    )
    child = build_descriptor(image.manifest, oci.MANIFEST_MEDIA_TYPE)
    child["platform"] = {"os": "linux", "architecture": "amd64"}
    index = json.dumps({"mediaType": oci.INDEX_MEDIA_TYPE, "manifests": [child]}).encode()
    statuses = set()
    for iteration in range(150):
        if iteration % 3:
            manifest = mutate_json(rng.choice([image.manifest, index]), rng)
        else:
            config = mutate_json(image.config, rng)
            team.upload_blob(config).raise_for_status()
            manifest = json.loads(image.manifest) | {
                "config": build_descriptor(config, oci.CONFIG_MEDIA_TYPE)
            }
            manifest = json.dumps(manifest).encode()
        response = team.put_manifest(manifest, "fuzzed")
        statuses.add(response.status_code)
        if response.is_success:
            response = team.post_submission(image="a/model:fuzzed", dry_run_only=True)
            if response.is_success:
                team.cancel_submission(response.json()["id"])
        assert not response.is_server_error, manifest
    assert statuses == {201, 400}
    team.request_json("POST", "/api/me/storage/prune")


@pytest.mark.parametrize("compress", [gzip.compress, zstd.compress, bytes])
def test_no_mutated_layer_crashes_the_server_or_the_worker(tmp_path, compress):
    rng, valid_tar = random.Random(2), build_tar({"a" * 200: b"b" * 50, "c": b""})[:3072]
    for _ in range(200):
        mutated_tar = mutate_bytes(valid_tar, rng)
        layer = rng.choice([compress(mutated_tar), mutate_bytes(compress(valid_tar), rng)])
        digester = BlobDigester(max_unpacked_bytes=BYTES_PER_MB)
        digester.update(layer)
        assert digester.digest == compute_digest(layer)
        with suppress(InputError):
            fetch_blob = {digester.digest: [layer]}.get
            fetch_layer(
                fetch_blob,
                digester.digest,
                compute_digest(mutated_tar),
                cache_directory=tmp_path,
                max_bytes=BYTES_PER_MB,
            )


def test_mutated_predictions_give_valid_scores_or_a_message(tmp_path):
    rng, person_ids, path = random.Random(3), np.arange(1, 5), tmp_path / "predictions.csv"
    valid_csv = b'person_id,score,note\n1,0.5,a\n2,1e-3,"b,c"\n3,1,\n4,0,d\n5,0.25,e\n'
    outcomes = []
    for _ in range(200):
        path.write_bytes(mutate_bytes(valid_csv, rng))
        try:
            scores = read_predictions(path, person_ids, name="predictions.csv")
            assert len(scores) == 4 and ((scores >= 0) & (scores <= 1)).all()
            outcomes.append("read")
        except InputError as error:
            assert "predictions.csv" in str(error)
            outcomes.append("rejected")
    assert set(outcomes) == {"read", "rejected"}
