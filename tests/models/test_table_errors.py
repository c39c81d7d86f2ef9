import polars as pl
import pytest

from housecall_models.shared import stages
from housecall_models.shared.omop import read_labelled_cohort, scan_table
from housecall_models.shared.options import Options, read_options
from housecall_models.starter import model as starter
from housecall_models.tabular.partition import parse_number
from tests.support.export_files import write_files

# stat() fails on this name with ENAMETOOLONG, for every user.
UNREADABLE_TABLE = "x" * 300


def test_only_an_absent_table_is_scanned_as_empty(tmp_path):
    assert scan_table(tmp_path, "measurement").collect().is_empty()
    with pytest.raises(OSError, match="too long"):
        scan_table(tmp_path, UNREADABLE_TABLE)


def test_the_starter_reads_only_an_absent_table_as_empty(tmp_path, monkeypatch):
    monkeypatch.setattr(starter, "DATA_DIRECTORY", tmp_path)
    assert starter.read_table("measurement").is_empty()
    with pytest.raises(OSError, match="too long"):
        starter.read_table(UNREADABLE_TABLE)


def test_unreadable_options_are_not_treated_as_absent(tmp_path):
    assert read_options(Options, tmp_path) == Options()
    with pytest.raises(OSError, match="too long"):
        read_options(Options, tmp_path / UNREADABLE_TABLE)


def test_deeply_nested_options_get_one_error_line(tmp_path):
    write_files(tmp_path, {"options.toml": "seed = " + "[" * 5000 + "]" * 5000})
    with pytest.raises(SystemExit, match=r"^options\.toml: .* nested too deeply\.$"):
        read_options(Options, tmp_path)


DRUG_HEADER = "person_id,drug_concept_id,drug_exposure_start_date\n"
VALID_TABLES = {
    "person.csv": "person_id,year_of_birth\n1,1950\n2,\n3,1970.0\n",
    "goldstandard.csv": "person_id,status\n1,1\n3,0\n",
    "drug_exposure.csv": DRUG_HEADER + '2,7,2020-03-01\n3,"",2020-03-01\n',
}


def test_patient_without_a_label_is_left_out_of_training(tmp_path):
    cohort, labels = read_labelled_cohort(write_files(tmp_path, VALID_TABLES))
    assert cohort.people.select("row", "person_id").rows() == [(0, 1), (1, 3)]
    assert cohort.records["row"].to_list() == [1]
    assert labels.tolist() == [True, False]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("drug_exposure.csv", DRUG_HEADER + "1,aspirin,2020-03-01\n"),
        ("drug_exposure.csv", DRUG_HEADER + "1,7.5,2020-03-01\n"),
        ("drug_exposure.csv", DRUG_HEADER + "1e+05,7,2020-03-01\n"),
        ("drug_exposure.csv", DRUG_HEADER + "1,7,03/01/2020\n"),
        ("drug_exposure.csv", DRUG_HEADER + "1,7,2020-03-01,8\n"),
        ("drug_exposure.csv", DRUG_HEADER.replace("person_id", "patient") + "1,7,2020-03-01\n"),
        ("drug_exposure.csv", DRUG_HEADER + "1,7,2020-03-01,8,9\n"),
        ("drug_exposure.csv", DRUG_HEADER + "1,7,20-03-01\n"),
        ("drug_exposure.csv", DRUG_HEADER + '1,7,"2020-03-01\n3,7,2020-03-01\n'),
        ("drug_exposure.csv", "\n" + DRUG_HEADER + "1,7,2020-03-01\n"),
        ("drug_exposure.csv", DRUG_HEADER.encode() + b"1,\xb5,2020-03-01\n"),
        ("drug_exposure.csv", DRUG_HEADER.encode("utf-16")),
        ("person.csv", "person_id,year_of_birth\n1,unknown\n3,1970\n"),
        ("goldstandard.csv", "person_id,status\n1,1\n2,yes\n3,0\n"),
        ("goldstandard.csv", "person_id,status\n1,1\n2,\n3,0\n"),
    ],
)
def test_invalid_value_is_refused_and_not_read_as_null(tmp_path, monkeypatch, name, content):
    write_files(tmp_path, VALID_TABLES | {name: content})
    monkeypatch.setenv("DATA_DIR", str(tmp_path))
    monkeypatch.setattr("sys.argv", [str(tmp_path / "model.py"), "train"])
    with pytest.raises(SystemExit, match=r"does not follow the contract|a status of 0 or 1"):
        stages.run(lambda directory, _: read_labelled_cohort(directory), None, Options)


def test_text_in_a_number_column_is_refused():
    values = pl.DataFrame({"quantity": ["1.5", None, "many"]})
    assert values.head(2).select(parse_number("quantity")).rows() == [(1.5,), (None,)]
    with pytest.raises(pl.exceptions.InvalidOperationError, match="many"):
        values.select(parse_number("quantity"))
