"""Count the patients to whom samples belong.

`patient_ids` has one value for each sample, and equal values mean the same patient. None means that
each sample is a different patient.
"""

import numpy as np
from numpy.typing import NDArray


def count_patients(
    selection: NDArray[np.bool_] | NDArray[np.intp], patient_ids: NDArray[np.int64] | None
) -> int:
    """Return the number of patients with a sample in `selection`, a mask or distinct indexes."""
    if patient_ids is not None:
        return len(np.unique(patient_ids[selection]))
    return int(np.count_nonzero(selection)) if selection.dtype == np.bool_ else len(selection)


def count_patients_by_label(
    labels: NDArray[np.bool_],
    patient_ids: NDArray[np.int64] | None,
    sample_indexes: NDArray[np.intp] | None = None,
) -> tuple[int, int]:
    """Return the number of patients with a case, and the number with a non-case.

    A patient with both is in both numbers. With `sample_indexes`, only those samples count.
    """
    if sample_indexes is not None:
        labels = labels[sample_indexes]
        patient_ids = None if patient_ids is None else patient_ids[sample_indexes]
    return count_patients(labels, patient_ids), count_patients(~labels, patient_ids)
