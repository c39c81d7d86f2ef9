"""Gives a twin every common sex, race and ethnicity concept, whatever its profile contains.

A profile omits rare concepts. Models often one-hot encode these columns, and fail if a concept is
absent from a partition.
"""

import polars as pl

from housecall_core.profile import Profile

_STANDARD_CONCEPT_IDS = {
    # Male and female.
    "gender_concept_id": (8507, 8532),
    # Asian, Black, White, unknown, Pacific Islander, and American Indian or Alaska Native.
    "race_concept_id": (8515, 8516, 8527, 8552, 8557, 8657),
    # Hispanic and not Hispanic.
    "ethnicity_concept_id": (38003563, 38003564),
}
# Each required concept is given to this fraction of the patients, up to `_MAX_ADDED_PATIENT_COUNT`.
# With several patients per concept, a later split of the twin is likely to have the concept in both
# partitions.
_MIN_PATIENT_FRACTION = 0.01
_MAX_ADDED_PATIENT_COUNT = 20


def list_required_concept_ids(profile: Profile) -> dict[str, list[int]]:
    """Return the concepts that each partition must have, by column of `person`."""
    required_ids = {}
    for (column, standard_ids), counts in zip(
        _STANDARD_CONCEPT_IDS.items(),
        (profile.genders, profile.races, profile.ethnicities),
        strict=True,
    ):
        # The twin gives concept 0 to the patients whose concept the profile omits.
        omitted_ids = [0] if sum(counts.values()) < profile.people else []
        required_ids[column] = list(dict.fromkeys([*standard_ids, *counts, *omitted_ids]))
    return required_ids


def add_required_concepts(person: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """Return `person` with each required concept, or with as many as its row count allows.

    The concepts replace concept 0 where possible, and otherwise the most common concepts.
    """
    min_count = min(max(int(len(person) * _MIN_PATIENT_FRACTION), 1), _MAX_ADDED_PATIENT_COUNT)
    for column, required_ids in list_required_concept_ids(profile).items():
        concept_ids = person[column]
        added_ids = [
            concept_id
            for concept_id in required_ids
            for _ in range(min_count - int((concept_ids == concept_id).sum()))
        ]
        # A row can be changed if at least `min_count` earlier rows have its concept.
        surplus_rows = (
            person.select(concept_id=column)
            .with_row_index()
            .with_columns(rank=pl.int_range(pl.len()).over("concept_id"))
            .filter((pl.col("rank") >= min_count) | pl.col("concept_id").is_null())
            .sort(pl.col("concept_id").ne_missing(0), -pl.col("rank"), "index")
        )
        row_indexes = surplus_rows["index"].head(len(added_ids)).sort()
        if len(row_indexes):
            changed_ids = concept_ids.clone().scatter(row_indexes, added_ids[: len(row_indexes)])
            person = person.with_columns(changed_ids)
    return person
