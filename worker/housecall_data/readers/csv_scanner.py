"""Iterate over the rows of an untrusted text file."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from housecall_core.errors import InputError
from housecall_core.files import is_regular_file, path_exists
from housecall_core.text_encoding import Encoding
from housecall_data.readers.csv_dialect import (
    CODEC_BY_ENCODING,
    MAX_LINE_BYTES,
    ROW_TOO_LONG_MESSAGE,
    build_row_error,
    convert_backslash_escapes,
    iterate_lines,
    unquote_cell,
)
from housecall_data.readers.csv_header import find_header, has_row_names

# SQL clients print a line of dashes below the header, and the number of rows below the last row.
_HEADER_RULE_PATTERN = re.compile(r"[-+,;|\s]*--[-+,;|\s]*")
_FOOTER_PATTERN = re.compile(
    r"\s*(?:\((\d+) rows?(?:\(s\))?(?: affected)?\)|(\d+) rows? selected\.)\s*"
)
_COMPLETION_TIME_PREFIX = "Completion time: "
_UNCLOSED_QUOTE_MESSAGE = 'a quote (") is not closed, or text follows the closing quote'
_MERGED_ROWS_MESSAGE = (
    'a stray quote (") appears to have merged several rows. Export the table with quoted values'
)


class CsvScanner:
    """A text file whose header is found by searching for `required_columns`.

    Any problem with the file raises InputError. DuckDB's sniffer is not used, because it can
    mistake a ragged row for the header and silently drop the rows above it.
    """

    def __init__(
        self,
        path: Path,
        required_columns: Sequence[str],
        *,
        name: str,
        encoding: Encoding = "utf-8",
    ) -> None:
        self.name, self._path, self.encoding = name, path, encoding
        # Whether quotes within a quoted cell are written as \" and not as "".
        self.uses_backslash_escapes = False
        # Whether `iterate_rows` has passed a line that contains \".
        self.has_seen_backslash_quote = False
        with self._open_file() as text:
            self.header_line_number, self.delimiter, self.column_names = find_header(
                text, required_columns, name=name, encoding=encoding
            )
            text.seek(0)
            header_line, next_line = islice(
                chain(iterate_lines(text), [""]),
                self.header_line_number - 1,
                self.header_line_number + 1,
            )
        self.has_header_rule = bool(_HEADER_RULE_PATTERN.fullmatch(next_line))
        self.has_row_names = has_row_names(header_line, next_line, self.delimiter)
        if self.has_row_names:
            self.column_names.insert(0, "")

    def build_row_error(self, line_number: int, cause: str) -> InputError:
        return build_row_error(self.name, line_number, cause)

    def has_oversized_last_line(self) -> bool:
        """Return whether the file's last line may exceed MAX_LINE_BYTES when encoded in UTF-8."""
        # Text in another encoding can double in size when it is converted to UTF-8.
        max_bytes = MAX_LINE_BYTES if self.encoding == "utf-8" else MAX_LINE_BYTES // 2
        with self._path.open("rb") as file:
            offset = file.seek(max(0, self._path.stat().st_size - max_bytes))
            return offset > 0 and b"\n" not in file.read().rstrip(b" \t\r\n\0")

    def iterate_rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the line number and cells of each row of data.

        Blank rows are skipped, as are the line of dashes and the row-count footer that a SQL client
        prints. A footer whose count differs from the number of rows raises InputError.
        """
        row_count = 0
        has_seen_footer = False
        for line_number, cells in self._iterate_non_blank_rows():
            if self.has_header_rule and line_number == self.header_line_number + 1:
                continue
            if len(cells) == 1 and (footer := _FOOTER_PATTERN.fullmatch(cells[0])):
                if (stated_count := int((footer[1] or footer[2])[:20])) != row_count:
                    raise self.build_row_error(
                        line_number,
                        f"the footer counts {stated_count:,} rows, but {row_count:,} precede it. "
                        "Export the table again",
                    )
                has_seen_footer = True
            elif not (has_seen_footer and cells[0].startswith(_COMPLETION_TIME_PREFIX)):
                row_count += 1
                yield line_number, cells

    def _iterate_non_blank_rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the line number and cells of each non-blank row below the header.

        Line numbers start at 1 and count physical lines, as a text editor does.
        """
        line_number = row_line_number = self.header_line_number
        row_length = 0

        def iterate_counted_lines(text: TextIO) -> Iterator[str]:
            nonlocal line_number, row_length
            for line in islice(iterate_lines(text), self.header_line_number, None):
                line_number += 1
                row_length += len(line)
                self.has_seen_backslash_quote |= '\\"' in line
                if row_length > MAX_LINE_BYTES:
                    raise self.build_row_error(row_line_number, ROW_TOO_LONG_MESSAGE)
                yield line

        with self._open_file() as text:
            lines = iterate_counted_lines(text)
            row_line_number += 1
            for line in lines:
                try:
                    cells = self._parse_row(line, lines)
                except csv.Error:
                    raise self.build_row_error(row_line_number, _UNCLOSED_QUOTE_MESSAGE) from None
                if line_number > row_line_number and self._is_merged_row(cells):
                    raise self.build_row_error(row_line_number, _MERGED_ROWS_MESSAGE)
                if any(map(str.strip, cells)):
                    yield row_line_number, cells
                row_line_number = line_number + 1
                row_length = 0

    def _is_merged_row(self, cells: list[str]) -> bool:
        """Return whether each line of a multi-line row has the delimiters of a whole row."""
        lines = self.delimiter.join(cells).split("\n")
        return {line.count(self.delimiter) for line in lines} == {len(cells) - 1}

    def _parse_row(self, line: str, following_lines: Iterator[str]) -> list[str]:
        """Split `line` into cells, consuming `following_lines` while a quoted cell continues."""
        cells = line.removesuffix("\n").split(self.delimiter)
        if '"' not in line:
            return cells
        if self.delimiter == "\t" and len(cells) == len(self.column_names):
            # Most tab-separated files use no quoting, so an unpaired quote is literal text.
            return list(map(unquote_cell, cells))
        lines: Iterator[str] = chain([line], following_lines)
        if self.uses_backslash_escapes:
            lines = convert_backslash_escapes(lines)
        return next(csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=True))

    @contextmanager
    def _open_file(self) -> Iterator[TextIO]:
        try:
            if path_exists(self._path) and not is_regular_file(self._path):
                raise InputError(f"{self.name} is not a regular file.")
            # Decoding must not fail: an invalid byte is harmless in an ignored column.
            codec = CODEC_BY_ENCODING[self.encoding]
            with self._path.open(encoding=codec, errors="surrogateescape") as text:
                yield text
        except UnicodeError:
            raise InputError(
                f"{self.name} is not UTF-16 with a byte order mark. --encoding applies to every "
                "CSV file, so save them all in one encoding."
            ) from None
        except OSError as error:
            raise InputError(f"{self.name} cannot be read: {error.strerror}.") from None
