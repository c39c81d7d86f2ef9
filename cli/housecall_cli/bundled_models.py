"""Converts bundled models and local images into the `ModelSource` values that runners take."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from housecall_cli import docker_cli
from housecall_core import oci
from housecall_core.errors import InputError
from housecall_core.states import FailureReason
from housecall_models import catalog
from housecall_worker.errors import SubmissionError
from housecall_worker.filesystem import remove_tree
from housecall_worker.run_log import LogSink, format_log_line
from housecall_worker.runners.base import LocalImage, ModelDirectory, ModelSource, PushedImage


@contextmanager
def open_local_image_source(image_metadata: dict[str, Any]) -> Iterator[ModelSource]:
    """Yield a `ModelSource` for a local image, given its `docker inspect` output."""
    if not image_metadata["Config"].get("Volumes"):
        yield LocalImage(image_metadata["Id"])
        return
    # This image declares volumes. The runner removes such declarations only when it loads a
    # `PushedImage`, as it does on a worker. The local image is therefore wrapped in a
    # `PushedImage`.
    with docker_cli.open_image_archive(image_metadata["Id"]) as image:
        members = [member for _, member in image.layers]
        layers = [
            docker_cli.compute_descriptor(image.read_member(member), oci.LAYER_MEDIA_TYPE)
            for member in members
        ]
        members_by_digest = {
            layer.digest: member for layer, member in zip(layers, members, strict=True)
        }
        manifest = docker_cli.build_image_manifest(image.config, layers)
        documents = {
            docker_cli.compute_descriptor([document], "").digest: [document]
            for document in (manifest, image.config)
        }
        yield PushedImage(
            docker_cli.compute_descriptor([manifest], "").digest,
            lambda digest: documents.get(digest) or image.read_member(members_by_digest[digest]),
        )


class BundledModelProvider:
    """Exports each bundled model once, and builds its image if `build_images` is set."""

    def __init__(
        self,
        directory: Path,
        *,
        build_images: bool,
        build_network: str | None,
        base_image: str | None,
    ) -> None:
        self._build_arguments = [f"BASE_IMAGE={base_image}"] if base_image else []
        self._directory = directory
        self._build_images = build_images
        self._build_network = build_network
        self._sources_by_name: dict[str, ModelSource] = {}
        # Models are built one at a time, so that they share cached layers.
        self._lock = threading.Lock()

    def __call__(self, name: str, log_sink: LogSink) -> ModelSource:
        """Return the `ModelSource` of the model `name`, and write build output to `log_sink`."""
        cached_source = self._sources_by_name.get(name)
        # An image is rebuilt if it has been removed from the engine since the last build.
        if cached_source is None or (
            isinstance(cached_source, LocalImage) and not docker_cli.has_image(cached_source.id)
        ):
            with self._lock:
                try:
                    # Another thread may have built the model during the wait for the lock.
                    if self._sources_by_name.get(name) is cached_source:
                        self._sources_by_name[name] = self._prepare_source(name, log_sink)
                except InputError as error:
                    raise SubmissionError(FailureReason.BAD_IMAGE, str(error)) from None
        return self._sources_by_name[name]

    def _prepare_source(self, name: str, log_sink: LogSink) -> ModelSource:
        model_directory = self._directory / name
        remove_tree(model_directory)
        catalog.export_model(name, model_directory)
        if not self._build_images:
            return ModelDirectory(model_directory)
        log_sink(format_log_line(f"Building {name}."))
        tag = f"housecall-bundled:{name}"
        docker_cli.build_image(
            model_directory,
            tag=tag,
            platform=None,
            network=self._build_network,
            log_sink=log_sink,
            build_arguments=self._build_arguments,
        )
        return LocalImage(docker_cli.inspect_local_image(tag)["Id"])
