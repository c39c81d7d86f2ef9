"""The exact counts of a data set.

These are patient data, and must not leave the site until `housecall_worker.egress.profile` has
added noise and rounded them. One person adds at most 1 to any count except `record_count`.
"""

from dataclasses import dataclass, field

from housecall_core.profile import HistogramBin

# A concept is counted only if more than this many people have it.
CONCEPT_PERSON_COUNT_THRESHOLD = 100

# Bins in ascending order. Their edges are fixed in advance, and do not depend on the data.
HistogramBins = list[HistogramBin]
CountsByConcept = dict[int, int]


@dataclass
class ConceptCounts:
    id: int
    person_count: int
    # A cap on each person's number of records of this concept. The cap is the nth highest number
    # that any person has, where n is MIN_CELL_COUNT.
    max_records_per_person: int
    # The number of records, counting at most `max_records_per_person` for each person.
    record_count: int
    name: str | None = None
    numeric_value_count: int = 0
    value_concept_count: int = 0
    value_histogram: HistogramBins = field(default_factory=list)
    unit_counts: CountsByConcept = field(default_factory=dict)
    counts_by_value_concept: CountsByConcept = field(default_factory=dict)


@dataclass
class TableCounts:
    person_count: int
    rows_per_person: HistogramBins
    year_histogram: HistogramBins
    type_counts: CountsByConcept
    # For each column, a sum over all people. Each person adds the fraction of their rows in which
    # the column is not NULL.
    non_null_counts: dict[str, int]
    concepts: list[ConceptCounts]


@dataclass
class PartitionCounts:
    person_count: int
    case_count: int
    death_count: int | None


@dataclass
class DatasetCounts:
    person_count: int
    death_count: int | None
    # Empty unless the data set is a split.
    partitions: dict[str, PartitionCounts]
    birth_year_histogram: HistogramBins
    gender_counts: CountsByConcept
    race_counts: CountsByConcept
    ethnicity_counts: CountsByConcept
    non_null_counts: dict[str, int]
    rows_per_person: HistogramBins
    tables: dict[str, TableCounts]
    # Empty unless a patient can have several samples.
    samples_per_person: HistogramBins = field(default_factory=list)
