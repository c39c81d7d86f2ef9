"""The listing of an image's files from its layers."""

import tarfile

import pytest

from housecall_worker.runners.layer_index import list_image_files
from tests.support.images import build_tar

BASE_FILES = {"app/a": b"old", "app/lib/b": b"b", "usr/bin/c": b"c"}


def write_layers(directory, *layers):
    paths = [directory / f"{index}.tar" for index in range(len(layers))]
    for path, files in zip(paths, layers, strict=True):
        path.write_bytes(build_tar(files))
    return paths


def read_regular_files(layer_paths):
    files = list_image_files(layer_paths, ["/app"])
    return {path: file.read_content() for path, file in files.items() if file.kind == "regular"}


@pytest.mark.parametrize(
    ("upper_files", "expected"),
    [
        ({"./app/a": b"new"}, {"/app/a": b"new", "/app/lib/b": b"b"}),
        ({"app/.wh.lib": b""}, {"/app/a": b"old"}),
        ({".wh.app": b""}, {}),
        ({"app/d": b"d", "app/.wh..wh..opq": b""}, {"/app/d": b"d"}),
        ({"app/lib": b"file"}, {"/app/a": b"old", "/app/lib": b"file"}),
        ({"app/../usr/e": b"e", "app/.wh.a": b""}, {"/app/lib/b": b"b"}),
    ],
)
def test_upper_layer_replaces_and_deletes_files(tmp_path, upper_files, expected):
    layer_paths = write_layers(tmp_path, BASE_FILES, upper_files)
    assert read_regular_files(layer_paths) == expected


def test_layer_is_scanned_only_once(tmp_path, monkeypatch):
    layer_paths = write_layers(tmp_path, BASE_FILES)
    expected = list_image_files(layer_paths, ["/app"])
    assert expected.keys() == {"/app", "/app/a", "/app/lib", "/app/lib/b", "/usr"}
    monkeypatch.delattr(tarfile, "open")
    assert list_image_files(layer_paths, ["/app"]) == expected
