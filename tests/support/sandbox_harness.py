"""Runs shell scripts through the pipeline, in a real sandbox."""

import secrets
import time
from typing import ClassVar

import pytest

from housecall_core.contract import Contract, ResourceLimits
from housecall_core.ranking import AuprcMethod
from housecall_worker.errors import SubmissionError
from housecall_worker.pipeline.stages import PipelineTask, run_pipeline
from housecall_worker.runners.base import LocalImage
from housecall_worker.runners.docker.runner import DockerRunner
from tests.support.images import PREDICT_SCRIPT


class PipelineHarness:
    """The RunObserver of runs. A subclass has `runner`, `build_image` and `list_container_ids`."""

    default_limits: ClassVar = {}
    predict_script = PREDICT_SCRIPT

    def __init__(self, version, directory):
        self.version = version
        self.directory = directory
        self.owner_id = secrets.token_hex(8)
        self.log_text = ""
        self.stages = []
        self.stage_usages = []

    def write_log(self, text):
        self.log_text += text

    def begin_stage(self, stage):
        self.stages.append(stage)

    def record_usage(self, usage):
        self.stage_usages.append(usage)

    def sleep_or_cancel(self, seconds):
        time.sleep(seconds)

    def run_model(self, source, *, contract=Contract.COVID, kind=None, gpu=False, **limits):
        """Run the pipeline, and assert that it leaves no container and no work directory."""
        task = PipelineTask(
            source=source,
            version=self.version,
            kind=kind,
            contract=contract,
            limits=ResourceLimits(**self.default_limits | limits),
            auprc_method=AuprcMethod.AVERAGE_PRECISION,
            work_directory=self.directory / "run",
            needs_gpu=gpu,
        )
        try:
            return run_pipeline(task, self.runner, self)
        finally:
            assert self.list_container_ids() == []
            assert not task.work_directory.exists()

    def assert_script_succeeds(self, script, **image_options):
        """Assert that every line of `script` succeeds in inference, and return the result."""
        image = self.build_image(f"set -ex\n{script}\n{self.predict_script}", **image_options)
        try:
            return self.run_model(image)
        except SubmissionError as error:
            raise AssertionError(f"{error}\n{self.log_text}") from None

    def assert_script_fails(self, script, *, train_script=None, **limits):
        """Assert that a run with `script` as infer.sh raises SubmissionError, and return that."""
        with pytest.raises(SubmissionError) as exc_info:
            self.run_model(self.build_image(script, train_script=train_script), **limits)
        return exc_info.value


class SandboxHarness(PipelineHarness):
    """Runs images that are built from a Dockerfile, on a Docker runner."""

    def __init__(self, engine, images, version, directory):
        super().__init__(version, directory)
        self.engine = engine
        self.images = images
        self.runner = self.create_runner()

    def create_runner(self, api=None, *, max_image_bytes=2**30, **options):
        return DockerRunner(
            api or self.engine.api,
            owner_id=self.owner_id,
            layer_cache_directory=self.directory / "layers",
            max_image_bytes=max_image_bytes,
            **options,
        )

    def list_container_ids(self):
        filters = {"label": f"housecall.owner={self.owner_id}"}
        containers = self.engine.api.containers(all=True, filters=filters)
        return [container["Id"] for container in containers]

    def build_image(self, *arguments, **options):
        return LocalImage(self.engine.images.get(self.images.build_image(*arguments, **options)).id)
