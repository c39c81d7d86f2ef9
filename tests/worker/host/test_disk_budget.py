"""The eviction of images and layers, and the protection of disks from filling."""

import random

import pytest

from housecall_core.units import BYTES_PER_MB
from housecall_worker.errors import PlatformError
from housecall_worker.host.disk_budget import DiskBudget
from housecall_worker.runners.base import PushedImage
from housecall_worker.runners.docker.image_loading import get_image_tag
from housecall_worker.settings import SiteSettings
from housecall_worker.store.site_store import SiteStore
from tests.support.images import build_fake_image, build_tar


class ImageCacheHarness:
    """Three images of 2 MB, each of which counts twice: in the engine, and as a cached layer."""

    def __init__(self, sandbox):
        self.sandbox, self.store = sandbox, SiteStore(sandbox.directory)
        generate_random_bytes = random.Random(sandbox.owner_id).randbytes
        self.images = [
            build_fake_image(
                uncompressed_layer=build_tar(
                    {"app/infer.sh": generate_random_bytes(2 * BYTES_PER_MB)}
                )
            )
            for _ in range(3)
        ]

    def create_budget(self, **settings):
        return DiskBudget(SiteSettings(**settings), self.store, self.sandbox.runner)

    def load_images(self, *indexes):
        for image in (self.images[index] for index in indexes):
            with self.create_budget().image_cache.pin_image(image.digest):
                self.sandbox.runner.prepare_model(
                    PushedImage(image.digest, image.fetch_blob), log_sink=str
                )

    def list_loaded_indexes(self):
        find_images = self.sandbox.engine.api.images
        return [
            index
            for index, image in enumerate(self.images)
            if find_images(get_image_tag(image.digest))
        ]


@pytest.fixture
def cache(sandbox):
    harness = ImageCacheHarness(sandbox)
    yield harness
    for image in harness.images:
        sandbox.runner.image_store.remove_image(image.digest)


def test_least_recently_used_images_are_evicted_to_fit_the_budget_and_can_be_reloaded(cache):
    cache.load_images(0, 1, 2, 0)
    cache.create_budget(disk_budget_mb=13).evict_images()
    assert cache.list_loaded_indexes() == [0, 1, 2]
    budget = cache.create_budget(disk_budget_mb=7)
    budget.evict_images()
    assert cache.list_loaded_indexes() == [0, 2]
    assert 4 * BYTES_PER_MB < budget.image_cache.measure_used_bytes() <= 7 * BYTES_PER_MB
    assert budget.get_shortage_reason() is None
    cache.load_images(1)
    assert cache.list_loaded_indexes() == [0, 1, 2]


def test_low_free_disk_evicts_everything_except_pinned_images(cache):
    cache.load_images(0, 1)
    budget = cache.create_budget(min_free_disk_mb=2**40)
    with budget.image_cache.pin_image(cache.images[0].digest):
        budget.evict_images()
    assert (cache.list_loaded_indexes(), list(cache.store.layer_cache_directory.glob("*.tar"))) == (
        [0],
        [],
    )


def test_work_directories_count_against_the_budget(cache):
    cache.load_images(0)
    run_directory = cache.store.get_work_directory("w") / "run"
    run_directory.mkdir(parents=True)
    (run_directory / "big").write_bytes(bytes(6 * BYTES_PER_MB))
    budget = cache.create_budget(disk_budget_mb=5)
    budget.evict_images()
    assert cache.list_loaded_indexes() == []
    assert "disk_budget_mb" in budget.get_shortage_reason()
    (run_directory / "big").unlink()
    budget.evict_images()
    assert budget.get_shortage_reason() is None


def test_partly_decompressed_layer_is_removed_unless_layers_are_pinned(cache):
    budget = cache.create_budget()
    with budget.image_cache.pin_layers():
        (temporary_directory := cache.store.layer_cache_directory / "tmp1234").mkdir()
        budget.evict_images()
        assert temporary_directory.exists()
    budget.evict_images()
    assert not temporary_directory.exists()


def test_image_that_would_fill_the_disk_is_a_platform_fault(cache, monkeypatch):
    monkeypatch.setattr("housecall_worker.filesystem.DISK_RESERVE_MB", 2**40)
    with pytest.raises(PlatformError, match="too full for this image"):
        cache.load_images(0)
    assert list(cache.store.layer_cache_directory.glob("*.tar")) == []


def test_image_inspection_does_not_fill_a_disk(sandbox, monkeypatch):
    image = sandbox.build_image("true")
    monkeypatch.setattr("tempfile.tempdir", "/no/such/directory")
    sandbox.create_runner().prepare_model(image, log_sink=str)
    monkeypatch.setattr("housecall_worker.filesystem.DISK_RESERVE_MB", 2**40)
    with pytest.raises(PlatformError, match="too full for this image"):
        sandbox.create_runner().prepare_model(image, log_sink=str)


def test_run_is_aborted_before_it_fills_the_engine_disk(sandbox, monkeypatch):
    engine_disk = sandbox.runner.host.engine_disk_path
    monkeypatch.setattr(
        "housecall_worker.pipeline.watchdog.is_disk_nearly_full", lambda path: path == engine_disk
    )
    with pytest.raises(PlatformError, match="engine's disk is nearly full"):
        sandbox.run_model(sandbox.build_image("sleep 600"))
