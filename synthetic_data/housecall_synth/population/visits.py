"""Step 2 of the simulation: visits for diseases and for routine care."""

from dataclasses import dataclass, replace

import numpy as np

from housecall_synth.population.config import CareConfig, PopulationConfig
from housecall_synth.population.diseases import DiseaseState, Population
from housecall_synth.sampling import (
    DAYS_PER_YEAR,
    FloatArray,
    IntArray,
    Rng,
    interpolate_curve,
    sample_events,
)

MEAN_STAY_NIGHTS = 4
# A visit on the first day of the observation period, so that every patient has at least one visit.
REGISTRATION_CARE = CareConfig(chance=1, days=(0, 0))


@dataclass(frozen=True)
class VisitReason:
    """The visits that result from one `CareConfig`."""

    care: CareConfig
    # Indices into `Visits`.
    visits: IntArray
    severity: FloatArray


@dataclass(frozen=True)
class Visits:
    """All visits, sorted by patient and day."""

    # Indices into `Population`.
    person: IntArray
    day: IntArray
    end: IntArray
    reasons: list[VisitReason]

    def __len__(self) -> int:
        return len(self.person)


def simulate_visits(rng: Rng, config: PopulationConfig, population: Population) -> Visits:
    patient_count = len(population)
    # Routine care is modelled as care for a disease that lasts the whole observation period.
    observed_state = DiseaseState(
        population.observation_start,
        population.observation_end,
        np.zeros(patient_count),
        np.ones(patient_count, np.bool_),
    )
    care_states = [(care, observed_state) for care in (REGISTRATION_CARE, *config.people.care)]
    for name, disease in config.diseases.items():
        care_states += [(care, population.disease_states[name]) for care in disease.care]
    if final_stay := config.people.final_stay:
        # The stay is modelled as care for a disease that begins shortly before the death.
        min_days, max_days = final_stay.days
        final_stay = final_stay.model_copy(update={"days": (0, max_days - min_days)})
        dying_state = replace(observed_state, onset=population.death_day - max_days)
        care_states.append((final_stay, dying_state))
    sampled_visits = [
        _sample_visits(rng, config, population, care, state) for care, state in care_states
    ]
    person, day = (np.concatenate(column) for column in zip(*sampled_visits, strict=True))

    # The sort key is the patient, the day, and 22 random bits. Without the random bits, the order
    # of a patient's visits on one day would reveal the reason for each visit.
    order = np.argsort(
        person << 42 | (day - day.min()) << 22 | rng.permutation(len(day)) % 2**22, kind="stable"
    )
    sorted_indices = np.empty_like(order)
    sorted_indices[order] = np.arange(len(order))
    indices_by_reason = np.split(
        sorted_indices,
        np.cumsum([len(person_indices) for person_indices, _ in sampled_visits])[:-1],
    )
    reasons = [
        VisitReason(care, visits, state.severity[person_indices])
        for (care, state), (person_indices, _), visits in zip(
            care_states, sampled_visits, indices_by_reason, strict=True
        )
    ]

    person, day = person[order], day[order]
    end = day.copy()
    for reason in reasons:
        if reason.care is final_stay:
            end[reason.visits] = population.death_day[person[reason.visits]]
        elif reason.care.visit == "inpatient":
            end[reason.visits] += rng.geometric(1 / MEAN_STAY_NIGHTS, len(reason.visits))
    return Visits(person, day, np.minimum(end, population.observation_end[person]), reasons)


def _sample_visits(
    rng: Rng,
    config: PopulationConfig,
    population: Population,
    care: CareConfig,
    state: DiseaseState,
) -> tuple[IntArray, IntArray]:
    """Return the patient index and the day of each visit for `care`."""
    is_due = state.onset + care.days[0] <= population.observation_end
    person = np.flatnonzero(is_due & state.diagnosed if care.if_diagnosed else is_due)
    onset, severity_effect = state.onset[person], care.per_severity * state.severity[person]
    first_day, last_day = population.observation_start[person], population.observation_end[person]
    if care.chance is not None:
        day = onset + rng.integers(*care.days, len(person), endpoint=True)
        # Inpatient admissions do not depend on access to care. Other visits do.
        access = 0 if care.visit == "inpatient" else 0.5 * population.access[person]
        attends = (
            sample_events(rng, care.chance, severity_effect + access)
            & (first_day <= day)
            & (day <= last_day)
        )
        return person[attends], day[attends]

    assert care.per_year is not None
    first_day = np.maximum(first_day, onset + care.days[0])
    day_count = (np.minimum(last_day, onset + care.days[1]) + 1 - first_day).clip(min=0)
    daily_rate = (
        care.per_year / DAYS_PER_YEAR * np.exp(severity_effect + population.access[person])
    ).clip(max=1)
    visit_owners = np.repeat(np.arange(len(person)), rng.poisson(daily_rate * day_count))
    day_offsets = rng.random(len(visit_owners)) * day_count[visit_owners]
    day = first_day[visit_owners] + day_offsets.astype(np.int64)
    attends = rng.random(len(day)) < interpolate_curve(config.people.attendance, day)
    return person[visit_owners[attends]], day[attends]
