"""The concepts of a population, and the items that its records can contain.

An item is a pair of a concept id and a source value.

Local codes are generated concepts that are unrelated to any disease. Each local code has two
concept ids, an old id and a new id, to simulate a site that changes its coding. `recording.recoded`
gives the probability, by date, that a record uses the new id.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl

from housecall_core.errors import InputError
from housecall_synth.omop_tables import TABLE_BY_DOMAIN, build_concept_table
from housecall_synth.population.config import FIRST_LOCAL_CONCEPT_ID, PopulationConfig
from housecall_synth.sampling import FloatArray, IntArray

# Local codes are assigned to these domains in round-robin order.
_LOCAL_DOMAINS = (
    "Condition",
    "Drug",
    "Procedure",
    "Observation",
    "Condition",
    "Drug",
    "Procedure",
    "Condition",
    "Measurement",
    "Drug",
    "Condition",
    "Device",
)
_MAX_SOURCE_VALUE_LENGTH = 50


@dataclass(frozen=True)
class Vocabulary:
    """The concepts and the items of a population."""

    concept_id_by_key: dict[str, int]
    concepts: pl.DataFrame  # The OMOP `concept` table.
    ancestors: pl.DataFrame  # The OMOP `concept_ancestor` table.
    items: pl.DataFrame  # Columns `concept_id` and `source_value`.
    item_table_indices: IntArray  # Indices into TABLE_BY_DOMAIN.
    item_index_by_key: dict[str, int]
    # Each entry in `PopulationConfig.wordings` has one item for each of its source texts. This maps
    # the entry's key to the index of its first item.
    first_text_index_by_key: dict[str, int]
    # The index of the first item of a local code. The items with old ids come first, and the items
    # with new ids follow in the same order.
    first_local_index: int
    local_code_weights: FloatArray


def build_vocabulary(config: PopulationConfig) -> Vocabulary:
    rows = [
        (key, concept.id, concept.name, domain, concept.vocabulary, concept.code or str(concept.id))
        for domain, concepts in config.concepts.items()
        for key, concept in concepts.items()
    ]
    index_by_key = {row[0]: index for index, row in enumerate(rows)}
    first_local_index, local_code_count = len(rows), config.recording.local_codes
    for number in range(2 * local_code_count):
        domain = _LOCAL_DOMAINS[number % local_code_count % len(_LOCAL_DOMAINS)]
        name = f"Local {domain.lower()} {number}"
        rows.append(("", FIRST_LOCAL_CONCEPT_ID + number, name, domain, "Housecall", f"L{number}"))
    column_names = [
        "key",
        "concept_id",
        "concept_name",
        "domain_id",
        "vocabulary_id",
        "concept_code",
    ]
    concepts = pl.DataFrame(rows, schema=column_names, orient="row")

    source_value = pl.when(domain_id="Condition").then("concept_name").otherwise("concept_code")
    item_frames = [
        concepts.with_columns(source_value=source_value.str.slice(0, _MAX_SOURCE_VALUE_LENGTH))
    ]
    first_text_index_by_key = {}
    for key, source_text in config.wordings.items():
        first_text_index_by_key[key] = sum(map(len, item_frames))
        copies = concepts[[index_by_key[source_text.concept]] * len(source_text.texts)]
        item_frames.append(copies.with_columns(source_value=pl.Series(list(source_text.texts))))
    items = pl.concat(item_frames, rechunk=True)
    table_indices = items["domain_id"].replace_strict(
        list(TABLE_BY_DOMAIN), list(range(len(TABLE_BY_DOMAIN))), default=-1, return_dtype=pl.Int64
    )
    concept_id_by_key = {key: rows[index][1] for key, index in index_by_key.items()}
    return Vocabulary(
        concept_id_by_key=concept_id_by_key,
        concepts=build_concept_table(concepts),
        ancestors=_build_ancestor_table(config, concept_id_by_key, concepts["concept_id"]),
        items=items.select("concept_id", "source_value"),
        item_table_indices=table_indices.to_numpy(),
        item_index_by_key=index_by_key,
        first_text_index_by_key=first_text_index_by_key,
        first_local_index=first_local_index,
        local_code_weights=1 / np.arange(10, local_code_count + 10) ** 1.1,
    )


def _build_ancestor_table(
    config: PopulationConfig, concept_id_by_key: dict[str, int], all_concept_ids: pl.Series
) -> pl.DataFrame:
    parents = {
        key: concept.parent for group in config.concepts.values() for key, concept in group.items()
    }
    rows = [(concept_id, concept_id, 0, 0) for concept_id in all_concept_ids]
    for key, parent in parents.items():
        levels = 1
        while parent:
            if levels > len(parents):
                raise InputError(f"concepts: the parents of '{key}' form a cycle.")
            rows.append((concept_id_by_key[parent], concept_id_by_key[key], levels, levels))
            parent, levels = parents[parent], levels + 1
    column_names = [
        "ancestor_concept_id",
        "descendant_concept_id",
        "min_levels_of_separation",
        "max_levels_of_separation",
    ]
    return pl.DataFrame(rows, schema=column_names, orient="row")
