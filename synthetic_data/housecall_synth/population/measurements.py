"""Simulates measurement values from each patient's diseases on the day of the measurement."""

import numpy as np
import polars as pl

from housecall_synth.population.config import AccuracyConfig, PopulationConfig
from housecall_synth.population.diseases import Population
from housecall_synth.population.vocabulary import Vocabulary
from housecall_synth.sampling import (
    DAYS_PER_YEAR,
    BoolArray,
    FloatArray,
    IntArray,
    Rng,
    select_weighted_indices,
)

# The weights of a patient's own baseline and of daily noise. Their squares sum to 1, so the
# weighted sum of the two standard normal terms has variance 1.
BASELINE_WEIGHT, DAILY_NOISE_WEIGHT = 0.6, 0.8
NORMAL_RANGE_STANDARD_DEVIATIONS = 2
_POSITIVE_RESULT_KEYS = ("detected", "positive")
_NEGATIVE_RESULT_KEYS = ("not_detected", "negative")


def sample_test_results(rng: Rng, accuracy: AccuracyConfig, is_affected: BoolArray) -> BoolArray:
    """Sample the results of a test with the given sensitivity and specificity."""
    positive_rate = np.where(is_affected, accuracy.sensitivity, 1 - accuracy.specificity)
    return rng.random(len(is_affected)) < positive_rate


def simulate_measurement_values(
    rng: Rng,
    config: PopulationConfig,
    vocabulary: Vocabulary,
    population: Population,
    item: IntArray,
    person: IntArray,
    day: IntArray,
) -> pl.DataFrame:
    """Return the value, unit and range columns of the measurement table."""
    # `item` holds indices into `Vocabulary.items`. All indices from `first_local_index` up are
    # merged into one, so that they fit in 16 bits. NumPy sorts 16-bit integers in linear time.
    item_int16 = item.clip(max=vocabulary.first_local_index).astype(np.int16)
    order = np.argsort(item_int16, kind="stable")
    starts = np.searchsorted(item_int16[order], np.arange(vocabulary.first_local_index + 1))

    def get_rows(key: str) -> IntArray:
        item_index = vocabulary.item_index_by_key[key]
        return order[starts[item_index] : starts[item_index + 1]]

    numeric_values = np.full(len(item), np.nan)
    for key in config.measures:
        rows = get_rows(key)
        numeric_values[rows] = _sample_numeric_values(
            rng, config, population, key, person[rows], day[rows]
        )
    numeric_values[rng.random(len(item)) < config.recording.without_value] = np.nan

    value_concept_ids = np.zeros(len(item), dtype=np.int64)
    result_concept_ids = np.array(
        [
            [vocabulary.concept_id_by_key[key] for key in keys]
            for keys in (_NEGATIVE_RESULT_KEYS, _POSITIVE_RESULT_KEYS)
        ]
    )
    for key, assay in config.assays.items():
        rows = get_rows(key)
        is_affected = population.disease_states[assay.detects].is_active(person[rows], day[rows])
        is_positive = sample_test_results(rng, assay, is_affected).astype(np.int64)
        value_concept_ids[rows] = result_concept_ids[is_positive, rng.integers(2, size=len(rows))]
    for key, shares in config.attributes.items():
        rows = get_rows(key)
        patient_values = select_weighted_indices(shares.values(), rng.random(len(population)))
        attribute_concept_ids = np.array([vocabulary.concept_id_by_key[name] for name in shares])
        value_concept_ids[rows] = attribute_concept_ids[patient_values[person[rows]]]

    return _build_units_and_ranges(config, vocabulary)[item_int16].with_columns(
        value_as_number=pl.Series(numeric_values, nan_to_null=True),
        value_as_concept_id=pl.Series(value_concept_ids).replace(0, None),
    )


def _sample_numeric_values(
    rng: Rng,
    config: PopulationConfig,
    population: Population,
    key: str,
    person: IntArray,
    day: IntArray,
) -> FloatArray:
    measurement = config.measures[key]
    baseline = BASELINE_WEIGHT * rng.standard_normal(len(population))[person]
    values = measurement.mean + measurement.spread * (
        baseline + DAILY_NOISE_WEIGHT * rng.standard_normal(len(person))
    )
    for name, disease in config.diseases.items():
        if key in disease.shifts or key in disease.shifts_per_year:
            state = population.disease_states[name]
            affected_rows = np.flatnonzero(state.is_active(person, day))
            years = (day[affected_rows] - state.onset[person[affected_rows]]) / DAYS_PER_YEAR
            shift = disease.shifts.get(key, 0) + disease.shifts_per_year.get(key, 0) * years
            # The multiplier of `shift` is 1 at severity 0, and approaches 0 as severity decreases.
            # The mildest cases therefore have healthy values, and the shift never changes sign.
            severity = state.severity[person[affected_rows]]
            values[affected_rows] += shift * np.log2(1 + np.exp2(severity))
    return values.clip(*measurement.limits).round(measurement.decimals)


def _build_units_and_ranges(config: PopulationConfig, vocabulary: Vocabulary) -> pl.DataFrame:
    """Return one row for each configured concept, and a last row of nulls for local codes."""
    row_count = vocabulary.first_local_index + 1
    rows: list[tuple[int | float | None, ...]] = [(None, None, None)] * row_count
    for key, measurement in config.measures.items():
        bounds = (
            measurement.mean
            + NORMAL_RANGE_STANDARD_DEVIATIONS * measurement.spread * np.array([-1, 1])
        )
        low, high = bounds.clip(*measurement.limits).round(measurement.decimals).tolist()
        rows[vocabulary.item_index_by_key[key]] = (
            vocabulary.concept_id_by_key[measurement.unit],
            low,
            high,
        )
    schema = {"unit_concept_id": pl.Int64, "range_low": pl.Float64, "range_high": pl.Float64}
    return pl.DataFrame(rows, schema=schema, orient="row")
