"""Count an export, a split or a data version.

`housecall_worker.egress.profile` makes the counts publishable.
"""

from collections.abc import Sequence
from pathlib import Path

import polars as pl

from housecall_core.contract import (
    EVALUATION_PARTITION,
    GOLD_STANDARD_FILE,
    TRAINING_PARTITION,
)
from housecall_core.errors import InputError
from housecall_core.files import is_directory, path_exists
from housecall_core.split_layout import INDEX_DATES_FILE, SAMPLES_FILE
from housecall_core.text_encoding import Encoding
from housecall_data.profiling.counts import DatasetCounts, PartitionCounts
from housecall_data.profiling.queries import compute_sample_count_histogram, count_tables
from housecall_data.readers import column_types
from housecall_data.readers.column_types import PERSON_ID, Column
from housecall_data.readers.omop_export import OmopExport
from housecall_data.readers.person_files import read_gold_standard
from housecall_data.splitting.layout import (
    find_batch_directories,
    list_batch_directories,
    merge_batches,
)
from housecall_data.splitting.partition_cohort import load_person_file
from housecall_data.splitting.split_context import INDEX_DATE_COLUMNS
from housecall_data.workspace import Workspace

_ID_MAPPING_COLUMNS = (PERSON_ID, Column("source_person_id", column_types.ID, required=True))


def compute_dataset_counts(
    source_path: Path,
    workspace: Workspace,
    *,
    encoding: Encoding = "utf-8",
    id_mapping: pl.DataFrame | None = None,
) -> DatasetCounts:
    """Count the data set at `source_path`.

    A split's partitions are counted together. Only the numbers of people, cases and deaths are
    given separately for each partition. If the ids are pseudonyms, `id_mapping` gives each
    `person_id` its `source_person_id`, so that the counts are the same as with the source's ids.

    Each patient is counted once. The records of a patient with several samples are those of the
    last sample, which has the longest history.
    """
    partition_directories = [
        source_path / partition for partition in (TRAINING_PARTITION, EVALUATION_PARTITION)
    ]
    is_split = any(is_directory(directory) for directory in partition_directories)
    if not is_split:
        _check_not_partition_with_samples(source_path)
    exports_by_directory = {
        directory: [
            OmopExport(path, workspace, encoding=encoding)
            for path in (list_batch_directories(directory) if is_split else [directory])
        ]
        for directory in (partition_directories if is_split else [source_path])
    }
    exports = [export for group in exports_by_directory.values() for export in group]
    for export in exports:
        export.check_unread_files()
        export.require_table("person")
    workspace.db.execute("CREATE TEMP TABLE id_mapping (person_id BIGINT, source_person_id BIGINT)")
    if id_mapping is not None:
        workspace.insert_rows("id_mapping", id_mapping)
    has_samples = is_split and _has_samples(source_path)
    if has_samples:
        _load_samples(source_path, exports, has_id_mapping=id_mapping is not None)
    counts = count_tables(workspace, exports, has_samples=has_samples)
    if has_samples:
        counts.samples_per_person = compute_sample_count_histogram(workspace.db)
    if is_split:
        counts.partitions = {
            directory.name: _count_partition(merge_batches(directory, group))
            for directory, group in exports_by_directory.items()
        }
    else:
        counts.death_count = _count_deaths(exports[0])
    _add_concept_names(counts, exports[0])
    return counts


def _has_samples(split_directory: Path) -> bool:
    """Return whether `person_id` identifies a sample, of which a patient can have several."""
    return path_exists(split_directory / SAMPLES_FILE) or bool(
        find_batch_directories(split_directory / EVALUATION_PARTITION)
    )


def _check_not_partition_with_samples(source_path: Path) -> None:
    """Raise InputError if `source_path` is a partition or a batch of a split that has samples."""
    source_path = source_path.resolve()
    for directory in (source_path, *source_path.parents):
        is_partition = directory.name in (TRAINING_PARTITION, EVALUATION_PARTITION)
        if is_partition and _has_samples(directory.parent):
            raise InputError(
                f"{source_path} is part of a split with several samples for a patient, but a "
                f"profile must count each patient once. Give the whole split: {directory.parent}."
            )


def _load_samples(
    split_directory: Path, exports: Sequence[OmopExport], *, has_id_mapping: bool
) -> None:
    """Create `profile_samples (person_id, source_person_id, is_last)`."""
    export = exports[0]
    samples_path = split_directory / SAMPLES_FILE
    if path_exists(samples_path):
        load_person_file(export, [samples_path], _ID_MAPPING_COLUMNS, "id_mapping")
        date_paths = [samples_path]
    elif has_id_mapping:
        date_paths = [export.source_path / INDEX_DATES_FILE for export in exports]
    else:
        raise InputError(
            f"{split_directory} has batches but no {SAMPLES_FILE}, so the patient of each sample "
            "is unknown. Give a split from `housecall data split`, or a version in the site store."
        )
    load_person_file(export, date_paths, INDEX_DATE_COLUMNS, "sample_dates")
    export.workspace.db.execute(
        """CREATE TEMP TABLE profile_samples AS SELECT person_id, source_person_id,
            row_number() OVER (
                PARTITION BY source_person_id ORDER BY index_date DESC, person_id
            ) = 1 AS is_last
        FROM id_mapping JOIN sample_dates USING (person_id)"""
    )


def _count_partition(export: OmopExport) -> PartitionCounts:
    """Count the partition's patients. A patient is a case if any of their samples is a case."""
    directory, workspace = export.source_path, export.workspace
    path = directory / GOLD_STANDARD_FILE
    # A data version keeps the evaluation labels outside the directory that containers mount.
    if directory.name == EVALUATION_PARTITION and not path_exists(path):
        stored_path = directory.parent / GOLD_STANDARD_FILE
        path = stored_path if path_exists(stored_path) else path
    labels = read_gold_standard(path, encoding=export.encoding)
    workspace.db.execute("CREATE OR REPLACE TEMP TABLE labels (person_id BIGINT, status BOOL)")
    workspace.insert_rows(
        "labels", pl.DataFrame({"person_id": labels.person_ids, "status": labels.labels})
    )
    [(person_count, case_count)] = workspace.db.execute(
        """SELECT count(DISTINCT patient_id), count(DISTINCT patient_id) FILTER (status)
        FROM (SELECT coalesce(source_person_id, person_id) AS patient_id, status
            FROM labels LEFT JOIN id_mapping USING (person_id))"""
    ).fetchall()
    return PartitionCounts(person_count, case_count, death_count=_count_deaths(export))


def _count_deaths(export: OmopExport) -> int | None:
    if "death" not in export.table_sources:
        return None
    query = "SELECT count(*) FROM profile_people WHERE person_id IN (SELECT person_id FROM @rows)"
    return int(export.query_table("death", query).fetchall()[0][0])


def _add_concept_names(counts: DatasetCounts, export: OmopExport) -> None:
    concepts = [concept for table in counts.tables.values() for concept in table.concepts]
    result = export.query_table(
        "concept" if "concept" in export.table_sources else "data_dictionary",
        "SELECT concept_id, min(concept_name) FROM @rows "
        "WHERE concept_id IN (SELECT unnest($ids::BIGINT[])) GROUP BY concept_id",
        {"ids": [concept.id for concept in concepts]},
        columns=("concept_id", "concept_name"),
    )
    names_by_id = dict(result.fetchall())
    for concept in concepts:
        concept.name = names_by_id.get(concept.id)
