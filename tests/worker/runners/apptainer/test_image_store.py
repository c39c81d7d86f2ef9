"""Unpacking, merging and evicting images. No test here needs Apptainer itself."""

import os
import stat
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from housecall_core.errors import InputError
from housecall_worker.errors import SubmissionError
from housecall_worker.runners.apptainer import image_store
from housecall_worker.runners.apptainer.bundled_archives import BundledArchiveLoader
from housecall_worker.runners.image_cache import ImageCache
from tests.support.tool_images import (
    LayeredImage,
    build_layer,
    describe_directory,
    describe_symlink,
)


@pytest.fixture
def cache(tmp_path):
    return ImageCache(tmp_path / "layers")


@pytest.fixture
def store(cache):
    return image_store.RootfsImageStore(cache, platform="linux/amd64", max_image_bytes=2**20)


def load_layers(store, *layer_entries, **container_config):
    """Load an image with one layer for each of `layer_entries`, and return its root directory."""
    image = LayeredImage(list(map(build_layer, layer_entries)), container_config)
    store.load_image(image.source, log_sink=str)
    return store.get_image(image.digest).root_directory


def read_files(directory):
    return {
        str(path.relative_to(directory)): path.read_text()
        for path in directory.rglob("*")
        if path.is_file()
    }


def test_upper_layers_replace_and_delete_the_files_of_lower_layers(store):
    lower_names = ["kept", "replaced", "deleted", "opaque/old", "to_file/old", "to_directory"]
    root = load_layers(
        store,
        {f"app/{name}": "lower" for name in lower_names},
        {
            "app/replaced": "upper",
            "app/.wh.deleted": "",
            "app/opaque/new": "upper",
            "app/opaque/.wh..wh..opq": "",
            "app/to_file": "upper",
            "app/to_directory/new": "upper",
            "app/link": {"type": tarfile.LNKTYPE, "linkname": "app/replaced"},
        },
    )
    upper_names = ["replaced", "opaque/new", "to_file", "to_directory/new", "link"]
    assert read_files(root / "app") == {"kept": "lower"} | dict.fromkeys(upper_names, "upper")


def test_a_layer_is_unpacked_once_for_all_images_and_threads(store, monkeypatch):
    unpacked_paths, unpack_layer = [], image_store.unpack_layer
    monkeypatch.setattr(
        image_store,
        "unpack_layer",
        lambda path, directory: (unpacked_paths.append(path), unpack_layer(path, directory)),
    )
    with ThreadPoolExecutor(4) as executor:
        roots = list(
            executor.map(lambda text: load_layers(store, {"base": "1"}, {"top": text}), "aabb")
        )
    assert len(unpacked_paths) == 3
    assert [(root / "top").read_text() for root in roots] == list("aabb")
    assert (roots[0] / "base").samefile(roots[-1] / "base")


def test_no_path_in_a_layer_reaches_the_hosts_files(store, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "labels").write_text("secret")
    root = load_layers(
        store,
        {
            "link": describe_symlink(outside),
            "link/written": "x",
            "../" * 12 + f"{outside}/dotted": "x",
            "replaced": describe_symlink(outside / "labels"),
            "./replaced": "x",
            "data": describe_symlink(outside),
            "etc/passwd": describe_symlink(outside / "labels"),
            "lower": describe_symlink(outside),
            ".singularity.d/env/01-early.sh": "echo early",
        },
        {"lower/.wh.labels": "", "lower/merged": "x"},
        WorkingDir="/link/created",
    )
    assert [(path.name, path.read_text()) for path in outside.iterdir()] == [("labels", "secret")]
    assert (root / str(outside).lstrip("/") / "written").read_text() == "x"
    assert (root / "etc/passwd").read_text() == ""
    assert not (root / "data").exists(follow_symlinks=False)
    assert list((root / ".singularity.d/env").iterdir()) == []
    for linkname in (str(outside / "labels"), "link/labels"):
        hard_link = {"type": tarfile.LNKTYPE, "linkname": linkname}
        with pytest.raises(InputError, match="cannot be unpacked"):
            load_layers(store, {"link": describe_symlink(outside), "copy": hard_link})


def test_files_keep_their_time_but_no_special_mode_or_device(store):
    root = load_layers(
        store,
        {
            "locked": describe_directory(mode=0),
            "locked/tool": {"mode": 0o4111, "mtime": 1_000_000},
            "disk": {"type": tarfile.BLKTYPE},
            "pipe": {"type": tarfile.FIFOTYPE},
        },
    )
    tool_stat = (root / "locked/tool").stat()
    assert (stat.S_IMODE(tool_stat.st_mode), tool_stat.st_mtime) == (0o711, 1_000_000)
    assert {"disk", "pipe"}.isdisjoint(os.listdir(root))  # noqa: PTH208


@pytest.mark.parametrize(
    ("entries", "container_config", "expected_message"),
    [
        ({"loop": describe_symlink("loop"), "loop/file": ""}, {}, "loop of symbolic links"),
        ({"file": "", "file/child": ""}, {}, "cannot be unpacked"),
        ({"x" * 300: ""}, {}, "File name too long"),
        ({"link": {"type": tarfile.LNKTYPE, "linkname": "/"}}, {}, "target is a directory"),
        ({"file": {"pax_headers": {"GNU.sparse.realsize": "9000"}}}, {}, "unexpected end of data"),
        ({"file": {"pax_headers": {"GNU.sparse.realsize": "-1"}}}, {}, "has sparse files"),
        ({"etc": describe_symlink("/usr/etc")}, {}, "/etc is a symbolic link"),
        ({"file": ""}, {"WorkingDir": "/file"}, "cannot be unpacked"),
        ({}, {"Env": "PATH=/bin"}, "configuration is not valid"),
    ],
)
def test_an_invalid_image_is_rejected_and_leaves_no_partial_tree(
    store, cache, entries, container_config, expected_message
):
    with pytest.raises(InputError, match=expected_message):
        load_layers(store, entries, **container_config)
    assert [*cache.directory.glob("tmp*"), *cache.directory.glob("unpacked/images/*/")] == []


def test_eviction_removes_a_layer_with_the_last_image_that_uses_it(store, cache):
    kept_root = load_layers(store, {"base": "1"}, {"top": "kept"})
    load_layers(store, {"base": "1"}, {"top": "evicted"})

    def evict_images():
        cache.evict_least_recently_used(has_enough_space=lambda: False, image_store=store)

    with cache.pin_image(f"sha256:{kept_root.parent.name}"):
        evict_images()
    assert sorted(read_files(cache.directory / "unpacked/layers").values()) == ["1", "kept"]
    assert (kept_root / "base").read_text() == "1"
    evict_images()
    assert list(cache.directory.glob("unpacked/*/*")) == []


def test_a_bundled_model_comes_from_its_archive_and_is_never_evicted(store, cache, tmp_path):
    LayeredImage([build_layer({"app/infer.sh": "x"})]).write_docker_archive(tmp_path / "age.tar")
    load_bundled_model = BundledArchiveLoader(tmp_path, store)
    image = load_bundled_model("age", str)
    cache.evict_least_recently_used(has_enough_space=lambda: False, image_store=store)
    assert (store.get_image(image.id).root_directory / "app/infer.sh").read_text() == "x"
    with pytest.raises(SubmissionError, match=r"in bundled_image_directory, as other\.tar"):
        load_bundled_model("other", str)
