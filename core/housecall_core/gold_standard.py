"""The true labels of a partition."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class GoldStandard:
    """The samples of a partition, and the label of each."""

    person_ids: NDArray[np.int64]
    labels: NDArray[np.bool_]
    # The patient of each sample: samples with equal values belong to one patient. None means that
    # each sample is a different patient.
    patient_ids: NDArray[np.int64] | None = None

    @property
    def max_samples_per_patient(self) -> int:
        if self.patient_ids is None:
            return 1
        return int(np.unique_counts(self.patient_ids).counts.max())
