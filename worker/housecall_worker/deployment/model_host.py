"""Runs stored models from a command, under the same rules as a worker's hidden runs."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from housecall_core.contract import Stage
from housecall_core.errors import InputError
from housecall_core.schemas.worker import StageUsage
from housecall_core.states import FailureReason, RunKind
from housecall_data.workspace import ProgressLogger
from housecall_worker.deployment.stored_models import StoredModel
from housecall_worker.egress.client import ServerClient
from housecall_worker.errors import PlatformError, SubmissionError
from housecall_worker.filesystem import remove_tree
from housecall_worker.host.isolation import check_no_dry_run_workers
from housecall_worker.host.sandbox_policy import list_blocking_checks
from housecall_worker.pipeline.batches import InferenceBatch
from housecall_worker.pipeline.stages import InferenceTask, run_inference
from housecall_worker.run_log import LogSink, format_log_line, open_file_sink
from housecall_worker.runners.base import Runner
from housecall_worker.runners.factory import create_runner
from housecall_worker.settings import RunnerName, SiteSettings
from housecall_worker.store import run_results
from housecall_worker.store.site_store import SiteStore

# The command holds the lock of a worker with this name. If the command is killed, any worker or
# later command therefore removes its containers. No real worker's name can have an underscore.
_WORKER_NAME = "_command"
_FAILURE_ADVICE = {
    FailureReason.OUT_OF_MEMORY: " Raise --memory-mb, up to the setting caps.memory_mb.",
    FailureReason.OUT_OF_TIME: " Raise the setting caps.seconds.",
    FailureReason.OUT_OF_DISK: " Raise the setting caps.disk_mb.",
}


@dataclass(frozen=True)
class Site:
    settings: SiteSettings
    store: SiteStore
    server_client: ServerClient


@dataclass(frozen=True)
class _LogObserver:
    """A RunObserver that only writes the log. Ctrl-C cancels the run."""

    log_sink: LogSink

    def write_log(self, text: str) -> None:
        self.log_sink(text)

    def begin_stage(self, stage: Stage) -> None:
        pass

    def record_usage(self, usage: StageUsage) -> None:
        pass

    def sleep_or_cancel(self, seconds: float) -> None:
        time.sleep(seconds)


@dataclass(frozen=True)
class ModelHost:
    site: Site
    runner: Runner
    work_directory: Path

    def check_model(self, model: StoredModel) -> None:
        """Raise InputError if the code of `model` is missing, or cannot run on this host."""
        model.resolve_source(self.runner, self.site.server_client)
        if model.settings.gpu and not (self.runner.gpu_pool and self.runner.gpu_pool.gpus):
            raise InputError(
                f"Submission {model.submission_id} needs a GPU, but this host has none that the "
                "runner may use. See `housecall doctor`."
            )

    def require_sandbox(self, *, is_real_data: bool) -> None:
        """Raise InputError unless this host may run a model on patient data."""
        settings, inspector = self.site.settings, self.runner.host_inspector
        # The sandbox's checks need Linux.
        if inspector is None or sys.platform != "linux":
            if is_real_data:
                raise InputError(
                    "A model that was trained on real data runs only in a sandbox, on Linux."
                )
            return
        failed_checks = list_blocking_checks(
            settings, inspector, self.work_directory, real_data=is_real_data
        )
        if failed_checks:
            descriptions = "; ".join(check.description for check in failed_checks)
            raise InputError(
                f"The sandbox fails these checks: {descriptions}. See `housecall doctor`."
            )
        if is_real_data:
            check_no_dry_run_workers(self.site.store)
            if not settings.allow_shared_host:
                inspector.mark_real_data()

    def infer_scores(
        self, model: StoredModel, batches: Sequence[InferenceBatch], *, memory_mb: int | None
    ) -> NDArray[np.float64]:
        """Return the scores of all `batches`, concatenated. Raise InputError if the model fails.

        The challenge's limits on time and disk suit its evaluation partition, and `batches` can be
        much larger. So only the site's caps limit time and disk.
        """
        caps, limits = self.site.settings.caps, model.settings.limits
        overrides = {
            "seconds": caps.seconds,
            "disk_mb": caps.disk_mb,
            "memory_mb": memory_mb or limits.memory_mb,
        }
        task = InferenceTask(
            source=model.resolve_source(self.runner, self.site.server_client),
            batches=batches,
            model_directory=model.trained_directory,
            kind=RunKind.HIDDEN,
            contract=model.settings.contract,
            limits=limits.model_copy(update=overrides).apply_caps(caps),
            work_directory=self.work_directory / "run",
            needs_gpu=model.settings.gpu,
        )
        log_path = run_results.create_prediction_log(model.training_run)
        with open_file_sink(log_path) as log_sink:
            try:
                return np.concatenate(run_inference(task, self.runner, _LogObserver(log_sink)))
            except SubmissionError as error:
                # The error's message may quote patient data, so only the log gets that message.
                log_sink(format_log_line(f"Failed: {error}"))
                raise InputError(
                    f"Submission {model.submission_id} failed: {error.reason}."
                    f"{_FAILURE_ADVICE.get(error.reason, '')} Its log is patient data: {log_path}"
                ) from None


@contextmanager
def open_model_host(
    site: Site, models: Sequence[StoredModel], log_progress: ProgressLogger
) -> Iterator[ModelHost]:
    """Yield a host for `models`. Wait while another command of the site store has a host.

    A PlatformError in the block is raised as an InputError.
    """
    store, settings = site.store, site.settings
    if all(model.needs_process_runner for model in models):
        settings = settings.model_copy(update={"runner": RunnerName.PROCESS})
    elif settings.runner is RunnerName.PROCESS:
        raise InputError(
            "The process runner runs only the bundled models that it trained. Set runner to the "
            "sandbox in which this model was trained, such as HOUSECALL_RUNNER=docker."
        )
    owner_id = store.get_owner_id(_WORKER_NAME)
    work_directory = store.get_work_directory(_WORKER_NAME)
    with ExitStack() as stack:
        if not stack.enter_context(store.acquire_lock(f"worker-{_WORKER_NAME}")):
            log_progress("Waiting for another `housecall predict` or `housecall model export`.")
            stack.enter_context(store.acquire_lock(f"worker-{_WORKER_NAME}", blocking=True))
        runner = create_runner(
            settings, owner_id=owner_id, layer_cache_directory=store.layer_cache_directory
        )
        if cleaner := runner.resource_cleaner:
            cleaner.remove_orphaned_resources(owner_id)
        remove_tree(work_directory)
        work_directory.mkdir(parents=True)
        stack.callback(remove_tree, work_directory)
        try:
            yield ModelHost(site, runner, work_directory)
        except PlatformError as error:
            raise InputError(str(error)) from None
