"""Step 1 of the simulation: demographics, diseases and deaths.

This step decides what happens to each patient. Later steps decide what is recorded.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from housecall_synth.population.config import DemographyConfig, DiseaseConfig, PopulationConfig
from housecall_synth.sampling import (
    DAYS_PER_YEAR,
    BoolArray,
    FloatArray,
    IntArray,
    Rng,
    interpolate_curve,
    sample_events,
    sample_piecewise_uniform,
    select_weighted_indices,
    to_epoch_day,
)

# The day of an event that does not happen. It is later than every real day.
NEVER_DAY = 10**6
ADULT_AGE = 18
# The standard deviation of the noise in `Population.access`. A patient's visit rate is proportional
# to `exp(access)`, so the rate is log-normal and visit counts have a heavy tail.
ACCESS_STANDARD_DEVIATION = 0.75
# The fraction of patients whose enrollment day is drawn from the first simulated year. For the
# other patients, it is drawn from the whole simulated period.
FIRST_YEAR_ENROLLMENT_FRACTION = 0.7


@dataclass(frozen=True)
class DiseaseState:
    """The course of one disease, with one array element per patient."""

    # NEVER_DAY for patients who do not get the disease.
    onset: IntArray
    end: IntArray
    severity: FloatArray
    diagnosed: BoolArray

    def is_active(self, person: IntArray, day: IntArray) -> BoolArray:
        return (self.onset[person] <= day) & (day < self.end[person])


@dataclass(frozen=True)
class Population:
    """The simulated patients, with one array element each. Days are counted from 1970."""

    birth_day: IntArray
    # A membership mask for each gender, race and ethnicity.
    groups: dict[str, BoolArray]
    # Access to care: the log of the patient's relative rate of visits.
    access: FloatArray
    observation_start: IntArray
    observation_end: IntArray
    # NEVER_DAY for patients who are alive on the last day.
    death_day: IntArray
    disease_states: dict[str, DiseaseState]

    def __len__(self) -> int:
        return len(self.birth_day)


@dataclass(frozen=True)
class _Traits:
    birth_day: IntArray
    groups: dict[str, BoolArray]
    disease_states: dict[str, DiseaseState]

    def sum_effects(self, effects: Mapping[str, float], day: IntArray) -> FloatArray:
        """Return the sum of the `effects` that apply to each patient on their `day`."""
        age = (day - self.birth_day) / DAYS_PER_YEAR
        total = np.zeros(len(day))
        for name, effect in effects.items():
            if name == "age":
                total += effect * (age - 50) / 10
            elif name == "child":
                total += effect * (age < ADULT_AGE)
            elif name in self.groups:
                total += effect * self.groups[name]
            else:
                total += effect * (self.disease_states[name].onset <= day)
        return total


def simulate_population(rng: Rng, config: PopulationConfig, patient_count: int) -> Population:
    demography = config.people
    first_day, last_day = to_epoch_day(demography.first_day), to_epoch_day(demography.last_day)
    ages = sample_piecewise_uniform(rng, demography.ages, patient_count)
    birth_day = last_day - (ages * DAYS_PER_YEAR).astype(np.int64)
    traits = _Traits(birth_day, _sample_groups(rng, demography, patient_count), {})
    enrolls_early = rng.random(patient_count) < FIRST_YEAR_ENROLLMENT_FRACTION
    enrollment_day = rng.integers(
        first_day, np.where(enrolls_early, min(first_day + 365, last_day), last_day)
    )
    observation_start = np.maximum(birth_day, enrollment_day)
    enrolled_days = rng.exponential(DAYS_PER_YEAR / demography.leaving_per_year, patient_count)
    departure_day = observation_start + enrolled_days.astype(np.int64)
    access_noise = rng.normal(0, ACCESS_STANDARD_DEVIATION, patient_count)
    access = traits.sum_effects(demography.access, observation_start) + access_noise

    death_day = np.full(patient_count, NEVER_DAY)
    for name, disease in config.diseases.items():
        state = traits.disease_states[name] = _simulate_disease(rng, disease, traits, access)
        if fatality := disease.fatal:
            day = state.onset + rng.integers(*fatality.days, patient_count, endpoint=True)
            dies = sample_events(rng, fatality.chance, fatality.per_severity * state.severity)
            # A death counts only if it is after `observation_start`, the day of the first visit. A
            # patient who died earlier would not be in a hospital's records.
            death_day = np.where(
                dies & (observation_start < day) & (day <= last_day),
                day.clip(max=death_day),
                death_day,
            )
    observation_end = np.minimum(departure_day, death_day).clip(max=last_day)
    return Population(
        birth_day,
        traits.groups,
        access,
        observation_start,
        observation_end,
        death_day,
        traits.disease_states,
    )


def _sample_groups(
    rng: Rng, demography: DemographyConfig, patient_count: int
) -> dict[str, BoolArray]:
    groups: dict[str, BoolArray] = {}
    for shares in (demography.genders, demography.races, demography.ethnicities):
        group_indices = select_weighted_indices(shares.values(), rng.random(patient_count))
        groups |= {name: group_indices == index for index, name in enumerate(shares)}
    return groups


def _simulate_disease(
    rng: Rng, disease: DiseaseConfig, traits: _Traits, access: FloatArray
) -> DiseaseState:
    patient_count = len(access)
    onset_bands = {to_epoch_day(start_date): weight for start_date, weight in disease.onset.items()}
    day = np.floor(sample_piecewise_uniform(rng, onset_bands, patient_count)).astype(np.int64)
    log_odds = traits.sum_effects(disease.risks, day)
    is_affected = sample_events(rng, disease.chance, log_odds) & (day >= traits.birth_day)
    severity = traits.sum_effects(disease.severity, day) + rng.standard_normal(patient_count)
    if disease.severity_by_date:
        severity += interpolate_curve(disease.severity_by_date, day)
    onset = np.where(is_affected, day, NEVER_DAY)
    # A diagnosis becomes more likely as `severity` and `access` increase.
    diagnosed = is_affected & sample_events(rng, disease.diagnosed, 0.7 * severity + 0.7 * access)
    return DiseaseState(onset, onset + disease.lasts_days, severity, diagnosed)
