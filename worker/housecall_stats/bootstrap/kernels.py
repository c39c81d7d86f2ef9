"""Kernels that score all resamples in one pass over the samples, in descending order of score.

A sample's row of `resample_counts` says how often each resample contains the sample. The row is
contiguous in memory, and each resample gets one SIMD lane. Every inner loop runs over lanes and has
no branch, so it compiles to the CPU's widest vector instructions. Results are stored and compared
across releases, and floating-point results depend on the order of the arithmetic, so that order
must not change.

A step is a group of all samples with one score, at least one of which is a case: see `sorting`.
"""

import math

import numpy as np
from numpy.typing import NDArray

from housecall_stats.bootstrap.jit import compile_inline, compile_kernel, prefetch
from housecall_stats.bootstrap.sorting import (
    CASE_FLAG,
    SINGLE_CASE_STEP_FLAGS,
    STEP_END_FLAG,
    STEP_START_FLAG,
)

CACHE_LINE_BYTES = 64
# The prefetch distance: how many samples ahead the resample counts are loaded into the cache.
_PREFETCH_DISTANCE = 16


@compile_kernel
def compute_resample_metrics(
    resample_counts: NDArray[np.uint8],
    sorted_indexes: NDArray[np.uint32],
    step_flags: NDArray[np.uint8],
    start_column: int,
    stop_column: int,
    use_prroc_integral: bool,
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return AUROC and AUPRC for columns `start_column` to `stop_column` of `resample_counts`.

    `sorted_indexes` and `step_flags` come from `sort_and_flag_samples`.
    """
    lane_count = stop_column - start_column
    # Each accumulator has one lane for each resample. `cases` and `non_cases` are running totals.
    cases = _allocate_aligned_zeros(lane_count, np.int32)
    non_cases = _allocate_aligned_zeros(lane_count, np.int32)
    cases_before = _allocate_aligned_zeros(lane_count, np.int32)
    non_cases_before = _allocate_aligned_zeros(lane_count, np.int32)
    # The number of (case, non-case) pairs in which the non-case has the higher score. A tie counts
    # as half a pair.
    discordant_pairs = _allocate_aligned_zeros(lane_count, np.float64)
    # The area under the curve of precision against the number of cases.
    area = _allocate_aligned_zeros(lane_count, np.float64)
    for i in range(len(sorted_indexes)):
        prefetch_offset = (
            sorted_indexes[min(i + _PREFETCH_DISTANCE, len(sorted_indexes) - 1)]
            * resample_counts.shape[1]
        )
        for offset in range(start_column, stop_column, CACHE_LINE_BYTES):
            prefetch(resample_counts, prefetch_offset + offset)
        # The loops below index `resample_counts` directly. If they took a view of the row, all
        # threads would contend for the array's reference count.
        row, flags = sorted_indexes[i], step_flags[i]

        if flags == SINGLE_CASE_STEP_FLAGS and not use_prroc_integral:
            for lane in range(lane_count):
                count = np.int32(resample_counts[row, np.uint64(start_column + lane)])
                true_positives, false_positives = np.int32(cases[lane] + count), non_cases[lane]
                cases[lane] = true_positives
                discordant_pairs[lane] += np.float64(count) * false_positives
                area[lane] += np.float64(count) * _compute_precision(
                    true_positives, false_positives
                )
            continue

        if flags & STEP_START_FLAG:
            for lane in range(lane_count):
                cases_before[lane] = cases[lane]
                non_cases_before[lane] = non_cases[lane]
        if flags & CASE_FLAG:
            for lane in range(lane_count):
                cases[lane] += resample_counts[row, np.uint64(start_column + lane)]
        else:
            for lane in range(lane_count):
                non_cases[lane] += resample_counts[row, np.uint64(start_column + lane)]
        if flags & STEP_END_FLAG and use_prroc_integral:
            for lane in range(lane_count):
                tp_start, fp_start = float(cases_before[lane]), float(non_cases_before[lane])
                tp_end, fp_end = float(cases[lane]), float(non_cases[lane])
                discordant_pairs[lane] += (tp_end - tp_start) * (fp_start + fp_end) / 2
                area[lane] += _integrate_step_precision(tp_start, fp_start, tp_end, fp_end)
        elif flags & STEP_END_FLAG:
            for lane in range(lane_count):
                step_cases = np.float64(np.int32(cases[lane] - cases_before[lane]))
                discordant_pairs[lane] += (
                    step_cases * np.int32(non_cases_before[lane] + non_cases[lane]) / 2
                )
                area[lane] += step_cases * _compute_precision(cases[lane], non_cases[lane])

    # Convert the two accumulators, in place, to AUROC and AUPRC.
    for lane in range(lane_count):
        pair_count = np.float64(cases[lane]) * non_cases[lane]
        discordant_pairs[lane] = (pair_count - discordant_pairs[lane]) / pair_count
        area[lane] /= cases[lane]
    return discordant_pairs, area


@compile_kernel
def sum_by_bin(
    resample_counts: NDArray[np.uint8],
    bin_indexes: NDArray[np.uint8],
    values: NDArray[np.float64],
    bin_count: int,
) -> NDArray[np.float64]:
    """Sum the samples' `values` in each bin, for each column of `resample_counts`."""
    sums = np.zeros((bin_count, resample_counts.shape[1]))
    for row in range(len(bin_indexes)):
        bin_sums, value = sums[bin_indexes[row]], values[row]
        for lane in range(resample_counts.shape[1]):
            bin_sums[lane] += np.int32(resample_counts[row, lane]) * value
    return sums


@compile_inline
def _allocate_aligned_zeros[Number: (np.int32, np.float64)](
    size: int, dtype: type[Number]
) -> NDArray[Number]:
    """Return an array of zeros that starts on a cache line.

    A vector load that spans two cache lines takes twice as long as a load within one line.
    """
    buffer = np.zeros(size + CACHE_LINE_BYTES, dtype)
    start = (CACHE_LINE_BYTES - np.int64(buffer.ctypes.data) % CACHE_LINE_BYTES) // buffer.itemsize
    return buffer[start : start + size]


@compile_inline
def _compute_precision(true_positives: np.int32, false_positives: np.int32) -> np.float64:
    # The sum is cast back to int32 because Numba widens it to int64, and AVX2 has no vector
    # conversion from int64 to float.
    return np.float64(true_positives) / max(np.int32(true_positives + false_positives), np.int32(1))


@compile_inline
def _integrate_step_precision(
    tp_start: float, fp_start: float, tp_end: float, fp_end: float
) -> float:
    """Integrate precision over one step, assuming that false positives grow linearly in it.

    The variable of integration is the number of true positives.
    """
    count_above, step_size = tp_start + fp_start, tp_end + fp_end - tp_start - fp_start
    case_fraction = (tp_end - tp_start) / max(step_size, 1.0)
    # If no sample has a higher score than this step, `count_above` is 0, and the logarithm below
    # would be infinite. That logarithm is multiplied by 0 in this case, so any finite value is
    # correct, and `count_above` can be replaced by 1.
    log_start = max(count_above, 1.0)
    return case_fraction * (
        tp_end
        - tp_start
        + (tp_start - case_fraction * count_above)
        * _compute_log_ratio(log_start + step_size, log_start)
    )


@compile_inline
def _compute_log_ratio(high: float, low: float) -> float:
    """Return log(high / low), accurate to rounding error.

    This function replaces `math.log`, because a loop that calls `math.log` is not vectorized.
    """
    # Factor the nearest power of two out of `high / low`. The logarithm of the remaining ratio,
    # `high / scaled`, is 2 atanh(s). Since `s` is small, a short power series computes atanh(s).
    exponent = np.float64(high / low * math.sqrt(2)).view(np.int64) >> 52
    scaled = low * np.int64(exponent << 52).view(np.float64)
    s = (high - scaled) / (high + scaled)
    z = s * s
    tail = 1 / 11 + z * (1 / 13 + z * (1 / 15 + z * (1 / 17 + z * (1 / 19))))
    series = 1 + z * (1 / 3 + z * (1 / 5 + z * (1 / 7 + z * (1 / 9 + z * tail))))
    return float(np.int32(exponent - 1023) * math.log(2) + 2 * s * series)
