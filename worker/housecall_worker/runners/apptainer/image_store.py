"""Stores unpacked layers and images beside the image cache.

unpacked/layers/HEX/   an unpacked layer, named after its diff ID
unpacked/images/HEX/   an image's `rootfs/` and `image.json`, named after its manifest's digest
"""

import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from housecall_core import oci
from housecall_core.errors import InputError
from housecall_core.file_locks import acquire_file_lock
from housecall_core.files import is_directory
from housecall_core.identifiers import get_digest_hex
from housecall_core.validation import format_validation_errors
from housecall_worker.errors import PlatformError
from housecall_worker.filesystem import is_disk_nearly_full, remove_tree
from housecall_worker.run_log import LogSink, format_log_line
from housecall_worker.runners.apptainer.unpacking import merge_layers, unpack_layer
from housecall_worker.runners.base import LocalImage, PushedImage
from housecall_worker.runners.image_archive import open_image_archive
from housecall_worker.runners.image_cache import ImageCache
from housecall_worker.runners.layers import fetch_image_documents, fetch_layers

_METADATA_FILE = "image.json"


@dataclass(frozen=True)
class UnpackedImage:
    root_directory: Path  # Its files are hard links, and must never be modified.
    environment: Mapping[str, str]
    working_directory: str
    labels: Mapping[str, str]


class _ImageMetadata(BaseModel):
    """The keys of an image's configuration that the runner uses, and the image's layers."""

    variables: list[str] | None = Field(default=None, alias="Env")
    labels: dict[str, str] | None = Field(default=None, alias="Labels")
    working_directory: str | None = Field(default=None, alias="WorkingDir")
    diff_ids: list[str]


class RootfsImageStore:
    """The ImageStore of the Apptainer and Slurm runners."""

    def __init__(self, cache: ImageCache, *, platform: str, max_image_bytes: int) -> None:
        self._cache = cache
        self._platform = platform
        self._max_image_bytes = max_image_bytes
        self._layers_directory = cache.directory / "unpacked" / "layers"
        self._images_directory = cache.directory / "unpacked" / "images"

    def has_image(self, digest: str) -> bool:
        return is_directory(self._get_image_directory(digest))

    def get_image(self, digest: str) -> UnpackedImage:
        directory = self._get_image_directory(digest)
        metadata = _read_metadata(directory)
        variables = (variable.partition("=") for variable in metadata.variables or [])
        return UnpackedImage(
            root_directory=directory / "rootfs",
            environment={name: value for name, _, value in variables},
            working_directory=metadata.working_directory or "/",
            labels=metadata.labels or {},
        )

    def load_image(self, image: PushedImage, *, log_sink: LogSink) -> None:
        """Fetch and unpack `image` unless it is stored. Raise InputError if it is invalid."""
        self._ensure_image(image, log_sink, partial(self._cache.add_image, image.digest))

    def import_archive(self, path: Path, *, log_sink: LogSink) -> LocalImage:
        """Unpack the image archive at `path`. The image cache never evicts that image."""
        with open_image_archive(path, platform=self._platform) as image:
            self._ensure_image(image, log_sink, lambda _layer_sizes: None)
            return LocalImage(image.digest)

    def remove_image(self, digest: str) -> bool:
        if not is_directory(self._images_directory):
            return True
        # An image that is being unpacked uses layers that no stored image refers to yet.
        with acquire_file_lock(self._get_lock_path("unpacking"), blocking=False) as is_idle:
            if is_idle:
                if self.has_image(digest):
                    self._remove_atomically(self._get_image_directory(digest))
                self._remove_unused_layers()
        return is_idle

    def release_runtimes(self, version_digests: Collection[str]) -> None:
        """Do nothing, because the images of bundled models stay until the operator removes them."""

    def _ensure_image(
        self,
        image: PushedImage,
        log_sink: LogSink,
        record_layer_sizes: Callable[[dict[str, int]], None],
    ) -> None:
        if self.has_image(image.digest):
            return
        for directory in (self._layers_directory, self._images_directory):
            directory.mkdir(parents=True, exist_ok=True)
        with (
            self._cache.pin_layers(),
            acquire_file_lock(self._get_lock_path("unpacking"), shared=True),
            self._create_once(self._get_image_directory(image.digest)) as new_directory,
        ):
            if new_directory is None:
                return
            manifest, config = fetch_image_documents(image, platform=self._platform)
            metadata = _extract_metadata(config)
            log_sink(format_log_line("Fetching the image."))
            layer_paths = fetch_layers(
                image,
                manifest,
                config,
                cache_directory=self._cache.directory,
                max_bytes=self._max_image_bytes,
            )
            record_layer_sizes({path.stem: path.stat().st_size for path in layer_paths})
            new_directory.mkdir()
            merge_layers(
                [self._ensure_layer(path) for path in layer_paths],
                new_directory / "rootfs",
                working_directory=metadata.working_directory or "/",
            )
            (new_directory / _METADATA_FILE).write_text(metadata.model_dump_json(by_alias=True))

    def _ensure_layer(self, layer_path: Path) -> Path:
        directory = self._layers_directory / layer_path.stem
        with self._create_once(directory) as new_directory:
            if new_directory:
                if is_disk_nearly_full(
                    self._cache.directory, extra_bytes=layer_path.stat().st_size
                ):
                    raise PlatformError("The site store's disk is too full for this image.")
                unpack_layer(layer_path, new_directory)
        return directory

    @contextmanager
    def _create_once(self, directory: Path) -> Iterator[Path | None]:
        """Yield a temporary path that becomes `directory`, or None if `directory` exists.

        Other threads and workers that need `directory` wait for the block to exit.
        """
        lock_path = directory.with_suffix(".lock")
        with acquire_file_lock(lock_path), self._create_temporary_directory() as parent:
            if is_directory(directory):
                yield None
                return
            yield parent / "new"
            (parent / "new").rename(directory)

    @contextmanager
    def _create_temporary_directory(self) -> Iterator[Path]:
        # If this process is killed, the image cache removes the directory, because of its name.
        directory = Path(tempfile.mkdtemp(prefix="tmp", dir=self._cache.directory))
        try:
            yield directory
        finally:
            remove_tree(directory)

    def _remove_atomically(self, directory: Path) -> None:
        with self._cache.pin_layers(), self._create_temporary_directory() as parent:
            directory.rename(parent / "old")

    def _remove_unused_layers(self) -> None:
        used_names = {
            get_digest_hex(diff_id)
            for directory in self._images_directory.glob("*/")
            for diff_id in _read_metadata(directory).diff_ids
        }
        for directory in self._layers_directory.glob("*/"):
            if directory.name not in used_names:
                self._remove_atomically(directory)
        for lock_path in self._layers_directory.parent.glob("*/*.lock"):
            lock_path.unlink()

    def _get_image_directory(self, digest: str) -> Path:
        return self._images_directory / get_digest_hex(digest)

    def _get_lock_path(self, name: str) -> Path:
        return self._layers_directory.parent / f"{name}.lock"


def _extract_metadata(config: oci.ImageConfig) -> _ImageMetadata:
    try:
        return _ImageMetadata.model_validate(
            (config.config or {}) | {"diff_ids": config.rootfs.diff_ids}
        )
    except ValidationError as error:
        error_text = format_validation_errors(error.errors())
        raise InputError(f"The image's configuration is not valid: {error_text}") from None


def _read_metadata(image_directory: Path) -> _ImageMetadata:
    return _ImageMetadata.model_validate_json((image_directory / _METADATA_FILE).read_bytes())
