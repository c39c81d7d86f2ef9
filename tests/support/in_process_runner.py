"""A runner that executes Python functions in place of images, so that a worker needs no Docker."""

from contextlib import contextmanager
from types import SimpleNamespace

from housecall_core.contract import Stage
from housecall_worker.runners.base import ExitStatus, HostInfo, ResourceUsage


class InProcessRunner:
    """`models_by_digest` maps an image to an object with the methods `train` and `infer`.

    Each method takes the stage's directories, by their paths in a container.
    """

    host = HostInfo(id="in-process", platform="linux/amd64", cpu_count=1, is_sandboxed=True)
    host_inspector = gpu_pool = image_store = resource_cleaner = None

    def __init__(self, models_by_digest):
        self._models_by_digest = models_by_digest

    def prepare_model(self, source, *, log_sink):
        model = self._models_by_digest[source.digest]

        @contextmanager
        def start_stage(spec):
            spec.before_start()
            run_stage = model.train if spec.stage is Stage.TRAIN else model.infer
            run_stage({mount.target: path for mount, path in spec.mounts.items()})
            yield SimpleNamespace(
                id="job",
                peak_memory_bytes=None,
                wait=lambda _timeout_seconds: ExitStatus(0),
                measure_usage=ResourceUsage,
            )

        return SimpleNamespace(labels={}, has_train_script=True, start_stage=start_stage)
