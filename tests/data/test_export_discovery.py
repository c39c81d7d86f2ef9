"""Every file of an export is read, refused, or reported as unread."""

import gzip
import io
import os
import tarfile
from datetime import date
from pathlib import Path

import pytest

from housecall_core.errors import InputError
from housecall_data.readers import csv_reader
from housecall_data.readers.omop_export import OmopExport
from tests.support.export_files import build_parquet, build_zip, read_columns, write_files

HEADER = "person_id,measurement_concept_id,measurement_date\n"
FIRST_CSV = HEADER + "1,7,2020-03-01\n"
SECOND_CSV = HEADER + "2,7,2020-03-02\n"
FIRST_PARQUET, SECOND_PARQUET = map(build_parquet, (FIRST_CSV, SECOND_CSV))
BOTH_PARQUET = build_parquet(FIRST_CSV + SECOND_CSV.removeprefix(HEADER))
SPREADSHEET = build_zip({"xl/workbook.xml": "<workbook/>"})


@pytest.fixture
def open_export(tmp_path, workspace):
    return lambda files: OmopExport(write_files(tmp_path, files), workspace)


def build_tar(member_name):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo(member_name))
    return buffer.getvalue()


WAREHOUSE_LAYOUTS = {
    "codec before the extension": {"measurement.gz.parquet": BOTH_PARQUET},
    "codec after the extension": {"measurement.parquet.gzip": BOTH_PARQUET},
    "Parquet part without extension": {
        "measurement/part-0.parquet": FIRST_PARQUET,
        "measurement/20240101_101010_00001_abcde": SECOND_PARQUET,
    },
    "CSV parts without extension": {
        "measurement/part-0.c000": FIRST_CSV,
        "measurement/000001_0.gz": gzip.compress(SECOND_CSV.encode()),
    },
    "Redshift": {
        "measurement0000_part_00": FIRST_CSV,
        "measurement0001_part_00": SECOND_CSV,
    },
    "Spark": {
        "measurement.parquet/part-0-c000.snappy.parquet": FIRST_PARQUET,
        "measurement.parquet/part-1-c000.lz4.parquet": SECOND_PARQUET,
        "measurement.parquet/.part-0-c000.snappy.parquet.crc": "x",
        "measurement.parquet/_SUCCESS": "",
        "measurement.parquet/_common_metadata": "x",
        "measurement.parquet/manifest": "{}",
    },
    "Databricks": {
        "measurement/part-0-tid-7-a.parquet": BOTH_PARQUET,
        "measurement/_started_7": "",
        "measurement/_committed_7": '{"added": ["part-0-tid-7-a.parquet"], "removed": ["gone"]}',
    },
    "zip named after the table": {
        "measurement.zip": build_zip({"a.csv": FIRST_CSV, "b.csv": SECOND_CSV})
    },
    "zip with backslashes": {
        "x.zip": build_zip({"measurement\\a.csv": FIRST_CSV, "measurement\\b.csv": SECOND_CSV})
    },
    "whole-table names in partitions": {
        "measurement/year=2020/measurement.csv": FIRST_CSV,
        "measurement/year=2021/measurement.csv": SECOND_CSV,
    },
    "cycle of links": {"measurement.parquet": BOTH_PARQUET, "self": Path()},
}


@pytest.mark.parametrize("files", WAREHOUSE_LAYOUTS.values(), ids=WAREHOUSE_LAYOUTS)
def test_every_part_of_a_warehouse_layout_is_read(open_export, files):
    export = open_export(files)
    assert read_columns(export, "person_id") == [(1,), (2,)]
    assert export.unread_files == []


@pytest.mark.parametrize("reading", ["parquet", "csv", "fast path", "row by row"])
def test_columns_in_directory_names_are_read(open_export, monkeypatch, reading):
    if reading == "csv":
        monkeypatch.setattr(csv_reader, "is_canonical_csv", lambda *_: False)
    text = "measurement_concept_id,value_as_number\n7,1.5\n"
    content = {"parquet": build_parquet(text), "row by row": text + " \n"}.get(reading, text)
    template = "measurement/person_id={}/Measurement_Date={}/value_as_concept_id={}/y=1/{}/part-0"
    paths = [
        template.format(1, "2020-03-01", 9191, "unit_source_value=it's%20mg%2FdL"),
        template.format(2, "2020-03-02 21%3A30%3A00", "__HIVE_DEFAULT_PARTITION__", "z=1"),
    ]
    export = open_export(dict.fromkeys(paths, content))
    columns = ("person_id", "measurement_date", "value_as_concept_id", "unit_source_value")
    assert read_columns(export, *columns, "value_as_number") == [
        (1, date(2020, 3, 1), 9191, "it's mg/dL", 1.5),
        (2, date(2020, 3, 2), None, None, 1.5),
    ]
    assert set(columns) < set(export.list_present_columns("measurement"))
    assert export.list_ignored_columns("measurement") == ["y", "z"]


def test_column_in_both_the_file_and_the_directory_name_is_read_once(open_export):
    export = open_export({"measurement/person_id=1/0.parquet": FIRST_PARQUET})
    assert read_columns(export, "person_id") == [(1,)]


def test_invalid_value_in_a_directory_name_is_rejected(open_export):
    export = open_export({"measurement/value_as_concept_id=high/0.parquet": FIRST_PARQUET})
    with pytest.raises(InputError, match="column value_as_concept_id: 'high' is not an id"):
        read_columns(export, "value_as_concept_id")


@pytest.mark.parametrize(
    ("name", "content", "table"),
    [
        ("measurement (2).csv", SECOND_CSV, "measurement"),
        ("measurement - Copy.csv", "2,7,2020-03-02\n", "measurement"),
        ("drug_exposures.csv", "id,code\n1,2\n", "drug_exposure"),
        ("conditon_occurence.csv", "", "condition_occurrence"),
        ("VisitOccurrence.json", "[]", "visit_occurrence"),
        ("visits_2020.xlsx", SPREADSHEET, "visit_occurrence"),
        ("north_campus_visits.xlsx", SPREADSHEET, "visit_occurrence"),
        ("deaths_registry.csv", "mrn,date_of_death\n1,2020-01-01\n", "death"),
        ("observation periods.csv", "", "observation_period"),
        ("measurement.csv.bz2", b"BZh9\0", "measurement"),
        ("measurement.csv.part", SECOND_CSV, "measurement"),
        (".measurement.csv.Ab12Cd", SECOND_CSV, "measurement"),
        ("x.csv", SECOND_CSV, "measurement"),
        ("x.dat", "Title\n" + SECOND_CSV.upper().replace(",", "|"), "measurement"),
        ("x.csv.gz", gzip.compress(SECOND_CSV.encode(), mtime=0), "measurement"),
        ("x.csv", SECOND_CSV.encode("utf-16"), "measurement"),
        ("x.jsonl", '{"person_id": 1, "death_date": "2020-01-01"}\n', "death"),
        ("x", SECOND_PARQUET, "measurement"),
        ("x.csv", "person_id,death_date,registry\n1,2020-01-01,a\n", "death"),
        ("x.csv", "person_id,gender_concept_id,year_of_birth,mrn\n", "person"),
        (
            "x.csv",
            "person_id,ancestor_concept_id,descendant_concept_id,min_levels_of_separation\n",
            "concept_ancestor",
        ),
        ("x.csv", HEADER.replace("\n", ",status\n"), "measurement"),
        ("death (2).csv", "person_id,death_date,status\n1,2020-01-01,verified\n", "death"),
        ("cohort_labs.csv", SECOND_CSV, "measurement"),
        ("cohort_2020/x.csv", "person_id,year_of_birth\n", "person"),
        ("procedures/0.csv", "1,2\n", "procedure_occurrence"),
        ("death/late.xlsx", SPREADSHEET, "death"),
        ("death/notes.md", "x", "death"),
        ("death/part-0 (1).csv", "person_id,death_date\n", "death"),
        ("death/old/part-0.csv", "person_id,death_date\n", "death"),
        ("death/_temporary/0/part-0.csv", "person_id,death_date\n", "death"),
        ("late.zip", build_zip({"more.zip": build_zip({"x.csv": SECOND_CSV})}), "measurement"),
        ("late.tar.gz", build_tar("cdm/death.csv"), "death"),
        ("late.csv", Path("/absent/drug_exposure.csv"), "drug_exposure"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_unread_file_that_resembles_a_table_is_an_error(open_export, name, content, table):
    export = open_export({"measurement.csv": FIRST_CSV, name: content})
    [file] = export.unread_files
    assert file.relative_path.startswith(name)
    assert file.resembled_table == table
    with pytest.raises(InputError, match=f"is not read, but .* rows of {table}, rename") as error:
        export.check_unread_files()
    assert name in str(error.value)


def test_unrelated_files_are_listed_without_an_error(open_export):
    files = {
        "README.txt": "The person table has one row for each patient, with a date of birth.\n",
        "notes.txt": "Call Ann, then export again.\n",
        "measurement.csv.md5": "0" * 32,
        "death.md": "Deaths are not exported.",
        "data_dictionary.xlsx": SPREADSHEET,
        "concept_sets.json": "{}",
        "goldstandard.csv": "person_id,status\n1,0\n",
        "index_dates.csv": "person_id,index_date\n1,2020-03-01\n",
        "death_labels.csv": "person_id,status,index_date\n1,0,2020-03-01\n",
        "labels.csv": "person_id,status,death_date\n1,0,\n",
        "person_weights.csv": "person_id,weight\n1,2\n",
        "visit_counts.csv": "year,count\n2020,31\n",
        "profile.json": '{"people": 1}',
        "cohort.csv": "cohort_definition_id,subject_id,cohort_start_date\n",
        "cohort/_delta_log/0.json": "{}",
        "CONCEPT_CPT4.csv": "concept_id\tconcept_name\tconcept_code\tstandard_concept\n",
        "concept_synonym.csv": "concept_id,concept_synonym_name,language_concept_id\n",
        "note_nlp.csv": "note_nlp_id,note_id,nlp_date\n",
        "measurement_ext.csv": "measurement_id,src_id\n",
        "cost.csv": "person_id,cost_id,payer_plan_period_id,incurred_date\n",
        "labs.csv": Path("measurement.csv"),
    }
    export = open_export(files | {"measurement.csv": FIRST_CSV})
    assert {file.relative_path: file.resembled_table for file in export.unread_files} == (
        dict.fromkeys(files)
    )
    export.check_unread_files()


def test_public_exports_have_no_file_that_resembles_a_table(shared_data, workspace):
    paths = [path for path in (shared_data / "omop").iterdir() if path.name != "aou_erroneous"]
    assert paths
    for path in paths:
        OmopExport(path, workspace).check_unread_files()


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("_delta_log/00000.json", "{}", "measurement is a Delta table"),
        ("_delta_log/00000.checkpoint.parquet", SECOND_PARQUET, "measurement is a Delta table"),
        ("metadata/v2.metadata.json", "{}", "measurement is an Iceberg table"),
        (".hoodie/hoodie.properties", "x", "measurement is a Hudi table"),
        ("delete_delta_0000002_0000002/bucket_0", "x", "measurement is a Hive ACID table"),
        ("_spark_metadata/0", "v1", "measurement is a Spark streaming table"),
        ("_committed_8", '{"removed": ["part-0-tid-7-a.parquet"]}', "superseded or uncommitted"),
        ("_started_7", "", "superseded or uncommitted"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
@pytest.mark.parametrize("is_zipped", [False, True])
def test_table_with_superseded_files_is_refused(open_export, name, content, expected, is_zipped):
    files = {"measurement/part-0-tid-7-a.parquet": FIRST_PARQUET, f"measurement/{name}": content}
    with pytest.raises(InputError, match=f"{expected}.* plain Parquet or CSV"):
        open_export({"x.zip": build_zip(files)} if is_zipped else files)


@pytest.mark.parametrize(
    "files",
    [
        {"2023/measurement/0.csv": FIRST_CSV, "2024/measurement/1.csv": FIRST_CSV},
        {"run=1/measurement/0.csv": FIRST_CSV, "run=2/measurement/0.csv": FIRST_CSV},
        {"measurement/0.csv": FIRST_CSV, "measurement_2023/0.csv": FIRST_CSV},
        {"measurement/0.csv": FIRST_CSV, "measurement/first_try/0.csv": FIRST_CSV},
        {"measurement/0.csv": FIRST_CSV, "measurement/latest.csv": Path("0.csv")},
        {"measurement/0.csv": FIRST_CSV, "measurement/1": FIRST_PARQUET},
        {"measurement/0.csv": FIRST_CSV, "measurement.zip": build_zip({"0.csv": FIRST_CSV})},
    ],
)
def test_two_copies_of_a_table_are_refused(open_export, files):
    with pytest.raises(InputError, match=r"Both .* contain the table measurement"):
        open_export(files)


def test_broken_link_and_named_pipe_are_refused(open_export, tmp_path):
    with pytest.raises(InputError, match="death cannot be read: No such file"):
        read_columns(open_export({"death": Path("/absent")}), "person_id", table="death")
    (tmp_path / "death").unlink()
    os.mkfifo(tmp_path / "death.csv")
    with pytest.raises(InputError, match=r"death\.csv is not a regular file"):
        read_columns(open_export({}), "person_id", table="death")


def test_zips_nested_past_the_limit_are_refused(open_export):
    files = {"measurement.csv": FIRST_CSV}
    for _ in range(4):
        files = {"x.zip": build_zip(files)}
    with pytest.raises(InputError, match="nested more than 3 deep"):
        open_export(files)
