"""Prepares the data version on which `housecall test` runs.

The code that prepares data is imported only on a cache miss, because importing that code is slow.
"""

import os
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path

from housecall_cli.split_cache import open_cached_version
from housecall_core.contract import Contract
from housecall_worker.store.data_version import DataVersion

# The size of the synthetic split that is generated if no other split is available.
_PATIENT_COUNT = 3000
_CACHE_DIRECTORY_NAME = "test-data"


def open_test_version(
    *,
    user_split: Path | None,
    challenge_split: Path | None,
    contract: Contract,
    home_directory: Path,
    temporary_directory: Path,
) -> AbstractContextManager[DataVersion]:
    """Open a data version of `user_split`, or else of `challenge_split`, or else of generated data.

    `challenge_split` is a downloaded synthetic split, whose directory is named after its digest.
    `user_split` may be real data, so its copy is only in `temporary_directory`.
    """
    if user_split:
        return nullcontext(_copy_split(user_split, temporary_directory / "version"))
    if challenge_split:
        source_description = f"download {challenge_split.name}"
        write_version = partial(_copy_split, challenge_split)
    else:
        source_description = f"generated {contract}"
        write_version = partial(_generate_version, contract, temporary_directory / "split")
    cache_directory = home_directory / _CACHE_DIRECTORY_NAME
    with suppress(OSError):
        cache_directory.mkdir(parents=True, exist_ok=True)
    if not os.access(cache_directory, os.W_OK):
        return nullcontext(write_version(temporary_directory / "version"))
    return open_cached_version(cache_directory, source_description, write_version)


def _generate_version(
    contract: Contract, split_directory: Path, version_directory: Path
) -> DataVersion:
    from housecall_cli.sample_data import write_synthetic_split

    write_synthetic_split(
        split_directory,
        patient_count=_PATIENT_COUNT,
        seed=0,
        use_mortality_contract=contract is Contract.MORTALITY,
    )
    return _copy_split(split_directory, version_directory)


def _copy_split(split_directory: Path, version_directory: Path) -> DataVersion:
    from housecall_worker.releases.finalize import copy_split_to_version

    return copy_split_to_version(
        split_directory,
        version_directory,
        synthetic=True,
        for_dry_runs=True,
        log_progress=lambda _: None,
    )
