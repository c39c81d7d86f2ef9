"""Builders of small cohorts whose records the test specifies."""

from collections import defaultdict
from datetime import date, timedelta

import numpy as np
import polars as pl

from housecall_models.shared.omop import RECORD_TABLES

BILLING_TYPE_CONCEPT_ID, PROBLEM_LIST_TYPE_CONCEPT_ID = 32821, 32840
DAY_0 = date(2020, 1, 1)
CONDITION_CONCEPT_ID, DRUG_CONCEPT_ID = 9001, 9002


class CohortBuilder:
    """Collects labels and records, and writes them as one partition."""

    def __init__(self, labels):
        self.labels = list(labels)
        self.tables = defaultdict(list)

    def add_record(self, person, table, concept, day=0, **columns):
        concept_column, date_column = RECORD_TABLES[table]
        record_date = None if day is None else DAY_0 + timedelta(int(day))
        row = {"person_id": int(person), concept_column: int(concept), date_column: record_date}
        self.tables[table].append(row | columns)

    def add_diagnosis(
        self, person, text, day=0, *, concept=0, type_concept_id=BILLING_TYPE_CONCEPT_ID
    ):
        columns = {"condition_source_value": text, "condition_type_concept_id": type_concept_id}
        self.add_record(person, "condition_occurrence", concept, day, **columns)

    def write(self, directory, *, first_id=0):
        directory.mkdir(parents=True, exist_ok=True)
        people = pl.DataFrame({"person_id": range(first_id, first_id + len(self.labels))})
        people.with_columns(year_of_birth=1950 + pl.col("person_id") % 40).write_csv(
            directory / "person.csv"
        )
        status = pl.Series(self.labels).cast(int)
        people.with_columns(status=status).write_csv(directory / "goldstandard.csv")
        for table, rows in self.tables.items():
            records = pl.DataFrame(rows, infer_schema_length=None)
            records.with_columns(pl.col("person_id") + first_id).write_csv(
                directory / f"{table}.csv"
            )
        return directory


def build_planted_cohort(is_case, *, seed=0, patient_count=800, label_error_rate=0.02):
    """Build a cohort whose labels follow the rule `is_case`. All other records are noise.

    `is_case` receives three masks: patients with the word "zebra" twice, patients with
    CONDITION_CONCEPT_ID, and patients with DRUG_CONCEPT_ID.
    """
    rng = np.random.default_rng(seed)
    word_counts = rng.choice(3, patient_count, p=[0.55, 0.2, 0.25])
    has_condition, has_drug = rng.random((2, patient_count)) < 0.25
    cohort = CohortBuilder(
        is_case(word_counts == 2, has_condition, has_drug)
        ^ (rng.random(patient_count) < label_error_rate)
    )
    for person in range(patient_count):
        for day in rng.integers(2000, size=word_counts[person]):
            cohort.add_diagnosis(person, rng.choice(["Zebra fever", "old ZEBRA", "zebra?"]), day)
        if has_condition[person]:
            cohort.add_diagnosis(person, "fever", concept=CONDITION_CONCEPT_ID)
        if has_drug[person]:
            cohort.add_record(person, "drug_exposure", DRUG_CONCEPT_ID)
        for concept in rng.integers(1, 401, size=12):
            cohort.add_record(person, "procedure_occurrence", concept, rng.integers(2000))
    return cohort
