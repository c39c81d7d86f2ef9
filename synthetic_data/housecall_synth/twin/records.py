"""Simulates the patients and the records of one chunk of a twin."""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from housecall_core.omop import PRIMARY_TABLE_COLUMNS
from housecall_core.profile import ConceptProfile, HistogramBin, Profile, TableProfile
from housecall_synth import omop_tables
from housecall_synth.sampling import IntArray, Rng
from housecall_synth.twin import distributions
from housecall_synth.writer import Tables

VISIT_TABLE = "visit_occurrence"
_UNMAPPED_CONCEPT = ConceptProfile(id=0, people=1, records=1)
_SIGNIFICANT_DIGIT_COUNT = 4
# `_apply_missing_rates` skips these columns, because the code that samples their values also
# samples their nulls. Other foreign keys, such as `provider_id`, stay null, since the twin has no
# tables for them to reference.
_SAMPLED_COLUMNS = (
    "visit_occurrence_id",
    "value_as_number",
    "value_as_concept_id",
    "unit_concept_id",
)


def simulate_tables(rng: Rng, profile: Profile, patient_count: int) -> Tables:
    birth_day = distributions.sample_birth_days(rng, profile, patient_count)
    gender, race, ethnicity = (
        distributions.select_concept_ids(
            count_by_concept_id,
            rng.permutation(distributions.sample_stratified_uniform(rng, patient_count)),
            total_patient_count=profile.people,
        )
        for count_by_concept_id in (profile.genders, profile.races, profile.ethnicities)
    )
    person = omop_tables.build_person_table(
        birth_day, gender=gender, race=race, ethnicity=ethnicity
    )
    tables = {"person": _apply_missing_rates(rng, person, profile.missing)}

    row_counts = distributions.sample_row_counts(rng, profile, patient_count)
    visit_counts = row_counts.get(VISIT_TABLE, np.zeros(patient_count, dtype=np.int64))
    visit_days = np.empty(0, dtype=np.int64)
    first_day, last_day = np.full(patient_count, np.iinfo(np.int64).max), birth_day.copy()
    for name in sorted(profile.tables, key=lambda name: name != VISIT_TABLE):
        table = profile.tables[name]
        person_indices = np.repeat(np.arange(patient_count), row_counts[name])
        day = distributions.sample_record_days(
            rng, table.years or [HistogramBin(0, 0, 1)], birth_day[person_indices]
        )
        rows = _sample_concept_columns(
            rng, name, table, patient_count / profile.people, person_indices
        )
        if name == VISIT_TABLE:
            day = visit_days = day[np.lexsort((day, person_indices))]
        else:
            missing_visit_rate = table.missing.get("visit_occurrence_id", 0)
            has_visit = rng.random(len(person_indices)) >= missing_visit_rate
            has_visit &= visit_counts[person_indices] > 0
            visit = (visit_counts.cumsum() - visit_counts)[person_indices]
            visit_offsets = rng.random(len(person_indices)) * visit_counts[person_indices]
            visit += visit_offsets.astype(np.int64)
            day[has_visit] = visit_days[visit[has_visit]]
            rows = rows.with_columns(
                visit=pl.Series(visit).scatter(np.flatnonzero(~has_visit), None)
            )
        np.minimum.at(first_day, person_indices, day)
        np.maximum.at(last_day, person_indices, day)
        dates = omop_tables.to_date_series(day)
        rows = rows.with_columns(person=pl.Series(person_indices), date=dates, end_date=dates)
        tables[name] = _apply_missing_rates(
            rng, omop_tables.build_record_table(name, rows), table.missing
        )
    tables["observation_period"] = omop_tables.build_observation_period_table(
        np.minimum(first_day, last_day), last_day
    )
    return tables


def _sample_concept_columns(
    rng: Rng, name: str, table: TableProfile, sample_fraction: float, person_indices: IntArray
) -> pl.DataFrame:
    concepts = table.concepts or [_UNMAPPED_CONCEPT]
    concept_indices = distributions.assign_concepts(rng, concepts, sample_fraction, person_indices)
    rows = pl.DataFrame(
        {
            "concept_id": np.array([concept.id for concept in concepts])[concept_indices],
            "type_concept_id": distributions.select_concept_ids(
                table.types, rng.random(len(person_indices))
            ),
        }
    )
    if "value_as_number" in PRIMARY_TABLE_COLUMNS[name]:
        return rows.hstack(_sample_value_columns(rng, concepts, concept_indices))
    return rows


def _sample_value_columns(
    rng: Rng, concepts: Sequence[ConceptProfile], concept_indices: IntArray
) -> pl.DataFrame:
    order = np.argsort(concept_indices, kind="stable")
    groups = np.split(order, np.searchsorted(concept_indices[order], np.arange(1, len(concepts))))
    numeric_values = np.full(len(concept_indices), np.nan)
    unit_concept_ids = np.full(len(concept_indices), -1)
    value_concept_ids = np.full(len(concept_indices), -1)
    for concept, rows in zip(concepts, groups, strict=True):
        if concept.values:
            value_rows = rows[rng.random(len(rows)) >= concept.without_value]
            numeric_values[value_rows] = distributions.compute_quantiles(
                concept.values, rng.random(len(value_rows))
            )
        if concept.units:
            unit_concept_ids[rows] = distributions.select_concept_ids(
                concept.units, rng.random(len(rows))
            )
        if concept.without_answer < 1:
            value_rows = rows[rng.random(len(rows)) >= concept.without_answer]
            value_concept_ids[value_rows] = distributions.select_concept_ids(
                concept.answers, rng.random(len(value_rows))
            )
    return pl.DataFrame(
        {
            "value_as_number": pl.Series(numeric_values, nan_to_null=True).round_sig_figs(
                _SIGNIFICANT_DIGIT_COUNT
            ),
            "unit_concept_id": pl.Series(unit_concept_ids).replace(-1, None),
            "value_as_concept_id": pl.Series(value_concept_ids).replace(-1, None),
        }
    )


def _apply_missing_rates(
    rng: Rng, rows: pl.DataFrame, missing_rates: Mapping[str, float]
) -> pl.DataFrame:
    """Fill each column's nulls with a placeholder, then add nulls at its `missing_rates` rate."""
    columns = []
    for name, data_type in rows.schema.items():
        if name not in missing_rates or name in _SAMPLED_COLUMNS:
            continue
        if name.endswith("_concept_id"):
            placeholder = pl.lit(0)
        elif data_type == pl.String:
            placeholder = pl.lit("00:00:00" if name.endswith("_time") else "synthetic")
        elif data_type.is_temporal():
            # Use the record's start date.
            placeholder = pl.coalesce(pl.lit(None), pl.selectors.date())
        else:
            placeholder = pl.lit(None if name.endswith("_id") else 1)
        value = pl.col(name).fill_null(placeholder.cast(data_type))
        if missing_rate := missing_rates[name]:
            is_present = (
                pl.Series(rng.random(len(rows)) >= missing_rate)
                if missing_rate < 1
                else pl.lit(False)
            )
            value = pl.when(is_present).then(value)
        columns.append(value.alias(name))
    return rows.with_columns(columns)
