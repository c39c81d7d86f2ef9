"""A data version in the site store: its metadata, its state and its integrity check."""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, datetime
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from housecall_core.contract import EVALUATION_PARTITION, GOLD_STANDARD_FILE, Contract
from housecall_core.errors import InputError
from housecall_core.files import path_exists
from housecall_core.split_layout import parse_batch_names
from housecall_data.cohorts.attrition import AttritionStep
from housecall_data.splitting.partition_size import PartitionSize
from housecall_worker.errors import PlatformError

VERSION_METADATA_FILE = "version.json"
# The formats that a release writes. Formats 1 to 3 can be read. Batches need their
# own format, because a worker that reads only format 2 would mount all batches in one container.
FORMAT_WITHOUT_BATCHES = 2
FORMAT_WITH_BATCHES = 3
# While a migration replaces a version's files, this subdirectory holds the new files.
PENDING_MIGRATION_DIRECTORY = ".migrated"

# The inode, size, mtime and ctime that each file of one version had when it last matched its hash.
type VerifiedFileStats = dict[str, tuple[int, ...]]


def compute_file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _restore_infinite_days(value: Any) -> Any:
    """Return a stored question in which each null in `days` is the infinite day that it means."""
    if isinstance(value, list):
        return list(map(_restore_infinite_days, value))
    if not isinstance(value, dict):
        return value
    table = {key: _restore_infinite_days(item) for key, item in value.items()}
    if "days" in table:
        table["days"] = [
            infinity if day is None else day
            for day, infinity in zip(table["days"], ("-Infinity", "Infinity"), strict=True)
        ]
    return table


class Provenance(BaseModel):
    """How a data version was made. Only the site's operator sees it."""

    # The settings in the question's file, with `--hide` and `--accept` applied. They are a plain
    # dict, so that a change to the `Question` schema cannot make version.json unreadable.
    question: Annotated[dict[str, Any] | None, AfterValidator(_restore_infinite_days)]
    contract: Contract
    as_of: date | None
    attrition: tuple[AttritionStep, ...]
    # The SHA-256 of each source file, by its path relative to the source.
    source_files: dict[str, str]


class Pseudonymization(BaseModel):
    """Records that a data version's `person_id` values are pseudonyms."""

    # Identifies the challenge's pseudonym key, without revealing the key.
    key_id: str
    # The SHA-256 of each list of patients, with the source's ids: see `compute_source_id_hashes`.
    # After a purge, these hashes still identify the same patients in another release.
    source_id_hashes: dict[str, str]


class _FormatHeader(BaseModel):
    format: int = 1


class DataVersionMetadata(BaseModel):
    """The content of version.json. Format 1 has only the fields up to `released_at`."""

    format: int = FORMAT_WITHOUT_BATCHES
    synthetic: bool
    for_dry_runs: bool
    phase: str | None = None
    final: bool = False
    seed: int  # The seed of the resampling plan.
    files: dict[str, str]  # The SHA-256 of each file, by relative path.
    training: PartitionSize
    evaluation: PartitionSize
    released_at: datetime
    # None if the version was released in format 1.
    provenance: Provenance | None = None
    # None if the tables have the source's ids.
    pseudonymization: Pseudonymization | None = None
    # The value that `files` had at the release, if a migration has since rewritten the files.
    released_files: dict[str, str] | None = None
    # For synthetic data with batches: the same as `Pseudonymization.source_id_hashes`.
    source_id_hashes: dict[str, str] | None = Field(
        default=None, exclude_if=lambda hashes: hashes is None
    )

    @property
    def digest(self) -> str:
        """The digest that identifies the version to the server: a hash of its files and its seed.

        The file hashes are those at the release, so a migration does not change the digest. The
        seed is included because it determines the plan of resamples, and scores from different
        plans cannot be compared resample by resample.
        """
        content = repr((self.seed, sorted((self.released_files or self.files).items())))
        return f"sha256:{hashlib.sha256(content.encode()).hexdigest()}"


@dataclass(frozen=True)
class DataVersion:
    directory: Path
    metadata: DataVersionMetadata

    @classmethod
    def from_directory(cls, directory: Path) -> DataVersion:
        """Read a version's metadata. Raise InputError if it is invalid or its format is too new."""
        path = directory / VERSION_METADATA_FILE
        content = path.read_bytes()
        try:
            stored_format = _FormatHeader.model_validate_json(content).format
            if stored_format > FORMAT_WITH_BATCHES:
                raise InputError(
                    f"The data version in {directory} has format {stored_format}, but this "
                    f"Housecall reads formats up to {FORMAT_WITH_BATCHES}. Upgrade Housecall."
                )
            return cls(directory, DataVersionMetadata.model_validate_json(content))
        except ValidationError:
            raise InputError(
                f"{path} is damaged. Restore it from a backup of the site store."
            ) from None

    @property
    def name(self) -> str:
        return self.directory.name

    @property
    def challenge(self) -> str:
        return self.directory.parent.name

    @property
    def gold_standard_path(self) -> Path:
        return self.directory / GOLD_STANDARD_FILE

    @property
    def has_batches(self) -> bool:
        """Whether a patient can have several samples, so that inference runs in batches."""
        return self.metadata.evaluation.batches is not None

    @property
    def batch_directories(self) -> list[Path]:
        """The directories that inference mounts, each in its own container, in order.

        The list comes from the metadata, so that a missing batch is an error and is not skipped.
        """
        evaluation_directory = self.directory / EVALUATION_PARTITION
        if not self.has_batches:
            return [evaluation_directory]
        names = parse_batch_names(Path(name).parent.name for name in self.metadata.files)
        return [evaluation_directory / name for name in names.values()]

    @property
    def is_purged(self) -> bool:
        """Whether the patient data has been deleted, so that only the metadata remains."""
        return not path_exists(self.gold_standard_path)

    @property
    def needs_migration(self) -> bool:
        """Whether the version has real data with the source's ids. No container may mount it."""
        return not (self.metadata.synthetic or self.metadata.pseudonymization or self.is_purged)

    @property
    def withdrawal_marker_path(self) -> Path:
        return self.directory.with_name(f".{self.name}.withdrawn")

    @property
    def is_withdrawn(self) -> bool:
        return path_exists(self.withdrawal_marker_path)

    def require_integrity(self) -> None:
        """Call `verify_integrity`, and raise its error as an InputError, for use in commands."""
        try:
            self.verify_integrity()
        except PlatformError as error:
            raise InputError(str(error)) from None

    def verify_integrity(self, verified_stats: VerifiedFileStats | None = None) -> None:
        """Raise PlatformError unless the files are exactly those that the metadata lists.

        A file is not hashed again if its `stat` result equals its entry in `verified_stats`. This
        method updates `verified_stats`. Use a separate dict for each pair of directory and digest.
        """
        verified_stats = {} if verified_stats is None else verified_stats
        expected_hashes = self.metadata.files
        actual_files = dict(_iterate_files(self.directory))
        actual_files.pop(VERSION_METADATA_FILE, None)
        for name in sorted(actual_files.keys() | expected_hashes.keys()):
            if name not in actual_files:
                problem = "is missing"
            elif name not in expected_hashes:
                problem = "was added"
            elif not _has_expected_hash(actual_files[name], expected_hashes[name], verified_stats):
                problem = "has changed"
            else:
                continue
            raise PlatformError(self._describe_mismatch(name, problem))

    def require_file_integrity(self, name: str) -> None:
        """Raise InputError unless the file at the relative path `name` has its recorded hash."""
        path = self.directory / name
        if not path_exists(path):
            raise InputError(self._describe_mismatch(name, "is missing"))
        if compute_file_sha256(path) != self.metadata.files[name]:
            raise InputError(self._describe_mismatch(name, "has changed"))

    def _describe_mismatch(self, name: str, problem: str) -> str:
        if path_exists(self.directory / PENDING_MIGRATION_DIRECTORY / VERSION_METADATA_FILE):
            return (
                f"The migration of the data version in {self.directory} has not finished. "
                "Start a worker to finish it."
            )
        return f"The data version in {self.directory} is damaged: {name} {problem}."


def _iterate_files(
    directory: Path | str, prefix: str = ""
) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Yield the relative path and the directory entry of each file under `directory`."""
    with os.scandir(directory) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from _iterate_files(entry.path, f"{prefix}{entry.name}/")
            else:
                yield prefix + entry.name, entry


def _has_expected_hash(
    file: os.DirEntry[str], expected_hash: str, verified_stats: VerifiedFileStats
) -> bool:
    stat = file.stat(follow_symlinks=False)
    current_stats = stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    if verified_stats.get(file.path) == current_stats:
        return True
    if not file.is_file(follow_symlinks=False):
        return False
    if compute_file_sha256(Path(file.path)) != expected_hash:
        return False
    verified_stats[file.path] = current_stats
    return True
