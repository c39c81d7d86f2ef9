"""Build the workspace table `cohort` from the partitions of an existing split."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from housecall_core.contract import EVALUATION_PARTITION, GOLD_STANDARD_FILE
from housecall_core.errors import InputError
from housecall_core.gold_standard import GoldStandard
from housecall_data.cohorts.builder import ID_LIST_SQL, build_id_parameters
from housecall_data.readers.base import query_files
from housecall_data.readers.column_types import Column
from housecall_data.readers.csv_reader import CsvReader
from housecall_data.readers.omop_export import OmopExport
from housecall_data.splitting.numbering import get_source_id_column
from housecall_data.splitting.writer import PARTITION_PREDICATES
from housecall_data.workspace import Workspace


def create_empty_cohort(workspace: Workspace) -> None:
    """Create `cohort`, and `given_patient_ids` for the optional column `patient_id` of any file."""
    workspace.db.execute(
        """CREATE OR REPLACE TEMP TABLE cohort (person_id BIGINT, index_date DATE, status BOOL,
            evaluation BOOL, sample_number INTEGER DEFAULT 1);
        CREATE OR REPLACE TEMP TABLE given_patient_ids (file_name VARCHAR, person_id BIGINT,
            patient_id VARCHAR)"""
    )


def add_partition_to_cohort(partition: str, export: OmopExport, labels: GoldStandard) -> None:
    """Add the partition's people to `cohort`. A person without a label has a NULL status."""
    db = export.workspace.db
    export.query_table(
        "person",
        f"""INSERT INTO cohort (person_id, evaluation)
        SELECT DISTINCT person_id, {partition == EVALUATION_PARTITION} FROM @rows""",
        columns=["person_id"],
    )
    in_partition_sql = PARTITION_PREDICATES[partition]
    people = db.execute(f"SELECT person_id FROM cohort WHERE {in_partition_sql}").fetchnumpy()
    unknown_ids = np.setdiff1d(labels.person_ids, people["person_id"])
    if len(unknown_ids):
        person_table_name = " or ".join(file.name for file in export.table_sources["person"])
        raise InputError(
            f"{partition}/{GOLD_STANDARD_FILE} has {len(unknown_ids):,} people who are not in "
            f"{person_table_name}, such as {unknown_ids[0]}."
        )
    for status in (False, True):
        db.execute(
            f"""UPDATE cohort SET status = {status}
            WHERE {in_partition_sql} AND person_id IN {ID_LIST_SQL}""",
            build_id_parameters(labels.person_ids[labels.labels == status]),
        )
    if labels.patient_ids is not None:
        rows = pl.DataFrame({"person_id": labels.person_ids, "patient_id": labels.patient_ids})
        export.workspace.insert_rows(
            "given_patient_ids", rows.with_columns(file_name=pl.lit(GOLD_STANDARD_FILE))
        )


def read_patient_partitions(workspace: Workspace) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Return the sorted source ids of the patients in `cohort`, and whether each is evaluated."""
    patients = workspace.fetch_dataframe(
        f"SELECT DISTINCT {get_source_id_column(workspace)}, evaluation FROM cohort ORDER BY ALL"
    )
    return patients.to_series().to_numpy(), patients["evaluation"].to_numpy()


def load_person_file(
    export: OmopExport, paths: Sequence[Path], columns: Sequence[Column], output_table: str
) -> None:
    """Copy `columns` of CSV files that accompany `export` into a workspace table."""
    db = export.workspace.db
    query_files(
        [CsvReader(db, path, columns, name=str(path), encoding=export.encoding) for path in paths],
        columns,
        lambda rows_sql: db.execute(
            f"CREATE OR REPLACE TEMP TABLE {output_table} AS FROM {rows_sql}"
        ),
    )


def find_person_file(partition_directory: Path, file_name: str) -> Path | None:
    """Return the file named `file_name`, in upper or lower case, or None if there is none."""
    paths = [path for path in partition_directory.iterdir() if path.name.lower() == file_name]
    if len(paths) > 1:
        raise InputError(f"{partition_directory} has more than one {file_name}.")
    return paths[0] if paths else None
