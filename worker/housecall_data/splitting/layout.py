"""The names of a split's files and directories.

If a question has several samples for a patient, the evaluation partition is divided into batches.
The directory `evaluation/batch-N` has the tables of each evaluation patient's Nth sample.
"""

from collections.abc import Sequence
from copy import copy
from pathlib import Path

from housecall_core.files import is_directory
from housecall_core.omop import PATIENT_TABLES
from housecall_core.split_layout import parse_batch_names
from housecall_core.text_encoding import Encoding
from housecall_data.readers.omop_export import OmopExport
from housecall_data.workspace import Workspace

DICTIONARY_FILE = "data_dictionary.csv"
VOCABULARY_DIRECTORY = "vocabulary"


def find_batch_directories(partition_directory: Path) -> dict[int, Path]:
    """Return the partition's batches, by batch number and in ascending order."""
    names = (path.name for path in partition_directory.glob("batch-*") if is_directory(path))
    return {number: partition_directory / name for number, name in parse_batch_names(names).items()}


def list_batch_directories(partition_directory: Path) -> list[Path]:
    """Return the partition's batch directories, or `[partition_directory]` if it has none."""
    return list(find_batch_directories(partition_directory).values()) or [partition_directory]


def open_partition(
    partition_directory: Path, workspace: Workspace, *, encoding: Encoding = "utf-8"
) -> OmopExport:
    """Return the tables of a partition, with or without batches, as one export."""
    exports = [
        OmopExport(directory, workspace, encoding=encoding)
        for directory in list_batch_directories(partition_directory)
    ]
    return merge_batches(partition_directory, exports)


def merge_batches(partition_directory: Path, exports: Sequence[OmopExport]) -> OmopExport:
    """Return an export with the patient tables of all `exports`, and other tables of the first.

    Row ids and visit ids restart in each batch, so they are unique only together with `person_id`.
    """
    merged_export = copy(exports[0])
    merged_export.source_path = partition_directory
    merged_export.table_sources = dict(exports[0].table_sources)
    for table in PATIENT_TABLES:
        if sources := [file for export in exports for file in export.table_sources.get(table, [])]:
            merged_export.table_sources[table] = sources
    return merged_export
