"""The lines, cells, quoting and encodings of delimited text."""

import csv
import re
from collections.abc import Iterator
from typing import TextIO

from housecall_core.errors import InputError

MAX_LINE_BYTES = 100_000
_MAX_QUOTED_LENGTH = 40
_QUOTED_CELL_PATTERN = re.compile(r'"([^"]|"")*"')
# Spark writes a quote within a quoted cell as \", and a backslash as \\.
_BACKSLASH_QUOTED_CELL_PATTERN = re.compile(r'"([^"\\]|\\.)*"')
_QUOTE_OR_ESCAPE_PATTERN = re.compile(r'\\[\\"]|"')
# A file that is described as Latin-1 is usually in Windows-1252, which adds characters such as €.
CODEC_BY_ENCODING = {"utf-8": "utf-8-sig", "latin-1": "cp1252", "utf-16": "utf-16"}
ENCODING_ADVICE = "Save the file as UTF-8, or use --encoding if the command has that option"

ROW_TOO_LONG_MESSAGE = f"the row is over {MAX_LINE_BYTES:,} bytes long, or a quote is not closed"


def quote_value(value: str, max_length: int = _MAX_QUOTED_LENGTH) -> str:
    """Return `value` truncated and with control characters escaped, for an error message."""
    return repr(value[:max_length]) + ("..." if len(value) > max_length else "")


def normalize_column_name(header_name: str) -> str:
    """Return the name in lower case with underscores, without the "#" that NumPy puts first."""
    return header_name.strip().removeprefix("#").strip().lower().replace(" ", "_")


def build_row_error(name: str, line_number: int, cause: str) -> InputError:
    return InputError(f"{name}, row {line_number}: {cause}.")


def iterate_lines(text: TextIO) -> Iterator[str]:
    """Iterate over lines, without reading more than MAX_LINE_BYTES + 1 characters at once."""
    return iter(lambda: text.readline(MAX_LINE_BYTES + 1), "")


def unquote_cell(cell: str) -> str:
    """Return the text of a cell that is quoted as a whole, and any other cell unchanged."""
    if not _QUOTED_CELL_PATTERN.fullmatch(cell):
        if not _BACKSLASH_QUOTED_CELL_PATTERN.fullmatch(cell):
            return cell
        cell = next(convert_backslash_escapes(iter([cell])))
    return cell[1:-1].replace('""', '"')


def convert_backslash_escapes(lines: Iterator[str]) -> Iterator[str]:
    """Yield the lines of one row, with the escapes in quoted cells rewritten as standard CSV."""
    is_in_quotes = False

    def convert_token(match: re.Match[str]) -> str:
        nonlocal is_in_quotes
        if match[0] == '"':
            is_in_quotes = not is_in_quotes
        elif is_in_quotes:
            return '""' if match[0] == '\\"' else "\\"
        return match[0]

    return (_QUOTE_OR_ESCAPE_PATTERN.sub(convert_token, line) for line in lines)


def parse_cells(line: str, delimiter: str) -> list[str]:
    """Return the stripped cells of `line`, without trailing empty ones."""
    row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    cells = [cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells
