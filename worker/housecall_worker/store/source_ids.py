"""Translates the `person_id` values of a data version's tables back to the source's person ids.

A version with pseudonyms or with batches has the file `source_ids.csv`, beside its partitions. No
container mounts that file, and a purge deletes it.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from housecall_core.contract import EVALUATION_PARTITION, GOLD_STANDARD_FILE, TRAINING_PARTITION
from housecall_core.gold_standard import GoldStandard
from housecall_core.split_layout import INDEX_DATES_FILE
from housecall_data.readers.person_files import read_gold_standard
from housecall_data.splitting.layout import list_batch_directories
from housecall_worker.store.data_version import DataVersion

SOURCE_IDS_FILE = "source_ids.csv"
# The columns of that file. It has one row for each sample, and `person_id` is the id in the tables.
SOURCE_IDS_SCHEMA = {"person_id": pl.Int64, "source_person_id": pl.Int64}
_PERSON_FILE = "person.csv"
_PARTITIONS = (TRAINING_PARTITION, EVALUATION_PARTITION)
# The files that identify the patients of a version without batches.
PATIENT_LIST_FILES = (*(f"{name}/{_PERSON_FILE}" for name in _PARTITIONS), GOLD_STANDARD_FILE)


@dataclass(frozen=True)
class EvaluationLabels:
    """A version's evaluation samples, in ascending order of source id and then of index date.

    The plan of resamples and all stored predictions use this order, so they stay valid when a
    migration replaces the source ids in the version's tables with pseudonyms.
    """

    # The labels, by the source's ids. A patient's id is repeated for each of their samples.
    gold_standard: GoldStandard
    # The `person_id` that each sample has in the version's tables.
    table_person_ids: NDArray[np.int64]
    # For each sample, the index of its directory in `DataVersion.batch_directories`.
    batch_indexes: NDArray[np.intp]


def read_evaluation_labels(version: DataVersion) -> EvaluationLabels:
    """Read the labels of `version`. Raise InputError if they differ from their recorded hash."""
    stored_labels = read_gold_standard(version.gold_standard_path)
    # The hash is checked after the read, because a migration could replace the file between an
    # earlier check and the read.
    version.require_file_integrity(GOLD_STANDARD_FILE)
    samples = pl.DataFrame({"person_id": stored_labels.person_ids, "label": stored_labels.labels})
    if version.has_batches:
        samples = read_samples(version, version.batch_directories).join(
            samples, on="person_id", maintain_order="left"
        )
    else:
        source_ids = map_to_source_ids(samples["person_id"], read_id_mapping(version))
        samples = samples.with_columns(source_person_id=source_ids, directory_index=0).sort(
            "source_person_id"
        )
    person_ids = samples["source_person_id"].to_numpy()
    return EvaluationLabels(
        GoldStandard(
            person_ids,
            samples["label"].to_numpy(),
            patient_ids=person_ids if version.has_batches else None,
        ),
        samples["person_id"].to_numpy(),
        samples["directory_index"].to_numpy().astype(np.intp),
    )


def read_samples(version: DataVersion, directories: Iterable[Path]) -> pl.DataFrame:
    """Return the samples in `directories` of the version, sorted by source id and index date.

    The columns are `person_id`, `source_person_id`, `index_date` and `directory_index`. Raise
    InputError if a file differs from its recorded hash.
    """
    directory_samples = []
    for directory_index, directory in enumerate(directories):
        path = directory / INDEX_DATES_FILE
        version.require_file_integrity(path.relative_to(version.directory).as_posix())
        rows = pl.read_csv(path, schema_overrides={"index_date": pl.Date}, glob=False)
        directory_samples.append(
            rows.select("person_id", "index_date", directory_index=directory_index)
        )
    samples = pl.concat(directory_samples)
    source_ids = map_to_source_ids(samples["person_id"], read_id_mapping(version))
    return samples.insert_column(1, source_ids.alias("source_person_id")).sort(
        "source_person_id", "index_date"
    )


def read_id_mapping(version: DataVersion) -> pl.DataFrame | None:
    """Return the rows of `source_ids.csv`, or None if the version's tables have the source's ids.

    Raise InputError if the file differs from its recorded hash.
    """
    if version.metadata.pseudonymization is None and not version.has_batches:
        return None
    version.require_file_integrity(SOURCE_IDS_FILE)
    return pl.read_csv(version.directory / SOURCE_IDS_FILE, schema=SOURCE_IDS_SCHEMA, glob=False)


def read_patients(version: DataVersion) -> pl.DataFrame:
    """Return the `person` table of both partitions, with the source's ids.

    Every column other than `person_id` is read as text.
    """
    id_mapping = read_id_mapping(version)
    return pl.concat(
        _read_person_table(version.directory / partition, id_mapping) for partition in _PARTITIONS
    )


def read_patient_ids(version: DataVersion) -> NDArray[np.int64]:
    """Return the distinct source ids of the patients in both partitions, in ascending order."""
    return read_patients(version)["person_id"].unique().sort().to_numpy()


def write_source_ids(version_directory: Path, id_mapping: pl.DataFrame) -> dict[str, str]:
    """Write `source_ids.csv`, and return the result of `compute_source_id_hashes`."""
    id_mapping = id_mapping.select(*SOURCE_IDS_SCHEMA).sort("person_id")
    with (version_directory / SOURCE_IDS_FILE).open("wb") as file:
        id_mapping.write_csv(file)
    return compute_source_id_hashes(version_directory, id_mapping)


def compute_source_id_hashes(version_directory: Path, id_mapping: pl.DataFrame) -> dict[str, str]:
    """Return the SHA-256 that each of `PATIENT_LIST_FILES` would have with the source's ids.

    With batches, the person tables are hashed with one row for each patient.
    """
    labels = _read_rows_by_source_id([version_directory / GOLD_STANDARD_FILE], id_mapping)
    tables = (
        *(_read_person_table(version_directory / name, id_mapping) for name in _PARTITIONS),
        labels.select("person_id", "status").sort("person_id", "status"),
    )
    return {
        name: hashlib.sha256(rows.write_csv().encode()).hexdigest()
        for name, rows in zip(PATIENT_LIST_FILES, tables, strict=True)
    }


def _read_person_table(partition_directory: Path, id_mapping: pl.DataFrame | None) -> pl.DataFrame:
    paths = [directory / _PERSON_FILE for directory in list_batch_directories(partition_directory)]
    rows = _read_rows_by_source_id(paths, id_mapping)
    if id_mapping is not None and id_mapping["source_person_id"].is_duplicated().any():
        return rows.unique(maintain_order=True)
    return rows


def _read_rows_by_source_id(paths: Iterable[Path], id_mapping: pl.DataFrame | None) -> pl.DataFrame:
    rows = pl.concat(pl.read_csv(path, infer_schema=False, glob=False) for path in paths)
    source_ids = map_to_source_ids(rows["person_id"].cast(pl.Int64), id_mapping)
    return rows.with_columns(person_id=source_ids).sort("person_id", maintain_order=True)


def map_to_source_ids(person_ids: pl.Series, id_mapping: pl.DataFrame | None) -> pl.Series:
    """Return the source id of each of `person_ids`, given the result of `read_id_mapping`."""
    if id_mapping is None:
        return person_ids
    return person_ids.replace_strict(id_mapping["person_id"], id_mapping["source_person_id"])
