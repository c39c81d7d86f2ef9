"""Executes a run that the worker accepted: finds its model, runs the pipeline, stores results."""

import logging
import threading
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from housecall_core.files import is_directory
from housecall_core.schemas.stored_models import RunSettings
from housecall_core.schemas.worker import RunAssignment
from housecall_core.states import RetrainReason, RunKind
from housecall_stats.bootstrap.evaluation import BootstrapScores
from housecall_worker.daemon.lease import RunLease
from housecall_worker.egress.client import ServerClient
from housecall_worker.egress.run_reporter import RunReporter
from housecall_worker.errors import PlatformError, RunCancelledError, SubmissionError
from housecall_worker.filesystem import remove_tree
from housecall_worker.migration import ensure_version_migrated
from housecall_worker.pipeline.stages import PipelineResult, PipelineTask, run_pipeline
from housecall_worker.pipeline.version_cache import VersionCache
from housecall_worker.run_log import LogSink, format_log_line, open_file_sink
from housecall_worker.runners.base import (
    LocalImage,
    ModelDirectory,
    ModelSource,
    PushedImage,
    Runner,
)
from housecall_worker.runners.image_cache import ImageCache
from housecall_worker.runtimes import ImageRuntime
from housecall_worker.settings import SiteSettings
from housecall_worker.store import run_results
from housecall_worker.store.data_version import DataVersion
from housecall_worker.store.site_store import SiteStore

logger = logging.getLogger(__name__)

# Returns the `ModelSource` of the named bundled model, and writes any build output to the sink.
BundledModelLoader = Callable[[str, LogSink], ModelSource]


@dataclass(frozen=True, kw_only=True)
class RunExecutor:
    settings: SiteSettings
    store: SiteStore
    runner: Runner
    server_client: ServerClient
    version_cache: VersionCache
    image_cache: ImageCache
    load_bundled_model: BundledModelLoader
    check_dry_run_allowed: Callable[[], None]  # Called before each container of a dry run.
    stop_event: threading.Event

    def execute_run(
        self, assignment: RunAssignment, version: DataVersion, reporter: RunReporter
    ) -> BootstrapScores:
        """Run `assignment` while renewing its lease, and return its scores.

        The log of a dry run goes to `reporter`. The log of a hidden run stays in the site store.
        """
        with ExitStack() as stack:
            results_directory: Path | None = None
            log_sink: LogSink = reporter.append_log_text
            if assignment.kind is RunKind.HIDDEN:
                results_directory = run_results.ensure_results_directory(self.store, assignment)
                run_results.discard_earlier_attempts(results_directory)
                log_path = run_results.get_log_path(results_directory)
                log_sink = stack.enter_context(open_file_sink(log_path))
            lease = RunLease(
                reporter,
                log_sink=log_sink,
                stop_event=self.stop_event,
                before_container=None if results_directory else self.check_dry_run_allowed,
            )
            stack.enter_context(lease.renew_in_background())
            try:
                version = ensure_version_migrated(self.store, version, logger.info)
                self.version_cache.verify_integrity(version)
                if assignment.image:
                    stack.enter_context(self.image_cache.pin_image(assignment.image))
                task = self._build_pipeline_task(assignment, version, log_sink, reporter)
                if results_directory is None:
                    return self._run_pipeline(task, lease).evaluation
                return self._run_and_save_results(task, lease, results_directory, assignment)
            except SubmissionError as error:
                log_sink(format_log_line(f"Failed: {error}"))
                raise
            except RunCancelledError:
                raise
            except Exception:
                with suppress(OSError):
                    if results_directory:
                        log_sink(traceback.format_exc())
                    else:
                        log_sink(format_log_line("The platform failed."))
                raise

    def _run_pipeline(self, task: PipelineTask, lease: RunLease) -> PipelineResult:
        return run_pipeline(
            task, self.runner, lease, get_scoring_inputs=self.version_cache.get_scoring_inputs
        )

    def _run_and_save_results(
        self,
        task: PipelineTask,
        lease: RunLease,
        results_directory: Path,
        assignment: RunAssignment,
    ) -> BootstrapScores:
        # Until the run is scored, the trained model is kept in the worker's work directory. That
        # directory is cleaned up even if this worker is killed.
        staging_directory = task.work_directory.with_suffix(".model")
        source, runtime = task.source, None
        if not task.frozen_model_directory:
            task = replace(task, model_output_directory=staging_directory)
            if not isinstance(source, PushedImage):
                version_digest = task.version.metadata.digest
                runtime = self.runner.retain_runtime(source, version_digest=version_digest)
        try:
            result = self._run_pipeline(task, lease)
            lease.sleep_or_cancel(0)
            run_results.save_run_results(
                results_directory,
                result.predictions,
                task.model_output_directory,
                settings=RunSettings(**dict(assignment)),
                runtime=runtime,
                code_directory=source.path if isinstance(source, ModelDirectory) else None,
            )
        finally:
            remove_tree(staging_directory)
        return result.evaluation

    def _build_pipeline_task(
        self,
        assignment: RunAssignment,
        version: DataVersion,
        log_sink: LogSink,
        reporter: RunReporter,
    ) -> PipelineTask:
        source: ModelSource
        model_name = str(assignment.bundled_model)
        frozen_results = self._find_frozen_results(assignment)
        if assignment.image:
            fetch_blob = partial(self.server_client.fetch_blob, assignment.run)
            source = PushedImage(assignment.image, fetch_blob)
        elif frozen_results:
            source, frozen_results = self._resolve_frozen_source(
                model_name, frozen_results, log_sink, reporter
            )
        else:
            source = self.load_bundled_model(model_name, log_sink)
        frozen_model = run_results.get_trained_directory(frozen_results) if frozen_results else None
        work_directory = self.store.get_work_directory(self.settings.worker_name)
        return PipelineTask(
            source=source,
            version=version,
            kind=assignment.kind,
            contract=assignment.contract,
            limits=assignment.limits.apply_caps(self.settings.caps),
            auprc_method=assignment.auprc,
            work_directory=work_directory / f"{assignment.run}-{assignment.attempt}",
            frozen_model_directory=frozen_model,
            needs_gpu=assignment.gpu,
        )

    def _find_frozen_results(self, assignment: RunAssignment) -> Path | None:
        """Return the results directory of the run `assignment.frozen_from`, or None if unset."""
        if assignment.frozen_from is None:
            return None
        if assignment.kind is RunKind.DRY:
            raise PlatformError("A dry run must not use a model that was trained on hidden data.")
        training_run = assignment.model_copy(update=dict(assignment.frozen_from))
        results_directory = run_results.ensure_results_directory(self.store, training_run)
        model_directory = run_results.get_trained_directory(results_directory)
        if not is_directory(model_directory):
            raise PlatformError(f"The frozen model {model_directory} does not exist.")
        return results_directory

    def _resolve_frozen_source(
        self, model_name: str, frozen_results: Path, log_sink: LogSink, reporter: RunReporter
    ) -> tuple[ModelSource, Path | None]:
        """Return a bundled model's `ModelSource`, and the directory with its trained model.

        `frozen_results` records the runtime, meaning the code and libraries, that trained the
        model. If that runtime is available, return its `ModelSource` and `frozen_results`.
        Otherwise the model must be retrained: return the current `ModelSource` and None, and pass
        the reason for retraining to `reporter`.
        """
        runtime = run_results.read_runtime(frozen_results)
        reason = RetrainReason.RUNTIME_UNRECORDED
        if runtime:
            code_directory = run_results.get_code_directory(frozen_results)
            source_or_reason = self.runner.resolve_runtime(runtime, code_directory)
            if not isinstance(source_or_reason, RetrainReason):
                return source_or_reason, frozen_results
            reason = source_or_reason
        # The reason is set first, because `load_bundled_model` may raise while building an image.
        reporter.set_retrain_reason(reason)
        source = self.load_bundled_model(model_name, log_sink)
        if isinstance(runtime, ImageRuntime) and source == LocalImage(runtime.image_id):
            # The image that trained the model had been removed, but Docker has just rebuilt the
            # same image from its build cache. The trained model is therefore still usable.
            reporter.set_retrain_reason(None)
            return source, frozen_results
        log_sink(format_log_line(f"Retraining {model_name}, because {reason.description}."))
        return source, None
