import json

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from housecall_core.errors import InputError
from housecall_core.omop import PRIMARY_TABLE_COLUMNS
from housecall_synth.population.config_loader import load_population_config
from housecall_synth.population.generator import write_population
from housecall_synth.writer import FileFormat
from tests.support.synth_helpers import (
    assert_dates_within_lifetime,
    assert_keys_resolve,
    assert_required_fields_are_filled,
    hash_files,
    read_table,
    run_housecall,
)

NEW_DISEASE_TOML = """
[concepts.Condition]
migraine = { id = 2000900001, name = "Migraine" }

[diseases.migraine]
chance = 0.3
risks = { female = 2.0 }
care = [{ per_year = 2, records = { migraine = 0.8, ibuprofen = 0.5 } }]
"""


def test_keys_resolve(population):
    assert_keys_resolve(population)
    concept_ids = {0, None, *read_table(population, "concept")["concept_id"]}
    for table in (*PRIMARY_TABLE_COLUMNS, "concept_ancestor"):
        for column in read_table(population, table).select(pl.selectors.ends_with("concept_id")):
            assert set(column.unique()) <= concept_ids, column.name


def test_no_record_precedes_birth_or_follows_death(population):
    assert len(read_table(population, "death")) > 1000
    assert_dates_within_lifetime(population)


def test_required_fields_agree_with_the_specification(population, shared_data):
    assert_required_fields_are_filled(population, shared_data)


def test_real_concepts_have_their_published_names(population, shared_data):
    published = pl.read_csv(shared_data / "concepts.csv", infer_schema_length=1000)
    joined = read_table(population, "concept").join(published, on="concept_id")
    assert len(joined) > 100
    assert (joined["concept_name"] == joined["concept_name_right"]).all()


@pytest.mark.parametrize("file_format", FileFormat)
def test_a_seed_gives_the_same_bytes_on_any_number_of_cores(tmp_path, file_format):
    for threads in ("1", "7"):
        options = ("--patients", 12_000, "--seed", 3, "--format", file_format, "--json")
        result = run_housecall("synth", tmp_path / threads, *options, POLARS_MAX_THREADS=threads)
        assert json.loads(result.stdout)["tables"]["person"] == {"rows": 12_000}
    assert hash_files(tmp_path / "1") == hash_files(tmp_path / "7")


def test_both_formats_have_the_same_rows_and_another_seed_differs(tmp_path):
    write_population(tmp_path / "csv", patient_count=300, seed=0)
    write_population(
        tmp_path / "parquet", patient_count=300, seed=0, file_format=FileFormat.PARQUET
    )
    write_population(tmp_path / "other", patient_count=300, seed=1)
    for table in PRIMARY_TABLE_COLUMNS:
        csv_rows, parquet_rows = (
            read_table(tmp_path / "csv", table),
            read_table(tmp_path / "parquet", table),
        )
        assert_frame_equal(csv_rows.cast(parquet_rows.schema), parquet_rows)
        assert not csv_rows.equals(read_table(tmp_path / "other", table))


def test_one_patient_gives_a_valid_data_set(tmp_path):
    assert write_population(tmp_path, patient_count=1, seed=0)["visit_occurrence"] >= 1
    assert_keys_resolve(tmp_path)


def test_every_patient_has_a_visit_and_visit_counts_are_heavy_tailed(population):
    visits = read_table(population, "visit_occurrence")["person_id"].value_counts()["count"]
    assert len(visits) == len(read_table(population, "person"))
    assert visits.quantile(0.99) > 7 * visits.median()


def test_lab_values_have_units_and_missing_values(population):
    heart_rates = read_table(population, "measurement").filter(measurement_concept_id=3027018)
    assert set(heart_rates["unit_concept_id"]) == {8541}
    assert 0.01 < heart_rates["value_as_number"].null_count() / len(heart_rates) < 0.05
    assert 70 < heart_rates["value_as_number"].median() < 80


def test_covid_tests_and_new_codes_first_appear_in_2020(population):
    rows = read_table(population, "measurement")
    months = rows.filter(measurement_concept_id=706163)["measurement_date"].dt.strftime("%Y-%m")
    assert months.min() == "2020-02"
    assert (months == "2020-11").sum() > 2 * (months == "2020-03").sum()
    first_dates = rows.group_by("measurement_concept_id").agg(pl.min("measurement_date"))
    assert (first_dates["measurement_date"].dt.year() == 2020).mean() > 0.3


def test_visit_counts_differ_by_race(population):
    visits = read_table(population, "visit_occurrence").group_by("person_id").len()
    people = read_table(population, "person").join(visits, on="person_id")
    mean_visit_counts = dict(people.group_by("race_concept_id").agg(pl.mean("len")).rows())
    assert mean_visit_counts[8552] < 0.8 * mean_visit_counts[8527]


def test_some_fibrosis_is_undiagnosed_and_pneumonitis_is_more_common(population):
    truth = read_table(population, "truth")
    affected = set(truth.filter(disease="pulmonary_fibrosis")["person_id"])
    conditions = read_table(population, "condition_occurrence")
    diagnosed = set(conditions.filter(condition_concept_id=45763750)["person_id"])
    assert diagnosed < affected
    assert 0.2 < 1 - len(diagnosed) / len(affected) < 0.6
    assert len(truth.filter(disease="pneumonitis")) > 5 * len(affected)


def test_fibrosis_differs_from_pneumonitis_in_order_and_co_occurrence_but_not_counts(population):
    concepts = dict(read_table(population, "concept")["concept_name", "concept_id"].rows())
    code, day = pl.col("condition_concept_id"), pl.col("condition_start_date")
    cough, dyspnea, crackles, clubbing = (
        code == concepts[name] for name in ("Cough", "Dyspnea", "Lung crackles", "Finger clubbing")
    )
    truth = read_table(population, "truth").filter(
        pl.col("disease").is_in(["pulmonary_fibrosis", "pneumonitis"]),
        pl.col("onset_date").dt.year() >= 2016,
    )
    early_records = read_table(population, "condition_occurrence").join(truth, on="person_id")
    early_records = early_records.filter(
        (day - pl.col("onset_date")).dt.total_days().is_between(0, 420)
    )
    people = early_records.group_by("disease", "person_id").agg(
        coughs=cough.sum(),
        signs=(crackles | clubbing).sum(),
        cough_first=day.filter(cough).mean() < day.filter(dyspnea).mean(),
        together=day.filter(crackles).min() == day.filter(clubbing).min(),
    )
    pneumonitis, fibrosis = people.group_by("disease").mean().sort("disease").rows(named=True)
    for count in ("coughs", "signs"):
        assert fibrosis[count] == pytest.approx(pneumonitis[count], rel=0.25)
    for pattern in ("cough_first", "together"):
        assert pneumonitis[pattern] < 0.2 and fibrosis[pattern] > 0.8


def test_the_word_rheumatoid_also_occurs_in_patients_without_the_disease(population):
    rows = read_table(population, "condition_occurrence")
    rows = rows.filter(pl.col("condition_source_value").str.contains("(?i)rheumatoid"))
    affected = read_table(population, "truth").filter(disease="rheumatoid_arthritis")["person_id"]
    assert 0.2 < rows["person_id"].unique().is_in(affected.implode()).mean() < 0.8
    assert rows["condition_type_concept_id"].n_unique() == 3


def test_world_file_adds_a_disease(tmp_path):
    (tmp_path / "migraine.toml").write_text(NEW_DISEASE_TOML)
    output_directory = tmp_path / "out"
    result = run_housecall(
        "synth", output_directory, "--patients", 1000, "--world", tmp_path / "migraine.toml"
    )
    assert result.returncode == 0, result.stderr
    affected = read_table(output_directory, "condition_occurrence").filter(
        condition_concept_id=2000900001
    )
    genders = read_table(output_directory, "person").join(affected, on="person_id", how="semi")[
        "gender_concept_id"
    ]
    assert (genders == 8532).mean() > 0.65


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        ("chance = 0.3", "chance = 3", "diseases.migraine.chance"),
        ("ibuprofen", "ibuprofin", "'ibuprofin' is not a concept"),
        ("female", "woman", "'woman' is not a trait"),
        ("per_year = 2,", "", "either chance or per_year"),
        ("2000900001", "8507", "8507 is defined twice"),
        ("[diseases.migraine]", "[diseases.migraine", "not valid TOML"),
    ],
)
def test_invalid_disease_error_names_the_file_and_the_problem(
    tmp_path, original, replacement, message
):
    (tmp_path / "bad.toml").write_text(NEW_DISEASE_TOML.replace(original, replacement))
    with pytest.raises(InputError, match=rf"bad\.toml.*{message}"):
        load_population_config(tmp_path / "bad.toml")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--patients", 0], "1 to 10,000,000 patients"),
        (["--patients", 10**12], "1 to 10,000,000 patients"),
        (["--patients", 5, "--seed", -1], "seed must be 0 or more"),
        (["--patients", 5, "--format", "xlsx"], "xlsx"),
        (["--like", "absent.json"], "absent.json is not a file"),
        ([], "--patients"),
    ],
)
def test_invalid_option_is_reported_and_nothing_is_written(tmp_path, options, message):
    result = run_housecall("synth", tmp_path / "out", *options)
    assert result.returncode != 0
    assert message in result.stderr and "Traceback" not in result.stderr
    assert not list(tmp_path.iterdir())


def test_non_empty_directory_is_not_overwritten(tmp_path):
    (tmp_path / "person.csv").write_text("existing")
    with pytest.raises(InputError, match="already exists"):
        write_population(tmp_path, patient_count=10, seed=0)
    assert (tmp_path / "person.csv").read_text() == "existing"


def test_interrupted_run_leaves_no_files(tmp_path):
    def interrupt(_patient_count):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_population(tmp_path / "out", patient_count=100, seed=0, advance_progress=interrupt)
    assert not list(tmp_path.iterdir())
