"""Looks up the data versions that a site has released."""

from dataclasses import dataclass

from housecall_core.errors import InputError
from housecall_worker.store.data_version import DataVersion
from housecall_worker.store.site_store import SiteStore


@dataclass(frozen=True)
class VersionStatus:
    version: DataVersion
    # Whether new runs use this version. Dry runs and hidden runs each have a current version.
    is_current: bool


def get_released_version(store: SiteStore, challenge: str, version_name: str) -> DataVersion:
    """Return the version named `version_name`, or raise InputError if the store has none."""
    for version in store.list_versions(challenge):
        if version.name == version_name:
            return version
    raise InputError(f"This site has no version {version_name} of {challenge}.")


def list_version_statuses(
    store: SiteStore, challenge: str, *, current_version_name: str | None
) -> list[VersionStatus]:
    """Return the status of each of a challenge's versions, oldest first.

    `current_version_name` is the server's current version for this site's hidden runs. The current
    version for dry runs is the latest one that is not withdrawn.
    """
    versions = store.list_versions(challenge)
    dry_run_names = [
        version.name
        for version in versions
        if version.metadata.for_dry_runs and not version.is_withdrawn
    ]
    current_names = {current_version_name, *dry_run_names[-1:]}
    return [VersionStatus(version, version.name in current_names) for version in versions]
