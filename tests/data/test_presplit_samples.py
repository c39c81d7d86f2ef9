"""Rewriting a ready split in which a patient has several samples."""

import shutil

import polars as pl
import pytest

from housecall_core.errors import InputError
from housecall_data.splitting.layout import list_batch_directories
from housecall_data.splitting.service import split_export
from tests.support.omop_factories import DRUG_TABLE, get_date, write_export
from tests.support.ready_splits import rewrite_ready_split
from tests.support.sample_factories import (
    AS_OF_DATE,
    build_sample_question,
    build_sample_records,
    read_files,
    read_rows,
)


@pytest.fixture(scope="module")
def original_split(tmp_path_factory):
    directory = tmp_path_factory.mktemp("presplit-samples")
    export = write_export(directory / "export", build_sample_records(30), is_minimal=True)
    split_export(export, build_sample_question(), directory / "split", as_of=AS_OF_DATE)
    return directory / "split"


@pytest.fixture
def split(original_split, tmp_path):
    """Copy the split, without its empty tables, which only take time to read."""
    shutil.copytree(original_split, tmp_path / "split")
    for path in list((tmp_path / "split").rglob("*.csv")):
        if path.read_text().count("\n") == 1:
            path.unlink()
    return tmp_path / "split"


def edit_rows(path, edit):
    edit(read_rows(path)).write_csv(path)


def merge_batch_directories(split):
    """Put all evaluation samples in one set of tables, as another tool would."""
    directories = list_batch_directories(split / "evaluation")
    for name in {path.name for path in directories[0].iterdir()} - {"data_dictionary.csv"}:
        rows = pl.concat(pl.read_csv(path / name, infer_schema=False) for path in directories)
        rows.write_csv(split / "evaluation" / name)
    for directory in directories:
        shutil.rmtree(directory)


def test_split_with_batches_is_rewritten_unchanged(original_split, tmp_path):
    summary = rewrite_ready_split(
        original_split, tmp_path / "out", question=build_sample_question()
    )
    assert read_files(tmp_path / "out") == read_files(original_split)
    assert (summary.attrition[-1].people, summary.attrition[-1].samples) == (30, 60)


def test_split_of_another_tool_gets_batches_and_ids_that_reveal_no_order(original_split, split):
    merge_batch_directories(split)
    samples = read_rows(split / "samples.csv").sort("source_person_id", "index_date")
    for path in list(split.rglob("*.csv")):
        if path.name == "index_dates.csv":
            path.unlink()
        elif path.name != "data_dictionary.csv":
            new_ids = pl.col("person_id").replace_strict(samples["person_id"], range(len(samples)))
            edit_rows(path, lambda rows, new_ids=new_ids: rows.with_columns(new_ids))
    rewrite_ready_split(split, split.parent / "out")
    assert read_files(split.parent / "out") == read_files(original_split)


def test_batches_get_only_the_training_partitions_reference_tables(split):
    (split / "training/provider.csv").write_text("provider_id\n1\n")
    for directory in list_batch_directories(split / "evaluation"):
        (directory / "provider.csv").write_text("provider_id\n1\n2\n")
    rewrite_ready_split(split, split.parent / "out")
    for directory in list_batch_directories(split.parent / "out/evaluation"):
        assert read_rows(directory / "provider.csv")["provider_id"].to_list() == [1]


def test_dry_run_data_has_a_batch_of_one_sample_however_often_it_is_rewritten(split):
    first_output, second_output = split.parent / "first", split.parent / "second"
    summary = rewrite_ready_split(split, first_output, for_dry_runs=True)
    rewrite_ready_split(first_output, second_output, for_dry_runs=True)
    sample_counts = [
        len(read_rows(directory / "person.csv"))
        for directory in list_batch_directories(first_output / "evaluation")
    ]
    assert (len(sample_counts), sample_counts[-1]) == (4, 1)
    assert sum(sample_counts) == summary.evaluation.samples
    assert read_files(first_output) == read_files(second_output)


def remove_samples_file(split):
    (split / "samples.csv").unlink()


def remove_samples_file_and_index_dates(split):
    for path in [split / "samples.csv", *split.rglob("index_dates.csv")]:
        path.unlink()


def remove_samples_file_and_batches(split):
    remove_samples_file(split)
    merge_batch_directories(split)


def keep_patient_ids_only_in_index_dates(split):
    remove_samples_file_and_batches(split)
    edit_rows(split / "evaluation/goldstandard.csv", lambda rows: rows.drop("patient_id"))


def keep_patient_ids_only_in_gold_standard(split):
    remove_samples_file_and_batches(split)
    edit_rows(split / "training/index_dates.csv", lambda rows: rows.drop("patient_id"))


def give_each_sample_its_own_patient(split):
    edit_rows(split / "samples.csv", lambda rows: rows.with_columns(source_person_id="person_id"))


def remove_sample_row(split):
    edit_rows(split / "samples.csv", lambda rows: rows[1:])


def repeat_sample_row(split):
    edit_rows(split / "samples.csv", lambda rows: pl.concat([rows, rows[:1]]))


def change_index_dates(split):
    edit_rows(split / "samples.csv", lambda rows: rows.with_columns(index_date=AS_OF_DATE))


def give_samples_to_one_patient(split):
    edit_rows(split / "samples.csv", lambda rows: rows.with_columns(source_person_id=1))


def share_patients_between_partitions(split):
    """Patients whose source ids differ by less than 20 have no index date in common."""
    edit_rows(
        split / "samples.csv", lambda rows: rows.with_columns(pl.col("source_person_id") // 5)
    )


def swap_batches(split):
    (split / "evaluation/batch-1").rename(split / "evaluation/batch-9")


def repeat_batch(split):
    shutil.copytree(split / "evaluation/batch-3", split / "evaluation/batch-4")


def misname_batch(split):
    (split / "evaluation/batch-3").rename(split / "evaluation/batch_3")


def remove_batch(split):
    shutil.rmtree(split / "evaluation/batch-3")


def remove_table_of_one_batch(split):
    (split / f"evaluation/batch-2/{DRUG_TABLE}.csv").unlink()


def add_later_record(split):
    edit_rows(
        split / f"evaluation/batch-2/{DRUG_TABLE}.csv",
        lambda rows: rows.with_columns(drug_exposure_start_date=get_date(199)),
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (remove_samples_file, "has no samples.csv"),
        (remove_samples_file_and_index_dates, "no samples.csv, but its evaluation partition has"),
        (keep_patient_ids_only_in_index_dates, "no samples.csv, but index_dates.csv has several"),
        (keep_patient_ids_only_in_gold_standard, "no samples.csv, but goldstandard.csv has"),
        (give_each_sample_its_own_patient, "one patient_id, .* several values of source_person_id"),
        (remove_sample_row, "1 samples, such as .* have no row or several rows"),
        (repeat_sample_row, "1 samples, such as .* have no row or several rows"),
        (change_index_dates, "another index_date than in index_dates.csv"),
        (give_samples_to_one_patient, "share their source_person_id and index_date"),
        (share_patients_between_partitions, "belong to patients who are in both partitions"),
        (swap_batches, "are not in a later batch than their patient's previous sample"),
        (repeat_batch, "are in several batches"),
        (misname_batch, "batch_3 is not read"),
        (remove_batch, "goldstandard.csv has .* people who are not in"),
        (remove_table_of_one_batch, "batch-2 has no drug_exposure table"),
        (add_later_record, "records in drug_exposure from after their index date"),
    ],
)
def test_damaged_split_is_refused(split, damage, message):
    damage(split)
    with pytest.raises(InputError, match=message):
        rewrite_ready_split(split, split.parent / "out")


def test_question_must_agree_with_the_samples(split):
    question = build_sample_question(index='record = "first"')
    with pytest.raises(InputError, match=r'several samples for a patient, .* record = "first"'):
        rewrite_ready_split(split, split.parent / "out", question=question)
    merge_batch_directories(split)
    remove_samples_file_and_index_dates(split)
    edit_rows(split / "evaluation/goldstandard.csv", lambda rows: rows.drop("patient_id"))
    with pytest.raises(InputError, match=r'has no samples.csv, .* record = "each"'):
        rewrite_ready_split(split, split.parent / "out", question=build_sample_question())
