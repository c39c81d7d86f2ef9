"""Saves the image of a stored model in the format of `docker save`."""

from pathlib import Path

from housecall_core.errors import InputError
from housecall_core.units import BYTES_PER_MB
from housecall_worker.deployment.model_host import ModelHost
from housecall_worker.deployment.stored_models import StoredModel
from housecall_worker.errors import SubmissionError
from housecall_worker.runners import layers
from housecall_worker.runners.base import PushedImage
from housecall_worker.runners.docker import image_loading
from housecall_worker.runners.docker.image_inspection import ImageInspection, inspect_layers
from housecall_worker.runners.docker.runner import DockerRunner
from housecall_worker.runners.image_cache import ImageCache


def export_image(host: ModelHost, model: StoredModel, output_path: Path) -> ImageInspection:
    """Write the image to `output_path`, and return what its containers need besides the image."""
    runner = host.runner
    source = model.resolve_source(runner, host.site.server_client)
    if isinstance(runner, DockerRunner):
        try:
            image = runner.prepare_model(source, log_sink=lambda _: None)
        except SubmissionError as error:
            raise InputError(f"The image cannot be loaded: {error}") from None
        with output_path.open("wb") as file:
            file.writelines(image.api.get_image(image.image_id))
        return image.inspection
    if not isinstance(source, PushedImage):
        raise InputError(
            "Only Docker has the image of a bundled model. Export the model on the host that built "
            "its image, with HOUSECALL_RUNNER=docker."
        )
    return _export_pushed_image(host, source, output_path)


def _export_pushed_image(host: ModelHost, image: PushedImage, output_path: Path) -> ImageInspection:
    """Build the archive without an engine, from the cached layers or else the server's blobs."""
    cache = ImageCache(host.site.store.layer_cache_directory)
    manifest, config = layers.fetch_image_documents(image, platform=host.runner.host.platform)
    with cache.pin_layers(), output_path.open("wb") as file:
        layer_paths = layers.fetch_layers(
            image,
            manifest,
            config,
            cache_directory=cache.directory,
            max_bytes=host.site.settings.max_unpacked_image_mb * BYTES_PER_MB,
        )
        tag = image_loading.get_image_tag(image.digest)
        file.writelines(image_loading.stream_image_archive(tag, config, layer_paths))
        working_directory = (config.config or {}).get("WorkingDir") or "/"
        return inspect_layers(layer_paths, working_directory=working_directory)
