"""Packed batches, which minimize padding by grouping sequences of similar length into buckets.

Visits are bucketed by token count, and patients by visit count. "Packed visits" means the list of
all of a batch's visits, ordered by bucket.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from housecall_models.shared.visits import PADDING_TOKEN, Histories, IntArray

# The ratio between the maximum lengths of consecutive buckets, as a pair: the ratio for buckets of
# visits, and the ratio for buckets of patients. A higher ratio gives fewer buckets and more
# padding. On a CPU the run time grows with the padding, and on a GPU it grows with the number of
# buckets.
BUCKET_GROWTH_BY_DEVICE = {"cpu": (1.2, 2.0), "cuda": (8.0, 1000.0)}


@dataclass(frozen=True)
class Timelines:
    """One bucket of patients, as tensors of patients by time steps, padded on the right."""

    # The index of each visit in the packed visits.
    visits: Tensor
    mask: Tensor
    # Indices into the flattened bucket that reverse the order of each patient's visits.
    reverse_indices: Tensor

    def gather(self, visit_vectors: Tensor) -> Tensor:
        return functional.embedding(self.visits, visit_vectors)

    def reverse(self, sequences: Tensor) -> Tensor:
        """Reverse each patient's visits.

        Padding stays on the right, so a recurrent layer reads the padding after all real visits.
        """
        return functional.embedding(self.reverse_indices, sequences.flatten(0, 1))

    def softmax(self, scores: Tensor) -> Tensor:
        return scores.masked_fill(~self.mask, -torch.inf).softmax(dim=1)


@dataclass(frozen=True)
class Batch:
    """The histories of one batch of patients, with their packed tensors."""

    histories: Histories
    device: torch.device

    @cached_property
    def visit_tokens(self) -> list[Tensor]:
        """One (visits, tokens) tensor per bucket. In order, their rows are the packed visits."""
        groups = []
        for members in self._visit_groups:
            indices, mask = _build_index_grid(self.histories.visit_starts, members)
            groups.append(
                self.to_tensor(np.where(mask, self.histories.tokens[indices], PADDING_TOKEN))
            )
        return groups

    @cached_property
    def timelines(self) -> list[Timelines]:
        packed_indices = _invert_permutation(self._visit_groups)
        groups = []
        for members in self._person_groups:
            visits, mask = _build_index_grid(self.histories.person_starts, members)
            times = np.arange(mask.shape[1])
            reverse_indices = np.where(mask, mask.sum(axis=1, keepdims=True) - 1 - times, times)
            reverse_indices += np.arange(len(members))[:, np.newaxis] * len(times)
            groups.append(
                Timelines(*map(self.to_tensor, (packed_indices[visits], mask, reverse_indices)))
            )
        return groups

    def restore_order(self, group_outputs: list[Tensor]) -> Tensor:
        """Concatenate `group_outputs`, and restore the batch's original order of patients.

        `group_outputs` has one tensor for each bucket in `timelines`.
        """
        return torch.cat(group_outputs)[self.to_tensor(_invert_permutation(self._person_groups))]

    def to_tensor(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True)

    @cached_property
    def _visit_groups(self) -> list[IntArray]:
        return _bucket_by_length(
            np.diff(self.histories.visit_starts), BUCKET_GROWTH_BY_DEVICE[self.device.type][0]
        )

    @cached_property
    def _person_groups(self) -> list[IntArray]:
        return _bucket_by_length(
            np.diff(self.histories.person_starts), BUCKET_GROWTH_BY_DEVICE[self.device.type][1]
        )


def _bucket_by_length(lengths: IntArray, growth: float) -> list[IntArray]:
    buckets = np.floor(np.log(lengths) / np.log(growth))
    return [np.flatnonzero(buckets == bucket) for bucket in np.unique(buckets)]


def _build_index_grid(starts: IntArray, members: IntArray) -> tuple[IntArray, NDArray[np.bool_]]:
    """Return a padded matrix of indices, and a mask that is False for the padding.

    For each `m` in `members`, one row holds `range(starts[m], starts[m + 1])`.
    """
    indices = starts[members, np.newaxis] + np.arange((starts[members + 1] - starts[members]).max())
    mask = indices < starts[members + 1, np.newaxis]
    # Padding cells hold many different indices instead of one shared index, because a GPU
    # accumulates the gradients of a repeated index serially.
    return np.minimum(indices, starts[-1] - 1), mask


def _invert_permutation(groups: list[IntArray]) -> IntArray:
    return np.argsort(np.concatenate(groups))
