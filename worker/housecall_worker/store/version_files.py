"""Turns a split's files into those of a data version: read-only, hashed and on disk."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import polars as pl

from housecall_core.contract import EVALUATION_PARTITION, GOLD_STANDARD_FILE
from housecall_core.files import is_directory, is_regular_file, sync_directory, write_atomically
from housecall_core.split_layout import SAMPLES_FILE
from housecall_worker.store.data_version import (
    VERSION_METADATA_FILE,
    DataVersionMetadata,
    compute_file_sha256,
)

_HASH_THREAD_COUNT = 8
_READ_ONLY_MODE = 0o444


def move_evaluation_labels(version_directory: Path) -> None:
    """Move the evaluation labels out of the directory that containers mount."""
    (version_directory / EVALUATION_PARTITION / GOLD_STANDARD_FILE).rename(
        version_directory / GOLD_STANDARD_FILE
    )


def remove_samples_file(version_directory: Path) -> pl.DataFrame:
    """Delete `samples.csv` and return its rows. A version has `source_ids.csv` instead."""
    path = version_directory / SAMPLES_FILE
    samples = pl.read_csv(path, glob=False)
    path.unlink()
    return samples


def finalize_files(version_directory: Path) -> dict[str, str]:
    """Make every file read-only, sync it to disk, and return its SHA-256 by relative path."""
    paths = sorted(version_directory.rglob("*"))
    for directory in filter(is_directory, paths):
        sync_directory(directory)
    file_paths = list(filter(is_regular_file, paths))
    with ThreadPoolExecutor(_HASH_THREAD_COUNT) as pool:
        return {
            str(path.relative_to(version_directory)): digest
            for path, digest in zip(file_paths, pool.map(_finalize_file, file_paths), strict=True)
        }


def write_metadata(version_directory: Path, metadata: DataVersionMetadata) -> None:
    content = metadata.model_dump_json(indent=2).encode()
    write_atomically(version_directory / VERSION_METADATA_FILE, content, mode=_READ_ONLY_MODE)


def _finalize_file(path: Path) -> str:
    path.chmod(_READ_ONLY_MODE)
    with path.open("rb") as file:
        os.fsync(file.fileno())
    return compute_file_sha256(path)
