"""Assigns the pseudonyms that replace `person_id` in the real data of a challenge.

A pseudonym is a keyed hash of the source's id and, for a sample, of its index date: see
`housecall_data.splitting.keyed_ids`. Each challenge has its own key, which never leaves the site
store.

A collision makes a pseudonym depend on the patients who were released earlier. The challenge's
pseudonym ledger therefore records every assigned pseudonym. The ledger has keyed hashes in place of
the source's ids, and survives a purge.
"""

import hashlib
import secrets
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from housecall_core.errors import InputError
from housecall_core.files import create_directory_durably, path_exists, write_atomically
from housecall_data.splitting.keyed_ids import assign_keyed_ids
from housecall_worker.store.data_version import DataVersion, Pseudonymization
from housecall_worker.store.site_store import SiteStore
from housecall_worker.store.source_ids import SOURCE_IDS_SCHEMA, write_source_ids

_KEY_BYTES = 32
# The ledger is an array of these records. `id_hash` is the hash of the source's id at attempt 0,
# and `person_id` is the pseudonym.
_LEDGER_DTYPE = np.dtype([("id_hash", "<u8"), ("person_id", "<i8")])


class PseudonymAssigner:
    """Assigns the pseudonyms of one new or migrated version. Use it under the lock "release".

    The constructor raises InputError if a stored version has pseudonyms, and the key or the ledger
    is missing or invalid. If the challenge has no key yet, the constructor generates a key.
    """

    def __init__(self, store: SiteStore, challenge: str) -> None:
        self._key_path = store.get_pseudonym_key_path(challenge)
        self._ledger_path = store.get_pseudonym_ledger_path(challenge)
        versions = [
            version
            for version in store.list_versions(challenge)
            if version.metadata.pseudonymization
        ]
        self._key = _load_key(self._key_path, versions)
        if versions and not path_exists(self._ledger_path):
            raise InputError(
                f"{self._ledger_path} is missing. It records the pseudonyms of the data version "
                f"{versions[-1].name}. Restore the file from the latest backup of the site store."
            )
        self._stored_ledger = self._updated_ledger = read_pseudonym_ledger(self._ledger_path)
        self._id_mapping = pl.DataFrame(schema=SOURCE_IDS_SCHEMA)

    def assign_pseudonyms(self, subjects: pl.DataFrame) -> NDArray[np.int64]:
        """Return a distinct pseudonym for each of `subjects`, a version's patients or samples.

        This method is a `Pseudonymizer`, which defines the columns of `subjects`.
        """
        pseudonyms, self._updated_ledger = assign_keyed_ids(
            subjects, self._key, self._stored_ledger
        )
        self._id_mapping = subjects.select("source_person_id", person_id=pseudonyms)
        return pseudonyms

    def write_id_mapping(self, version_directory: Path) -> Pseudonymization:
        """Write the result of `assign_pseudonyms` into the version, and return its metadata."""
        return Pseudonymization(
            key_id=_compute_key_id(self._key),
            source_id_hashes=write_source_ids(version_directory, self._id_mapping),
        )

    def save_key_and_ledger(self) -> None:
        """Store the key, and the result of `assign_pseudonyms`.

        Call this method before the version's new files are moved into the site store.
        """
        for path in (self._key_path, self._ledger_path):
            create_directory_durably(path.parent)
        if not path_exists(self._key_path):
            write_atomically(self._key_path, self._key, mode=0o600)
        records = self._updated_ledger.sort("id_hash").to_numpy(structured=True)
        write_atomically(self._ledger_path, records.astype(_LEDGER_DTYPE).tobytes(), mode=0o600)


def read_pseudonym_ledger(path: Path) -> pl.DataFrame:
    """Return the records of the ledger at `path`, or no records if the file does not exist."""
    content = path.read_bytes() if path_exists(path) else b""
    if len(content) % _LEDGER_DTYPE.itemsize:
        raise InputError(f"{path} is damaged. Restore it from the latest backup of the site store.")
    records = np.frombuffer(content, _LEDGER_DTYPE)
    return pl.DataFrame({name: records[name].copy() for name in ("id_hash", "person_id")})


def _load_key(path: Path, versions: Sequence[DataVersion]) -> bytes:
    """Return the key at `path`, or a new key if the file does not exist.

    Raise InputError if the pseudonyms of any of `versions` were made with a different key.
    """
    is_stored = path_exists(path)
    key = path.read_bytes() if is_stored else secrets.token_bytes(_KEY_BYTES)
    problem = "has changed" if is_stored else "is missing"
    for version in versions:
        pseudonymization = version.metadata.pseudonymization
        if pseudonymization and pseudonymization.key_id != _compute_key_id(key):
            raise InputError(
                f"The key {path} {problem}. The pseudonyms of the data version {version.name} were "
                "made with it, and later versions need the same key. Restore the file from a "
                "backup of the site store."
            )
    if len(key) != _KEY_BYTES:
        raise InputError(
            f"The key {path} has {len(key)} bytes, expected {_KEY_BYTES}. No data version uses "
            "it, so delete the file."
        )
    return key


def _compute_key_id(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()[:16]
