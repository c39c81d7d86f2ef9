"""Step 3 of the simulation: the records of each visit.

The records do not depend on any question or label.
"""

from collections.abc import Iterator

import numpy as np
import polars as pl

from housecall_synth.omop_tables import TABLE_BY_DOMAIN, to_date_series
from housecall_synth.population.config import PopulationConfig
from housecall_synth.population.diseases import Population
from housecall_synth.population.measurements import simulate_measurement_values
from housecall_synth.population.visits import Visits
from housecall_synth.population.vocabulary import Vocabulary
from housecall_synth.sampling import (
    IntArray,
    Rng,
    interpolate_curve,
    sample_events,
    select_weighted_indices,
)

SUPPLY_DAYS = np.array([7, 14, 30, 30, 30, 90])
_TYPE_CONCEPT_KEY_BY_TABLE = {"drug_exposure": "prescription", "measurement": "lab"}
# Each record is packed into one integer, so that one sort orders records by table, visit and item.
# An item is a concept with a source value (see `Vocabulary`).
_ITEM_BITS, _VISIT_BITS = 24, 32


def simulate_records(
    rng: Rng,
    config: PopulationConfig,
    vocabulary: Vocabulary,
    population: Population,
    visits: Visits,
) -> dict[str, pl.DataFrame]:
    """Return each clinical table, in the columns that `omop_tables.build_record_table` takes."""
    visit_item_pairs = [
        *_sample_care_records(rng, config, vocabulary, visits),
        _sample_local_codes(rng, config, vocabulary, visits),
    ]
    keys = np.concatenate(
        [
            (vocabulary.item_table_indices[item] << _VISIT_BITS | visit) << _ITEM_BITS | item
            for visit, item in visit_item_pairs
        ]
    )
    keys = np.concatenate(
        [keys, keys[_sample_indices(rng, len(keys), config.recording.duplicated)]]
    )
    keys.sort()
    table_boundaries = np.arange(1, len(TABLE_BY_DOMAIN)) << (_VISIT_BITS + _ITEM_BITS)
    starts = np.searchsorted(keys, table_boundaries)

    tables = {}
    for table, table_keys in zip(TABLE_BY_DOMAIN.values(), np.split(keys, starts), strict=True):
        visit = (table_keys >> _ITEM_BITS) & (2**_VISIT_BITS - 1)
        item = table_keys & (2**_ITEM_BITS - 1)
        person, day, row_count = visits.person[visit], visits.day[visit], len(table_keys)
        rows = vocabulary.items[item].with_columns(
            person=pl.Series(person),
            visit=pl.Series(visit).scatter(
                _sample_indices(rng, row_count, config.recording.without_visit), None
            ),
            date=to_date_series(day),
            type_concept_id=vocabulary.concept_id_by_key[
                _TYPE_CONCEPT_KEY_BY_TABLE.get(table, "ehr")
            ],
        )
        local_rows = np.flatnonzero(
            (item >= vocabulary.first_local_index) & (item < len(vocabulary.concepts))
        )
        unmapped_rows = local_rows[_sample_indices(rng, len(local_rows), config.recording.unmapped)]
        rows = rows.with_columns(rows["concept_id"].scatter(unmapped_rows, 0))
        if table == "condition_occurrence":
            type_weights = config.recording.condition_types
            type_concept_ids = np.array([vocabulary.concept_id_by_key[key] for key in type_weights])
            type_indices = select_weighted_indices(type_weights.values(), rng.random(row_count))
            rows = rows.with_columns(type_concept_id=type_concept_ids[type_indices])
        elif table == "drug_exposure":
            supply_days = rng.choice(SUPPLY_DAYS, row_count)
            rows = rows.with_columns(
                end_date=to_date_series(
                    np.minimum(day + supply_days - 1, population.observation_end[person])
                ),
                days_supply=supply_days,
                quantity=supply_days * (1.0 + item % 2),
            )
        elif table == "measurement":
            rows = rows.hstack(
                simulate_measurement_values(rng, config, vocabulary, population, item, person, day)
            )
        tables[table] = rows
    return tables


def _sample_indices(rng: Rng, row_count: int, probability: float) -> IntArray:
    """Select each index below `row_count` with the given `probability`."""
    return np.flatnonzero(rng.random(row_count, dtype=np.float32) < probability)


def _sample_care_records(
    rng: Rng, config: PopulationConfig, vocabulary: Vocabulary, visits: Visits
) -> Iterator[tuple[IntArray, IntArray | int]]:
    """Yield visit indices, with the item or items that are recorded at those visits."""
    for reason in visits.reasons:
        for key, probability in reason.care.records.items():
            if isinstance(probability, tuple):
                base_probability, severity_effect = probability
                is_recorded = sample_events(
                    rng, base_probability, severity_effect * reason.severity
                )
                visit_indices = reason.visits[is_recorded]
            else:
                visit_indices = reason.visits[_sample_indices(rng, len(reason.visits), probability)]
            if usage := config.usage.get(key):
                usage_rate = interpolate_curve(usage, visits.day[visit_indices])
                visit_indices = visit_indices[rng.random(len(visit_indices)) < usage_rate]
            if source_text := config.wordings.get(key):
                uniform = rng.random(len(visit_indices))
                text_indices = select_weighted_indices(source_text.texts.values(), uniform)
                yield visit_indices, vocabulary.first_text_index_by_key[key] + text_indices
            else:
                for member in config.panels.get(key, [key]):
                    yield visit_indices, vocabulary.item_index_by_key[member]


def _sample_local_codes(
    rng: Rng, config: PopulationConfig, vocabulary: Vocabulary, visits: Visits
) -> tuple[IntArray, IntArray]:
    """Return visit and item indices for a long tail of codes unrelated to any disease."""
    counts = rng.multinomial(
        rng.poisson(config.recording.local_codes_per_visit * len(visits)),
        vocabulary.local_code_weights / vocabulary.local_code_weights.sum(),
    )
    code = np.repeat(np.arange(len(counts)), counts)
    visit_indices = rng.integers(len(visits), size=len(code))
    recoded = (
        rng.random(len(visit_indices))
        < interpolate_curve(config.recording.recoded, visits.day)[visit_indices]
    )
    return visit_indices, vocabulary.first_local_index + code + recoded * len(counts)
