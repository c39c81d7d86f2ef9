"""The built-in questions about hospital stays, against independent implementations."""

import io
import random
import sqlite3
import zipfile
from contextlib import closing
from datetime import date
from pathlib import Path

import polars as pl
import pytest

from housecall_data.questions.loading import load_question
from housecall_synth.population.config_loader import load_population_config
from housecall_synth.population.generator import write_population
from tests.support.cohort_harness import CohortHarness, build_death, build_stay
from tests.support.omop_factories import (
    CONDITION_TABLE,
    SplitHarness,
    build_record,
    get_date,
    read_csv_rows,
)
from tests.support.synth_helpers import assert_dates_within_lifetime, assert_keys_resolve
from tests.support.validation_harness import build_period, get_errors

SYNTHETIC_AS_OF_DATE = date(2020, 12, 31)
BILLING_TYPE_CONCEPT_ID = 32821
PERSON_IDS = range(1, 151)
# These SQLite queries share no code with the product. They define an admission and a discharge by
# the absence of another visit, whereas the product merges visits.
LABEL_QUERIES = {
    "readmission": """
        WITH discharges AS (
            SELECT DISTINCT person_id, end_date AS day FROM stays stay
            WHERE NOT EXISTS (SELECT 1 FROM stays other WHERE other.person_id = stay.person_id
                    AND other.start_date <= stay.end_date AND other.end_date > stay.end_date)
                AND NOT EXISTS (SELECT 1 FROM deaths WHERE deaths.person_id = stay.person_id
                    AND death_date <= stay.end_date)
        )
        SELECT person_id, day, EXISTS (
            SELECT 1 FROM stays WHERE stays.person_id = numbered.person_id
                AND start_date > day AND start_date <= date(day, '+30 days'))
        FROM (
            SELECT *, row_number() OVER (PARTITION BY person_id ORDER BY day) AS number
            FROM discharges
        ) numbered WHERE number <= 10 AND date(day, '+30 days') <= :as_of""",
    "hospital-mortality": """
        WITH admissions AS (
            SELECT DISTINCT person_id, start_date AS day, (
                SELECT min(end_date) FROM stays final WHERE final.person_id = stay.person_id
                    AND final.end_date >= stay.start_date AND NOT EXISTS (
                        SELECT 1 FROM stays other WHERE other.person_id = stay.person_id
                            AND other.start_date <= final.end_date
                            AND other.end_date > final.end_date)
            ) AS discharge_date
            FROM stays stay WHERE NOT EXISTS (
                SELECT 1 FROM stays other WHERE other.person_id = stay.person_id
                    AND other.start_date < stay.start_date AND other.end_date >= stay.start_date)
        )
        SELECT person_id, day, coalesce(death_date <= discharge_date, 0)
        FROM (
            SELECT *, row_number() OVER (PARTITION BY person_id ORDER BY day) AS number
            FROM admissions WHERE discharge_date > day
        ) LEFT JOIN deaths USING (person_id)
        WHERE number <= 10 AND discharge_date <= :as_of AND coalesce(death_date > day, 1)""",
}


def query_labels(question_name, visits_csv, deaths_csv, as_of):
    stays = pl.read_csv(visits_csv, infer_schema=False).filter(
        pl.col("visit_concept_id").is_in(["9201", "262"])
    )
    deaths = pl.read_csv(deaths_csv, infer_schema=False)
    with closing(sqlite3.connect(":memory:")) as db:
        db.executescript(
            """CREATE TABLE stays (person_id INT, start_date TEXT, end_date TEXT);
            CREATE INDEX stays_by_person ON stays (person_id);
            CREATE TABLE deaths (person_id INT PRIMARY KEY, death_date TEXT)"""
        )
        stay_rows = stays["person_id", "visit_start_date", "visit_end_date"].rows()
        db.executemany("INSERT INTO stays VALUES (?, ?, ?)", stay_rows)
        db.executemany("INSERT INTO deaths VALUES (?, ?)", deaths["person_id", "death_date"].rows())
        return sorted(db.execute(LABEL_QUERIES[question_name], {"as_of": str(as_of)}))


def list_labels(cohort):
    assert get_errors(cohort) == {}
    return [(item.person_id, str(item.index_date), int(item.status)) for item in cohort.samples]


@pytest.fixture(scope="module")
def hospital_export(tmp_path_factory):
    directory = tmp_path_factory.mktemp("hospital")
    config = load_population_config(Path("hospital"))
    write_population(directory, patient_count=2000, seed=3, population_config=config)
    return directory


@pytest.mark.parametrize(
    ("question_name", "prevalence_bounds"),
    [("readmission", (0.08, 0.25)), ("hospital-mortality", (0.02, 0.1))],
)
def test_labels_of_synthetic_data_equal_an_independent_query(
    hospital_export, tmp_path, question_name, prevalence_bounds
):
    cohort = CohortHarness(tmp_path, hospital_export, load_question(question_name), as_of=None)
    assert 0 <= (SYNTHETIC_AS_OF_DATE - cohort.as_of).days < 14
    expected_labels = query_labels(
        question_name,
        hospital_export / "visit_occurrence.csv",
        hospital_export / "death.csv",
        cohort.as_of,
    )
    assert list_labels(cohort) == expected_labels
    step = cohort.attrition[-1]
    assert step.samples > 1.3 * step.people > 1000
    assert prevalence_bounds[0] < step.cases / step.samples < prevalence_bounds[1]


def test_hospital_population_has_sound_keys_and_dates(hospital_export):
    assert_keys_resolve(hospital_export)
    assert_dates_within_lifetime(hospital_export)


def test_readmission_labels_of_synthea_equal_an_independent_query(shared_data, tmp_path):
    path, as_of = shared_data / "omop" / "Synthea27Nj_5.4.zip", date(2022, 9, 30)
    with zipfile.ZipFile(path) as archive:
        tables = [io.BytesIO(archive.read(name)) for name in ("VISIT_OCCURRENCE.csv", "DEATH.csv")]
    expected_labels = query_labels("readmission", *tables, as_of)
    cohort = CohortHarness(tmp_path, path, load_question("readmission"), as_of=as_of)
    assert list_labels(cohort) == expected_labels
    assert (len(expected_labels), sum(label for *_, label in expected_labels)) == (13, 1)


def generate_visits(rng, first_day, last_day, max_count):
    """Return `(person_id, concept_id, start_day, duration_days)` for random visits."""
    return [
        (person_id, concept_id, rng.randint(first_day, last_day), rng.randint(0, 9))
        for person_id in PERSON_IDS
        for concept_id in rng.choices([9201, 9201, 262, 9202], k=rng.randint(0, max_count))
    ]


def build_hospital_records(future_seed):
    """Return records that are the same up to BASE_DATE for every `future_seed`.

    The seed decides the later visits, the deaths, the ends of observation, and the end and the
    discharge diagnosis of each visit that is in progress on BASE_DATE.
    """
    rng = random.Random(future_seed)
    visits = generate_visits(random.Random(0), -30, 0, 5) + generate_visits(rng, 1, 40, 3)
    records = [build_period(person_id, rng.randint(1, 60)) for person_id in PERSON_IDS]
    records += [
        build_death(person_id, rng.randint(1, 9)) for person_id in rng.sample(PERSON_IDS, 30)
    ]
    for visit_id, (person_id, concept_id, start_day, duration_days) in enumerate(visits, start=1):
        is_open = start_day + duration_days > 0
        end_day = max(start_day, 1) + rng.randint(0, 9) if is_open else start_day + duration_days
        end_concept_id = 400 + end_day
        columns = {"visit_occurrence_id": visit_id}
        records += [
            build_stay(
                person_id,
                start_day,
                end_day,
                concept_id,
                discharge_to_concept_id=end_concept_id,
                **columns,
            ),
            build_record(CONDITION_TABLE, person_id, 300, start_day, **columns),
            build_record(
                CONDITION_TABLE,
                person_id,
                end_concept_id,
                start_day,
                condition_type_concept_id=BILLING_TYPE_CONCEPT_ID,
                **columns,
            ),
        ]
    return records


def read_past_samples(split_directory):
    """Return the directory and the rows of each sample whose index date is at most BASE_DATE."""
    samples = {
        row["person_id"]: {"source_id": row["source_person_id"], "index_date": row["index_date"]}
        for row in read_csv_rows(split_directory / "samples.csv")
        if row["index_date"] <= str(get_date(0))
    }
    for path in split_directory.glob("*/**/*.csv"):
        for row in read_csv_rows(path) if path.name != "goldstandard.csv" else ():
            if sample := samples.get(row.get("person_id")):
                # Row ids count the rows of other samples too.
                values = {
                    name: value
                    for name, value in row.items()
                    if not name.endswith(("_occurrence_id", "_period_id"))
                }
                sample.setdefault(str(path.relative_to(split_directory)), []).append(values)
    return samples


@pytest.mark.parametrize("question_name", LABEL_QUERIES)
def test_later_records_change_only_the_label_of_each_sample(tmp_path, question_name):
    splits = [
        SplitHarness(
            tmp_path / str(seed),
            build_hospital_records(seed),
            load_question(question_name),
            as_of=get_date(100),
        )
        for seed in (1, 2)
    ]
    first_samples, second_samples = (read_past_samples(split.directory) for split in splits)
    assert first_samples == second_samples
    assert len(first_samples) > len(PERSON_IDS)
    file_names = {key for sample in first_samples.values() for key in sample}
    assert {"training/person.csv", "evaluation/batch-2/visit_occurrence.csv"} <= file_names
    first_labels, second_labels = (split.labels for split in splits)
    assert any(first_labels[int(key)] != second_labels[int(key)] for key in first_samples)
