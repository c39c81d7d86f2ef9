"""Splitting an export in which a patient has several samples."""

import random
from datetime import timedelta

import polars as pl
import pytest

from housecall_data import workspace
from housecall_data.readers.omop_export import OmopExport
from housecall_data.splitting import external_sort, keyed_ids, patient_rows
from housecall_data.splitting.layout import list_batch_directories, open_partition
from housecall_data.splitting.prediction_batches import write_prediction_batches
from housecall_data.splitting.service import split_export
from tests.support.omop_factories import (
    BASE_DATE,
    CONDITION_TABLE,
    DRUG_TABLE,
    VISIT_TABLE,
    get_date,
    write_export,
)
from tests.support.sample_factories import (
    AS_OF_DATE,
    SAMPLE_CONCEPT_ID,
    build_sample_question,
    build_sample_records,
    list_samples,
    read_files,
    read_rows,
)

PATIENT_COUNT = 30
BATCH_NAMES = ["batch-1", "batch-2", "batch-3"]


def split_records(directory, records, question=None):
    export = write_export(directory / "export", records, is_minimal=True)
    return split_export(
        export, question or build_sample_question(), directory / "split", as_of=AS_OF_DATE
    )


@pytest.fixture(scope="module")
def written_split(tmp_path_factory):
    directory = tmp_path_factory.mktemp("batches")
    return directory / "split", split_records(directory, build_sample_records(PATIENT_COUNT))


@pytest.fixture
def split(written_split):
    return written_split[0]


def list_table_directories(split):
    return [split / "training", *list_batch_directories(split / "evaluation")]


def test_each_sample_has_its_own_id_and_label(split):
    samples = read_rows(split / "samples.csv")
    assert samples.columns == ["person_id", "source_person_id", "index_date"]
    labels = pl.concat(
        read_rows(split / partition / "goldstandard.csv").select("person_id", "status")
        for partition in ("training", "evaluation")
    )
    assert len(labels) == labels["person_id"].n_unique() == len(samples)
    assert sorted(samples.join(labels, on="person_id").drop("person_id").rows()) == [
        (source_id, get_date(day), label)
        for source_id, _, day, label in list_samples(PATIENT_COUNT)
    ]


def test_batch_has_each_evaluation_patients_nth_sample(split):
    assert sorted(path.name for path in (split / "evaluation").iterdir()) == [
        *BATCH_NAMES,
        "goldstandard.csv",
    ]
    samples = read_rows(split / "samples.csv")
    training_samples = samples.join(read_rows(split / "training/person.csv"), on="person_id")
    for batch_number, name in enumerate(BATCH_NAMES, start=1):
        index_dates = read_rows(split / "evaluation" / name / "index_dates.csv")
        assert index_dates.columns == ["person_id", "index_date"]
        assert index_dates["person_id"].is_sorted()
        assert index_dates["person_id"].equals(
            read_rows(split / "evaluation" / name / "person.csv")["person_id"]
        )
        batch = index_dates.join(samples, on=["person_id", "index_date"])
        assert sorted(batch.select("source_person_id", "index_date").rows()) == [
            (source_id, get_date(day))
            for source_id, number, day, _ in list_samples(PATIENT_COUNT)
            if number == batch_number and source_id not in training_samples["source_person_id"]
        ]
        assert not (split / "evaluation" / name / "goldstandard.csv").exists()


def test_each_history_ends_on_its_own_index_date(split):
    records = build_sample_records(PATIENT_COUNT)
    conditions = pl.concat(
        read_rows(directory / f"{CONDITION_TABLE}.csv")
        for directory in list_table_directories(split)
    )
    for person_id, source_id, index_date in read_rows(split / "samples.csv").rows():
        actual = conditions.filter(person_id=person_id)
        assert actual.select("condition_start_date", "condition_concept_id").rows() == sorted(
            (row["condition_start_date"], row["condition_concept_id"])
            for table, row in records
            if table == CONDITION_TABLE
            and row["person_id"] == source_id
            and row["condition_start_date"] <= index_date
        )


def test_row_ids_restart_in_each_batch_and_refer_to_the_samples_own_visits(split):
    for directory in list_table_directories(split):
        for table in (VISIT_TABLE, DRUG_TABLE, CONDITION_TABLE):
            row_ids = read_rows(directory / f"{table}.csv")[f"{table}_id"].to_list()
            assert row_ids == list(range(1, len(row_ids) + 1))
        visits = read_rows(directory / f"{VISIT_TABLE}.csv")
        drugs = read_rows(directory / f"{DRUG_TABLE}.csv")
        assert drugs.select(
            "person_id", "visit_occurrence_id", "drug_exposure_start_date"
        ).rows() == (visits.select("person_id", "visit_occurrence_id", "visit_start_date").rows())
        expected_ids = visits.select(pl.col("visit_occurrence_id").shift().over("person_id"))
        assert visits["preceding_visit_occurrence_id"].to_list() == expected_ids[:, 0].to_list()


@pytest.mark.parametrize("name", ["training/index_dates.csv", "evaluation/goldstandard.csv"])
def test_patient_id_is_the_id_of_the_patients_first_sample(split, name):
    samples = read_rows(split / "samples.csv").sort("index_date")
    samples = samples.with_columns(expected=pl.first("person_id").over("source_person_id"))
    rows = read_rows(split / name).join(samples, on="person_id")
    assert rows["patient_id"].to_list() == rows["expected"].to_list()
    assert rows["patient_id"].n_unique() < len(rows)


def test_summary_counts_samples_and_patients(written_split):
    split, summary = written_split
    labels = read_rows(split / "evaluation/goldstandard.csv")
    assert summary.evaluation.model_dump() == {
        "people": labels["patient_id"].n_unique(),
        "cases": labels["status"].sum(),
        "samples": len(labels),
        "people_with_case": labels.filter(status=1)["patient_id"].n_unique(),
        "batches": 3,
    }
    assert summary.evaluation.prevalence == labels["status"].mean()
    assert summary.training.people + summary.evaluation.people == PATIENT_COUNT


def test_every_directory_has_the_dictionary_of_the_first_training_samples(split):
    [content] = {
        (path / "data_dictionary.csv").read_bytes() for path in list_table_directories(split)
    }
    concept_ids = pl.read_csv(content)["concept_id"]
    assert SAMPLE_CONCEPT_ID + 1 in concept_ids
    assert SAMPLE_CONCEPT_ID + 2 not in concept_ids


def test_deleting_later_samples_leaves_the_first_batch_the_same(tmp_path, monkeypatch):
    # With few ids to choose from, many samples collide.
    monkeypatch.setattr(keyed_ids, "KEYED_ID_RANGE", range(1000, 1090))
    split_records(tmp_path / "all", build_sample_records(PATIENT_COUNT))
    split_records(tmp_path / "first", build_sample_records(PATIENT_COUNT, max_sample_number=1))
    [directory] = list_batch_directories(tmp_path / "first/split/evaluation")
    assert read_files(directory) == read_files(tmp_path / "all/split/evaluation/batch-1")


def test_row_order_and_spilling_to_disk_leave_the_split_the_same(split, tmp_path, monkeypatch):
    monkeypatch.setattr(workspace, "_STREAM_BATCH_ROW_COUNT", 100)
    monkeypatch.setattr(patient_rows, "_BUCKET_CSV_SIZE_BYTES", 5000)
    monkeypatch.setattr(external_sort, "_SPILL_THRESHOLD_BYTES", 200)
    records = build_sample_records(PATIENT_COUNT)
    random.Random(0).shuffle(records)
    split_records(tmp_path, records)
    assert read_files(tmp_path / "split") == read_files(split)


def test_question_with_one_sample_for_a_patient_has_no_batches(tmp_path):
    question = build_sample_question(index='record = "first"')
    summary = split_records(tmp_path, build_sample_records(PATIENT_COUNT), question)
    assert sorted(path.name for path in (tmp_path / "split").iterdir()) == [
        "evaluation",
        "training",
    ]
    assert summary.evaluation.model_dump().keys() == {"people", "cases"}
    training = read_rows(tmp_path / "split/training/index_dates.csv")
    evaluation = read_rows(tmp_path / "split/evaluation/index_dates.csv")
    assert training["patient_id"].to_list() == training["person_id"].to_list()
    assert sorted([*training.drop("patient_id").rows(), *evaluation.rows()]) == [
        (source_id, BASE_DATE + timedelta(source_id)) for source_id in range(1, PATIENT_COUNT + 1)
    ]


def test_open_partition_reads_all_batches(written_split, tmp_path):
    split, summary = written_split
    with workspace.open_workspace(tmp_path) as opened_workspace:
        export = open_partition(split / "evaluation", opened_workspace)
        [(sample_count,)] = export.query_table("person", "SELECT count(*) FROM @rows").fetchall()
    assert sample_count == summary.evaluation.samples


def test_prediction_batches_equal_the_evaluation_batches(split, tmp_path):
    samples = read_rows(split / "samples.csv")
    samples = samples.join(read_rows(split / "training/person.csv"), on="person_id", how="anti")
    source_ids = {0, *samples["source_person_id"]}
    records = build_sample_records(PATIENT_COUNT)
    export_directory = write_export(
        tmp_path / "export",
        [(table, row) for table, row in records if row["person_id"] in source_ids],
        is_minimal=True,
    )
    with workspace.open_workspace(tmp_path) as opened_workspace:
        batches = write_prediction_batches(
            OmopExport(export_directory, opened_workspace),
            build_sample_question(),
            tmp_path / "output",
            as_of=AS_OF_DATE,
            pseudonymize=None,
        )
    assert read_files(tmp_path / "output") == {
        name: content
        for name, content in read_files(split).items()
        if name.startswith("evaluation/batch-") and not name.endswith("data_dictionary.csv")
    }
    assert [directory.name for directory in batches.directories.values()] == BATCH_NAMES
    assert batches.samples.drop("batch").equals(samples.sort("source_person_id", "index_date"))


def test_visit_references_are_blank_in_an_export_without_visits(tmp_path):
    records = [record for record in build_sample_records(9) if record[0] != VISIT_TABLE]
    split_records(tmp_path, records)
    drugs = read_rows(tmp_path / f"split/evaluation/batch-1/{DRUG_TABLE}.csv")
    assert drugs["visit_occurrence_id"].null_count() == len(drugs) > 0
