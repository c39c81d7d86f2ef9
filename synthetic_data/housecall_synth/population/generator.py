"""Generates a population by simulating diseases, then visits, then records."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import polars as pl

from housecall_synth import omop_tables
from housecall_synth.population.config import PopulationConfig
from housecall_synth.population.config_loader import load_population_config
from housecall_synth.population.diseases import NEVER_DAY, Population, simulate_population
from housecall_synth.population.measurements import sample_test_results
from housecall_synth.population.records import simulate_records
from housecall_synth.population.visits import Visits, simulate_visits
from housecall_synth.population.vocabulary import Vocabulary, build_vocabulary
from housecall_synth.sampling import IntArray, Rng
from housecall_synth.writer import (
    FileFormat,
    ProgressCallback,
    Tables,
    plan_chunks,
    stage_directory,
    write_tables,
)

# Changing the chunk size changes the data that a seed generates.
CHUNK_PATIENT_COUNT = 10_000
TRUTH_FILENAME = "truth.csv"


def write_population(
    output_directory: Path,
    *,
    patient_count: int,
    seed: int,
    population_config: PopulationConfig | None = None,
    file_format: FileFormat = FileFormat.CSV,
    advance_progress: ProgressCallback | None = None,
) -> dict[str, int]:
    """Write an OMOP data set to `output_directory`, and return each table's row count.

    The directory must be new or empty. The same arguments always give the same bytes.
    """
    population_config = population_config or load_population_config()
    vocabulary = build_vocabulary(population_config)
    chunks = plan_chunks(patient_count, CHUNK_PATIENT_COUNT, seed=seed)
    with stage_directory(output_directory) as directory:
        return write_tables(
            directory,
            (
                _simulate_chunk(rng, population_config, vocabulary, chunk_size)
                for rng, chunk_size in chunks
            ),
            reference_tables={
                "concept": vocabulary.concepts,
                "concept_ancestor": vocabulary.ancestors,
            },
            file_format=file_format,
            advance_progress=advance_progress,
        )


def _simulate_chunk(
    rng: Rng, config: PopulationConfig, vocabulary: Vocabulary, patient_count: int
) -> Tables:
    population = simulate_population(rng, config, patient_count)
    visits = simulate_visits(rng, config, population)
    records = simulate_records(rng, config, vocabulary, population, visits)

    def get_group_concept_ids(shares: Mapping[str, float]) -> IntArray:
        return np.select(
            [population.groups[key] for key in shares],
            [vocabulary.concept_id_by_key[key] for key in shares],
        )

    deceased = np.flatnonzero(population.death_day < NEVER_DAY)
    return {
        "person": omop_tables.build_person_table(
            population.birth_day,
            gender=get_group_concept_ids(config.people.genders),
            race=get_group_concept_ids(config.people.races),
            ethnicity=get_group_concept_ids(config.people.ethnicities),
        ),
        "observation_period": omop_tables.build_observation_period_table(
            population.observation_start, population.observation_end
        ),
        "visit_occurrence": omop_tables.build_record_table(
            "visit_occurrence", _build_visit_rows(vocabulary, visits)
        ),
        **{table: omop_tables.build_record_table(table, rows) for table, rows in records.items()},
        "death": omop_tables.build_death_table(deceased, population.death_day[deceased]),
        TRUTH_FILENAME: _build_truth_table(population),
        **_simulate_chart_reviews(rng, config, population),
    }


def _build_visit_rows(vocabulary: Vocabulary, visits: Visits) -> pl.DataFrame:
    visit_concept_ids = np.empty(len(visits), dtype=np.int64)
    for reason in visits.reasons:
        visit_concept_ids[reason.visits] = vocabulary.concept_id_by_key[reason.care.visit]
    return pl.DataFrame(
        {
            "person": visits.person,
            "concept_id": visit_concept_ids,
            "date": omop_tables.to_date_series(visits.day),
            "end_date": omop_tables.to_date_series(visits.end),
        }
    ).with_columns(type_concept_id=omop_tables.EHR_TYPE_CONCEPT_ID)


def _build_truth_table(population: Population) -> pl.DataFrame:
    """Return the true diseases of each patient, whether or not any record shows them."""
    disease_states = population.disease_states.values()
    onset = np.column_stack([state.onset for state in disease_states])
    severity = np.column_stack([state.severity for state in disease_states])
    diagnosed = np.column_stack([state.diagnosed for state in disease_states])
    is_affected = onset <= population.observation_end[:, None]
    person, disease = np.nonzero(is_affected)
    return pl.DataFrame(
        {
            "person_id": person,
            "disease": pl.Series(list(population.disease_states)).gather(disease),
            "onset_date": omop_tables.to_date_series(onset[is_affected]),
            "severity": severity[is_affected].round(2),
            "diagnosable": diagnosed[is_affected],
        }
    )


def _simulate_chart_reviews(rng: Rng, config: PopulationConfig, population: Population) -> Tables:
    """Return labels from a simulated chart review with imperfect sensitivity and specificity."""
    tables_by_filename = {}
    for name, disease in config.diseases.items():
        if review := disease.review:
            is_positive = sample_test_results(
                rng, review, population.disease_states[name].onset <= population.observation_end
            )
            labels = {
                "person_id": np.arange(len(population)),
                "status": is_positive.astype(np.int8),
            }
            tables_by_filename[review.file] = pl.DataFrame(labels)
    return tables_by_filename
