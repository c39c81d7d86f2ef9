"""The site store: the one directory that holds patient data.

versions/CHALLENGE/NAME/   training/, evaluation/, and the evaluation labels beside them
results/                   the logs, predictions and models of hidden runs (see `run_results`)
halves/CHALLENGE/          each patient's partition in each version, as salted hashes
pseudonym-keys/CHALLENGE   the key from which the challenge's pseudonyms are derived
pseudonyms/CHALLENGE       every pseudonym that was assigned, by a keyed hash of the source's id
reports/CHALLENGE/         the inputs of reports, and which reports were approved
work/WORKER/               runs in progress
layers/                    the image cache, which holds no patient data
audit.jsonl, audit.anchor  the record of everything that has left the site
hidden-runs.txt            the start time of each hidden run, for `hidden_runs_per_day`
"""

import hashlib
from contextlib import AbstractContextManager
from pathlib import Path

from housecall_core.errors import InputError
from housecall_core.file_locks import acquire_file_lock
from housecall_core.schemas.worker import RunAssignment
from housecall_worker.errors import PlatformError
from housecall_worker.store.data_version import VERSION_METADATA_FILE, DataVersion


class SiteStore:
    def __init__(self, root: Path) -> None:
        root.mkdir(parents=True, exist_ok=True)
        # The files' own modes let the sandbox's user read them. Mode 0o700 on `root` is meant to
        # ensure that this user can reach the files only through a container's mounts.
        root.chmod(0o700)
        self.root = root.resolve()
        self.layer_cache_directory = self.root / "layers"

    def get_versions_directory(self, challenge: str) -> Path:
        return self.root / "versions" / challenge

    def list_versions(self, challenge: str = "*") -> list[DataVersion]:
        """List the data versions of `challenge`, or of all challenges, oldest first."""
        paths = (self.root / "versions").glob(f"{challenge}/[!.]*/{VERSION_METADATA_FILE}")
        return sorted(
            (DataVersion.from_directory(path.parent) for path in paths),
            key=lambda version: version.metadata.released_at,
        )

    def has_real_data(self) -> bool:
        return any(
            not (version.metadata.synthetic or version.is_purged)
            for version in self.list_versions()
        )

    def get_assigned_version(self, assignment: RunAssignment) -> DataVersion:
        """Return the version in `assignment`. Raise PlatformError if it is absent or differs."""
        name = f"{assignment.challenge}/{assignment.version}"
        directory = self.get_versions_directory(assignment.challenge) / assignment.version
        try:
            version = DataVersion.from_directory(directory)
        except FileNotFoundError:
            raise PlatformError(f"The data version {name} is not in {self.root}.") from None
        except InputError as error:
            raise PlatformError(str(error)) from None
        if version.metadata.digest != assignment.version_digest:
            raise PlatformError(
                f"Digest mismatch for the data version {name}: the server expects "
                f"{assignment.version_digest}, but the site store has {version.metadata.digest}."
            )
        return version

    def get_partition_ledger_directory(self, challenge: str) -> Path:
        return self.root / "halves" / challenge

    def get_pseudonym_key_path(self, challenge: str) -> Path:
        return self.root / "pseudonym-keys" / challenge

    def get_pseudonym_ledger_path(self, challenge: str) -> Path:
        return self.root / "pseudonyms" / challenge

    def get_work_directory(self, worker_name: str) -> Path:
        return self.root / "work" / worker_name

    def get_owner_id(self, worker_name: str) -> str:
        """Return the label value that identifies the containers and GPU leases of a worker."""
        return hashlib.sha256(bytes(self.get_work_directory(worker_name))).hexdigest()[:24]

    def list_worker_names(self) -> list[str]:
        """List every worker that has used this store, whether or not it is running."""
        return [path.stem.removeprefix("worker-") for path in self.root.glob("worker-*.lock")]

    def acquire_lock(self, name: str, *, blocking: bool = False) -> AbstractContextManager[bool]:
        """Return a context manager that takes the lock `name`, and yields whether it succeeded.

        The lock is released when the block exits or the process ends for any reason.
        """
        return acquire_file_lock(self.root / f"{name}.lock", blocking=blocking)
