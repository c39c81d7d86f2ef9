"""Compares a data version with the previous one. Only the site's operator sees the result.

The field names of the dataclasses are keys in the output of `housecall data release --json`.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from housecall_core.files import path_exists
from housecall_data.splitting.partition_size import PartitionSize
from housecall_data.workspace import Workspace
from housecall_worker.store.data_version import DataVersion
from housecall_worker.store.version_question import CONCEPT_PREVALENCES_FILE

_MAX_SHIFT_COUNT = 5


@dataclass(frozen=True)
class PrevalenceShift:
    """The proportion of people who have a concept, in the earlier and the later version."""

    # The table's name and the concept id, separated by a space.
    concept: str
    before: float
    after: float


@dataclass(frozen=True)
class ConceptDrift:
    """The counts of added and removed concepts, and the largest changes in prevalence."""

    new_concepts: int
    lost_concepts: int
    largest_shifts: list[PrevalenceShift]


@dataclass(frozen=True)
class PatientChanges:
    """The numbers of patients who joined and left the cohort since the previous version."""

    joined: int
    left: int
    # The evaluation patients who are in any earlier version. None for the data of dry runs.
    seen_before: int | None


@dataclass(frozen=True)
class VersionComparison:
    """The earlier version's name (`since`) and partition sizes, and the drift from that version."""

    since: str
    training: PartitionSize
    evaluation: PartitionSize
    # None if the earlier version was purged.
    drift: ConceptDrift | None
    # None if the earlier version is dry-run data that was purged.
    patients: PatientChanges | None


def count_patient_changes(
    earlier_ids: ArrayLike, later_ids: ArrayLike, *, seen_evaluation_count: int | None = None
) -> PatientChanges:
    """Compare the patient ids of two versions. An id may occur several times."""
    return PatientChanges(
        joined=len(np.setdiff1d(later_ids, earlier_ids)),
        left=len(np.setdiff1d(earlier_ids, later_ids)),
        seen_before=seen_evaluation_count,
    )


def save_concept_prevalences(workspace: Workspace, version_directory: Path) -> None:
    """Store the proportion of the cohort that has each concept, for `compare_versions`."""
    prevalences = workspace.db.execute(
        """SELECT "table" || ' ' || concept_id, sum(people) / (SELECT count(status) FROM cohort)
        FROM concept_counts WHERE value_id ISNULL GROUP BY ALL ORDER BY ALL"""
    ).fetchall()
    (version_directory / CONCEPT_PREVALENCES_FILE).write_text(json.dumps(dict(prevalences)))


def compare_versions(
    earlier_version: DataVersion, later_version: DataVersion, patients: PatientChanges | None = None
) -> VersionComparison:
    drift = None
    if path_exists(earlier_version.directory / CONCEPT_PREVALENCES_FILE):
        drift = _compute_drift(
            _read_concept_prevalences(earlier_version), _read_concept_prevalences(later_version)
        )
    metadata = earlier_version.metadata
    return VersionComparison(
        earlier_version.name, metadata.training, metadata.evaluation, drift, patients
    )


def _read_concept_prevalences(version: DataVersion) -> dict[str, float]:
    return dict(json.loads((version.directory / CONCEPT_PREVALENCES_FILE).read_text()))


def _compute_drift(
    earlier_prevalences: dict[str, float], later_prevalences: dict[str, float]
) -> ConceptDrift:
    shifts = [
        PrevalenceShift(
            concept, earlier_prevalences.get(concept, 0.0), later_prevalences.get(concept, 0.0)
        )
        for concept in sorted(earlier_prevalences | later_prevalences)
    ]
    shifts.sort(key=lambda shift: -abs(shift.after - shift.before))
    largest_shifts = [shift for shift in shifts[:_MAX_SHIFT_COUNT] if shift.before != shift.after]
    return ConceptDrift(
        new_concepts=len(later_prevalences.keys() - earlier_prevalences.keys()),
        lost_concepts=len(earlier_prevalences.keys() - later_prevalences.keys()),
        largest_shifts=largest_shifts,
    )
