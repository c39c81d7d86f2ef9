"""Read a question's labels file, and check it against the export."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from housecall_core.errors import InputError
from housecall_core.files import path_exists
from housecall_core.gold_standard import GoldStandard
from housecall_data.cohorts.builder import ID_LIST_SQL, build_id_parameters
from housecall_data.readers.csv_scanner import CsvScanner
from housecall_data.readers.omop_export import OmopExport
from housecall_data.readers.person_files import read_dated_labels, read_gold_standard
from housecall_data.validation.findings import (
    Finding,
    build_error,
    build_warning,
    reaches_error_threshold,
)
from housecall_data.workspace import Workspace

_READ_COLUMNS = ("person_id", "status")
_SAMPLE_ROW_COUNT = 1000
_DATE_NAME_PATTERN = re.compile(r"(?<![a-z])(date|datetime|dt|timestamp)(?![a-z])")
# Matches the start of 2020-03-01, 1/3/2020, 01MAR2020 and 20200301.
_DATE_VALUE_PATTERN = re.compile(
    r"\d{1,4}([-/.])\d\d?\1\d{1,4}|\d\d?[- ]?[A-Za-z]{3}[- ]?\d\d|(19|20)\d\d[01]\d[0-3]\d\b"
)


def read_labels(export: OmopExport, path: Path) -> GoldStandard:
    _require_labels_file(path)
    return read_gold_standard(path, encoding=export.encoding, reads_patient_ids=False)


def load_dated_labels(export: OmopExport, path: Path) -> list[Finding]:
    """Create the workspace table `dated_labels (person_id, index_date, status)` from `path`."""
    _require_labels_file(path)
    rows = read_dated_labels(path, encoding=export.encoding)
    export.workspace.db.execute(
        "CREATE OR REPLACE TEMP TABLE dated_labels (person_id BIGINT, index_date DATE, status BOOL)"
    )
    export.workspace.insert_rows("dated_labels", rows)
    return []


def build_missing_labels_error(path: Path) -> InputError:
    return InputError(
        f"The question's labels file, {path}, does not exist. Give its path with --labels."
    )


def _require_labels_file(path: Path) -> None:
    if not path_exists(path):
        raise build_missing_labels_error(path)


def find_unread_date_columns(export: OmopExport, path: Path) -> Iterator[Finding]:
    """Yield an error for each column of the labels file whose name or values indicate dates."""
    scanner = CsvScanner(path, _READ_COLUMNS, name=str(path), encoding=export.encoding)
    rows = [cells for _, cells in islice(scanner.iterate_rows(), _SAMPLE_ROW_COUNT)]
    for index, name in enumerate(scanner.column_names):
        values = [cells[index].strip() for cells in rows if cells[index:] and cells[index].strip()]
        date_count = sum(bool(_DATE_VALUE_PATTERN.match(value)) for value in values)
        has_dates = date_count > len(values) / 2 or _DATE_NAME_PATTERN.search(name)
        if has_dates and name not in _READ_COLUMNS:
            yield build_error(
                f"labels-date-unread:{name}",
                f"{path} has the date column {name}, which is not read. Index dates come from "
                "[index], so a history could include records from after the date in the file. "
                "To predict on the file's dates, name the column index_date, and remove table, "
                "cohort or cohort_id from [index]. Otherwise remove the column.",
            )


def check_labelled_people(workspace: Workspace, labels: GoldStandard) -> Iterator[Finding]:
    """Check that the labelled people are in the cohort.

    Yield an error if many are absent from `person`. Otherwise, yield a warning if any are absent
    from `cohort`.
    """
    label_count = len(labels.person_ids)
    [(known_count,)] = workspace.db.execute(
        f"SELECT count(*) FROM birth_dates WHERE person_id IN {ID_LIST_SQL}",
        build_id_parameters(labels.person_ids),
    ).fetchall()
    unknown_count = label_count - known_count
    if reaches_error_threshold(unknown_count, label_count):
        yield build_error(
            "labels-of-unknown-people",
            f"{unknown_count:,} of the {label_count:,} labelled people are not in person. The "
            "labels file must use the export's person_id.",
            count=unknown_count,
        )
    elif unused_count := label_count - workspace.count_rows("cohort"):
        yield build_warning(
            f"labels-unused:{unused_count}",
            f"{unused_count:,} labelled people are not in the cohort.",
        )
