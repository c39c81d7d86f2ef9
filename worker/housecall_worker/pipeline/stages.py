"""Trains, infers and scores: the same steps at a site and on a participant's machine."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from housecall_core import contract
from housecall_core.contract import TRAINING_PARTITION, Contract, ResourceLimits, Stage
from housecall_core.ranking import AuprcMethod
from housecall_core.states import RunKind
from housecall_stats.bootstrap.evaluation import BootstrapScores, evaluate_predictions
from housecall_worker.errors import PlatformError
from housecall_worker.filesystem import remove_tree
from housecall_worker.pipeline.batches import InferenceBatch, copy_model, infer_batches
from housecall_worker.pipeline.execution import RunContext, RunObserver, log_line, open_stage
from housecall_worker.pipeline.version_cache import ScoringInputs, load_scoring_inputs
from housecall_worker.runners.base import Gpu, ModelSource, Runner
from housecall_worker.store.data_version import DataVersion

_GPU_POLL_INTERVAL_SECONDS = 0.5


@dataclass(frozen=True, kw_only=True)
class _RunTask:
    source: ModelSource
    kind: RunKind | None  # None for `housecall test`.
    contract: Contract
    limits: ResourceLimits
    work_directory: Path  # The pipeline creates and removes it.
    needs_gpu: bool = False


@dataclass(frozen=True, kw_only=True)
class PipelineTask(_RunTask):
    version: DataVersion
    auprc_method: AuprcMethod
    frozen_model_directory: Path | None = None  # If set, this model is used instead of training.
    model_output_directory: Path | None = None  # If set, the trained model is copied here.


@dataclass(frozen=True, kw_only=True)
class InferenceTask(_RunTask):
    batches: Sequence[InferenceBatch]
    model_directory: Path  # The directories that training wrote. Containers get copies of them.


@dataclass(frozen=True)
class PipelineResult:
    predictions: NDArray[np.float64]  # In the order of `ScoringInputs.person_ids`.
    evaluation: BootstrapScores


def run_pipeline(
    task: PipelineTask,
    runner: Runner,
    observer: RunObserver,
    *,
    get_scoring_inputs: Callable[[DataVersion], ScoringInputs] = load_scoring_inputs,
) -> PipelineResult:
    """Run the stages of `task`, and score its predictions.

    Raise SubmissionError if the submission fails, and RunCancelledError if `observer` cancels the
    run. Any other exception is a platform fault.
    """
    if task.version.needs_migration:
        raise PlatformError(f"The real data in {task.version.directory} has no pseudonyms.")
    scoring_inputs = get_scoring_inputs(task.version)
    batches = [
        InferenceBatch(directory, scoring_inputs.person_ids[scoring_inputs.batch_indexes == index])
        for index, directory in enumerate(task.version.batch_directories)
    ]
    with ExitStack() as stack:
        context = stack.enter_context(_open_run(task, runner, observer))
        was_out_of_memory = _train_or_restore_model(task, context)
        # The model is copied before inference, which may modify it. The copy is outside the work
        # directory, so that it does not count against the run's disk limit.
        copy_directory = task.model_output_directory
        if len(batches) > 1 and not (copy_directory or task.frozen_model_directory):
            copy_directory = task.work_directory.with_name(f"{task.work_directory.name}.trained")
            stack.callback(remove_tree, copy_directory)
        if copy_directory:
            copy_directory.mkdir(mode=0o700)
            copy_model(task.contract, task.work_directory, copy_directory)
        scores_by_batch = infer_batches(
            context,
            batches,
            model_directory=copy_directory or task.frozen_model_directory,
            was_out_of_memory=was_out_of_memory,
        )
    observer.begin_stage(Stage.SCORE)
    predictions = np.empty(len(scoring_inputs.person_ids))
    for index, scores in enumerate(scores_by_batch):
        predictions[scoring_inputs.batch_indexes == index] = scores
    evaluation = evaluate_predictions(
        scoring_inputs.plan, predictions, auprc_method=task.auprc_method
    )
    return PipelineResult(predictions, evaluation)


def run_inference(
    task: InferenceTask, runner: Runner, observer: RunObserver
) -> list[NDArray[np.float64]]:
    """Return a stored model's scores for each batch, in the order of the batch's `person_ids`.

    The exceptions are those of `run_pipeline`.
    """
    with _open_run(task, runner, observer) as context:
        copy_model(task.contract, task.model_directory, task.work_directory)
        return infer_batches(context, task.batches, model_directory=task.model_directory)


@contextmanager
def _open_run(task: _RunTask, runner: Runner, observer: RunObserver) -> Iterator[RunContext]:
    """Prepare the model, and hold the work directory and any GPU until the block exits."""
    model = runner.prepare_model(task.source, log_sink=observer.write_log)
    limits = task.limits.model_copy(update={"cpus": min(task.limits.cpus, runner.host.cpu_count)})
    if runner.host.is_sandboxed:
        log_line(observer, _format_limits(limits))
    task.work_directory.mkdir(mode=0o700, parents=True)
    with ExitStack() as stack:
        stack.callback(remove_tree, task.work_directory)
        gpu = stack.enter_context(_acquire_gpu(task, runner, observer)) if task.needs_gpu else None
        yield RunContext(
            model=model,
            kind=task.kind,
            contract=task.contract,
            limits=limits,
            work_directory=task.work_directory,
            observer=observer,
            gpu=gpu,
            engine_disk_path=runner.host.engine_disk_path,
        )


def _train_or_restore_model(task: PipelineTask, context: RunContext) -> bool:
    """Put the model in the work directory. Return whether a process ran out of memory."""
    model, observer = context.model, context.observer
    if task.frozen_model_directory:
        log_line(observer, "No training: the model of an earlier run is used.")
        copy_model(task.contract, task.frozen_model_directory, task.work_directory)
    elif contract.is_training_enabled(
        task.contract, image_labels=model.labels, has_train_script=model.has_train_script
    ):
        with open_stage(context, Stage.TRAIN) as executor:
            return executor.run_container(task.version.directory / TRAINING_PARTITION).out_of_memory
    else:
        log_line(observer, "No training: there is no train.sh, or an image label disables it.")
    return False


@contextmanager
def _acquire_gpu(task: _RunTask, runner: Runner, observer: RunObserver) -> Iterator[Gpu]:
    gpu_pool = runner.gpu_pool
    if gpu_pool is None:
        raise PlatformError("The run needs a GPU, but this runner cannot lease GPUs.")
    if gpu_pool.gpus and not gpu_pool.has_free_gpu():
        message = "Waiting for a GPU."
        if task.kind is None:
            message += " If no run is using the GPU, remove the Docker volume housecall-lease-UUID."
        log_line(observer, message)
    wait_for_gpu = partial(observer.sleep_or_cancel, _GPU_POLL_INTERVAL_SECONDS)
    with gpu_pool.acquire_gpu(task.work_directory, wait_for_gpu=wait_for_gpu) as gpu:
        log_line(observer, "The run has exclusive use of one GPU.")
        yield gpu


def _format_limits(limits: ResourceLimits) -> str:
    return (
        f"Limits: {limits.memory_mb:,} MB of memory, {limits.cpus} CPUs, {limits.processes:,} "
        f"processes, {limits.disk_mb:,} MB of disk, {limits.seconds:,} s per stage."
    )
