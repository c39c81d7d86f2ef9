"""Keeps each person in the same partition from one data version to the next.

If a person changed partition, a model could be evaluated on a label that it saw in training.

The ledger stores salted hashes of person ids. It is outside the versions' directories, so that it
survives a purge. The ledger has one file for each version, named by the version's digest. That file
is written before the version is moved into the site store, and is read only after that move.
"""

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from housecall_core.contract import EVALUATION_PARTITION, TRAINING_PARTITION
from housecall_core.errors import InputError
from housecall_core.files import create_directory_durably, path_exists, write_atomically
from housecall_core.identifiers import get_digest_hex
from housecall_data.cohorts.builder import ID_LIST_SQL, CohortBuilder, build_id_parameters
from housecall_data.splitting.partition_cohort import read_patient_partitions
from housecall_data.workspace import Workspace
from housecall_worker.releases.drift import PatientChanges, count_patient_changes
from housecall_worker.store.data_version import DataVersion

PersonIds = NDArray[np.int64]

# A version's file is an array of these records, sorted by `person`, the hash of the person id.
_RECORD_DTYPE = np.dtype([("person", "<u8"), ("evaluation", "?")])
_SALT_FILE = "salt"
_SALT_BYTES = 32
_LEDGER_FILE_MODE = 0o644


@dataclass(frozen=True)
class _PartitionConflicts:
    """The people who are in both the new cohort and an earlier version, by kind of conflict."""

    # In training before, and in evaluation now.
    moved_to_evaluation_ids: PersonIds
    # In evaluation before, and in training now.
    moved_to_training_ids: PersonIds
    # In evaluation both before and now.
    reevaluated_ids: PersonIds
    # In the evaluation partition of a final phase's version, and in no version before that one.
    reserved_for_final_ids: PersonIds

    @property
    def seen_evaluation_ids(self) -> PersonIds:
        """The people in the new evaluation partition who are in any earlier version."""
        return np.concatenate([self.moved_to_evaluation_ids, self.reevaluated_ids])


class PartitionLedger:
    """Compares the table `cohort` in `workspace` with the earlier `versions`, given oldest first.

    With `moving_window`, people may change partition. With `requires_unseen_patients`, the new
    evaluation partition must not contain anyone from `versions`. `is_final` is whether the new
    version is for a final phase.
    """

    def __init__(
        self,
        directory: Path,
        versions: Sequence[DataVersion],
        workspace: Workspace,
        *,
        moving_window: bool,
        requires_unseen_patients: bool,
        is_final: bool = False,
    ) -> None:
        self._directory = directory
        self._workspace = workspace
        # A withdrawn final version is ignored, so that its replacement can use the same patients.
        self._versions = [
            version
            for version in versions
            if not version.metadata.for_dry_runs
            and not (version.metadata.final and version.is_withdrawn)
        ]
        self._moving_window = moving_window
        self._requires_unseen_patients = requires_unseen_patients
        self._is_final = is_final
        salt_path = directory / _SALT_FILE
        if self._versions:
            # The stored salt is required: hashes with a new salt would match no earlier record.
            _require_ledger_file(salt_path, "It is the salt of the ledger of partitions.")
        self._salt = (
            salt_path.read_bytes() if path_exists(salt_path) else secrets.token_bytes(_SALT_BYTES)
        )

    def assign_partitions(self, cohort: CohortBuilder) -> None:
        """Resolve every conflict in a cohort that is being split, by moving or excluding people.

        The reason strings passed to `exclude_patients` are keys in the output of
        `housecall data release --json`.
        """
        id_predicate = f"person_id IN {ID_LIST_SQL}"
        conflicts = self._find_conflicts()
        if len(reserved_ids := conflicts.reserved_for_final_ids):
            cohort.exclude_patients("kept for the final phase", id_predicate, reserved_ids)
            conflicts = self._find_conflicts()
        if self._moving_window:
            if self._requires_unseen_patients:
                self._move_to_partition(
                    conflicts.seen_evaluation_ids,
                    TRAINING_PARTITION,
                    reason="since they are in an earlier version",
                )
            return
        reason = "as in an earlier version"
        if self._requires_unseen_patients:
            # People whom an earlier version evaluated fit neither partition. The new evaluation
            # partition needs unseen patients, and the training partition would reveal their labels.
            evaluated_ids = np.concatenate(
                [conflicts.reevaluated_ids, conflicts.moved_to_training_ids]
            )
            cohort.exclude_patients("evaluated in an earlier version", id_predicate, evaluated_ids)
        else:
            self._move_to_partition(conflicts.moved_to_training_ids, EVALUATION_PARTITION, reason)
        self._move_to_partition(conflicts.moved_to_evaluation_ids, TRAINING_PARTITION, reason)

    def check_conflicts(self) -> None:
        """Raise InputError on any conflict. Used for a ready split, whose partitions are fixed."""
        conflicts = self._find_conflicts()
        if len(reserved_ids := conflicts.reserved_for_final_ids):
            raise InputError(
                f"{len(reserved_ids):,} people, such as {reserved_ids[0]}, are evaluated in the "
                "final phase. Remove them, or withdraw the final phase's data version first."
            )
        seen_ids = conflicts.seen_evaluation_ids
        if self._requires_unseen_patients and len(seen_ids):
            advice = (
                "A final phase needs patients that no submission has seen. Remove them, or allow "
                "them with --reuse-patients."
                if self._is_final
                else "Remove them, or omit --new-patients-only."
            )
            raise InputError(
                f"{len(seen_ids):,} evaluation patients, such as {seen_ids[0]}, are in an earlier "
                f"version. {advice}"
            )
        moved_ids = np.concatenate(
            [conflicts.moved_to_training_ids, conflicts.moved_to_evaluation_ids]
        )
        if len(moved_ids) and not self._moving_window:
            raise InputError(
                f"{len(moved_ids):,} people, such as {moved_ids[0]}, were in the other partition "
                "of an earlier version, so models could know evaluation labels. Move them back, or "
                "allow the change with --moving-window."
            )

    def count_patient_changes(self, previous_version: DataVersion) -> PatientChanges:
        """Compare the cohort's patients with those of `previous_version`, even if it was purged."""
        person_ids, _ = read_patient_partitions(self._workspace)
        return count_patient_changes(
            self._read_records(previous_version)["person"],
            self._hash_person_ids(person_ids),
            seen_evaluation_count=len(self._find_conflicts().seen_evaluation_ids),
        )

    def record_version(self, version: DataVersion) -> None:
        """Store the partition of each person in the cohort, as the record of `version`."""
        person_ids, is_evaluation = read_patient_partitions(self._workspace)
        records = np.empty(len(person_ids), _RECORD_DTYPE)
        records["person"] = self._hash_person_ids(person_ids)
        records["evaluation"] = is_evaluation
        create_directory_durably(self._directory)
        write_atomically(self._directory / _SALT_FILE, self._salt, mode=_LEDGER_FILE_MODE)
        content = np.sort(records, order="person").tobytes()
        write_atomically(self._get_record_path(version), content, mode=_LEDGER_FILE_MODE)

    def remove_version(self, version: DataVersion) -> None:
        self._get_record_path(version).unlink(missing_ok=True)

    def _get_record_path(self, version: DataVersion) -> Path:
        return self._directory / get_digest_hex(version.metadata.digest)

    def _read_records(self, version: DataVersion) -> NDArray[np.void]:
        path = self._get_record_path(version)
        _require_ledger_file(path, f"It records the partition of each person in {version.name}.")
        return np.fromfile(path, _RECORD_DTYPE)

    def _hash_person_ids(self, person_ids: PersonIds) -> NDArray[np.uint64]:
        digests = (
            hashlib.blake2b(b"%d" % person_id, key=self._salt, digest_size=8).digest()
            for person_id in person_ids.tolist()
        )
        return np.frombuffer(b"".join(digests), "<u8")

    def _find_conflicts(self) -> _PartitionConflicts:
        person_ids, is_evaluation = read_patient_partitions(self._workspace)
        was_released, was_evaluation, is_reserved = (np.zeros_like(is_evaluation) for _ in range(3))
        # Hashing is slow, so skip it if there is no version to compare with.
        person_hashes = self._hash_person_ids(person_ids if self._versions else person_ids[:0])
        # A final that needs unseen patients excludes an earlier final's patients by its own rule.
        reserves_final_patients = not (self._is_final and self._requires_unseen_patients)
        # A moving window can change a person's partition, so later versions override earlier ones.
        for version in self._versions:
            records = self._read_records(version)
            candidates = records[np.searchsorted(records["person"], person_hashes) % len(records)]
            is_in_version = candidates["person"] == person_hashes
            if version.metadata.final and reserves_final_patients:
                is_reserved |= is_in_version & candidates["evaluation"] & ~was_released
            was_released |= is_in_version
            was_evaluation[is_in_version] = candidates["evaluation"][is_in_version]
        return _PartitionConflicts(
            moved_to_evaluation_ids=person_ids[was_released & ~was_evaluation & is_evaluation],
            moved_to_training_ids=person_ids[was_evaluation & ~is_evaluation],
            reevaluated_ids=person_ids[was_evaluation & is_evaluation],
            reserved_for_final_ids=person_ids[is_reserved],
        )

    def _move_to_partition(self, person_ids: PersonIds, partition: str, reason: str) -> None:
        if not len(person_ids):
            return
        self._workspace.db.execute(
            f"UPDATE cohort SET evaluation = {partition == EVALUATION_PARTITION} "
            f"WHERE person_id IN {ID_LIST_SQL}",
            build_id_parameters(person_ids),
        )
        self._workspace.log_progress(
            f"{len(person_ids):,} people are assigned to the {partition} partition, {reason}."
        )


def _require_ledger_file(path: Path, purpose: str) -> None:
    if not path_exists(path):
        raise InputError(
            f"{path} is missing. {purpose} Restore it from a backup of the site store."
        )
