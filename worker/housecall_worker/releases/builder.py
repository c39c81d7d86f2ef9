"""Builds and checks one data version, and moves it into the site store."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from housecall_core.contract import TRAINING_PARTITION
from housecall_core.errors import InputError
from housecall_core.files import create_directory_durably, path_exists, sync_directory
from housecall_core.split_layout import INDEX_DATES_FILE
from housecall_core.temporary_directories import create_temporary_directory
from housecall_data.questions.loading import resolve_labels_path
from housecall_data.readers.omop_export import OmopExport
from housecall_data.splitting.keyed_ids import Pseudonymizer
from housecall_data.splitting.presplit import PresplitDataset, is_split_directory
from housecall_data.splitting.service import SplitSummary, write_split
from housecall_data.workspace import Workspace
from housecall_worker.filesystem import remove_tree
from housecall_worker.releases import checks, question_changes
from housecall_worker.releases.drift import (
    VersionComparison,
    compare_versions,
    count_patient_changes,
    save_concept_prevalences,
)
from housecall_worker.releases.finalize import finalize_version
from housecall_worker.releases.options import ReleaseOptions
from housecall_worker.releases.partition_ledger import PartitionLedger
from housecall_worker.releases.source_hashes import SourceHasher, list_export_files
from housecall_worker.store.data_version import DataVersion, Provenance
from housecall_worker.store.pseudonyms import PseudonymAssigner
from housecall_worker.store.site_store import SiteStore
from housecall_worker.store.source_ids import read_patient_ids

# A release repeats an earlier one only if these fields of their metadata are equal.
_IDENTITY_FIELDS = {"files", "synthetic", "phase"}


class VersionBuilder:
    """Builds one data version in the workspace's directory, and moves it into the store."""

    def __init__(
        self,
        source_path: Path,
        workspace: Workspace,
        options: ReleaseOptions,
        store: SiteStore,
        challenge: str,
        *,
        synthetic: bool,
        for_dry_runs: bool,
    ) -> None:
        self._source_path = source_path
        self._workspace = workspace
        self._options = options
        self._store = store
        self._challenge = challenge
        self._synthetic = synthetic
        self._for_dry_runs = for_dry_runs
        self._phase_name = options.phase.name if options.phase else None
        self._requires_unseen_patients = options.requires_unseen_patients
        self._earlier_versions = [
            version
            for version in store.list_versions(challenge)
            if version.metadata.for_dry_runs == for_dry_runs
        ]
        self._previous_version = self._earlier_versions[-1] if self._earlier_versions else None
        self._pseudonym_assigner = None if synthetic else PseudonymAssigner(store, challenge)

    def stage_version(self) -> tuple[DataVersion, SplitSummary]:
        """Build and check the version in the workspace's directory."""
        # A changed question makes leaderboards incomparable, but dry runs have no leaderboard.
        if not (self._for_dry_runs or self._options.new_question):
            question_changes.check_question_unchanged(
                self._options.effective_question,
                self._earlier_versions,
                self._workspace.log_progress,
            )
        if (
            self._requires_unseen_patients
            and self._previous_version
            and self._previous_version.metadata.phase == self._phase_name
        ):
            # This release may be a retry of the previous version's release. A normal build would
            # treat that version's patients as already seen, and so could not reproduce it. To
            # detect a retry, build first as if the previous version did not exist.
            staged_version, summary = self._build_version(self._earlier_versions[:-1])
            if self.find_duplicate_version(staged_version, None):
                return staged_version, summary
            remove_tree(staged_version.directory)
        return self._build_version(self._earlier_versions)

    def find_duplicate_version(
        self, staged_version: DataVersion, name: str | None
    ) -> DataVersion | None:
        """Return the previous version if `staged_version` repeats it.

        Only the previous version is compared. Data that repeats any version before that one is
        released as a new version.
        """
        previous_version = self._previous_version
        if (
            previous_version is None
            or previous_version.is_purged
            or previous_version.is_withdrawn
            or name not in (None, previous_version.name)
            or question_changes.list_changes(previous_version, self._options.effective_question)
        ):
            return None
        previous_identity = previous_version.metadata.model_dump(include=_IDENTITY_FIELDS)
        staged_identity = staged_version.metadata.model_dump(include=_IDENTITY_FIELDS)
        # If the previous version has no index_dates.csv, only the other files are compared.
        if not any(path.endswith(INDEX_DATES_FILE) for path in previous_identity["files"]):
            staged_identity["files"] = {
                path: file_hash
                for path, file_hash in staged_identity["files"].items()
                if not path.endswith(INDEX_DATES_FILE)
            }
        return previous_version if previous_identity == staged_identity else None

    def compare_with_previous_version(
        self, staged_version: DataVersion
    ) -> VersionComparison | None:
        previous_version, patients = self._previous_version, None
        if previous_version is None:
            return None
        if not self._for_dry_runs:
            ledger = self._create_partition_ledger(self._earlier_versions)
            patients = ledger.count_patient_changes(previous_version)
        elif not previous_version.is_purged:
            patients = count_patient_changes(
                read_patient_ids(previous_version), read_patient_ids(staged_version)
            )
        return compare_versions(previous_version, staged_version, patients)

    def choose_version_directory(self, name: str | None) -> Path:
        """Return the directory for a new version named `name`. Raise InputError if it exists.

        If `name` is None, use the first unused numbered name, such as `v3` or `dry-run-2`.
        """
        versions_directory = self._store.get_versions_directory(self._challenge)
        if name:
            if path_exists(versions_directory / name):
                raise InputError(
                    f"The data version {name} exists, and cannot change. Use a new name."
                )
            return versions_directory / name
        prefix = "dry-run-" if self._for_dry_runs else "v"
        candidates = (versions_directory / f"{prefix}{number}" for number in itertools.count(1))
        return next(directory for directory in candidates if not path_exists(directory))

    def commit_version(self, staged_version: DataVersion, version: DataVersion) -> None:
        """Save the pseudonyms and the partitions, and then move the staged files into the store."""
        if self._pseudonym_assigner:
            self._pseudonym_assigner.save_key_and_ledger()
        if not self._for_dry_runs:
            self._create_partition_ledger(self._earlier_versions).record_version(version)
        create_directory_durably(version.directory.parent)
        staged_version.directory.rename(version.directory)
        sync_directory(version.directory.parent)

    def roll_back_version(self, version: DataVersion) -> None:
        """Undo `commit_version`. Renaming first ensures that no partial version is ever listed."""
        with create_temporary_directory(self._store.root) as temporary_directory:
            version.directory.rename(temporary_directory / version.name)
        self._create_partition_ledger(self._earlier_versions).remove_version(version)

    def _create_partition_ledger(self, versions: Sequence[DataVersion]) -> PartitionLedger:
        return PartitionLedger(
            self._store.get_partition_ledger_directory(self._challenge),
            versions,
            self._workspace,
            moving_window=self._options.moving_window,
            requires_unseen_patients=self._requires_unseen_patients,
            is_final=self._options.is_final,
        )

    def _build_version(
        self, earlier_versions: Sequence[DataVersion]
    ) -> tuple[DataVersion, SplitSummary]:
        options, workspace = self._options, self._workspace
        question, assigner = options.effective_question, self._pseudonym_assigner
        version_directory = workspace.directory / "version"
        with SourceHasher(self._source_path) as source_hasher:
            summary = self._write_split(
                version_directory, self._create_partition_ledger(earlier_versions), source_hasher
            )
            checks.check_min_class_counts(summary)
            # A case-finding question asks who already has the outcome, so the codes that determine
            # the label are meant to be in the data.
            if not (question and question.outcome.case_finding):
                accepted_ids = question.accept if question else options.accepted_concept_ids
                checks.check_label_leakage(workspace, accepted_concept_ids=accepted_ids)
            save_concept_prevalences(workspace, version_directory)
            with workspace.track_step("Hashing the files"):
                version = finalize_version(
                    version_directory,
                    summary,
                    synthetic=self._synthetic,
                    for_dry_runs=self._for_dry_runs,
                    phase=options.phase,
                    pseudonym_assigner=assigner,
                    build_provenance=lambda: Provenance(
                        question=question_changes.serialize_question(question),
                        contract=options.contract,
                        as_of=summary.as_of,
                        attrition=summary.attrition,
                        source_files=source_hasher.collect_hashes(),
                    ),
                )
        return version, summary

    def _write_split(
        self, output_directory: Path, ledger: PartitionLedger, source_hasher: SourceHasher
    ) -> SplitSummary:
        options, assigner = self._options, self._pseudonym_assigner
        question = options.question
        pseudonymize = assigner.assign_pseudonyms if assigner else None
        if is_split_directory(self._source_path):
            return self._copy_presplit_dataset(
                output_directory, ledger, source_hasher, pseudonymize
            )
        if question is None:
            raise InputError(
                f"{self._source_path} is not a split: it has no directory named "
                f"{TRAINING_PARTITION}. If it is an OMOP export, add --question."
            )
        export = OmopExport(self._source_path, self._workspace, encoding=options.encoding)
        source_hasher.add_files(list_export_files(export))
        if labels_path := resolve_labels_path(question, self._source_path):
            source_hasher.add_files([labels_path])
        return write_split(
            export,
            question,
            output_directory,
            as_of=options.as_of,
            contract=options.contract,
            hidden_concept_ids=options.hidden_concept_ids,
            assign_partitions=ledger.assign_partitions,
            pseudonymize=pseudonymize,
            for_dry_runs=self._for_dry_runs,
        )

    def _copy_presplit_dataset(
        self,
        output_directory: Path,
        ledger: PartitionLedger,
        source_hasher: SourceHasher,
        pseudonymize: Pseudonymizer | None,
    ) -> SplitSummary:
        options = self._options
        if options.as_of:
            raise InputError(f"{self._source_path} is already split, so --as-of does not apply.")
        dataset = PresplitDataset(self._source_path, self._workspace, encoding=options.encoding)
        source_hasher.add_files(dataset.input.person_files)
        for export in (*dataset.input.directory_exports.values(), dataset.vocabulary):
            source_hasher.add_files(list_export_files(export))
        ledger.check_conflicts()
        return dataset.write_split(
            output_directory,
            question=options.question,
            hidden_concept_ids=options.hidden_concept_ids,
            is_real_data=not self._synthetic,
            pseudonymize=pseudonymize,
            for_dry_runs=self._for_dry_runs,
        )
