"""The twin's artificial signal: a risk score that determines which patients are cases or die.

The score is unrelated to the outcomes in the real data.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from housecall_core.omop import CONCEPT_COLUMN_BY_TABLE
from housecall_core.profile import ConceptProfile, Profile
from housecall_synth.sampling import FloatArray, Rng
from housecall_synth.writer import Tables

MARKER_COUNT = 3
# The markers are the concepts whose prevalence is nearest to this value.
MARKER_PREVALENCE = 0.25
AGE_WEIGHT, MARKER_WEIGHT, NOISE_WEIGHT = 0.5, 1.0, 1.0


class Marker(NamedTuple):
    """A concept that raises a patient's simulated risk."""

    table: str
    concept: ConceptProfile


def select_markers(profile: Profile) -> list[Marker]:
    candidates = [
        Marker(name, concept)
        for name, table in profile.tables.items()
        for concept in table.concepts
        if concept.id
    ]
    candidates.sort(
        key=lambda marker: abs(marker.concept.people / profile.people - MARKER_PREVALENCE)
    )
    return candidates[:MARKER_COUNT]


def simulate_risk(rng: Rng, tables: Tables, markers: Sequence[Marker]) -> FloatArray:
    """Return each patient's risk: a weighted sum of age, the `markers`, and normal noise."""
    birth_years = (
        tables["person"]["year_of_birth"].fill_null(strategy="mean").fill_null(0).to_numpy()
    )
    risk = rng.normal(0, NOISE_WEIGHT, len(birth_years))
    risk += AGE_WEIGHT * (birth_years.mean() - birth_years) / max(1, birth_years.std())
    for table, concept in markers:
        is_marker = pl.col(CONCEPT_COLUMN_BY_TABLE[table]) == concept.id
        person_ids = tables[table].filter(is_marker)["person_id"]
        risk[np.unique(person_ids)] += MARKER_WEIGHT
    return risk
