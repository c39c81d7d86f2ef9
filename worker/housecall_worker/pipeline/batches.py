"""Runs inference on each batch of samples in a new container.

Batch k holds each patient's k-th sample. A later sample's history contains an earlier sample's
outcome, so no container may see two batches, or anything that another batch's container wrote.
The batches run in ascending order, and a batch's scores are read before the next batch starts.
So a side channel through the host, such as timing, cannot carry a later sample to an earlier batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from housecall_core.contract import Contract, Stage, get_shared_directory_names
from housecall_core.errors import InputError
from housecall_core.files import path_exists
from housecall_core.states import FailureReason, RunKind
from housecall_worker.errors import SubmissionError
from housecall_worker.filesystem import copy_tree, remove_tree
from housecall_worker.pipeline import watchdog
from housecall_worker.pipeline.execution import RunContext, StageExecutor, open_stage
from housecall_worker.pipeline.predictions import collect_predictions


@dataclass(frozen=True)
class InferenceBatch:
    directory: Path  # The tables that the container mounts.
    person_ids: NDArray[np.int64]  # The samples that need a score.


def copy_model(contract: Contract, source: Path, destination: Path) -> None:
    """Copy the directories that `contract` shares between training and inference."""
    for name in get_shared_directory_names(contract):
        if path_exists(source / name):
            copy_tree(source / name, destination / name)


def infer_batches(
    context: RunContext,
    batches: Sequence[InferenceBatch],
    *,
    model_directory: Path | None,
    was_out_of_memory: bool = False,
) -> list[NDArray[np.float64]]:
    """Return the scores of each batch, in the order of its `person_ids`.

    The first batch uses the model that is in the work directory. Each later batch uses a new copy
    of `model_directory`. `model_directory` must be outside the work directory, and can be None if
    there is one batch. `was_out_of_memory` says that a process ran out of memory during training.
    """
    scores = []
    with open_stage(context, Stage.INFER) as executor:
        for number, batch in enumerate(batches, start=1):
            if number > 1:
                assert model_directory is not None
                remove_tree(context.work_directory)
                context.work_directory.mkdir(mode=0o700)
                copy_model(context.contract, model_directory, context.work_directory)
            description = _describe_batch(number, len(batches), len(batch.person_ids))
            if len(batches) > 1:
                executor.write_log_line(description)
            try:
                scores.append(_infer_batch(context, executor, batch, was_out_of_memory))
            except SubmissionError as error:
                if len(batches) == 1:
                    raise
                raise SubmissionError(error.reason, f"{description} {error}") from None
    return scores


def _infer_batch(
    context: RunContext, executor: StageExecutor, batch: InferenceBatch, was_out_of_memory: bool
) -> NDArray[np.float64]:
    exit_status = executor.run_container(batch.directory)
    try:
        return collect_predictions(
            context.work_directory,
            batch.person_ids,
            can_list_output=context.kind is not RunKind.HIDDEN,
        )
    except InputError as error:
        # A script can exit with code 0 even though the kernel killed one of its processes for lack
        # of memory. That kill is the likely cause of the missing or invalid predictions.
        if was_out_of_memory or exit_status.out_of_memory:
            raise watchdog.build_out_of_memory_error(context.limits.memory_mb) from None
        raise SubmissionError(FailureReason.BAD_PREDICTIONS, str(error)) from None


def _describe_batch(number: int, batch_count: int, sample_count: int) -> str:
    noun = "sample" if sample_count == 1 else "samples"
    return f"Batch {number} of {batch_count}, with {sample_count:,} {noun}."
