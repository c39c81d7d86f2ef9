"""Sort samples by descending score, and flag the steps of the ROC and precision-recall curves.

A step is a group of all samples with one score, at least one of which is a case. A non-case outside
any step gets no flag, and only adds to the running count of non-cases.
"""

import numpy as np
from numpy.typing import NDArray

from housecall_stats.bootstrap.jit import compile_kernel

CASE_FLAG = 1
STEP_START_FLAG = 2
STEP_END_FLAG = 4
SINGLE_CASE_STEP_FLAGS = CASE_FLAG | STEP_START_FLAG | STEP_END_FLAG


def sort_and_flag_samples(
    scores: NDArray[np.float64], labels: NDArray[np.bool_]
) -> tuple[NDArray[np.uint32], NDArray[np.uint8]]:
    """Return the samples' indexes by descending score, and their step flags in that order."""
    # Sorting values is several times faster than argsort, so each sample's index replaces the low
    # bits of the score. Two scores can end up in the wrong order only if all their other bits are
    # equal. `_unpack_sort_keys` corrects that order.
    index_mask = np.uint64((1 << len(scores).bit_length()) - 1)
    keys = _pack_sort_keys(scores.view(np.uint64), index_mask)
    keys.sort()
    sorted_indexes = np.empty(len(scores), np.uint32)
    sorted_scores = keys.view(np.float64)
    if not _unpack_sort_keys(keys, index_mask, scores, sorted_indexes, sorted_scores):
        sorted_indexes = np.argsort(-scores).astype(np.uint32)
        sorted_scores[:] = scores[sorted_indexes]
    return sorted_indexes, _compute_step_flags(sorted_indexes, sorted_scores, labels)


@compile_kernel
def _pack_sort_keys(score_bits: NDArray[np.uint64], index_mask: np.uint64) -> NDArray[np.uint64]:
    """Return keys that ascend as the scores descend. The `index_mask` bits hold the index."""
    sign_bit = np.uint64(1 << 63)
    keys = np.empty_like(score_bits)
    for i in range(len(score_bits)):
        key = score_bits[i] if score_bits[i] & sign_bit else ~(score_bits[i] | sign_bit)
        keys[i] = key & ~index_mask | np.uint64(i)
    return keys


@compile_kernel
def _unpack_sort_keys(
    keys: NDArray[np.uint64],
    index_mask: np.uint64,
    scores: NDArray[np.float64],
    sorted_indexes: NDArray[np.uint32],
    sorted_scores: NDArray[np.float64],
) -> bool:
    """Fill `sorted_indexes` and `sorted_scores`, and correct their order with an insertion sort.

    If the insertion sort needs more swaps than there are samples, return False and leave both
    arrays unsorted.
    """
    for i in range(len(keys)):
        sorted_indexes[i] = keys[i] & index_mask
        sorted_scores[i] = scores[sorted_indexes[i]]
    remaining_swaps = len(keys)
    for i in range(1, len(keys)):
        while i > 0 and sorted_scores[i - 1] < sorted_scores[i]:
            sorted_scores[i - 1], sorted_scores[i] = sorted_scores[i], sorted_scores[i - 1]
            sorted_indexes[i - 1], sorted_indexes[i] = sorted_indexes[i], sorted_indexes[i - 1]
            i -= 1
            remaining_swaps -= 1
        if remaining_swaps < 0:
            return False
    return True


@compile_kernel
def _compute_step_flags(
    sorted_indexes: NDArray[np.uint32],
    sorted_scores: NDArray[np.float64],
    labels: NDArray[np.bool_],
) -> NDArray[np.uint8]:
    step_flags = np.empty(len(sorted_indexes), np.uint8)
    step_start, has_case = 0, False
    for i in range(len(sorted_indexes)):
        is_case = labels[sorted_indexes[i]]
        step_flags[i] = CASE_FLAG * is_case
        has_case |= is_case
        if i + 1 == len(sorted_indexes) or sorted_scores[i + 1] != sorted_scores[i]:
            step_flags[step_start] |= STEP_START_FLAG * has_case
            step_flags[i] |= STEP_END_FLAG * has_case
            step_start, has_case = i + 1, False
    return step_flags
