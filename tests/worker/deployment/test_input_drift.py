"""The drift between the tables that trained a model and new tables."""

import numpy as np
import polars as pl
import pytest

from housecall_core.omop import PRIMARY_TABLE_COLUMNS
from housecall_worker.deployment.input_drift import compare_profiles, profile_tables

GLUCOSE_ID = 3004501


def write_tables(directory, seed, *, count=2000, birth_year=1960, unit_factor=1, code_offset=0):
    """Write a population with 200 conditions of differing prevalence, and one measurement."""
    rng = np.random.default_rng(seed)
    person_ids = np.arange(count) + seed * 10**6
    person_indexes, concept_ids = np.nonzero(rng.random((count, 200)) < 0.5 / np.arange(1, 201))
    columns_by_table = {
        "person": {
            "person_id": person_ids,
            "year_of_birth": birth_year + rng.integers(-20, 20, count),
            "gender_concept_id": rng.choice([8507, 8532], count),
        },
        "condition_occurrence": {
            "person_id": person_ids[person_indexes],
            "condition_concept_id": np.where(concept_ids == 0, code_offset, concept_ids),
        },
        "measurement": {
            "person_id": person_ids,
            "measurement_concept_id": GLUCOSE_ID,
            "value_as_number": rng.normal(100, 20, count) * unit_factor,
        },
    }
    directory.mkdir()
    for table, names in PRIMARY_TABLE_COLUMNS.items():
        frames = [pl.DataFrame(schema=names), pl.DataFrame(columns_by_table.get(table))]
        pl.concat(frames, how="diagonal_relaxed").write_csv(directory / f"{table}.csv")
    index_dates = pl.DataFrame({"person_id": person_ids, "index_date": "2020-06-01"})
    index_dates.write_csv(directory / "index_dates.csv")
    return directory


def measure_drift(tmp_path, **options):
    training = profile_tables([write_tables(tmp_path / "training", 0)])
    batches = [write_tables(tmp_path / f"batch-{seed}", seed, **options) for seed in (1, 2)]
    return compare_profiles(
        training, profile_tables(batches), version_name="v1", concept_names={GLUCOSE_ID: "Glucose"}
    )


@pytest.mark.parametrize("count", [1, 15, 3000])
def test_the_same_population_has_no_shift(tmp_path, count):
    assert measure_drift(tmp_path, count=count).shifts == []


def test_changes_of_unit_code_and_age_are_reported_largest_first(tmp_path):
    drift = measure_drift(tmp_path, birth_year=1950, unit_factor=1 / 18, code_offset=777)
    assert (drift.new_concepts, drift.lost_concepts) == (1, 1)
    glucose, *codes, age = drift.shifts
    assert (glucose.concept_name, glucose.statistic) == ("Glucose", "median")
    assert (glucose.training, glucose.new) == pytest.approx((100, 100 / 18), rel=0.02)
    assert {(code.concept_id, round(code.training, 1), round(code.new, 1)) for code in codes} == {
        (0, 0.5, 0),
        (777, 0, 0.5),
    }
    assert (age.source, age.new - age.training) == ("age", pytest.approx(10, abs=1.5))
