"""Factories for exports in which a patient has several samples, and readers of their splits."""

import polars as pl

from tests.support.omop_factories import (
    BLEED_CONCEPT_ID,
    COLD_CONCEPT_ID,
    CONDITION_TABLE,
    DRUG_CONCEPT_ID,
    DRUG_TABLE,
    INDEX_TOML,
    OTHER_DRUG_CONCEPT_ID,
    VISIT_TABLE,
    build_question,
    build_record,
    get_date,
)

SAMPLE_INTERVAL_DAYS = 20
LAST_DAY = 200
AS_OF_DATE = get_date(LAST_DAY)
# A patient's Nth sample is the first to have the concept `SAMPLE_CONCEPT_ID + N`.
SAMPLE_CONCEPT_ID = 500
_OUTCOME_TOML = (
    f'table = "{CONDITION_TABLE}", concepts = [{BLEED_CONCEPT_ID}], days = [1, 10], '
    'already_present = "history"'
)


def build_sample_question(extra_toml="split.evaluation_share = 0.5", *, index='record = "each"'):
    return build_question(extra_toml, index=f"{INDEX_TOML}, {index}", outcome=_OUTCOME_TOML)


def list_samples(patient_count):
    """Return the source id, sample number, index day and label of each sample."""
    return [
        (
            source_id,
            number,
            source_id + SAMPLE_INTERVAL_DAYS * (number - 1),
            int((source_id + number) % 5 == 0),
        )
        for source_id in range(1, patient_count + 1)
        for number in range(1, 2 + source_id % 3)
    ]


def build_sample_records(patient_count=120, *, max_sample_number=3):
    """Return the records of `list_samples`, up to each patient's sample `max_sample_number`."""
    records = []
    for source_id, number, day, label in list_samples(patient_count):
        if number > max_sample_number:
            continue
        visit_id = 10 * source_id + number
        visit = {"visit_occurrence_id": visit_id}
        records += [
            build_record(
                VISIT_TABLE,
                source_id,
                9202,
                day,
                preceding_visit_occurrence_id=visit_id - 1,
                **visit,
            ),
            build_record(DRUG_TABLE, source_id, DRUG_CONCEPT_ID, day, **visit),
            build_record(CONDITION_TABLE, source_id, SAMPLE_CONCEPT_ID + number, day, **visit),
        ]
        if label:
            records.append(build_record(CONDITION_TABLE, source_id, BLEED_CONCEPT_ID, day + 5))
    # Daily records of a patient without a sample extend the tables to the as-of date.
    for day in range(LAST_DAY + 1):
        records += [
            build_record(VISIT_TABLE, 0, 9202, day, visit_occurrence_id=100_000 + day),
            build_record(DRUG_TABLE, 0, OTHER_DRUG_CONCEPT_ID, day),
            build_record(CONDITION_TABLE, 0, COLD_CONCEPT_ID, day),
        ]
    return records


def read_rows(path):
    return pl.read_csv(path, try_parse_dates=True)


def read_files(directory):
    """Return the content of each file under `directory`, by relative path."""
    return {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file()
    }
