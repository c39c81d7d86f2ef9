"""A value with one meaning is read exactly. An ambiguous value is rejected with fitting advice."""

import base64
import codecs
import json
from datetime import date, datetime
from itertools import count

import numpy as np
import polars as pl
import pytest

from housecall_core.errors import InputError
from housecall_data.readers import csv_reader
from housecall_data.readers.omop_export import OmopExport
from housecall_data.readers.person_files import read_gold_standard, read_predictions
from tests.support.export_files import build_parquet, read_columns, write_files

KEY_COLUMNS = ("person_id", "measurement_concept_id", "measurement_date")
EVENING = datetime.fromisoformat("2020-03-01 21:30")
TEXT_COLUMN = "measurement_source_value"


@pytest.fixture
def read_column(tmp_path, workspace):
    """Return a function that reads one column of a measurement file, in order of person_id."""
    export_numbers = count()

    def read_values(content, column, encoding="utf-8"):
        directory = write_files(tmp_path / str(next(export_numbers)), {"measurement": content})
        export = OmopExport(directory, workspace, encoding=encoding)
        return [value for _, value in read_columns(export, "person_id", column)]

    return read_values


@pytest.fixture(params=[False, True], ids=["general path", "fast path"])
def either_path(request, monkeypatch):
    if not request.param:
        monkeypatch.setattr(csv_reader, "is_canonical_csv", lambda *_: False)


def build_csv(column, values, delimiter=","):
    rows = [(str(index), "7", "2020-03-01", value) for index, value in enumerate(values)]
    return "".join(delimiter.join(row) + "\n" for row in [(*KEY_COLUMNS, column), *rows])


def build_frame(**columns):
    return pl.DataFrame(columns).with_columns(
        person_id=pl.int_range(pl.len()), measurement_concept_id=7
    )


def test_datetimes_keep_their_local_clock_time(read_column):
    spellings = [
        "2020-03-01 09:30:00 PM",
        "2020-03-01 9:30pm",
        "2020/3/1 9:30:00.000 p.m. EST",
        "2020-03-01 9:30:00\u202fPM",
        "2020-03-01T21:30:00.9999999-05:00",
        "2020-03-01 21:30:00 +0530",
        "2020-03-01T21:30-05:00[America/New_York]",
        "2020-03-01 21:30:00 America/New_York",
        "01MAR2020:21:30:00",
        "1mar2020:21:30:00.000",
        "01-MAR-2020 09.30.00.000000000 PM",
        "01-MAR-2020 09.30.00.000000 PM -05:00",
        "Mar  1 2020  9:30PM",
        "Mar  1 2020  9:30:00:000PM",
        "March 1, 2020, 9:30 PM",
        " 01.03.2020 21:30 ",
        "20200301 21:30:00",
    ]
    content = build_csv("measurement_datetime", spellings, "|")
    assert read_column(content, "measurement_datetime") == [EVENING] * len(spellings)
    content = content.replace("measurement_date|", "ignored|")
    assert read_column(content, "measurement_date") == [EVENING.date()] * len(spellings)


def test_twelve_o_clock_is_midnight_in_the_morning_and_noon_in_the_afternoon(read_column):
    content = build_csv("measurement_datetime", ["2020-03-01 12:05 AM", "2020-03-01 12:05 PM"])
    assert [time.hour for time in read_column(content, "measurement_datetime")] == [0, 12]


@pytest.mark.parametrize(
    ("column", "value", "advice"),
    [
        ("measurement_datetime", "03/01/2020 21:30", "day and month could be swapped"),
        ("measurement_datetime", "01-MAR-20 09.30.00.000000 PM", "NLS_DATE_FORMAT"),
        ("measurement_datetime", "01MAR20:21:30:00", "DATETIME20"),
        ("measurement_datetime", "20-03-01", "Any of its numbers could be the year"),
        ("measurement_datetime", "43891", "depends on its origin"),
        ("measurement_datetime", "20200301213000", "Put a space after the date"),
        ("measurement_datetime", "0001-01-01", "placeholder"),
        ("measurement_datetime", "2020-02-30", "Check that the day and the time exist"),
        ("measurement_datetime", "2020-03-01 21:30:00 AM", "Check that the day and the time"),
        ("measurement_datetime", "2020-03-01 09:30:00 nachm", "only AM, PM or a time zone"),
        ("value_as_concept_id", "1.23457E+11", "may have rounded it"),
        ("value_as_concept_id", "45,877,985", "without thousands separators."),
        ("value_as_number", "1,234", "either decimals or thousands"),
        ("value_as_number", "<0.5", "operator_concept_id"),
        (TEXT_COLUMN, "sw\0\0\0ab", "NUL byte"),
    ],
)
def test_ambiguous_value_gets_advice_that_fits(read_column, either_path, column, value, advice):
    with pytest.raises(InputError, match=f"row 2, column {column}: ") as error_info:
        read_column(build_csv(column, [value], "|"), column)
    assert advice in str(error_info.value)


@pytest.mark.parametrize("column", ["value_as_number", "unit_concept_id", "measurement_datetime"])
def test_missing_values_of_other_tools_are_missing(read_column, column):
    spellings = ["NA", ".", "nan", "NaN", "NaT", "<NA>", "\0", "null", " NA "]
    assert read_column(build_csv(column, spellings), column) == [None] * len(spellings)


def test_only_a_lone_nul_byte_is_missing_in_a_text_column(read_column, either_path):
    content = build_csv(TEXT_COLUMN, ["\0", "NA", ".", "None"])
    assert read_column(content, TEXT_COLUMN) == [None, "NA", ".", "None"]


@pytest.mark.parametrize(
    ("delimiter", "values", "expected"),
    [
        (",", ["2.500", "7"], [2.5, 7]),
        (";", ["2,500", "7"], [2.5, 7]),
        (";", ["2.500", "5.25"], [2.5, 5.25]),
        ("\t", ["2,500", "5,25"], [2.5, 5.25]),
        (";", ["2.500", "5,25"], None),
        (";", ["2.500", "7"], None),
        (";", ["2,500", "5.25"], None),
        ("\t", ["2.500", "5,25"], None),
        (",", ["2.500", '"5,25"'], None),
    ],
)
def test_other_numbers_decide_whether_a_separator_marks_decimals(
    read_column, either_path, delimiter, values, expected
):
    content = build_csv("value_as_number", values, delimiter)
    if expected:
        assert read_column(content, "value_as_number") == expected
    else:
        with pytest.raises(InputError, match=r"row 2, .*'2.500' .* decimals or thousands"):
            read_column(content, "value_as_number")


@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_backslash_escapes_of_spark_are_read(read_column, either_path, delimiter):
    values = [r'"swab 6\" tip"', r'"6\""', r'"a\\b \"c\", d"', r"C:\\x", r"\N"]
    assert read_column(build_csv(TEXT_COLUMN, values, delimiter), TEXT_COLUMN) == [
        'swab 6" tip',
        '6"',
        r'a\b "c", d',
        r"C:\\x",
        None,
    ]


@pytest.mark.parametrize("column", ["comment", TEXT_COLUMN])
def test_rows_merged_by_quotes_in_an_unselected_column_are_rejected(read_column, column):
    with pytest.raises(InputError, match=r"row 2: a stray quote .* merged several rows"):
        read_column(build_csv(column, ['"a', "b", '6"']), "measurement_concept_id")


def test_multi_line_text_in_an_extra_column_is_allowed(read_column):
    values = ['"a,b\nc,d,e"', '"a,b,c,d,e\nf"', "g"]
    assert read_column(build_csv("comment", values), "measurement_concept_id") == [7] * 3


def test_backslash_before_a_closing_quote_is_text_in_standard_csv(read_column):
    content = build_csv(TEXT_COLUMN, [r'"C:\"', '"a""b"']) + ",,,\n"
    assert read_column(content, TEXT_COLUMN) == ["C:\\", 'a"b']


@pytest.mark.parametrize(
    "footer", ["", "\n(2 rows affected)\n\nCompletion time: 2024-01-01\n", "\n2 rows selected.\n"]
)
def test_rule_and_footer_of_a_sql_client_are_skipped(read_column, either_path, footer):
    content = build_csv(TEXT_COLUMN, ["a", "--"]).replace("\n", "\n---,--,----,--\n", 1) + footer
    assert read_column(content.replace("\n", "\r\n"), TEXT_COLUMN) == ["a", "--"]


def test_footer_that_counts_other_rows_is_rejected(read_column):
    with pytest.raises(InputError, match="row 4: the footer counts 3 rows, but 2 precede it"):
        read_column(build_csv(TEXT_COLUMN, ["a", "b"]) + "(3 rows affected)\n", TEXT_COLUMN)


@pytest.mark.parametrize("missing_value", ["NA", ""])
def test_row_names_of_r_do_not_shift_the_columns(read_column, either_path, missing_value):
    header = ",".join(f'"{name}"' for name in (*KEY_COLUMNS, "value_as_number"))
    content = f'{header}\n"1",5,7,2020-03-01,{missing_value}\n"2",6,8,2020-03-01,{missing_value}\n'
    assert read_column(content, "measurement_concept_id") == [7, 8]


@pytest.mark.parametrize(
    ("encoding", "prefix", "codec"),
    [
        ("latin-1", b"", "cp1252"),
        ("utf-16", codecs.BOM_UTF16_LE, "utf-16-le"),
        ("utf-16", codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
@pytest.mark.parametrize("values", [["µg", "é"], ["€", "6’"]])  # noqa: RUF001
@pytest.mark.parametrize("title", ["", "Title\n"])
def test_encoding_is_applied(read_column, either_path, encoding, prefix, codec, values, title):
    text = (title + build_csv(TEXT_COLUMN, values)).replace("\n", "\r\n")
    content = prefix + text.encode(codec)
    assert read_column(content, TEXT_COLUMN, encoding) == values
    with pytest.raises(InputError, match="--encoding"):
        read_column(content, TEXT_COLUMN)


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16"])
def test_file_that_contradicts_the_encoding_is_rejected(read_column, encoding):
    with pytest.raises(InputError, match="save them all in one encoding"):
        read_column(build_csv(TEXT_COLUMN, ["a"]).encode("utf-8-sig"), TEXT_COLUMN, encoding)


@pytest.mark.parametrize("time_zone", ["America/New_York", "Asia/Kolkata", "UTC", None])
@pytest.mark.parametrize("unit", ["ms", "ns"])
def test_zoned_timestamp_keeps_its_local_time_in_parquet_as_in_csv(read_column, time_zone, unit):
    times = [EVENING, EVENING.replace(month=7, hour=1)]
    column = pl.Series(times).dt.cast_time_unit(unit).dt.replace_time_zone(time_zone)
    frame = build_frame(measurement_datetime=column)
    for content in (build_parquet(frame), frame.write_csv()):
        assert read_column(content, "measurement_datetime") == times
        assert read_column(content, "measurement_date") == [time.date() for time in times]


def test_parquet_time_zone_may_be_an_offset_but_must_be_known(read_column):
    column = pl.Series([EVENING]).dt.replace_time_zone("Israel")
    content = build_parquet(build_frame(measurement_datetime=column))
    schema = pl.read_parquet_metadata(content)["ARROW:schema"].encode()

    def replace_time_zone(name):
        """Return the file with another six-character zone, which Polars cannot write."""
        changed_schema = base64.b64decode(schema).replace(b"Israel", name)
        return content.replace(schema, base64.b64encode(changed_schema))

    # The instant is 19:30 UTC.
    for offset, expected in ((b"+05:30", "2020-03-02 01:00"), (b"-03:30", "2020-03-01 16:00")):
        actual = read_column(replace_time_zone(offset), "measurement_datetime")
        assert actual == [datetime.fromisoformat(expected)]
    with pytest.raises(InputError, match="'Narnia' is not a known time zone"):
        read_column(replace_time_zone(b"Narnia"), "measurement_datetime")


def test_parquet_time_zone_is_read_from_pandas_metadata(read_column, workspace):
    # fastparquet writes this metadata, and no Arrow schema.
    column = {"name": "MEASUREMENT_DATETIME", "metadata": {"timezone": "America/New_York"}}
    metadata = json.dumps({"columns": [{"name": "person_id", "metadata": None}, column]})
    path = workspace.directory / "fastparquet.parquet"
    workspace.db.execute(
        f"""COPY (
            SELECT 1 AS person_id, 7 AS measurement_concept_id,
                TIMESTAMPTZ '2020-03-01 21:30:00-05' AS MEASUREMENT_DATETIME
        ) TO '{path}' (KV_METADATA {{pandas: '{metadata}'}})"""
    )
    assert read_column(path.read_bytes(), "measurement_date") == [EVENING.date()]


def test_parquet_nan_is_missing_and_binary_text_is_decoded(read_column):
    frame = build_frame(
        measurement_date=[date(2020, 3, 1)] * 2,
        value_as_number=[np.nan, 2.125],
        range_low=["5,25", "2,500"],
        unit_concept_id=[np.nan, 3],
        unit_source_value=["µg".encode(), None],
    )
    content = build_parquet(frame)
    assert read_column(content, "value_as_number") == [None, 2.125]
    assert read_column(content, "range_low") == [5.25, 2.5]
    assert read_column(content, "unit_concept_id") == [None, 3]
    assert read_column(content, "unit_source_value") == ["µg", None]


def build_wide_decimal_parquet(workspace, value_sql, scale):
    """Return a file with decimals of over 38 digits, which DuckDB and Polars cannot write."""
    path = workspace.directory / "decimals.parquet"
    workspace.db.execute(
        f"""COPY (
            SELECT range AS person_id, 7 AS measurement_concept_id,
                DATE '2020-03-01' AS measurement_date,
                ({value_sql})::DECIMAL(38, {scale}) AS unit_concept_id,
                unit_concept_id AS value_as_number
            FROM range(1, 200)
        ) TO '{path}'"""
    )
    content = path.read_bytes()
    footer_offset = -8 - int.from_bytes(content[-8:-4], "little")
    # In Thrift, 0x15 starts the precision field, and an integer is stored doubled.
    footer = content[footer_offset:].replace(bytes([0x15, 2 * 38]), bytes([0x15, 2 * 39]))
    return content[:footer_offset] + footer


def test_bignumeric_values_are_exact_or_rejected(read_column, workspace):
    content = build_wide_decimal_parquet(workspace, "range", scale=33)
    assert read_column(content, "unit_concept_id") == list(range(1, 200))
    assert read_column(content, "value_as_number") == list(range(1, 200))
    content = build_wide_decimal_parquet(workspace, f"range + {10**15}", scale=20)
    with pytest.raises(InputError, match="Export it as a 64-bit integer"):
        read_column(content, "unit_concept_id")


PERSON_IDS = np.array([3000, 12_345_678, 36_000_000])
PREDICTION_FILES = {
    "Julia": "person_id,score\n3000.0,1.0\n1.2345678e7,0.5\n3.6e7,0.0\n",
    "readr": "person_id,score\n3e3,1\n12345678,0.5\n36e6,0\n",
    "write.table": '"person_id","score"\n"1",3000,1\n"2",12345678,0.5\n"3",3.6e+07,0\n',
    "savetxt": "# person_id,score\n"
    + "".join(
        f"{person:.18e},{score:.18e}\n"
        for person, score in zip(PERSON_IDS, (1, 0.5, 0), strict=True)
    ),
    "comment above the header": "# person_id,score\nscore,person_id\n1,3000\n.5,12345678\n0,36e6\n",
    "rounding error": "person_id,score\n3000,1.0000000000000007\n12345678,0.5\n36e6,-1.2e-07\n",
}


@pytest.mark.parametrize("content", PREDICTION_FILES.values(), ids=PREDICTION_FILES)
def test_predictions_of_other_tools_are_read(tmp_path, content):
    write_files(tmp_path, {"predictions.csv": content})
    assert read_predictions(tmp_path / "predictions.csv", PERSON_IDS).tolist() == [1, 0.5, 0]


def test_gold_standard_is_read_in_the_given_encoding(tmp_path):
    write_files(tmp_path, {"gold.csv": "person_id\tstatus\r\n2\t1\r\n1\t0\r\n".encode("utf-16")})
    gold_standard = read_gold_standard(tmp_path / "gold.csv", encoding="utf-16")
    assert gold_standard.labels.tolist() == [False, True]
