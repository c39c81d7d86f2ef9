"""Losses computed from logits, so that they stay finite if a probability rounds to 0 or 1."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

Averaging = Literal["pooled", "by-class"]

FOCAL_ALPHA = 0.25
FOCAL_GAMMA = 2


def compute_focal_loss(logits: Tensor, labels: Tensor, averaging: Averaging) -> Tensor:
    """Compute the focal loss, with one mean per class (CONAN's Eq. 5) or one pooled mean."""
    true_class_logits = torch.where(labels, logits, -logits)
    terms = (
        -torch.where(labels, FOCAL_ALPHA, 1 - FOCAL_ALPHA)
        * (-true_class_logits).sigmoid() ** FOCAL_GAMMA
        * logsigmoid(true_class_logits)
    )
    if averaging == "pooled":
        return terms.mean()
    return compute_masked_mean(labels, terms) + compute_masked_mean(~labels, terms)


def compute_masked_mean(mask: Tensor, values: Tensor) -> Tensor:
    """Return the mean of the `values` where `mask` is True, or 0 if `mask` is all False."""
    return (values * mask).sum() / mask.sum().clamp(min=1)
