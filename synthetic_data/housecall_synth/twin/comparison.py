"""Accumulates a twin's statistics in the profile's bins, for the comparison report."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from housecall_core.omop import CONCEPT_COLUMN_BY_TABLE, PRIMARY_TABLE_COLUMNS
from housecall_core.profile import HistogramBin, Profile
from housecall_synth.sampling import FloatArray
from housecall_synth.writer import Tables

PLOTTED_CONCEPT_COUNT = 6


@dataclass
class HistogramComparison:
    """One histogram of the profile, with the twin's counts in the same bins."""

    title: str
    bins: Sequence[HistogramBin]
    is_integer: bool = False
    twin_counts: FloatArray = field(init=False)

    def __post_init__(self) -> None:
        self.twin_counts = np.zeros(len(self.bins))

    def add_values(self, values: pl.Series) -> None:
        lower_edges = [histogram_bin.low for histogram_bin in self.bins[1:]]
        bin_indices = np.searchsorted(lower_edges, values.drop_nulls().to_numpy(), side="right")
        self.twin_counts += np.bincount(bin_indices, minlength=len(self.bins))


class Comparison:
    """The statistics of a twin, accumulated chunk by chunk."""

    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.patient_count = 0
        self.case_count = 0
        self.patient_count_by_concept: Counter[tuple[str, int]] = Counter()
        self.birth_years = HistogramComparison("Year of birth", profile.born)
        self.total_rows_per_person = HistogramComparison(
            "All tables", profile.rows_per_person, is_integer=True
        )
        self.rows_per_person_by_table = {
            name: HistogramComparison(name, table.rows_per_person, is_integer=True)
            for name, table in profile.tables.items()
            if table.rows_per_person
        }
        numeric_concepts = [
            (name, concept)
            for name, table in profile.tables.items()
            for concept in table.concepts
            if concept.values and "value_as_number" in PRIMARY_TABLE_COLUMNS[name]
        ]
        numeric_concepts.sort(key=lambda pair: -pair[1].people)
        self.values_by_concept = {
            (name, concept.id): HistogramComparison(concept.name or str(concept.id), concept.values)
            for name, concept in numeric_concepts[:PLOTTED_CONCEPT_COUNT]
        }

    def add_chunk(self, tables: Tables, *, case_count: int) -> None:
        patient_count = len(tables["person"])
        self.patient_count += patient_count
        self.case_count += case_count
        self.birth_years.add_values(tables["person"]["year_of_birth"])
        total_row_counts = np.zeros(patient_count, dtype=np.int64)
        for name, histogram in self.rows_per_person_by_table.items():
            row_counts = np.bincount(tables[name]["person_id"].to_numpy(), minlength=patient_count)
            histogram.add_values(pl.Series(row_counts))
            total_row_counts += row_counts
            patient_counts = (
                tables[name]
                .group_by(CONCEPT_COLUMN_BY_TABLE[name])
                .agg(pl.col("person_id").n_unique())
            )
            self.patient_count_by_concept.update(
                {(name, concept_id): count for concept_id, count in patient_counts.iter_rows()}
            )
        self.total_rows_per_person.add_values(pl.Series(total_row_counts))
        for (name, concept_id), histogram in self.values_by_concept.items():
            is_concept = tables[name][CONCEPT_COLUMN_BY_TABLE[name]] == concept_id
            histogram.add_values(tables[name]["value_as_number"].filter(is_concept))
