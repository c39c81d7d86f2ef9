"""The kernel that draws bootstrap resamples.

A submission's AUROC on each resample is stored, and is compared with submissions that are scored
months later. All of them must use the same resamples, so the draws for a seed must never change.
The random number generator is therefore implemented here and not taken from a library. It is
SplitMix64, whose nth value depends only on a key and n.
"""

import numpy as np
from numpy.typing import NDArray

from housecall_stats.bootstrap.jit import compile_inline, compile_kernel

# The increment of SplitMix64.
_GAMMA = np.uint64(0x9E3779B97F4A7C15)
# Draws are generated in batches, so that the loop that generates them is separate from the loop
# that counts them, and can be vectorized.
_DRAW_BATCH_SIZE = 1024
# A tile is a group of consecutive resamples that one kernel call draws. A patient's counts for one
# tile fill one cache line.
TILE_RESAMPLE_COUNT = 64


@compile_inline
def _compute_splitmix64(key: np.uint64, position: int) -> np.uint64:
    """Return the value at `position` of the SplitMix64 sequence for `key`."""
    z = key + np.uint64(position + 1) * _GAMMA
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@compile_inline
def _scale_to_range(bits: np.uint64, size: np.uint64) -> np.uint64:
    """Return `bits * size // 2**64`, for a `size` under 2**32."""
    shift = np.uint64(32)
    return ((bits >> shift) * size + (((bits & np.uint64(0xFFFFFFFF)) * size) >> shift)) >> shift


@compile_kernel
def draw_resample_tile(
    resample_counts: NDArray[np.uint8],
    row_indexes: NDArray[np.int64],
    seed: np.uint64,
    stratum: int,
    start_resample: int,
    stop_resample: int,
) -> bool:
    """Draw resamples `start_resample` to `stop_resample` (exclusive) of one stratum.

    The range is at most TILE_RESAMPLE_COUNT long. The counts are written to the rows
    `row_indexes` of `resample_counts`. Return False if a count overflowed.
    """
    patient_count = len(row_indexes)
    tile = np.zeros((TILE_RESAMPLE_COUNT, patient_count), np.uint8)
    drawn_indexes = np.empty(_DRAW_BATCH_SIZE, np.uint32)
    stratum_key = _compute_splitmix64(seed, stratum)
    is_in_range = True
    for resample in range(start_resample, stop_resample):
        key = _compute_splitmix64(stratum_key, resample)
        draw_counts = tile[resample - start_resample]
        for start in range(0, patient_count, _DRAW_BATCH_SIZE):
            batch_size = min(_DRAW_BATCH_SIZE, patient_count - start)
            for i in range(batch_size):
                drawn_indexes[i] = _scale_to_range(
                    _compute_splitmix64(key, start + i), np.uint64(patient_count)
                )
            for i in range(batch_size):
                draw_counts[drawn_indexes[i]] += 1
        # If a uint8 count has overflowed, the counts do not add up to the number of draws.
        total = np.uint32(0)
        for i in range(patient_count):
            total = np.uint32(total + draw_counts[i])
        is_in_range &= total == patient_count
    for i in range(patient_count):
        row = resample_counts[row_indexes[i], start_resample:]
        for lane in range(TILE_RESAMPLE_COUNT):
            row[lane] = tile[lane, i]
    return is_in_range


@compile_kernel
def copy_rows(resample_counts: NDArray[np.uint8], source_rows: NDArray[np.int64]) -> None:
    """Copy row `source_rows[i]` to each row `i`, in place. A source row must be its own source."""
    for row in range(len(source_rows)):
        source_row = source_rows[row]
        if source_row != row:
            for lane in range(resample_counts.shape[1]):
                resample_counts[row, lane] = resample_counts[source_row, lane]
