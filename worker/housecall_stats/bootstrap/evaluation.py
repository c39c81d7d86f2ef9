"""Compute AUROC and AUPRC on a fixed plan of resamples of patients, for paired comparisons."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from housecall_core.ranking import RESAMPLE_COUNT, AuprcMethod, RankingInput, to_millionths
from housecall_stats.bootstrap.jit import count_usable_cores, map_in_threads
from housecall_stats.bootstrap.kernels import CACHE_LINE_BYTES, compute_resample_metrics
from housecall_stats.bootstrap.resampling import TILE_RESAMPLE_COUNT, copy_rows, draw_resample_tile
from housecall_stats.bootstrap.sorting import sort_and_flag_samples

# Each row of `resample_counts` is padded with ones to a whole number of cache lines. The first
# padding column, at index RESAMPLE_COUNT, therefore counts each sample once, like the original
# data. The metrics of that column are the point estimates.
_PADDED_COLUMN_COUNT = (RESAMPLE_COUNT // CACHE_LINE_BYTES + 1) * CACHE_LINE_BYTES


@dataclass(frozen=True)
class BootstrapPlan:
    """The resamples on which every model is scored. All arrays are read-only."""

    labels: NDArray[np.bool_]
    # One row for each sample and one column for each resample: how often the sample's patient was
    # drawn.
    resample_counts: NDArray[np.uint8]
    # The patient of each sample, or None if each patient has one sample.
    patient_ids: NDArray[np.int64] | None = None


@dataclass(frozen=True)
class BootstrapScores:
    """One model's point estimates, and its metrics on each resample of a plan."""

    auroc: float
    auprc: float
    auroc_resamples: NDArray[np.float64]
    auprc_resamples: NDArray[np.float64]

    def to_ranking_input(self, submission_order: int) -> RankingInput:
        return RankingInput(
            auroc=int(to_millionths(self.auroc)),
            auprc=int(to_millionths(self.auprc)),
            auroc_resamples=to_millionths(self.auroc_resamples),
            submission_order=submission_order,
        )


def draw_bootstrap_plan(
    labels: NDArray[np.bool_], seed: int, *, patient_ids: NDArray[np.int64] | None = None
) -> BootstrapPlan:
    """Resample patients with replacement. A drawn patient contributes all of their samples.

    Patients with a case and patients without one are resampled separately, keeping the number of
    each. `patient_ids` has the patient of each label, and patients are indexed in ascending order
    of those ids. If `patient_ids` is None, each label is a patient, in the order of `labels`.
    """
    labels = np.array(labels, dtype=np.bool_)
    if labels.ndim != 1 or labels.all() or not labels.any():
        raise ValueError("labels must be one-dimensional and contain both classes.")
    if not 0 <= seed < 2**63:
        raise ValueError("seed must be an integer from 0 to 2**63 - 1.")
    if patient_ids is None:
        strata = np.flatnonzero(~labels), np.flatnonzero(labels)
    else:
        patient_ids = np.array(patient_ids, dtype=np.int64)
        if patient_ids.shape != labels.shape:
            raise ValueError("patient_ids must have one id for each label.")
        patient_ids.flags.writeable = False
        # A patient's counts are drawn into the row of their first sample, and then copied.
        unique_ids, first_rows, patient_indexes, _ = np.unique_all(patient_ids)
        has_case = np.isin(unique_ids, patient_ids[labels])
        strata = first_rows[~has_case], first_rows[has_case]
    resample_counts = _allocate_aligned_counts(len(labels))

    def draw_tiles(tile_starts: range) -> bool:
        return all(
            draw_resample_tile(
                resample_counts,
                rows,
                np.uint64(seed),
                stratum,
                start,
                min(start + TILE_RESAMPLE_COUNT, RESAMPLE_COUNT),
            )
            for start in tile_starts
            for stratum, rows in enumerate(strata)
        )

    tile_starts = range(0, RESAMPLE_COUNT, TILE_RESAMPLE_COUNT)
    thread_count = min(count_usable_cores(), len(tile_starts))
    if not all(
        map_in_threads(
            draw_tiles, (tile_starts[thread::thread_count] for thread in range(thread_count))
        )
    ):
        raise OverflowError("A resample contains one patient more than 255 times.")
    if patient_ids is not None:
        copy_rows(resample_counts, first_rows[patient_indexes])
        if len(unique_ids) == len(labels):
            patient_ids = None
    resample_counts[:, RESAMPLE_COUNT:] = 1
    labels.flags.writeable = resample_counts.flags.writeable = False
    return BootstrapPlan(labels, resample_counts, patient_ids)


def evaluate_predictions(
    plan: BootstrapPlan,
    scores: NDArray[np.float64],
    *,
    auprc_method: AuprcMethod = AuprcMethod.AVERAGE_PRECISION,
    sample_indexes: NDArray[np.intp] | None = None,
) -> BootstrapScores:
    """Score one model, whose `scores` are in the order of the plan's labels.

    With `sample_indexes`, only those samples count, in the data and in each resample. A call with
    `sample_indexes` scores a subgroup, and uses one thread. Subgroups are small and numerous, so
    running several calls in parallel is faster than parallelizing each call.
    """
    scores = np.ascontiguousarray(scores, dtype=np.float64)
    selection = slice(None) if sample_indexes is None else sample_indexes
    if (
        scores.shape != plan.labels.shape
        or not np.isfinite(selected_scores := scores[selection]).all()
    ):
        raise ValueError("scores must have one finite score for each sample in the plan.")
    sorted_indexes, step_flags = sort_and_flag_samples(selected_scores, plan.labels[selection])
    if sample_indexes is not None:
        sorted_indexes = sample_indexes[sorted_indexes].astype(np.uint32)
    use_prroc_integral = AuprcMethod(auprc_method) is AuprcMethod.PRROC
    cache_line_count = _PADDED_COLUMN_COUNT // CACHE_LINE_BYTES
    thread_count = min(count_usable_cores(), cache_line_count) if sample_indexes is None else 1
    column_bounds = [
        cache_line_count * thread // thread_count * CACHE_LINE_BYTES
        for thread in range(thread_count + 1)
    ]
    metrics_by_thread = map_in_threads(
        lambda columns: compute_resample_metrics(
            plan.resample_counts, sorted_indexes, step_flags, *columns, use_prroc_integral
        ),
        pairwise(column_bounds),
    )
    metrics = np.concatenate(metrics_by_thread, axis=1)
    # In a small subgroup, a resample can miss all of the cases, or all of the non-cases. That
    # resample's metrics are undefined, and are replaced by the point estimates.
    aurocs, auprcs = np.where(np.isnan(metrics[0]), metrics[:, [RESAMPLE_COUNT]], metrics)
    return BootstrapScores(
        auroc=float(aurocs[RESAMPLE_COUNT]),
        auprc=float(auprcs[RESAMPLE_COUNT]),
        auroc_resamples=aurocs[:RESAMPLE_COUNT],
        auprc_resamples=auprcs[:RESAMPLE_COUNT],
    )


def _allocate_aligned_counts(sample_count: int) -> NDArray[np.uint8]:
    """Return an uninitialized matrix whose rows start on cache lines, to avoid false sharing."""
    size_bytes = sample_count * _PADDED_COLUMN_COUNT
    buffer = np.empty(size_bytes + _PADDED_COLUMN_COUNT, np.uint8)
    start = -buffer.ctypes.data % _PADDED_COLUMN_COUNT
    return buffer[start : start + size_bytes].reshape(sample_count, _PADDED_COLUMN_COUNT)
