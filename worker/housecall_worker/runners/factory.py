"""Creates the runner that the settings select."""

from pathlib import Path

from housecall_core.units import BYTES_PER_MB
from housecall_worker.runners.base import Runner
from housecall_worker.settings import RunnerName, SiteSettings


def create_runner(settings: SiteSettings, *, owner_id: str, layer_cache_directory: Path) -> Runner:
    """Create a runner whose containers, jobs and GPU leases are labelled with `owner_id`."""
    # Only the selected runner is imported, so that commands start quickly.
    match settings.runner:
        case RunnerName.PROCESS:
            from housecall_worker.runners.process import ProcessRunner

            return ProcessRunner()
        case RunnerName.APPTAINER:
            from housecall_worker.runners.apptainer.runner import ApptainerRunner

            return ApptainerRunner(settings, layer_cache_directory=layer_cache_directory)
        case RunnerName.SLURM:
            from housecall_worker.runners.slurm.runner import SlurmRunner

            return SlurmRunner(
                settings, owner_id=owner_id, layer_cache_directory=layer_cache_directory
            )
        case RunnerName.DOCKER:
            from housecall_worker.runners.docker.runner import DockerRunner, connect_to_docker

            return DockerRunner(
                connect_to_docker(),
                owner_id=owner_id,
                layer_cache_directory=layer_cache_directory,
                max_image_bytes=settings.max_unpacked_image_mb * BYTES_PER_MB,
                allow_image_user=settings.allow_image_user,
                gpu_selection=settings.gpus,
                gpu_driver=settings.gpu_driver,
            )
