"""Write both partitions for the samples in the workspace table `cohort`."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from housecall_core.contract import EVALUATION_PARTITION, TRAINING_PARTITION
from housecall_core.omop import PRIMARY_TABLE_COLUMNS, REFERENCE_TABLES
from housecall_data.cohorts.predicates import PredicateBuilder
from housecall_data.questions.schema import Question
from housecall_data.readers.omop_export import OmopExport
from housecall_data.splitting.censoring import Censor, CutoffCensor
from housecall_data.splitting.numbering import NumberingOptions
from housecall_data.splitting.partition_size import PartitionSize
from housecall_data.splitting.patient_rows import ORDERED_PATIENT_TABLES, PatientRowReader
from housecall_data.splitting.reference_tables import create_location_numbers, stage_reference_rows
from housecall_data.splitting.writer import SplitWriter

# Every partition has a file for each of these tables, even if the input has none.
_REQUIRED_TABLES = tuple(
    table for table in ORDERED_PATIENT_TABLES if table in PRIMARY_TABLE_COLUMNS and table != "death"
)


@dataclass(frozen=True)
class WrittenPartitions:
    training: PartitionSize
    evaluation: PartitionSize
    # The number of input rows whose person_id is not in `person`, for each table that has any.
    unknown_row_counts: dict[str, int]
    # The tables in which an input row has one of `watched_concept_ids`.
    tables_with_watched_concepts: set[str]


def write_partitions(
    export: OmopExport,
    question: Question,
    predicate_builder: PredicateBuilder,
    output_directory: Path,
    options: NumberingOptions,
    *,
    includes_deaths: bool,
    watched_concept_ids: Mapping[str, Collection[int]] | None = None,
) -> WrittenPartitions:
    """Censor the tables of `export`, and write them with the labels and the data dictionary.

    With `includes_deaths`, the training partition has the death of each of its cases.
    `watched_concept_ids` has, for each table, the concept ids to look for in its input rows.
    """
    writer = SplitWriter(export.workspace, output_directory, options)
    reader = write_censored_tables(writer, export, question, predicate_builder, watched_concept_ids)
    if includes_deaths:
        chunks = reader.iterate_chunks("death", one_row_per_person=True)
        writer.write_table("death", TRAINING_PARTITION, chunks=chunks)
    writer.write_dictionary(export)
    return _write_labels(writer, reader)


def write_censored_tables(
    writer: SplitWriter,
    export: OmopExport,
    question: Question,
    predicate_builder: PredicateBuilder,
    watched_concept_ids: Mapping[str, Collection[int]] | None,
) -> PatientRowReader:
    """Write each sample's history and index date, and return the reader that scanned `export`."""
    censor = CutoffCensor(
        predicate_builder, question.hide, question.outcome, retains_only_outcome_deaths=True
    )
    reader = PatientRowReader(
        [export], censor, watched_concept_ids, has_batches=question.has_several_samples
    )
    for number, table in enumerate(_REQUIRED_TABLES, start=1):
        with export.workspace.track_step(
            f"Censoring {table} ({number} of {len(_REQUIRED_TABLES)})"
        ):
            chunks = reader.iterate_chunks(table, one_row_per_person=table == "person")
            writer.write_table(table, chunks=chunks)
    writer.write_index_dates()
    return reader


def rewrite_partitions(
    exports: Mapping[str, OmopExport],
    censor: Censor,
    output_directory: Path,
    options: NumberingOptions,
) -> WrittenPartitions:
    """Write the partitions of an existing split again. `exports` is keyed by partition name.

    Each batch gets the training partition's reference tables. The evaluation partition's could list
    the concepts, providers or care sites of later samples.
    """
    workspace = exports[TRAINING_PARTITION].workspace
    writer = SplitWriter(workspace, output_directory, options)
    reader = PatientRowReader(list(exports.values()), censor, has_batches=options.has_batches)
    reference_exports = (
        {TRAINING_PARTITION: exports[TRAINING_PARTITION]} if options.has_batches else exports
    )
    create_location_numbers(workspace, reference_exports)
    has_index_dates = isinstance(censor, CutoffCensor)
    for table in ORDERED_PATIENT_TABLES:
        if partitions := _list_partitions_with_table(table, exports):
            with workspace.track_step(f"Copying {table}"):
                is_unique = table == "person" and has_index_dates
                chunks = reader.iterate_chunks(table, one_row_per_person=is_unique)
                writer.write_table(table, *partitions, chunks=chunks)
    for table in REFERENCE_TABLES:
        if partitions := _list_partitions_with_table(table, reference_exports):
            with workspace.track_step(f"Copying {table}"):
                stage_reference_rows(
                    workspace, table, reference_exports, includes_home_locations=not has_index_dates
                )
                writer.write_table(table, *partitions, chunks=writer.iterate_staged_chunks())
                if options.has_batches:
                    writer.copy_to_batches(f"{table}.csv")
    if any("data_dictionary" not in export.table_sources for export in reference_exports.values()):
        writer.write_dictionary(exports[TRAINING_PARTITION])
    if has_index_dates:
        writer.write_index_dates()
    return _write_labels(writer, reader)


def _list_partitions_with_table(table: str, exports: Mapping[str, OmopExport]) -> list[str]:
    return [
        partition
        for partition, export in exports.items()
        if table in _REQUIRED_TABLES or table in export.table_sources
    ]


def _write_labels(writer: SplitWriter, reader: PatientRowReader) -> WrittenPartitions:
    sizes = writer.write_labels()
    return WrittenPartitions(
        sizes[TRAINING_PARTITION],
        sizes[EVALUATION_PARTITION],
        dict(reader.unknown_row_counts),
        reader.tables_with_watched_concepts,
    )
