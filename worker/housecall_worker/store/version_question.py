"""Describes the question of a stored data version in plain words."""

import json

import polars as pl

from housecall_core.contract import TRAINING_PARTITION
from housecall_core.disclosure import MIN_CELL_COUNT, MIN_LOCAL_CONCEPT_ID
from housecall_core.files import path_exists
from housecall_core.question_description import describe_question
from housecall_data.cohorts.attrition import PRESPLIT_RULE
from housecall_worker.store.data_version import DataVersion, Provenance
from housecall_worker.store.source_ids import read_id_mapping

# The share of samples with each concept. The file is in the directory of a version, so that a purge
# deletes it.
CONCEPT_PREVALENCES_FILE = "concept_shares.json"


def describe_version_question(version: DataVersion) -> dict[str, list[str]]:
    """Return sentences by heading, or an empty dict if `version` stores no question."""
    provenance = version.metadata.provenance
    if provenance is None or provenance.question is None:
        return {}
    concept_names = _read_common_concept_names(version, provenance)
    return describe_question(provenance.question, concept_names, is_presplit=is_presplit(version))


def is_presplit(version: DataVersion) -> bool:
    """Return whether the provenance of `version` shows that it was released as a ready split."""
    provenance = version.metadata.provenance
    return provenance is not None and any(row.rule == PRESPLIT_RULE for row in provenance.attrition)


def _read_common_concept_names(version: DataVersion, provenance: Provenance) -> dict[int, str]:
    """Return the names of the standard concepts that at least MIN_CELL_COUNT patients have.

    The data dictionary lists only concepts that occur in the data. Naming a rare concept would
    therefore reveal that some patient has that concept.
    """
    dictionary_path = version.directory / TRAINING_PARTITION / "data_dictionary.csv"
    prevalences_path = version.directory / CONCEPT_PREVALENCES_FILE
    if not (path_exists(dictionary_path) and path_exists(prevalences_path)):
        return {}
    sample_count = provenance.attrition[-1].samples if provenance.attrition else 0
    min_sample_count = MIN_CELL_COUNT
    if version.has_batches and (id_mapping := read_id_mapping(version)) is not None:
        # The prevalences count samples, so the threshold is multiplied by the most samples that a
        # patient has. In a ready split, that number can exceed the question's `max_per_person`.
        min_sample_count *= int(id_mapping["source_person_id"].unique_counts().to_numpy().max())
    common_ids = {
        int(table_and_id.split()[-1])
        for table_and_id, prevalence in json.loads(prevalences_path.read_bytes()).items()
        if round(prevalence * sample_count) >= min_sample_count
    }
    dictionary = pl.read_csv(dictionary_path, infer_schema=False, glob=False)
    return {
        int(concept_id): name
        for concept_id, name in dictionary.select("concept_id", "concept_name").drop_nulls().rows()
        if int(concept_id) in common_ids and int(concept_id) < MIN_LOCAL_CONCEPT_ID
    }
