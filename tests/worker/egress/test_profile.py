"""A profile reveals nothing about an individual, and is the same for the same data."""

import json
import shutil
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from housecall_core.errors import InputError
from housecall_data.profiling.service import compute_dataset_counts
from housecall_data.workspace import open_workspace
from housecall_synth.population.generator import write_population
from housecall_synth.twin.generator import write_twin
from housecall_worker.egress.profile import build_profile
from tests.support.synth_helpers import compute_profile, read_table, run_housecall

HEART_RATE_CONCEPT_ID = 3027018
# The ids of concepts that exactly 100 and 101 people have.
RARE_CONCEPT_ID, COMMON_CONCEPT_ID = 77_100_100, 77_100_101


def write_small_export(directory, values):
    """Write an export with one person for each of `values`, which is their heart rate."""
    people = pl.DataFrame({"person_id": range(len(values))})
    people.with_columns(year_of_birth=1970).write_csv(directory / "person.csv")
    people.with_columns(
        measurement_concept_id=HEART_RATE_CONCEPT_ID,
        measurement_date=pl.lit("2020-01-01"),
        value_as_number=pl.Series(values, dtype=pl.Float64),
    ).write_csv(directory / "measurement.csv")
    return directory


def find_concept(profile, table, concept_id):
    return next(
        (concept for concept in profile.tables[table].concepts if concept.id == concept_id), None
    )


def iterate_counts(value, key=None):
    """Yield every count in a profile's JSON."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from iterate_counts(item, name)
    elif isinstance(value, list):
        for item in value:
            yield from [item[2]] if isinstance(item, list) else iterate_counts(item)
    elif isinstance(value, int) and key not in ("id", "housecall_profile"):
        yield value


@pytest.fixture(scope="module")
def export_with_outliers(tmp_path_factory):
    """Return an export with rare concepts, source text, and one person with extreme values."""
    directory = tmp_path_factory.mktemp("planted")
    write_population(directory, patient_count=2000, seed=5)
    conditions = read_table(directory, "condition_occurrence")
    measurements = read_table(directory, "measurement")
    first_conditions = conditions.unique("person_id", keep="first", maintain_order=True)
    added_conditions = [
        first_conditions.head(person_count).with_columns(
            condition_concept_id=pl.lit(concept_id, pl.Int64),
            condition_source_value=pl.lit("Seen by Dr Zebedee"),
        )
        for person_count, concept_id in (
            (100, RARE_CONCEPT_ID),
            (100, RARE_CONCEPT_ID),
            (101, COMMON_CONCEPT_ID),
        )
    ]
    pl.concat([conditions, *added_conditions]).write_csv(directory / "condition_occurrence.csv")
    outlier_measurements = measurements.filter(measurement_concept_id=HEART_RATE_CONCEPT_ID)[
        [0] * 30_000
    ].with_columns(value_as_number=98765.0, value_as_concept_id=pl.lit(RARE_CONCEPT_ID, pl.Int64))
    pl.concat([measurements, outlier_measurements]).write_csv(directory / "measurement.csv")
    people = read_table(directory, "person")
    people[0, "year_of_birth"] = 1881
    people.write_csv(directory / "person.csv")
    return directory


@pytest.fixture(scope="module")
def profile(export_with_outliers):
    return compute_profile(export_with_outliers)


def test_concept_needs_more_than_100_people_regardless_of_its_record_count(profile):
    assert find_concept(profile, "condition_occurrence", COMMON_CONCEPT_ID)
    assert str(RARE_CONCEPT_ID) not in profile.to_formatted_json()


def test_extreme_values_of_one_person_are_not_in_the_profile(profile):
    heart_rates = find_concept(profile, "measurement", HEART_RATE_CONCEPT_ID)
    assert 30 < heart_rates.values[0].low < heart_rates.values[-1].high < 130
    assert heart_rates.records < 25_000
    assert profile.rows_per_person[-1].high < 2000
    assert profile.born[0].low >= 1920


def test_no_source_text_or_local_name_is_in_the_profile(profile):
    text = profile.to_formatted_json()
    assert "Heart rate" in text and '"id": 2100000000' in text
    assert "Zebedee" not in text and "Local condition" not in text


def test_rare_concepts_and_outliers_are_not_in_the_twin(profile, tmp_path):
    write_twin(tmp_path, profile, patient_count=profile.people, seed=0)
    concepts = set(read_table(tmp_path, "condition_occurrence")["condition_concept_id"])
    assert COMMON_CONCEPT_ID in concepts and RARE_CONCEPT_ID not in concepts
    heart_rates = read_table(tmp_path, "measurement").filter(
        measurement_concept_id=HEART_RATE_CONCEPT_ID
    )
    assert heart_rates["value_as_number"].max() < 130
    assert heart_rates["value_as_number"].median() == pytest.approx(75, abs=3)
    assert set(heart_rates["unit_concept_id"]) == {8541}
    assert 0.01 < heart_rates["value_as_number"].null_count() / len(heart_rates) < 0.06


def test_every_count_is_a_multiple_of_twenty(profile):
    counts = list(iterate_counts(json.loads(profile.to_formatted_json())))
    assert len(counts) > 1000
    assert all(count >= 20 and count % 20 == 0 for count in counts)


def test_differencing_two_profiles_does_not_reveal_the_concepts_of_an_added_person(tmp_path):
    with open_workspace(tmp_path) as workspace:
        counts = compute_dataset_counts(write_small_export(tmp_path, [70] * 510), workspace)
    table = counts.tables["measurement"]

    def get_published_count(person_count, concept_person_count):
        concept = replace(
            table.concepts[0], person_count=concept_person_count, record_count=concept_person_count
        )
        tables = {"measurement": replace(table, concepts=[concept])}
        profile = build_profile(replace(counts, person_count=person_count, tables=tables))
        return profile.tables["measurement"].concepts[0].people

    # With rounding alone, 510 would increase exactly when the new person has the concept.
    sizes = range(1000, 1800, 2)
    increase_rate_with_concept, increase_rate_without_concept = (
        np.mean(
            [
                get_published_count(size + 1, 510 + added_count) > get_published_count(size, 510)
                for size in sizes
            ]
        )
        for added_count in (1, 0)
    )
    assert increase_rate_without_concept > 0.15
    assert increase_rate_with_concept < 1.6 * increase_rate_without_concept


@settings(max_examples=15)
@given(st.lists(st.floats(-1e9, 1e9) | st.floats(-12, 12) | st.integers(-12, 12), min_size=25))
def test_at_least_11_people_are_in_or_beyond_each_outer_bin(tmp_path_factory, distinct_values):
    values = np.repeat(np.array(distinct_values, dtype=float), 5).round(6)
    profile = compute_profile(write_small_export(tmp_path_factory.mktemp("values"), values))
    bins = find_concept(profile, "measurement", HEART_RATE_CONCEPT_ID).values
    assert (values <= bins[0].high).sum() >= 11
    assert (values >= bins[-1].low - 1e-3 * abs(bins[-1].low)).sum() >= 11


def test_command_writes_the_same_file_for_the_same_data(export_with_outliers, profile, tmp_path):
    result = run_housecall(
        "data", "profile", export_with_outliers, "--out", tmp_path / "profile.json", "--json"
    )
    assert json.loads(result.stdout)["people"] == profile.people
    assert (tmp_path / "profile.json").read_text() == profile.to_formatted_json()


def test_export_with_too_few_people_is_rejected_and_nothing_is_written(tmp_path):
    export_directory = write_small_export(tmp_path, [70] * 100)
    result = run_housecall("data", "profile", export_directory, "--out", tmp_path / "profile.json")
    assert result.returncode == 1 and "more than 100 people" in result.stderr
    assert not (tmp_path / "profile.json").exists()


def test_partition_with_few_cases_is_rejected(small_split, tmp_path):
    split = shutil.copytree(small_split, tmp_path / "split")
    gold_standard = read_table(split / "evaluation", "goldstandard")
    few_cases = gold_standard.with_columns(status=(pl.int_range(pl.len()) < 10).cast(pl.Int8))
    few_cases.write_csv(split / "evaluation" / "goldstandard.csv")
    with pytest.raises(InputError, match="evaluation partition has fewer than 11 cases"):
        compute_profile(split)


@pytest.mark.parametrize("patient_count", [1, 300])
@pytest.mark.parametrize("tables", [["person"], ["person", "measurement"]])
def test_twin_of_a_minimal_export_has_the_same_tables(tmp_path_factory, tables, patient_count):
    export_directory = write_small_export(tmp_path_factory.mktemp("bare"), [0] * 150)
    if "measurement" not in tables:
        (export_directory / "measurement.csv").unlink()
    twin_directory = tmp_path_factory.mktemp("twin")
    row_counts = write_twin(
        twin_directory, compute_profile(export_directory), patient_count=patient_count, seed=0
    )
    assert set(row_counts) == {*tables, "observation_period", "concept"}
    assert all(row_counts[table] == patient_count for table in tables)
