"""Text formatting that pages, terminals and spreadsheets share."""

import re
from collections.abc import Iterable
from datetime import datetime, tzinfo
from itertools import groupby

# The characters that start a spreadsheet formula, in their ASCII and Unicode full-width forms.
_FORMULA_PREFIXES = tuple("=+-@\t\r\n\uff1d\uff0b\uff0d\uff20")
_ANSI_SEQUENCE_PATTERN = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def escape_spreadsheet_formula(cell: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_PREFIXES)
    return f"'{cell}" if is_formula else cell


def strip_ansi(text: str) -> str:
    """Remove ANSI colour and cursor sequences, and convert carriage returns to line feeds."""
    return re.sub(r"\r\n?", "\n", _ANSI_SEQUENCE_PATTERN.sub("", text))


def build_natural_sort_key(name: str) -> tuple[str, str]:
    """Return a key that ignores case and orders numbers by value, so that v9 precedes v10."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(20), name.casefold()), name


def format_alternative_times(timestamps: Iterable[datetime], timezone: tzinfo | None) -> str:
    """Format ascending times, such as `12:15 or 12:45 UTC on 7 Jan`. `timezone=None` is local."""
    local_times = (timestamp.astimezone(timezone) for timestamp in timestamps)
    return ", or ".join(
        f"{' or '.join(f'{time:%H:%M}' for time in times)} {zone_and_date}"
        for zone_and_date, times in groupby(
            local_times, lambda time: f"{time:%Z} on {time.day} {time:%b}"
        )
    )


def format_score(value: float, interval: tuple[float, float]) -> str:
    """Format a score with its 95% interval, such as `0.812 (0.78-0.85)`."""
    low, high = interval
    return f"{value:.3f} ({low:.2f}-{high:.2f})"
