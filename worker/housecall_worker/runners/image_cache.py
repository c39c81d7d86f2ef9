"""Tracks the pushed images and layers at a site, so that the least recently used can be evicted.

HEX.tar     an uncompressed layer, so that the next image with this layer need not fetch it
HEX.from-*  a marker for each blob that was verified to decompress to the layer (see `layers`)
HEX.index-* a list of the layer's files (see `layer_index`)
HEX.image   the layer sizes of an image in the engine; the file's mtime is the image's last use
"""

import json
import os
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from housecall_core.file_locks import acquire_file_lock, lock_open_file
from housecall_core.files import is_directory
from housecall_core.identifiers import get_digest_hex
from housecall_worker.filesystem import remove_tree
from housecall_worker.runners.base import ImageStore

_LAYER_LOCK_FILE = "loading.lock"


@dataclass(frozen=True)
class ImageCache:
    directory: Path

    def pin_image(self, digest: str) -> AbstractContextManager[None]:
        """Prevent all workers from evicting the image during the block."""
        return _pin_file(self._get_record_path(digest))

    def pin_layers(self) -> AbstractContextManager[None]:
        """Prevent all workers from evicting any layer during the block."""
        return _pin_file(self.directory / _LAYER_LOCK_FILE)

    def has_image(self, digest: str) -> bool:
        return bool(_read_layer_sizes(self._get_record_path(digest)))

    def add_image(self, digest: str, layer_sizes: Mapping[str, int]) -> None:
        self.directory.mkdir(exist_ok=True)
        self._get_record_path(digest).write_text(json.dumps(layer_sizes))

    def list_image_layers(self) -> dict[str, set[str]]:
        """Return the HEX of each layer of each recorded image, by the image's digest."""
        return {
            f"sha256:{path.stem}": set(_read_layer_sizes(path))
            for path in self.directory.glob("*.image")
        }

    def measure_used_bytes(self, *, excluded_digests: Container[str] = ()) -> int:
        """Return the total size of the cached layers and of the images in the engine.

        The images in `excluded_digests` are not counted.
        """
        # The engine stores a layer once, however many images share it.
        engine_layer_sizes: dict[str, int] = {}
        for record_path in self.directory.glob("*.image"):
            if _get_image_digest(record_path) not in excluded_digests:
                engine_layer_sizes |= _read_layer_sizes(record_path)
        cached_layer_bytes = sum(stat.st_size for stat in self._stat_files("*.tar").values())
        return sum(engine_layer_sizes.values()) + cached_layer_bytes

    def evict_least_recently_used(
        self,
        *,
        has_enough_space: Callable[[], bool],
        image_store: ImageStore | None,
        is_required: Callable[[str], bool] = lambda _: False,
    ) -> None:
        """Evict unpinned layers and images, oldest first, until `has_enough_space` is true.

        An image is kept if `is_required` is true for its digest. `is_required` is called while no
        run can pin the image.
        """
        if not is_directory(self.directory):
            return
        # A worker that is killed while it decompresses a layer leaves a temporary directory.
        for temporary_path in self.directory.glob("tmp*"):
            self._evict_layer(temporary_path)
        if has_enough_space():
            return
        stats = self._stat_files("*.tar") | self._stat_files("*.image")
        for path in sorted(stats, key=lambda path: stats[path].st_mtime_ns):
            if path.suffix == ".tar":
                self._evict_layer(path)
            elif image_store:
                with acquire_file_lock(path, blocking=False) as is_unpinned:
                    digest = _get_image_digest(path)
                    if not is_unpinned or is_required(digest):
                        continue
                    if image_store.remove_image(digest):
                        path.unlink(missing_ok=True)
            if has_enough_space():
                return

    def _evict_layer(self, path: Path) -> None:
        with acquire_file_lock(self.directory / _LAYER_LOCK_FILE, blocking=False) as is_unpinned:
            if not is_unpinned:
                return
            if is_directory(path):
                remove_tree(path)
            else:
                for file in (path, *self.directory.glob(f"{path.stem}.*-*")):
                    file.unlink(missing_ok=True)

    def _get_record_path(self, digest: str) -> Path:
        return self.directory / f"{get_digest_hex(digest)}.image"

    def _stat_files(self, pattern: str) -> dict[Path, os.stat_result]:
        stats = {}
        for path in self.directory.glob(pattern):
            with suppress(FileNotFoundError):
                stats[path] = path.stat()
        return stats


@contextmanager
def _pin_file(path: Path) -> Iterator[None]:
    """Hold a shared lock on `path` for the block, and update the file's mtime to record the use."""
    path.parent.mkdir(exist_ok=True)
    while True:
        with path.open("a") as file:
            lock_open_file(file, shared=True)
            # If the file was evicted during the wait for the lock, the loop creates it again.
            if os.fstat(file.fileno()).st_nlink:
                os.utime(path)
                yield
                return


def _get_image_digest(record_path: Path) -> str:
    return f"sha256:{record_path.stem}"


def _read_layer_sizes(record_path: Path) -> dict[str, int]:
    try:
        return dict(json.loads(record_path.read_bytes()))
    except FileNotFoundError, ValueError:  # The file is empty until the image is loaded.
        return {}
