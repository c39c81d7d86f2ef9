"""Gives `housecall test` an image archive, and bounds the cache of its unpacked layers."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from housecall_core.errors import InputError
from housecall_core.units import BYTES_PER_MB
from housecall_worker.runners.base import PushedImage, Runner
from housecall_worker.runners.image_archive import open_image_archive
from housecall_worker.runners.image_cache import ImageCache

_MAX_CACHE_BYTES = 20_480 * BYTES_PER_MB


def get_layer_cache_directory(home_directory: Path) -> Path:
    """Return where Apptainer's layers stay between tests, so that each is unpacked once."""
    home_directory.mkdir(parents=True, exist_ok=True)
    return home_directory / "test-layers"


@contextmanager
def open_archive_source(path: Path, runner: Runner, cache_directory: Path) -> Iterator[PushedImage]:
    """Yield the image in the archive at `path`, after evicting the cache's oldest images."""
    if not path.is_file():
        raise InputError(
            f"Apptainer cannot build or pull an image, so {path} must be an image archive. "
            "Create one with `docker save --output` or `podman save --output`."
        )
    cache = ImageCache(cache_directory)
    with (
        open_image_archive(path, platform=runner.host.platform) as image,
        cache.pin_image(image.digest),
    ):
        cache.evict_least_recently_used(
            has_enough_space=lambda: cache.measure_used_bytes() <= _MAX_CACHE_BYTES,
            image_store=runner.image_store,
        )
        yield image
