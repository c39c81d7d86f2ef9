"""Compares the tables that a model is about to score with the tables that trained it.

A difference is reported only if it is both large and unlikely to be sampling noise. The field names
of the dataclasses are keys in the output of `housecall predict --json`.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import polars as pl

from housecall_core.files import path_exists
from housecall_core.omop import CONCEPT_COLUMN_BY_TABLE, PRIMARY_TABLE_COLUMNS
from housecall_core.split_layout import INDEX_DATES_FILE

# In standard deviations, this is Cohen's threshold for a small effect.
_MIN_EFFECT_SIZE = 0.2
# A comparison has thousands of features. Noise exceeds this z-score for about 1 in 150,000.
_MIN_Z_SCORE = 4.5
# These two constants hold for a normal distribution.
_IQR_IN_STANDARD_DEVIATIONS = 1.349
_MEDIAN_TO_MEAN_ERROR_RATIO = 1.253
_MIN_MEDIAN_SAMPLE_COUNT = 20
_EVENT_TABLES = [
    table
    for table in CONCEPT_COLUMN_BY_TABLE
    if table in PRIMARY_TABLE_COLUMNS and table != "death"
]


class Feature(NamedTuple):
    # A table, or a column of `person`, or `age`.
    source: str
    # None for all of a table's records, and for `age`.
    concept_id: int | None = None


class Distribution(NamedTuple):
    sample_count: int
    median: float
    interquartile_range: float


@dataclass(frozen=True)
class InputProfile:
    sample_count: int
    # The number of samples that have each feature.
    counts: dict[Feature, int]
    distributions: dict[Feature, Distribution]


@dataclass(frozen=True)
class FeatureShift:
    source: str
    concept_id: int | None
    concept_name: str | None
    # `proportion` is the fraction of samples with the feature.
    statistic: Literal["proportion", "median"]
    training: float
    new: float
    # In standard deviations. For a proportion, this is Cohen's h.
    effect_size: float


@dataclass(frozen=True)
class InputDrift:
    """The drift from the training partition of the version `since`, largest shift first."""

    since: str
    new_concepts: int
    lost_concepts: int
    shifts: list[FeatureShift]


def profile_tables(directories: Sequence[Path]) -> InputProfile:
    """Profile the tables in `directories`, which have disjoint values of `person_id`."""
    demographic_columns = ("gender_concept_id", "race_concept_id", "ethnicity_concept_id")
    people = _scan_table(directories, "person.csv", "year_of_birth", *demographic_columns).collect()
    counts: dict[Feature, int] = {}
    distributions: dict[Feature, Distribution] = {}
    for column in demographic_columns:
        for concept_id, count in people[column].drop_nulls().value_counts().rows():
            counts[Feature(column.removesuffix("_concept_id"), concept_id)] = count
    if all(path_exists(directory / INDEX_DATES_FILE) for directory in directories):
        ages = _scan_table(directories, INDEX_DATES_FILE, "index_date").join(
            people.lazy(), on="person_id"
        )
        age = pl.col("index_date").dt.year() - pl.col("year_of_birth")
        distributions |= _summarize_values(
            "age", ages.select("person_id", value=age, concept_id=None)
        )
    for table in _EVENT_TABLES:
        concept_column = CONCEPT_COLUMN_BY_TABLE[table]
        value_columns = ["value_as_number"] if table == "measurement" else []
        records = _scan_table(directories, f"{table}.csv", concept_column, *value_columns)
        # The numeric columns are read once, and are much smaller than the file.
        records = records.rename({concept_column: "concept_id"}).collect(engine="streaming").lazy()
        pairs = records.select("concept_id", "person_id").unique().collect()
        counts[Feature(table)] = pairs["person_id"].n_unique()
        for concept_id, count in pairs["concept_id"].drop_nulls().value_counts().rows():
            counts[Feature(table, concept_id)] = count
        if value_columns:
            values = records.rename({"value_as_number": "value"}).drop_nulls("concept_id")
            distributions |= _summarize_values(table, values)
    return InputProfile(len(people), counts, distributions)


def compare_profiles(
    training: InputProfile,
    new: InputProfile,
    *,
    version_name: str,
    concept_names: Mapping[int, str],
) -> InputDrift:
    """Return the drift of `new`. `version_name` is the data version that `training` is from."""
    names: dict[int | None, str] = dict(concept_names.items())
    shifts = [
        FeatureShift(*feature, names.get(feature.concept_id), statistic, before, after, size)
        for feature, statistic, before, after, size, error in _iterate_differences(training, new)
        if size >= max(_MIN_EFFECT_SIZE, _MIN_Z_SCORE * error)
    ]
    shifts.sort(key=lambda shift: (-shift.effect_size, shift.source, shift.concept_id or 0))
    training_concepts, new_concepts = (
        {feature for feature in profile.counts if feature.concept_id is not None}
        for profile in (training, new)
    )
    return InputDrift(
        since=version_name,
        new_concepts=len(new_concepts - training_concepts),
        lost_concepts=len(training_concepts - new_concepts),
        shifts=shifts,
    )


def _iterate_differences(
    training: InputProfile, new: InputProfile
) -> Iterator[tuple[Feature, Literal["proportion", "median"], float, float, float, float]]:
    """Yield each feature, its statistic, both values, the effect size and that size's error."""
    error = math.sqrt(1 / training.sample_count + 1 / new.sample_count)
    for feature in training.counts | new.counts:
        before, after = (
            profile.counts.get(feature, 0) / profile.sample_count for profile in (training, new)
        )
        size = 2 * abs(math.asin(math.sqrt(after)) - math.asin(math.sqrt(before)))
        yield feature, "proportion", before, after, size, error
    for feature in training.distributions.keys() & new.distributions.keys():
        old, current = training.distributions[feature], new.distributions[feature]
        difference = abs(current.median - old.median)
        # If most values are equal in both profiles, any change of the median is a large one.
        spread = max(old.interquartile_range, current.interquartile_range) or difference
        if difference:
            size = difference / spread * _IQR_IN_STANDARD_DEVIATIONS
            mean_error = math.sqrt(1 / old.sample_count + 1 / current.sample_count)
            median_error = _MEDIAN_TO_MEAN_ERROR_RATIO * mean_error
            yield feature, "median", old.median, current.median, size, median_error


def _scan_table(directories: Sequence[Path], file_name: str, *columns: str) -> pl.LazyFrame:
    types = {"index_date": pl.Date, "value_as_number": pl.Float64}
    schema = {name: types.get(name, pl.Int64) for name in ("person_id", *columns)}
    paths = [directory / file_name for directory in directories]
    return pl.scan_csv(paths, infer_schema=False, schema_overrides=schema, glob=False).select(
        *schema
    )


def _summarize_values(source: str, values: pl.LazyFrame) -> dict[Feature, Distribution]:
    """Summarize the column `value` for each `concept_id` that enough samples have."""
    value = pl.col("value")
    summaries = (
        values.filter(value.is_finite())
        .group_by("concept_id")
        .agg(
            pl.col("person_id").n_unique(),
            median=value.median(),
            spread=value.quantile(0.75, "linear") - value.quantile(0.25, "linear"),
        )
        .filter(pl.col("person_id") >= _MIN_MEDIAN_SAMPLE_COUNT)
    )
    return {Feature(source, row[0]): Distribution(*row[1:]) for row in summaries.collect().rows()}
