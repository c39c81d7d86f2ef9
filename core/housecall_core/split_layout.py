"""The names of a split's index dates, samples and batches."""

import re
from collections.abc import Iterable

INDEX_DATES_FILE = "index_dates.csv"
SAMPLES_FILE = "samples.csv"

_BATCH_NAME_PATTERN = re.compile(r"batch-([1-9][0-9]{0,8})")


def format_batch_name(batch_number: int) -> str:
    """Return a batch's directory name. Zero padding would reveal how many batches follow."""
    return f"batch-{batch_number}"


def parse_batch_names(names: Iterable[str]) -> dict[int, str]:
    """Return the names that denote batches, by batch number and in ascending order."""
    matches = filter(None, map(_BATCH_NAME_PATTERN.fullmatch, names))
    return dict(sorted((int(match[1]), match[0]) for match in matches))
