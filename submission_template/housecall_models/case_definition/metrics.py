"""Metrics of a case definition against the reference labels."""

from math import sqrt
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Metric = Literal["mcc", "f1"]


class ConfusionMatrix(NamedTuple):
    true_positives: int
    false_positives: int
    false_negatives: int
    true_negatives: int

    @classmethod
    def from_predictions(cls, predictions: NDArray[np.bool_], labels: NDArray[np.bool_]) -> Self:
        cells = (
            predictions & labels,
            predictions & ~labels,
            ~predictions & labels,
            ~predictions & ~labels,
        )
        return cls(*(int(np.count_nonzero(cell)) for cell in cells))

    def compute_metrics(self) -> dict[str, float]:
        """Return each metric by name. A metric whose denominator is 0 is reported as 0."""
        tp, fp, fn, tn = self
        ratios = {
            "sensitivity": (tp, tp + fn),
            "specificity": (tn, tn + fp),
            "ppv": (tp, tp + fp),
            "npv": (tn, tn + fn),
            "f1": (2 * tp, 2 * tp + fp + fn),
            "mcc": (tp * tn - fp * fn, sqrt((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn))),
        }
        return {
            name: numerator / denominator if denominator else 0.0
            for name, (numerator, denominator) in ratios.items()
        }

    def __str__(self) -> str:
        return ", ".join(f"{name} {value:.3f}" for name, value in self.compute_metrics().items())
