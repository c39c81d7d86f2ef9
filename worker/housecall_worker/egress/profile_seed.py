"""Derives the seed of a profile's noise from the exact counts.

The seed is the SHA-256 digest of a text that lists every count. That text must stay equal to what
`repr(counts)` returned in release 0.3.0. When a class or field is renamed, do not update the string
literals in this module. Any change to the text would give the same data a second, independent draw
of noise, and a reader could average the two profiles to reduce the noise.
"""

import hashlib
from collections.abc import Mapping

from housecall_data.profiling.counts import (
    ConceptCounts,
    DatasetCounts,
    HistogramBins,
    PartitionCounts,
    TableCounts,
)


def compute_noise_seed(counts: DatasetCounts) -> list[int]:
    """Return a seed that depends only on `counts`, and cannot be predicted without knowing them."""
    return list(hashlib.sha256(_serialize_counts(counts).encode()).digest())


def _serialize_counts(counts: DatasetCounts) -> str:
    partitions = ", ".join(
        f"{name!r}: {_serialize_partition(partition)}"
        for name, partition in counts.partitions.items()
    )
    tables = ", ".join(
        f"{name!r}: {_serialize_table(table)}" for name, table in counts.tables.items()
    )
    # A data set with one sample for each patient must keep its text, so it has no suffix.
    suffix = _serialize_histogram(counts.samples_per_person) if counts.samples_per_person else ""
    return (
        f"Counts(people={counts.person_count}, "
        f"deaths={counts.death_count}, "
        f"halves={{{partitions}}}, "
        f"born={_serialize_histogram(counts.birth_year_histogram)}, "
        f"genders={_serialize_mapping(counts.gender_counts)}, "
        f"races={_serialize_mapping(counts.race_counts)}, "
        f"ethnicities={_serialize_mapping(counts.ethnicity_counts)}, "
        f"filled={_serialize_mapping(counts.non_null_counts)}, "
        f"rows_per_person={_serialize_histogram(counts.rows_per_person)}, "
        f"tables={{{tables}}}){suffix}"
    )


def _serialize_partition(partition: PartitionCounts) -> str:
    return (
        f"HalfCounts(people={partition.person_count}, "
        f"cases={partition.case_count}, "
        f"deaths={partition.death_count})"
    )


def _serialize_table(table: TableCounts) -> str:
    concepts = ", ".join(map(_serialize_concept, table.concepts))
    return (
        f"TableCounts(people={table.person_count}, "
        f"rows_per_person={_serialize_histogram(table.rows_per_person)}, "
        f"years={_serialize_histogram(table.year_histogram)}, "
        f"types={_serialize_mapping(table.type_counts)}, "
        f"filled={_serialize_mapping(table.non_null_counts)}, "
        f"concepts=[{concepts}])"
    )


def _serialize_concept(concept: ConceptCounts) -> str:
    return (
        f"ConceptCounts(id={concept.id}, "
        f"people={concept.person_count}, "
        f"most_each={concept.max_records_per_person}, "
        f"records={concept.record_count}, "
        f"name={concept.name!r}, "
        f"with_value={concept.numeric_value_count}, "
        f"with_answer={concept.value_concept_count}, "
        f"values={_serialize_histogram(concept.value_histogram)}, "
        f"units={_serialize_mapping(concept.unit_counts)}, "
        f"answers={_serialize_mapping(concept.counts_by_value_concept)})"
    )


def _serialize_histogram(bins: HistogramBins) -> str:
    items = (f"Band(low={bin_.low}, high={bin_.high}, people={bin_.person_count})" for bin_ in bins)
    return f"[{', '.join(items)}]"


def _serialize_mapping(mapping: Mapping[int, int] | Mapping[str, int]) -> str:
    items = (
        f"{key!r}: {count}" if isinstance(key, str) else f"{key}: {count}"
        for key, count in mapping.items()
    )
    return f"{{{', '.join(items)}}}"
