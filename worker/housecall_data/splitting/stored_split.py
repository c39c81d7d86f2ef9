"""Rewrite the tables of a stored data version with pseudonyms."""

from pathlib import Path

from housecall_core.contract import EVALUATION_PARTITION, GOLD_STANDARD_FILE, TRAINING_PARTITION
from housecall_data.cohorts.predicates import PredicateBuilder
from housecall_data.questions.schema import HideSpec
from housecall_data.readers.omop_export import OmopExport
from housecall_data.readers.person_files import read_gold_standard
from housecall_data.splitting.censoring import Censor
from housecall_data.splitting.keyed_ids import Pseudonymizer
from housecall_data.splitting.numbering import NumberingOptions
from housecall_data.splitting.partition_cohort import add_partition_to_cohort, create_empty_cohort
from housecall_data.splitting.partitions import rewrite_partitions
from housecall_data.workspace import Workspace


def rewrite_stored_split(
    version_directory: Path,
    output_directory: Path,
    workspace: Workspace,
    pseudonymize: Pseudonymizer,
) -> None:
    """Write the version as a split, in which each partition has its gold standard.

    Every record is retained. Ids are replaced, identifiers are blanked, and rows are sorted again.
    """
    gold_standard_paths = {
        TRAINING_PARTITION: version_directory / TRAINING_PARTITION / GOLD_STANDARD_FILE,
        EVALUATION_PARTITION: version_directory / GOLD_STANDARD_FILE,
    }
    create_empty_cohort(workspace)
    exports = {}
    for partition, path in gold_standard_paths.items():
        export = exports[partition] = OmopExport(version_directory / partition, workspace)
        # Text from a Parquet source can have line feeds and any number of commas, so the reader
        # could mistake a valid value for several merged rows.
        for table in export.table_sources:
            for reader in export.open_readers(table):
                reader.skip_merged_row_check()
        add_partition_to_cohort(partition, export, read_gold_standard(path))
    censor = Censor(PredicateBuilder(exports[TRAINING_PARTITION]), HideSpec())
    rewrite_partitions(exports, censor, output_directory, NumberingOptions(pseudonymize))
