"""Reads the labels of a data version's training partition."""

from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from housecall_core.contract import GOLD_STANDARD_FILE, TRAINING_PARTITION
from housecall_core.gold_standard import GoldStandard
from housecall_data.readers.person_files import read_gold_standard
from housecall_worker.store.data_version import DataVersion
from housecall_worker.store.source_ids import map_to_source_ids, read_id_mapping


class TrainingLabels(NamedTuple):
    """A version's training samples, in ascending order of `table_person_ids`."""

    # The labels, by the source's ids. A patient's id is repeated for each of their samples.
    gold_standard: GoldStandard
    # The `person_id` that each sample has in the version's tables.
    table_person_ids: NDArray[np.int64]


def read_training_labels(version: DataVersion) -> TrainingLabels:
    """Read the labels of `version`. Raise InputError if they differ from their recorded hash."""
    relative_path = f"{TRAINING_PARTITION}/{GOLD_STANDARD_FILE}"
    version.require_file_integrity(relative_path)
    stored_labels = read_gold_standard(version.directory / relative_path)
    table_ids = pl.Series(stored_labels.person_ids)
    source_ids = map_to_source_ids(table_ids, read_id_mapping(version)).to_numpy()
    patient_ids = source_ids if version.has_batches else None
    return TrainingLabels(
        GoldStandard(source_ids, stored_labels.labels, patient_ids), stored_labels.person_ids
    )
