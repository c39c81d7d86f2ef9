"""Runs the probe on a Docker engine."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from docker import APIClient
from docker.errors import APIError, DockerException

from housecall_worker.errors import PlatformError
from housecall_worker.runners import probe
from housecall_worker.runners.base import Gpu, PreparedModel
from housecall_worker.runners.probe_image import SingleLayerImage, build_probe_image

_REPOSITORY = "housecall-probe"


def import_image(api: APIClient, image: SingleLayerImage, *, repository: str) -> str:
    """Import `image` unless the engine already has it, and return its ID."""
    variables = " ".join(f"{name}={value}" for name, value in image.environment.items())
    tag = hashlib.sha256(image.layer + variables.encode()).hexdigest()[:16]
    if not api.images(f"{repository}:{tag}"):
        changes = [f"ENV {variables}"]
        api.import_image_from_data(image.layer, repository=repository, tag=tag, changes=changes)
    return str(api.inspect_image(f"{repository}:{tag}")["Id"])


def run_docker_probe(
    api: APIClient,
    prepare_image: Callable[[str], PreparedModel],
    directory: Path,
    gpu: Gpu | None,
) -> probe.ProbeResult:
    """Run the probe. The result's `container_info` is the output of `docker inspect`."""
    try:
        image = build_probe_image(with_cuda_check=gpu is not None)
        return probe.run_probe(
            prepare_image(import_image(api, image, repository=_REPOSITORY)),
            directory,
            gpu=gpu,
            inspect_job=lambda job: api.inspect_container(job.id),
            is_job_present=lambda job: bool(api.containers(all=True, filters={"id": job.id})),
        )
    except DockerException as error:
        raise PlatformError(error.explanation if isinstance(error, APIError) else error) from None
