"""Find the header and the delimiter of an untrusted text file."""

import codecs
import csv
import re
from collections.abc import Sequence
from itertools import islice
from typing import TextIO

from housecall_core.errors import InputError
from housecall_core.text_encoding import Encoding
from housecall_data.readers.csv_dialect import (
    CODEC_BY_ENCODING,
    ENCODING_ADVICE,
    MAX_LINE_BYTES,
    ROW_TOO_LONG_MESSAGE,
    build_row_error,
    iterate_lines,
    normalize_column_name,
    parse_cells,
    quote_value,
)

_DELIMITERS = ",\t;|"
_MAX_PREAMBLE_LINE_COUNT = 100
_MAX_COLUMN_COUNT = 1000
_NUMBER_PATTERN = re.compile(r"-?\d[\d.,e+]*(-\d+)?")


def find_header(
    text: TextIO, required_columns: Sequence[str], *, name: str, encoding: Encoding
) -> tuple[int, str, list[str]]:
    """Return the line number, delimiter and names of the first line with `required_columns`.

    A line that begins with "#", as NumPy's header does, is chosen only if no other line has all of
    `required_columns`.
    """
    preamble: list[str] = []
    # The line number and missing columns of the line that lacks the fewest required columns.
    best_match: tuple[int, list[str]] | None = None
    header = None
    lines = islice(iterate_lines(text), _MAX_PREAMBLE_LINE_COUNT + 1)
    for line_number, line in enumerate(lines, start=1):
        if len(line) > MAX_LINE_BYTES:
            raise build_row_error(name, line_number, ROW_TOO_LONG_MESSAGE)
        if line_number == 1 and line.startswith(codecs.BOM_UTF8.decode("latin-1")):
            raise InputError(
                f"{name} begins with the byte order mark of UTF-8. --encoding applies to "
                "every CSV file, so save them all in one encoding."
            )
        cells_by_delimiter = {delimiter: parse_cells(line, delimiter) for delimiter in _DELIMITERS}
        for delimiter, cells in sorted(cells_by_delimiter.items(), key=lambda item: -len(item[1])):
            names = [normalize_column_name(cell) for cell in cells]
            missing_names = [column for column in required_columns if column not in names]
            if names and not missing_names:
                header = line_number, delimiter, names
                break
            if names and (best_match is None or len(missing_names) < len(best_match[1])):
                best_match = line_number, missing_names
        if header and header[0] == line_number and not line.startswith("#"):
            break
        preamble.append(line)
    if not header:
        raise _build_missing_header_error(name, encoding, preamble, best_match, required_columns)
    line_number, delimiter, names = header
    if len(names) > _MAX_COLUMN_COUNT:
        raise build_row_error(
            name, line_number, f"there are over {_MAX_COLUMN_COUNT:,} columns: got {len(names):,}"
        )
    required_indexes = [names.index(column) for column in required_columns]
    _check_preamble_has_no_data(name, preamble[: line_number - 1], delimiter, required_indexes)
    return header


def _build_missing_header_error(
    name: str,
    encoding: Encoding,
    preamble: list[str],
    best_match: tuple[int, list[str]] | None,
    required_columns: Sequence[str],
) -> InputError:
    remedy = f"The file needs a header with {' and '.join(required_columns)}"
    if best_match is None:
        return InputError(f"{name} is empty. {remedy}.")
    line_number, missing_names = best_match
    if "\0" in preamble[0]:
        return InputError(
            f"{name} must be saved as CSV, but has NUL bytes, as UTF-16 and binary files do. "
            f"{ENCODING_ADVICE}."
        )
    header, *rows = (
        next(csv.reader([line])) for line in preamble[line_number - 1 : line_number + 1]
    )
    if len(header) > 1 and rows and len(rows[0]) > len(header):
        remedy = (
            f"Row {line_number + 1} also has more values than the header has columns: "
            f"expected {len(header):,}, got {len(rows[0]):,}. {remedy}"
        )
    return build_row_error(
        name,
        line_number,
        f"there is no column {' or '.join(missing_names)} in "
        f"{quote_value(preamble[line_number - 1].strip())}. "
        f"{remedy}, and must be saved as CSV in {encoding.upper()}",
    )


def _check_preamble_has_no_data(
    name: str, preamble: list[str], delimiter: str, required_indexes: list[int]
) -> None:
    """Raise InputError if a line above the header has numbers in all required columns."""
    for line_number, line in enumerate(preamble, start=1):
        cells = parse_cells(line, delimiter)
        if required_indexes and all(
            index < len(cells) and _NUMBER_PATTERN.fullmatch(cells[index])
            for index in required_indexes
        ):
            raise build_row_error(
                name,
                line_number,
                f"this looks like data, but the header is in row {len(preamble) + 1}",
            )


def has_row_names(header_line: str, first_row: str, delimiter: str) -> bool:
    """Return whether each row begins with a row name for which the header has no name.

    R's `write.table` writes such files. It quotes the header and the row names.
    """
    escaped = re.escape(delimiter)
    if not (
        re.fullmatch(rf'"[^"]+"({escaped}"[^"]+")*\n', header_line)
        and re.match(rf'"\d+"{escaped}', first_row)
    ):
        return False
    cells = next(csv.reader([first_row], delimiter=delimiter))
    # The extra cell may come from a trailing delimiter, if the writer quotes every value. So the
    # row must end in a non-empty cell, or have an unquoted value.
    has_unquoted_value = re.search(rf'{escaped}[^"\n{escaped}]', first_row)
    return len(cells) == len(parse_cells(header_line, delimiter)) + 1 and bool(
        cells[-1] or has_unquoted_value
    )


def list_candidate_headers(prefix: bytes, encoding: Encoding) -> list[list[str]]:
    """Return the names in each line of a file's `prefix` that could be its header.

    NUL bytes are dropped, so that the names in a UTF-16 file are found even if `encoding` is wrong.
    """
    text = prefix.decode(CODEC_BY_ENCODING[encoding], errors="ignore").replace("\0", "")
    headers: list[list[str]] = []
    for line in re.split(r"\r\n?|\n", text)[: _MAX_PREAMBLE_LINE_COUNT + 1]:
        cells = max((parse_cells(line, delimiter) for delimiter in _DELIMITERS), key=len)
        # Once a candidate header has person_id, the next line with a number ends the search.
        is_data = any(map(_NUMBER_PATTERN.fullmatch, cells))
        if is_data and any("person_id" in header for header in headers):
            break
        # The keys of a JSON record count as a header too.
        if line.startswith(("{", "[{")) and '"person_id"' in line.lower():
            cells = re.findall(r'"(\w+)"\s*:', line)
        # Control characters show that the file is binary.
        if len(cells) > 1 and "".join(cells).isprintable():
            headers.append([normalize_column_name(cell) for cell in cells])
    return headers
