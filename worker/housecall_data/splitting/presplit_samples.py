"""Read and check a ready split in which a patient can have several samples.

In such a split `person_id` identifies a sample, and `samples.csv` gives each sample's patient.
"""

from collections.abc import Mapping
from pathlib import Path

from housecall_core.contract import EVALUATION_PARTITION
from housecall_core.errors import InputError
from housecall_core.files import is_directory
from housecall_core.split_layout import INDEX_DATES_FILE, SAMPLES_FILE
from housecall_data.readers import column_types
from housecall_data.readers.column_types import Column
from housecall_data.readers.discovery import match_table_name
from housecall_data.readers.omop_export import OmopExport
from housecall_data.readers.table_source import remove_table_extension
from housecall_data.splitting.layout import find_batch_directories
from housecall_data.splitting.numbering import get_source_id_column
from housecall_data.splitting.partition_cohort import load_person_file
from housecall_data.splitting.split_context import INDEX_DATE_COLUMNS
from housecall_data.workspace import Workspace

_SAMPLE_COLUMNS = (
    *INDEX_DATE_COLUMNS,
    Column("source_person_id", column_types.ID, required=True),
)
_COHORT_AND_FILE_SQL = "cohort LEFT JOIN given_samples given USING (person_id)"


def build_missing_samples_error(split_directory: Path, reason: str) -> InputError:
    """Return the error for a split that needs `samples.csv`. `reason` is a clause that says why."""
    return InputError(
        f"{split_directory} has no {SAMPLES_FILE}, but {reason}. Add that file beside the "
        "partitions, with the columns person_id, source_person_id and index_date. "
        "`housecall data split` writes it."
    )


def check_no_tables_outside_batches(evaluation_directory: Path) -> None:
    """Raise InputError if the partition has batches, and rows outside them that would be lost."""
    batch_directories = find_batch_directories(evaluation_directory).values()
    if not batch_directories:
        return
    for path in sorted({*evaluation_directory.glob("[!._]*")} - {*batch_directories}):
        if is_directory(path) or match_table_name(remove_table_extension(path.name.lower())):
            raise InputError(
                f"{path} is not read: {evaluation_directory} has batches, so its tables must be in "
                "directories named batch-1, batch-2 and so on. Move, rename or remove it."
            )


def load_samples(path: Path, export: OmopExport) -> None:
    """Give each sample in `cohort` its patient, its index date and its `sample_number`.

    `export` is any partition of the split. An index date that `cohort` already has must equal the
    date in the file at `path`.
    """
    workspace = export.workspace
    load_person_file(export, [path], _SAMPLE_COLUMNS, "given_samples")
    for from_clause, problem, remedy in (
        (
            f"{_COHORT_AND_FILE_SQL} GROUP BY person_id HAVING count(given.index_date) <> 1",
            "have no row or several rows",
            "Each person_id with a label needs exactly one row.",
        ),
        (
            f"{_COHORT_AND_FILE_SQL} WHERE cohort.index_date <> given.index_date",
            f"have another index_date than in {INDEX_DATES_FILE}",
            "Correct one of the two files.",
        ),
        (
            f"""{_COHORT_AND_FILE_SQL}
            QUALIFY count(*) OVER (PARTITION BY source_person_id, given.index_date) > 1""",
            "share their source_person_id and index_date with another sample",
            "A patient can have only one sample for each index date.",
        ),
        (
            f"""{_COHORT_AND_FILE_SQL}
            QUALIFY count(DISTINCT evaluation) OVER (PARTITION BY source_person_id) > 1""",
            "belong to patients who are in both partitions",
            "A model could read their labels from the training partition. Put all samples of a "
            "patient in one partition.",
        ),
    ):
        _check_no_samples(workspace, from_clause, location=path, problem=problem, remedy=remedy)
    workspace.db.execute(
        f"""CREATE OR REPLACE TEMP TABLE cohort AS
        SELECT cohort.* REPLACE (given.index_date AS index_date, row_number() OVER (
            PARTITION BY source_person_id ORDER BY given.index_date
        )::INTEGER AS sample_number), source_person_id
        FROM {_COHORT_AND_FILE_SQL}"""
    )


def load_batch_numbers(split_directory: Path, batch_exports: Mapping[int, OmopExport]) -> None:
    """Set each evaluation sample's `sample_number` in `cohort` to the number of its batch.

    Raise InputError unless a patient's samples are in different batches, in order of index date.
    """
    workspace = next(iter(batch_exports.values())).workspace
    location = split_directory / EVALUATION_PARTITION
    workspace.db.execute(
        "CREATE OR REPLACE TEMP TABLE given_batches (person_id BIGINT, batch INTEGER)"
    )
    for batch_number, export in batch_exports.items():
        export.require_table("person")
        export.query_table(
            "person",
            f"INSERT INTO given_batches SELECT DISTINCT person_id, {batch_number} FROM @rows",
            columns=["person_id"],
        )
    _check_no_samples(
        workspace,
        "given_batches GROUP BY person_id HAVING count(*) > 1",
        location=location,
        problem="are in several batches",
        remedy="Each sample needs its own person_id.",
    )
    _check_no_samples(
        workspace,
        """cohort JOIN given_batches USING (person_id)
        QUALIFY batch <= lag(batch) OVER (PARTITION BY source_person_id ORDER BY index_date)""",
        location=location,
        problem="are not in a later batch than their patient's previous sample",
        remedy="A later sample reveals an earlier sample's outcome. Put each patient's Nth sample "
        "in batch-N.",
    )
    workspace.db.execute(
        """UPDATE cohort SET sample_number = batch FROM given_batches
        WHERE cohort.person_id = given_batches.person_id"""
    )


def check_patient_ids(
    split_directory: Path, workspace: Workspace, *, has_samples_file: bool
) -> None:
    """Raise InputError if samples with one `patient_id` are different patients in `cohort`.

    Such samples could be in the same batch, or in both partitions.
    """
    conflicts = workspace.db.execute(
        f"""SELECT file_name, min(person_id), max(person_id)
        FROM given_patient_ids JOIN cohort USING (person_id) GROUP BY file_name, patient_id
        HAVING count(DISTINCT {get_source_id_column(workspace)}) > 1 ORDER BY ALL LIMIT 1"""
    ).fetchall()
    if not conflicts:
        return
    [(file_name, first_id, last_id)] = conflicts
    problem = (
        f"{file_name} has several samples with one patient_id, such as person_id {first_id} and "
        f"{last_id}"
    )
    if not has_samples_file:
        raise build_missing_samples_error(split_directory, problem)
    raise InputError(
        f"{split_directory}: {problem}, but {SAMPLES_FILE} gives that patient's samples several "
        "values of source_person_id. Correct one of the two files."
    )


def _check_no_samples(
    workspace: Workspace, from_clause: str, *, location: Path, problem: str, remedy: str
) -> None:
    [(sample_count, example_id)] = workspace.db.execute(
        f"SELECT count(*), min(person_id) FROM (SELECT person_id FROM {from_clause})"
    ).fetchall()
    if sample_count:
        raise InputError(
            f"{location}: {sample_count:,} samples, such as person_id {example_id}, {problem}. "
            f"{remedy}"
        )
