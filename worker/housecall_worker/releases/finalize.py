"""Converts a split into an immutable, hashed data version."""

import secrets
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

from housecall_core.challenge_spec import Phase
from housecall_data.splitting.presplit import PresplitDataset
from housecall_data.splitting.service import SplitSummary
from housecall_data.workspace import ProgressLogger, open_workspace
from housecall_worker.store import version_files
from housecall_worker.store.data_version import (
    FORMAT_WITH_BATCHES,
    FORMAT_WITHOUT_BATCHES,
    DataVersion,
    DataVersionMetadata,
    Provenance,
)
from housecall_worker.store.pseudonyms import PseudonymAssigner
from housecall_worker.store.source_ids import write_source_ids


def copy_split_to_version(
    split_directory: Path,
    version_directory: Path,
    *,
    synthetic: bool,
    for_dry_runs: bool,
    log_progress: ProgressLogger,
) -> DataVersion:
    """Create a data version for local testing, without a release's checks or registration."""
    version_directory.parent.mkdir(parents=True, exist_ok=True)
    with open_workspace(version_directory.parent, log_progress=log_progress) as workspace:
        dataset = PresplitDataset(split_directory, workspace, accepts_all_findings=True)
        summary = dataset.write_split(
            version_directory, is_real_data=False, for_dry_runs=for_dry_runs
        )
    return finalize_version(
        version_directory, summary, synthetic=synthetic, for_dry_runs=for_dry_runs
    )


def finalize_version(
    version_directory: Path,
    summary: SplitSummary,
    *,
    synthetic: bool,
    for_dry_runs: bool,
    phase: Phase | None = None,
    pseudonym_assigner: PseudonymAssigner | None = None,
    build_provenance: Callable[[], Provenance | None] = lambda: None,
) -> DataVersion:
    """Turn the split in `version_directory` into a data version, in place.

    Move the evaluation labels out of the directory that containers mount, make every file
    read-only, and write the metadata with each file's hash and a new resampling seed.

    If the split's ids are pseudonyms, `pseudonym_assigner` must be the object that assigned them.
    `build_provenance` is called last, because it may block until the source files are hashed.
    """
    version_files.move_evaluation_labels(version_directory)
    has_batches = summary.evaluation.batches is not None
    source_id_hashes = None
    if has_batches:
        samples = version_files.remove_samples_file(version_directory)
        if pseudonym_assigner is None:
            source_id_hashes = write_source_ids(version_directory, samples)
    pseudonymization = (
        pseudonym_assigner.write_id_mapping(version_directory) if pseudonym_assigner else None
    )
    file_hashes = version_files.finalize_files(version_directory)
    metadata = DataVersionMetadata(
        format=FORMAT_WITH_BATCHES if has_batches else FORMAT_WITHOUT_BATCHES,
        synthetic=synthetic,
        for_dry_runs=for_dry_runs,
        phase=phase.name if phase else None,
        final=bool(phase and phase.final),
        seed=secrets.randbits(63),
        files=file_hashes,
        training=summary.training,
        evaluation=summary.evaluation,
        released_at=datetime.now(UTC),
        provenance=build_provenance(),
        pseudonymization=pseudonymization,
        source_id_hashes=source_id_hashes,
    )
    version_files.write_metadata(version_directory, metadata)
    return DataVersion(version_directory, metadata)
