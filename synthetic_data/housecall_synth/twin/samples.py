"""Groups a twin's samples into patients, for a profile in which a patient has several samples.

Each sample is simulated independently. The samples of a patient share only their patient's id.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import polars as pl

from housecall_core.contract import (
    EVALUATION_PARTITION,
    GOLD_STANDARD_FILE,
    TRAINING_PARTITION,
)
from housecall_core.profile import HistogramBin
from housecall_core.split_layout import INDEX_DATES_FILE, SAMPLES_FILE
from housecall_synth.sampling import IntArray
from housecall_synth.twin import distributions


def plan_sample_counts(histogram: Sequence[HistogramBin], patient_count: int) -> IntArray:
    """Return the number of samples of each of `patient_count` patients, in descending order."""
    probabilities = (np.arange(patient_count)[::-1] + 0.5) / patient_count
    return distributions.compute_quantiles(histogram, probabilities).astype(np.int64).clip(min=1)


def list_batch_sizes(sample_counts: IntArray) -> list[int]:
    """Return the size of each batch. Batch N has one sample of each patient who has at least N."""
    return [int((sample_counts > index).sum()) for index in range(sample_counts.max())]


def write_sample_files(
    split_directory: Path, training_sample_counts: IntArray, batch_names: Sequence[str]
) -> None:
    """Write `samples.csv`, and merge the batches' labels into the evaluation partition's.

    `batch_names` are the batches' directories in order, relative to `split_directory`.
    """
    training = _read_index_dates(split_directory, TRAINING_PARTITION)
    patient_count = len(training_sample_counts)
    training = training.with_columns(
        source_person_id=np.repeat(np.arange(patient_count), training_sample_counts) + 1
    ).sort("source_person_id", "index_date", "person_id")
    # The Nth row of every batch belongs to the same patient.
    batches = [
        _read_index_dates(split_directory, name).with_columns(
            source_person_id=pl.int_range(pl.len(), dtype=pl.Int64) + patient_count + 1
        )
        for name in batch_names
    ]
    # An index date is postponed until it is after the index date of the patient's previous sample.
    sample_index = pl.int_range(pl.len())
    day = (pl.col("index_date").to_physical() - sample_index).cum_max() + sample_index
    samples = (
        pl.concat([training, *batches])
        .with_columns(index_date=day.over("source_person_id").cast(pl.Date))
        .sort("person_id")
    )
    samples.select("person_id", "source_person_id", "index_date").write_csv(
        split_directory / SAMPLES_FILE
    )
    for (name,), rows in samples.group_by("directory_name"):
        rows.select("person_id", "index_date").write_csv(split_directory / name / INDEX_DATES_FILE)
    label_paths = [split_directory / name / GOLD_STANDARD_FILE for name in batch_names]
    pl.concat(pl.read_csv(path, glob=False) for path in label_paths).write_csv(
        split_directory / EVALUATION_PARTITION / GOLD_STANDARD_FILE
    )
    for path in label_paths:
        path.unlink()


def _read_index_dates(split_directory: Path, directory_name: str) -> pl.DataFrame:
    path = split_directory / directory_name / INDEX_DATES_FILE
    rows = pl.read_csv(path, schema={"person_id": pl.Int64, "index_date": pl.Date}, glob=False)
    return rows.with_columns(directory_name=pl.lit(directory_name))
