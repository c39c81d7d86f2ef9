import gzip
import zipfile
from datetime import date, datetime
from unittest.mock import patch

import duckdb
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from housecall_core.errors import InputError
from housecall_data.readers import column_types, csv_fast_path, csv_reader
from housecall_data.readers.omop_export import OmopExport
from housecall_data.validation.service import validate_export
from housecall_data.workspace import open_workspace
from tests.support.stack import CliUser

COLUMN_LIST = "person_id,measurement_concept_id,measurement_date,value_as_number,unit_source_value"
HEADER = COLUMN_LIST + "\n"
FIRST_ROW = "9007199254740993,7,2010-03-12,1.5,NA\n"
SECOND_ROW = "0,8,2137-12-01,,\n"
VALID_CSV = HEADER + FIRST_ROW + SECOND_ROW
EXPECTED_ROWS = [
    (0, 8, date(2137, 12, 1), None, None),
    (2**53 + 1, 7, date(2010, 3, 12), 1.5, "NA"),
]


@pytest.fixture(scope="module")
def write_export(tmp_path_factory):
    def write_files(files):
        directory = tmp_path_factory.mktemp("export")
        if not isinstance(files, dict):
            files = {"measurement.csv": files}
        for name, content in files.items():
            path = directory / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return directory

    return write_files


@pytest.fixture(
    scope="module",
    params=[lambda *_: False, csv_fast_path.is_canonical_csv],
    ids=["general path", "fast path"],
)
def read_rows(workspace, request):
    def query_rows(source_path, select_list=COLUMN_LIST, table="measurement"):
        query = f"SELECT {select_list} FROM @rows ORDER BY ALL"
        with patch.object(csv_reader, "is_canonical_csv", request.param):
            return OmopExport(source_path, workspace).query_table(table, query).fetchall()

    return query_rows


EQUIVALENT_EXPORTS = {
    "canonical": VALID_CSV,
    "tabs": VALID_CSV.replace(",", "\t"),
    "semicolons and decimal commas": VALID_CSV.replace(",", ";").replace("1.5", "1,5"),
    "BOM and CRLF": "\ufeff" + VALID_CSV.replace("\n", "\r\n"),
    "mixed endings": HEADER + FIRST_ROW.replace("\n", "\r\n") + SECOND_ROW,
    "quoted upper case": '"'
    + COLUMN_LIST.upper().replace(",", '","')
    + '"\n'
    + FIRST_ROW
    + SECOND_ROW,
    "pandas index": f",{HEADER}0,{FIRST_ROW}1,{SECOND_ROW}",
    "preamble": 'The "lab, export\n2024-01-01\n\n' + VALID_CSV,
    "blank rows": HEADER + "\n" + FIRST_ROW + ",,,,\n,,\n \n" + SECOND_ROW + "\n",
    "trailing delimiters": HEADER + (FIRST_ROW + SECOND_ROW).replace("\n", ",\n"),
    "padded": VALID_CSV.replace(",", " , "),
    "ids as floats": VALID_CSV.replace(",7,", ",7.0,").replace("993,", "993.0,"),
    "NULL": VALID_CSV.replace(",,\n", ",NULL,NULL\n"),
    "compact dates": VALID_CSV.replace("2010-03-12", "20100312").replace("12-01", "12-1"),
    "times in dates": VALID_CSV.replace("03-12", "03-12 05:00:00.000000 UTC"),
    "month names": VALID_CSV.replace("2010-03-12", "12-MAR-2010"),
    "only a datetime": VALID_CSV.replace("_date", "_datetime").replace(
        "03-12", "03-12T23:00:00-05:00"
    ),
    "prefixed name": {"CDM_MEASUREMENT.CSV": VALID_CSV, "notes.pdf": "x", "._measurement.csv": "x"},
    "gzip": {"measurement.csv.gz": gzip.compress(VALID_CSV.encode())},
    "numbered parts": {
        "measurement_1.csv": HEADER + FIRST_ROW,
        "measurement_2.csv": HEADER + SECOND_ROW,
    },
    "directory of parts in different dialects": {
        "a/measurement/x.csv": HEADER + FIRST_ROW,
        "a/measurement/y.tsv": (HEADER + SECOND_ROW).replace(",", "\t"),
        "a/measurement/_SUCCESS": "",
    },
    "glob pattern in the path": {"it's [1]*/measurement.csv": VALID_CSV},
}


@pytest.mark.parametrize("files", EQUIVALENT_EXPORTS.values(), ids=EQUIVALENT_EXPORTS)
def test_table_is_equal_in_every_format_and_dialect(write_export, read_rows, files):
    assert read_rows(write_export(files)) == EXPECTED_ROWS


def test_nested_zip_is_read_and_extracted_files_are_deleted(tmp_path):
    with zipfile.ZipFile(tmp_path / "inner.zip", "w") as inner:
        inner.writestr("cdm/MEASUREMENT.csv", VALID_CSV)
        inner.writestr("__MACOSX/cdm/._MEASUREMENT.csv", "junk")
    with zipfile.ZipFile(tmp_path / "outer.zip", "w") as outer:
        outer.write(tmp_path / "inner.zip", "inner.zip")
    with open_workspace(tmp_path) as workspace:
        export = OmopExport(tmp_path / "outer.zip", workspace)
        query = f"SELECT {COLUMN_LIST} FROM @rows ORDER BY 1"
        assert export.query_table("measurement", query).fetchall() == EXPECTED_ROWS
    assert {path.name for path in tmp_path.iterdir()} == {"inner.zip", "outer.zip"}


def test_parquet_equals_csv_and_a_rounded_float_id_is_rejected(tmp_path, read_rows):
    table = pl.DataFrame(EXPECTED_ROWS, schema=COLUMN_LIST.upper().split(","), orient="row")
    table.with_columns(pl.nth(1).cast(float)).write_parquet(tmp_path / "measurement.parquet")
    assert read_rows(tmp_path) == EXPECTED_ROWS
    table.with_columns(pl.nth(0).cast(float)).write_parquet(tmp_path / "measurement.parquet")
    with pytest.raises(InputError, match="row 2, column person_id"):
        read_rows(tmp_path)


@pytest.mark.parametrize(
    "time", ["05:00:00+00:00", "05:00:00.000000 UTC", "05:00:00.1234567", "5:00:00", "05:00:00Z"]
)
def test_time_of_day_is_preserved(write_export, read_rows, time):
    source_path = write_export(
        f"person_id,measurement_concept_id,measurement_datetime\n1,2,2010-03-12 {time}\n"
    )
    assert read_rows(source_path, "measurement_datetime") == [
        (datetime.fromisoformat("2010-03-12T05"),)
    ]


def test_cdm_5_4_column_names_are_accepted(write_export, read_rows):
    header = "person_id,visit_concept_id,visit_start_date,discharged_to_concept_id\n"
    source_path = write_export({"visit_occurrence.csv": header + "1,2,2010-03-12,8536\n"})
    assert read_rows(source_path, "discharge_to_concept_id", "visit_occurrence") == [(8536,)]


def test_bare_quotes_in_a_tab_separated_file_are_text(write_export, read_rows):
    units = ['"a', "b", 'c"', '"d" e']
    rows = "".join(
        f"{person_id}\t1\t2010-03-12\t\t{unit}\n" for person_id, unit in enumerate(units)
    )
    # The first three rows are also valid CSV, with a single quoted value that spans them.
    for row_count in (3, 4):
        text = HEADER.replace(",", "\t") + "".join(rows.splitlines(True)[:row_count])
        actual = read_rows(write_export(text), "person_id, unit_source_value")
        assert actual == list(enumerate(units[:row_count]))


INVALID_EXPORTS = {
    "no header": (FIRST_ROW, "row 1: there is no column person_id"),
    "no date": (VALID_CSV.replace("_date", "_day"), "no column measurement_date"),
    "no concept": (VALID_CSV.replace("_concept_id", ""), "no column measurement_concept_id"),
    "wide row": (VALID_CSV + "1,2,2010-03-12,1,a,b\n", "row 4: there are more values"),
    "shifted values": (VALID_CSV + "1,2,2010-03-12,1,5,\n", "row 4: there are more values"),
    "short row": (VALID_CSV + "1,2,2010-03-12\n", "row 4: there are fewer values"),
    "unclosed quote": (VALID_CSV + '1,2,2010-03-12,,"a\n' + FIRST_ROW, "row 4: a quote"),
    "paired quotes": (VALID_CSV + '1,2,20100312,,"a\n1,2,20100312,,b"\n', "merged several rows"),
    "oversized last row": (
        VALID_CSV + "1,2,2010-03-12,," + "x" * 20_000_000,
        "row 4: the row is over",
    ),
    "ambiguous day and month": (
        VALID_CSV + "1,2,03/04/2010,,\n",
        "row 4, column measurement_date: '03/04/2010'",
    ),
    "short year": (VALID_CSV + "1,2,10-03-12,,\n", "row 4, column measurement_date: '10-03-12'"),
    "short dotted year": (VALID_CSV + "1,2,10.03.12,,\n", "row 4, column measurement_date"),
    "no such day": (VALID_CSV + "1,2,2010-02-30,,\n", "row 4, column measurement_date"),
    "undated": (VALID_CSV + "1,2,,,\n", "row 4, column measurement_date: an empty value"),
    "lost digits": (VALID_CSV + "1.23457E+11,2,2010-03-12,,\n", "row 4, column person_id"),
    "id over 64 bits": (
        VALID_CSV + f"1,{2**63},2010-03-12,,\n",
        "row 4, column measurement_concept_id",
    ),
    "id with a fraction": (
        VALID_CSV + "1,2.5,2010-03-12,,\n",
        "row 4, column measurement_concept_id",
    ),
    "thousands": (VALID_CSV + '1,2,2010-03-12,"1,234",\n', "row 4, column value_as_number"),
    "Latin-1": (VALID_CSV.encode() + b"1,2,2010-03-12,,\xb5g\n", "row 4: the text is not UTF-8"),
    "truncated gzip": (
        {"measurement.csv.gz": gzip.compress(VALID_CSV.encode())[:-9]},
        "be extracted",
    ),
    "not Parquet": ({"measurement.parquet": VALID_CSV}, "cannot be read as Parquet"),
    "spreadsheet": ({"measurement.xlsx": "x"}, "Save the table as CSV"),
    "duplicate table": (
        {"measurement.csv": VALID_CSV, "old/measurement.csv": VALID_CSV},
        "Remove one",
    ),
    "copy with a date suffix": (
        {"measurement.csv": VALID_CSV, "measurement_2023.csv": VALID_CSV},
        "Remove one",
    ),
}


@pytest.mark.parametrize(("files", "expected"), INVALID_EXPORTS.values(), ids=INVALID_EXPORTS)
def test_invalid_table_is_rejected_with_location_and_cause(
    write_export, read_rows, files, expected
):
    with pytest.raises(InputError, match="measurement") as error_info:
        read_rows(write_export(files), "*")
    assert expected in str(error_info.value)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("1,2,2010-03-12\n1,2\n", "fewer values than header columns: expected 5, got 3."),
        ("1,2,2010-03-12,,,,\n1,2,2010-03-12,,,x\n", "header columns: expected 5, got 7."),
    ],
)
def test_row_error_has_the_value_count_of_the_first_invalid_row(
    write_export, read_rows, rows, expected
):
    with pytest.raises(InputError, match=r"row 4: .* 2 rows have this error") as error_info:
        read_rows(write_export(VALID_CSV + rows))
    assert expected in str(error_info.value)


def test_rows_keep_their_order_and_duplicates(write_export, workspace):
    export = OmopExport(write_export({"person.csv": "x,person_id\na,3\nb,1\n\nc,3\n"}), workspace)
    rows = export.query_table("person", "SELECT person_id FROM @rows").fetchall()
    assert rows == [(3,), (1,), (3,)]


@settings(max_examples=40)
@given(st.integers(0, 4 * len(FIRST_ROW)), st.sampled_from(['"', ",", "\n", "\r", '","', ',"']))
def test_stray_character_never_drops_a_row_silently(write_export, read_rows, position, stray_text):
    rows = FIRST_ROW * 4
    try:
        actual = read_rows(
            write_export(HEADER + rows[:position] + stray_text + rows[position:]), "*"
        )
    except InputError as error:
        assert ", row " in str(error)
    else:
        assert len(actual) == 4


COUNTED_TABLES = ("person", "visit_occurrence", "condition_occurrence", "drug_exposure")


@pytest.mark.parametrize(
    ("name", "expected_counts"),
    [
        ("Synthea27Nj_5.4.zip", [28, 1791, 470, 883]),
        ("Synthea27NjParquet_5.4.zip", [28, 1791, 470, 883]),
        ("gibleed", [2694, 1037, 65332, 67707]),
        ("aou_nyc_five_person", [5, 86, 217, 120]),
        ("synpuf_10p", [10, 27, 26, 13]),
        ("femr_split", {"person": 100, "observation": 2000}),
    ],
)
def test_public_exports_have_expected_row_counts_and_no_errors(
    shared_data, tmp_path, name, expected_counts
):
    report = validate_export(shared_data / "omop" / name, tmp_path)
    expected_counts = (
        expected_counts
        if isinstance(expected_counts, dict)
        else dict(zip(COUNTED_TABLES, expected_counts, strict=True))
    )
    assert {table: report.row_counts[table] for table in expected_counts} == expected_counts
    assert {problem.severity for problem in report.issues} <= {"warning"}


def test_every_error_of_the_erroneous_export_is_reported(shared_data, tmp_path):
    actual = CliUser(tmp_path).run_json(
        "data", "check", shared_data / "omop/aou_erroneous", expected_exit_code=1
    )
    messages = "\n".join(problem["message"] for problem in actual["problems"])
    for expected in (
        "Row 2 also has more values than the header",
        "If it holds rows of condition_occurrence, rename it",
        "observation.csv, row 6, column observation_date: '01-31-1963'",
        "observation.csv, row 6, column observation_id: '23.890+11'",
        "measurement.csv, row 4, column person_id",
    ):
        assert expected in messages
    assert actual["tables"]["procedure_occurrence"] == {"rows": 10}


def test_warnings_are_reported_and_do_not_fail_the_check(write_export, tmp_path):
    header = (
        "person_id,measurement_id,measurement_concept_id,measurement_date,visit_occurrence_id\n"
    )
    rows = "1,1,1,2010-03-12,9\n2,1,1,2010-03-12,\n"
    source_path = write_export({"person.csv": "person_id\n1\n", "measurement.csv": header + rows})
    actual = CliUser(tmp_path).run_json("data", "check", source_path)
    assert actual["tables"] == {"person": {"rows": 1}, "measurement": {"rows": 2}}
    assert [problem["message"].rpartition("(")[2] for problem in actual["problems"]] == [
        "duplicate keys): 1.",
        "unknown people): 1.",
        "orphan visit ids): 1.",
    ]


@pytest.mark.parametrize("line_ending", ["\n", "\r\n"])
def test_one_non_canonical_value_anywhere_disables_the_fast_path(
    tmp_path, monkeypatch, line_ending
):
    monkeypatch.setattr(csv_fast_path, "_BLOCK_BYTES", 50)
    monkeypatch.setattr(csv_fast_path, "MAX_LINE_BYTES", 20)

    def is_canonical(rows):
        (tmp_path / "t.csv").write_bytes(line_ending.join(["id,text", *rows]).encode())
        return csv_fast_path.is_canonical_csv(
            tmp_path / "t.csv", ",", [column_types.ID.canonical_pattern, None]
        )

    rows = ["12,a", '"-3","b,""c"', ","] * 10
    assert is_canonical(rows)
    for index in range(len(rows)):
        assert not is_canonical([*rows[:index], "3.5,a", *rows[index + 1 :]])


@pytest.mark.parametrize("row", [f"{2**63},7,2010-03-12,,", "1,7,2010-02-30,,", "1,7,,,"])
def test_invalid_value_in_canonical_form_is_reported(read_rows, write_export, row):
    with pytest.raises(InputError, match="row 4, column"):
        read_rows(write_export(f"{VALID_CSV}{row}\n"))


def test_joined_file_is_streamed_and_not_loaded_into_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("housecall_data.workspace._STREAM_BATCH_ROW_COUNT", 1000)
    (tmp_path / "t.csv").write_text("1\n" * 3_000_000 + "x\n")
    with open_workspace(tmp_path) as workspace:
        workspace.db.execute(
            """SET streaming_buffer_size = '100KB'; SET threads = 1;
            CREATE TABLE people AS FROM range(5000000) AS ids(id)"""
        )
        file_sql = f"""read_csv('{tmp_path}/t.csv',
            columns = {{id: 'BIGINT'}}, auto_detect = false)"""
        row_count = 0
        with pytest.raises(duckdb.Error, match="Conversion"):
            for batch in workspace.stream_batches(f"FROM {file_sql} JOIN people USING (id)"):
                row_count += len(batch)
        assert row_count > 0


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA, zipfile.ZIP_ZSTANDARD])
def test_a_corrupt_zip_member_is_rejected_by_name(tmp_path, method):
    archive_path, member_name = tmp_path / "export.zip", "measurement.csv"
    with zipfile.ZipFile(archive_path, "w", method) as archive:
        archive.writestr(member_name, VALID_CSV)
    content = bytearray(archive_path.read_bytes())
    # The compressed data follows the member's name in its local header.
    offset = content.index(member_name.encode()) + len(member_name) + 4
    content[offset : offset + 8] = b"\xff" * 8
    archive_path.write_bytes(content)
    with (
        open_workspace(tmp_path) as workspace,
        pytest.raises(InputError, match=r"measurement\.csv cannot be extracted"),
    ):
        OmopExport(archive_path, workspace).load_table("measurement")
