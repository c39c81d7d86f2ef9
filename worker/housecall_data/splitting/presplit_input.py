"""Open the directories of a ready split, and read its labels, index dates and samples."""

from pathlib import Path

from housecall_core.contract import EVALUATION_PARTITION, GOLD_STANDARD_FILE, TRAINING_PARTITION
from housecall_core.errors import InputError
from housecall_core.files import is_directory
from housecall_core.split_layout import INDEX_DATES_FILE, SAMPLES_FILE
from housecall_core.text_encoding import Encoding
from housecall_data.cohorts.attrition import PRESPLIT_RULE, AttritionStep
from housecall_data.readers.omop_export import OmopExport
from housecall_data.readers.person_files import read_gold_standard
from housecall_data.splitting import presplit_leakage, presplit_samples
from housecall_data.splitting.layout import (
    find_batch_directories,
    list_batch_directories,
    merge_batches,
)
from housecall_data.splitting.numbering import get_source_id_column
from housecall_data.splitting.partition_cohort import (
    add_partition_to_cohort,
    create_empty_cohort,
    find_person_file,
)
from housecall_data.splitting.presplit_files import exclude_files
from housecall_data.splitting.split_context import load_index_dates
from housecall_data.splitting.writer import PARTITION_PREDICATES
from housecall_data.workspace import Workspace

# A key of `left_out` in the JSON output.
NO_LABEL_RULE = "no label"


class PresplitInput:
    """The contents of a ready split. The constructor creates the workspace table `cohort`."""

    def __init__(self, split_directory: Path, workspace: Workspace, encoding: Encoding) -> None:
        self._split_directory = split_directory
        self._workspace = workspace
        for partition in PARTITION_PREDICATES:
            if not is_directory(split_directory / partition):
                raise InputError(
                    f"{split_directory} is not a split: it has no directory named {partition}."
                )
        evaluation_directory = split_directory / EVALUATION_PARTITION
        presplit_samples.check_no_tables_outside_batches(evaluation_directory)
        table_directories = {
            TRAINING_PARTITION: [split_directory / TRAINING_PARTITION],
            EVALUATION_PARTITION: list_batch_directories(evaluation_directory),
        }
        self._exports_by_partition = {
            partition: [OmopExport(path, workspace, encoding=encoding) for path in directories]
            for partition, directories in table_directories.items()
        }
        # Each directory of tables, by its path relative to the split.
        self.directory_exports = {
            export.source_path.relative_to(split_directory).as_posix(): export
            for exports in self._exports_by_partition.values()
            for export in exports
        }
        # The gold standards, the files of index dates, and `samples.csv`.
        self.person_files: list[Path] = []
        self.partition_exports = self._merge_partitions()
        self.unlabelled_count = self._create_cohort()
        samples_path = find_person_file(split_directory, SAMPLES_FILE)
        self.has_samples_file = samples_path is not None
        self.has_index_dates = self._load_index_dates() or self.has_samples_file
        self._load_samples(samples_path)
        presplit_samples.check_patient_ids(
            split_directory, workspace, has_samples_file=self.has_samples_file
        )
        self.attrition = self._build_attrition()
        self.has_repeated_patients = self.attrition[-1].people < workspace.count_rows("cohort")
        for directory_name, export in self.directory_exports.items():
            exclude_files(directory_name, export, self.person_files)
        # `exclude_files` has removed tables from the directories' exports.
        self.partition_exports = self._merge_partitions()

    def _merge_partitions(self) -> dict[str, OmopExport]:
        return {
            partition: merge_batches(self._split_directory / partition, exports)
            for partition, exports in self._exports_by_partition.items()
        }

    def _create_cohort(self) -> int:
        """Create `cohort` with the people who have a label, and return the number of the others."""
        create_empty_cohort(self._workspace)
        for partition, export in self.partition_exports.items():
            export.require_table("person")
            path = find_person_file(export.source_path, GOLD_STANDARD_FILE)
            if path is None:
                raise InputError(f"{export.source_path} has no {GOLD_STANDARD_FILE}.")
            self.person_files.append(path)
            add_partition_to_cohort(
                partition, export, read_gold_standard(path, encoding=export.encoding)
            )
        presplit_leakage.check_people_disjoint(self._workspace)
        [(unlabelled_count,)] = self._workspace.db.execute(
            "DELETE FROM cohort WHERE status ISNULL"
        ).fetchall()
        return int(unlabelled_count)

    def _load_index_dates(self) -> bool:
        """Read each directory's file of index dates. Return False if no directory has one."""
        paths = {
            export: find_person_file(export.source_path, INDEX_DATES_FILE)
            for export in self.directory_exports.values()
        }
        if not any(paths.values()):
            return False
        for partition, exports in self._exports_by_partition.items():
            partition_paths = []
            for export in exports:
                if (path := paths[export]) is None:
                    raise InputError(
                        f"{export.source_path} has no {INDEX_DATES_FILE}, but another directory "
                        "of the split has one. Add the file beside the tables of both partitions."
                    )
                partition_paths.append(path)
            self.person_files += partition_paths
            load_index_dates(partition, self.partition_exports[partition], partition_paths)
        return True

    def _load_samples(self, samples_path: Path | None) -> None:
        batch_numbers = find_batch_directories(self._split_directory / EVALUATION_PARTITION)
        if samples_path is None:
            if batch_numbers:
                raise presplit_samples.build_missing_samples_error(
                    self._split_directory, f"its {EVALUATION_PARTITION} partition has batches"
                )
            return
        self.person_files.append(samples_path)
        presplit_samples.load_samples(samples_path, self.partition_exports[TRAINING_PARTITION])
        if batch_numbers:
            exports = self._exports_by_partition[EVALUATION_PARTITION]
            presplit_samples.load_batch_numbers(
                self._split_directory, dict(zip(batch_numbers, exports, strict=True))
            )

    def _build_attrition(self) -> tuple[AttritionStep, ...]:
        """Return the counts before and after the samples without a label are dropped.

        A sample without a label needs no row in `samples.csv`, so it counts as one patient.
        """
        patient_column = get_source_id_column(self._workspace)
        [(patient_count, sample_count, case_count, case_patient_count)] = (
            self._workspace.db.execute(
                f"""SELECT count(DISTINCT {patient_column}), count(*), count(*) FILTER (status),
                count(DISTINCT {patient_column}) FILTER (status)
            FROM cohort"""
            ).fetchall()
        )
        return tuple(
            AttritionStep(
                rule=rule,
                people=patient_count + unlabelled_count,
                samples=sample_count + unlabelled_count,
                cases=case_count,
                people_with_case=case_patient_count,
            )
            for rule, unlabelled_count in (
                (PRESPLIT_RULE, self.unlabelled_count),
                (NO_LABEL_RULE, 0),
            )
        )
