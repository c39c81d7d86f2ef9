"""`data split` gives the right labels and times for exports as warehouses write them."""

import polars as pl
from typer.testing import CliRunner

from housecall_cli.main import build_app
from tests.support.export_files import build_parquet, write_files

QUESTION = """
name = "admission"
index = { table = "measurement", concepts = [706163] }
outcome = { table = "visit_occurrence", concepts = [9201], days = [1, 21] }
split = { evaluate_from = 2020-03-03 }
"""
# Person N is tested on March N at 21:30 in New York. People 1 and 3 are admitted on the next day.
TEST_TIMES = [f"2020-03-0{person_id} 21:30:00" for person_id in range(1, 5)]
TESTS = pl.DataFrame({"person_id": range(1, 5), "measurement_concept_id": 706163}).with_columns(
    measurement_datetime=pl.Series(TEST_TIMES).str.to_datetime(time_zone="America/New_York")
)
ADMISSIONS_CSV = "person_id,visit_start_date\n1,2020-03-02\n3,2020-03-04\n"


def split_export(directory, measurement_files, *options, encoding="utf-8"):
    """Split an export with `measurement_files`, and return its cases and its measurement rows."""
    files = {
        "person.csv": "person_id,year_of_birth\n1,1950\n2,1960\n3,1970\n4,1980\n".encode(encoding),
        "visit_occurrence/visit_concept_id=9201/000000_0": ADMISSIONS_CSV.encode(encoding),
    }
    write_files(directory / "export", files | measurement_files)
    write_files(directory, {"question.toml": QUESTION})
    arguments = ["data", "split", directory / "export", "--question", directory / "question.toml"]
    arguments += ["--as-of", "2021-01-01", "--out", directory / "split", *options]
    result = CliRunner().invoke(
        build_app("data"), list(map(str, arguments)), catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    labels, measurements = (
        pl.read_csv(directory / "split" / "*" / f"{name}.csv", infer_schema=False).sort("person_id")
        for name in ("goldstandard", "measurement")
    )
    return labels.filter(status="1")["person_id"].to_list(), measurements


def test_index_date_from_a_zoned_parquet_timestamp_is_the_local_date(tmp_path):
    case_ids, measurements = split_export(tmp_path, {"measurement.parquet": build_parquet(TESTS)})
    assert case_ids == ["1", "3"]
    assert measurements["measurement_datetime"].to_list() == TEST_TIMES


def test_utc_time_beside_a_local_date_is_kept_on_the_index_date(tmp_path):
    time = pl.col("measurement_datetime")
    tests = TESTS.with_columns(time.dt.convert_time_zone("UTC"), measurement_date=time.dt.date())
    files = {"measurement.csv": tests.write_csv().encode("utf-16")}
    case_ids, measurements = split_export(
        tmp_path, files, "--encoding", "UTF-16", encoding="utf-16"
    )
    assert case_ids == ["1", "3"]
    assert measurements["measurement_datetime"].to_list() == [
        f"2020-03-0{day} 02:30:00" for day in range(2, 6)
    ]
