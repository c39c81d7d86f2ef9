import gzip
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from housecall_core.errors import InputError
from housecall_data.readers import person_files
from housecall_data.readers.person_files import read_gold_standard, read_predictions

PERSON_IDS = np.array([1, 2, 3])
HEADER = "person_id,score\n"
VALID_CSV = HEADER + "1,0.25\n2,1\n3,0\n"


@pytest.fixture(scope="module")
def write_file(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tables")

    def write_content(content, name="table.csv"):
        path = directory / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_content


def get_error_message(read_file, *arguments):
    with pytest.raises(InputError) as error_info:
        read_file(*arguments, name="input.csv")
    return str(error_info.value)


VALID_FILES = {
    "canonical": VALID_CSV,
    "no last newline": VALID_CSV.rstrip(),
    "any order and extra people": HEADER + "3,0\n9,0.5\n1,0.25\n-4,0.5\n2,1\n",
    "pandas index": ",person_id,score\n0,1.0,0.25\n1,2.0,1.0\n2,3.0,0.0\n",
    "R": '"","person_id","score"\n"1",1,2.5e-01\n"2",2,1\n"3",3,0\n',
    "extra columns": 'score,note,person_id\n.25,"a,\n""b""",1\n1,5" tall,2\n0,#,3\n',
    "BOM and CRLF": "\ufeff" + VALID_CSV.replace("\n", "\r\n"),
    "mixed endings": 'person_id,score\r\n1,"0.25"\n2,1\r3,0\r\n',
    "tabs": VALID_CSV.replace(",", "\t"),
    "semicolons": "person_id;score\n1,0;0,25\n2;1\n3;0,0\n",
    "padded": ' PERSON_ID , "Score"\n 1 , 0.25 \n2, 1\n3, 0\n',
    "spaces in the header": VALID_CSV.replace("person_id", "Person ID"),
    "blank rows": "\n" + HEADER + "\n1,0.25\n,\n  \n2,1\n3,0\n\n\n",
    "preamble": 'My "best model, v2\n2024-01-01\n\n' + VALID_CSV,
    "trailing delimiters": VALID_CSV.replace("\n", ",,\n"),
    "Latin-1 in another column": b"person_id,score,by\n1,0.25,Jos\xe9\n2,1,\n3,0,\n",
}


@pytest.mark.parametrize("content", VALID_FILES.values(), ids=VALID_FILES)
def test_predictions_are_equal_in_every_csv_dialect(write_file, content):
    assert read_predictions(write_file(content), PERSON_IDS).tolist() == [0.25, 1, 0]


INVALID_FILES = {
    "empty": ("", "input.csv is empty"),
    "no header": ("1,0.5\n", "row 1: there is no column person_id or score in '1,0.5'"),
    "wrong header": ("Title\nperson_id,p\n", "row 2: there is no column score"),
    "two score columns": ("person_id,score,SCORE\n", "row 1: two columns are named score"),
    "data above the header": ("4,0.5\n" + VALID_CSV, "row 1: this looks like data"),
    "UTF-16": (VALID_CSV.encode("utf-16"), "UTF-8"),
    "compressed": (gzip.compress(VALID_CSV.encode(), mtime=0), "saved as CSV"),
    "header only": (HEADER, "no row for 3 of 3 people (1, 2, 3)"),
    "missing person": (HEADER + "1,0\n3,0\n4,0\n", "no row for 1 of 3 people (2)"),
    "duplicate person": (VALID_CSV + "\n2.0,1\n", "row 6, column person_id: 2 is already in row 3"),
    "short row": (VALID_CSV + "4\n", "row 5, column score: an empty value"),
    "no id": (VALID_CSV + ",0.5\n", "row 5, column person_id: an empty value"),
    "comment": (VALID_CSV + "#4,0.5\n", "row 5, column person_id: '#4'"),
    "unquoted decimal comma": (VALID_CSV + "4,0,5\n", "row 5: there are more values"),
    "value in an unnamed column": ("person_id,score,\n1,0,5\n", "row 2: there are more values"),
    "very wide row": (
        VALID_CSV + "\n4,0,,,5\n",
        "row 6: there are more values than header columns: expected 2, got 5",
    ),
    "unclosed quote": ('person_id,score,x\n1,0,\n2,0,\n3,0,"a\n4,0,\n', 'row 4: a quote (")'),
    "stray quotes": ('person_id,score,x\n1,0,"a\n2,0,\n3,0,"b\n', 'row 2: a quote (")'),
    "long row": (VALID_CSV + "4," + "1" * 200_000, "row 5: the row is over"),
    "multi-megabyte row": (VALID_CSV + "4," + "é" * 3_000_000, "row 5: the row is over"),
    "multi-megabyte header": ("x" * 3_000_000, "row 1: the row is over"),
    "multi-megabyte quote": (VALID_CSV + '4,"' + "5,1\n" * 1_000_000, "row 5: the row is over"),
    "too many columns": ("x," * 5000 + HEADER, "row 1: there are over 1,000 columns: got 5,002"),
}


@pytest.mark.parametrize(("content", "expected"), INVALID_FILES.values(), ids=INVALID_FILES)
def test_invalid_file_raises_a_short_message_with_location_and_cause(write_file, content, expected):
    message = get_error_message(read_predictions, write_file(content), PERSON_IDS)
    assert message.startswith("input.csv")
    assert expected in message
    assert len(message) < 400


@pytest.mark.parametrize(
    "value", ["nan", "inf", "-inf", "NA", "NULL", "1.000001", "-1e-6", "1e999", "0_1", "50%", "0x1"]
)
def test_score_must_be_a_number_from_0_to_1(write_file, value):
    assert get_error_message(
        read_predictions, write_file(VALID_CSV + f"4,{value}\n"), PERSON_IDS
    ) == (f"input.csv, row 5, column score: '{value}' is not a number from 0 to 1.")


def test_row_numbers_count_physical_lines(write_file):
    content = 'Title\r\n\nperson_id,score,note\r\n1,0,"two\nlines"\n\n,,\r2,high,\n'
    assert "row 8, column score: 'high'" in get_error_message(
        read_predictions, write_file(content), PERSON_IDS
    )


def test_value_in_a_message_is_truncated_and_has_no_control_characters(write_file):
    message = get_error_message(
        read_predictions, write_file(VALID_CSV + "4,\x1b[2J" + "x" * 9000), PERSON_IDS
    )
    assert message.isprintable()
    assert len(message) < 150


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("9007199254740993", 2**53 + 1),
        ("9007199254740993.0", 2**53 + 1),
        ("9223372036854775807", 2**63 - 1),
        ("-9223372036854775808", -(2**63)),
        ("0", 0),
        ("007", 7),
        ("3.000", 3),
        ("1e+05", 100_000),
        ("1.234567000000000000e+06", 1_234_567),
    ],
)
def test_ids_are_read_exactly(write_file, text, expected):
    gold_standard = read_gold_standard(write_file(f"person_id,status\n{text},1\n42,0\n"))
    assert gold_standard.person_ids[gold_standard.labels].tolist() == [expected]


@pytest.mark.parametrize(
    "text",
    [
        "3.5",
        "3.00000000000000000000001",
        "9223372036854775808",
        "0x10",
        "1_000",
        "1,000",
        "3.000",
        "1e-400",
        "1.23457e+06",
        "1.23457E+11",
        "3.500000000000000000e+00",
        "9.007199254740992000e+15",
    ],
)
def test_ids_are_never_rounded_or_guessed(write_file, text):
    message = get_error_message(read_gold_standard, write_file(f"person_id;status\n{text};1\n"))
    assert f"row 2, column person_id: '{text}' is not an id" in message


def test_gold_standard_is_sorted_by_person_id(write_file):
    gold_standard = read_gold_standard(
        write_file(",person_id,status\n0,30,1.0\n1,-5,0.0\n2,7,TRUE\n3,8,0\n")
    )
    assert gold_standard.person_ids.tolist() == [-5, 7, 8, 30]
    assert gold_standard.labels.tolist() == [False, True, False, True]
    assert (gold_standard.person_ids.dtype, gold_standard.labels.dtype) == (np.int64, np.bool_)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("", "both cases and non-cases"),
        ("1,1\n2,1\n", "both cases and non-cases"),
        ("1,0\n2,0.9\n", "row 3, column status: '0.9' is not 0 or 1"),
        ("1,0\n2,2\n", "row 3, column status: '2' is not 0 or 1"),
        ("1,0\n2,1\n1,0\n", "row 4, column person_id: 1 is already in row 2"),
    ],
)
def test_invalid_gold_standard_is_rejected(write_file, rows, expected):
    assert expected in get_error_message(
        read_gold_standard, write_file("person_id,status\n" + rows)
    )


@pytest.mark.parametrize("name", ["*.csv", "[a].csv", "it's.csv", 'a"\\[b', "a.gz", "score=1"])
def test_special_characters_in_a_file_name_are_not_interpreted(write_file, name):
    write_file(HEADER + "1,0.5\n2,0.5\n3,0.5\n", "a.csv")
    assert read_predictions(write_file(VALID_CSV, name), PERSON_IDS).tolist() == [0.25, 1, 0]


def test_directory_pipe_and_missing_file_are_rejected_with_their_path(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe", tmp_path / "absent"):
        with pytest.raises(InputError) as error_info:
            read_predictions(path, PERSON_IDS)
        assert str(error_info.value).startswith(f"{path} ")


def test_extra_people_are_limited(write_file, monkeypatch):
    monkeypatch.setattr(person_files, "MAX_EXTRA_PERSON_COUNT", 1)
    assert len(read_predictions(write_file(VALID_CSV + "4,0\n"), PERSON_IDS)) == 3
    assert "over 4 rows" in get_error_message(
        read_predictions, write_file(VALID_CSV + "4,0\n" * 10**6), PERSON_IDS
    )


def test_oversized_file_is_rejected_before_it_is_read(write_file):
    path = write_file(VALID_CSV, "sparse.csv")
    os.truncate(path, 10**9)
    assert (
        get_error_message(read_predictions, path, PERSON_IDS)
        == "input.csv is over 900 MB: got 1,000,000,000 bytes."
    )


def test_large_files_read_exactly_from_many_threads(write_file):
    person_ids = np.arange(40_000) * 3

    def check_round_trip(seed):
        # The files are 1 to 10 MB, so some use the shared database and some use their own.
        notes = ["", "é", '"a,\r\n""b"""', "x" * 120 * seed]
        rng = np.random.default_rng(seed)
        scores = rng.random(len(person_ids))
        rows = [
            f'{person_ids[index]},{notes[index % 4]},"{scores[index]}"'
            for index in rng.permutation(len(person_ids))
        ]
        path = write_file("\r\n".join(["person_id,note,score", *rows]), f"{seed}.csv")
        return np.array_equal(read_predictions(path, person_ids), scores)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(check_round_trip, range(8)))


CSV_BYTES = st.sampled_from([bytes([byte]) for byte in b',;\t"\n\r 0123.e-\x00\xff\xc3'])


@settings(max_examples=300)
@given(
    st.sampled_from(["", HEADER, VALID_CSV, "note;score;person_id\n"]),
    st.binary() | st.lists(CSV_BYTES, max_size=30).map(b"".join),
)
def test_any_bytes_give_valid_scores_or_an_input_error(write_file, prefix, suffix):
    try:
        scores = read_predictions(
            write_file(prefix.encode() + suffix), PERSON_IDS, name="input.csv"
        )
    except InputError as error:
        assert str(error).startswith("input.csv")
    else:
        assert len(scores) == 3
        assert ((scores >= 0) & (scores <= 1)).all()


@pytest.mark.parametrize(
    ("patient_ids", "expected_ids"), [((7, 8, 7), [8, 7, 7]), (("", "", ""), None)]
)
def test_a_gold_standard_may_say_which_rows_share_a_patient(tmp_path, patient_ids, expected_ids):
    path = tmp_path / "gold.csv"
    path.write_text("person_id,status,patient_id\n3,1,{}\n1,0,{}\n2,0,{}\n".format(*patient_ids))
    actual_ids = read_gold_standard(path).patient_ids
    assert (actual_ids if actual_ids is None else actual_ids.tolist()) == expected_ids


def test_a_missing_patient_id_is_rejected(tmp_path):
    path = tmp_path / "gold.csv"
    path.write_text("person_id,status,patient_id\n1,1,7\n2,0,\n")
    with pytest.raises(InputError, match="row 3, column patient_id: the value is missing"):
        read_gold_standard(path)
