"""Derive the `person_id` of patients or samples from a keyed hash.

A subject is a patient, identified by a source id, or a sample, identified by a source id and an
index date. If a subject's hash gives an id that is already in use, the subject is hashed again with
a counter, `attempt`, that increases from 0 until the id is unused.
"""

import hashlib
from collections.abc import Callable
from itertools import count

import numpy as np
import polars as pl
from numpy.typing import NDArray

# Takes distinct subjects, and returns a distinct id for each, in the same order. Patients have the
# column `source_person_id`. Samples also have `index_date` and `sample_number`.
type Pseudonymizer = Callable[[pl.DataFrame], NDArray[np.int64]]

# Every id has ten digits, and fits in a signed 32-bit integer, the OMOP CDM's type for `person_id`.
# A 64-bit integer or a double therefore also represents it exactly.
KEYED_ID_RANGE = range(10**9, 2**31)
# A ledger has a row for each assigned id. `id_hash` is the subject's hash at attempt 0.
LEDGER_SCHEMA = {"id_hash": pl.UInt64, "person_id": pl.Int64}
_PUBLIC_KEY = b"housecall sample ids"


def assign_keyed_ids(
    subjects: pl.DataFrame, key: bytes, ledger: pl.DataFrame
) -> tuple[NDArray[np.int64], pl.DataFrame]:
    """Return the id of each of `subjects`, and `ledger` with the new ids appended.

    A subject that is in `ledger` keeps its id. If two new subjects collide, the subject with the
    lower `sample_number` gets the id, so that no id depends on a later sample. If their numbers are
    equal, the subject with the lower `id_hash` gets the id, so that input order has no effect.
    """
    hashed_subjects = subjects.select(
        name=pl.concat_str(pl.col("^(source_person_id|index_date)$"), separator="@"),
        priority="sample_number" if "sample_number" in subjects.columns else pl.lit(1),
    )
    hashed_subjects = hashed_subjects.with_columns(
        id_hash=_hash_names(hashed_subjects["name"], key, 0)
    )
    new_subjects = hashed_subjects.join(ledger, on="id_hash", how="anti")
    for pending in new_subjects.sort("priority", "id_hash").partition_by("priority"):
        ledger = _append_ids(pending, key, ledger)
    ids = hashed_subjects.join(ledger, on="id_hash", maintain_order="left")["person_id"]
    return ids.to_numpy(), ledger


def assign_public_sample_ids(samples: pl.DataFrame) -> NDArray[np.int64]:
    """Return sample ids under a fixed key, for data whose source ids are not secret."""
    return assign_keyed_ids(samples, _PUBLIC_KEY, pl.DataFrame(schema=LEDGER_SCHEMA))[0]


def _append_ids(pending: pl.DataFrame, key: bytes, ledger: pl.DataFrame) -> pl.DataFrame:
    """Return `ledger` with an unused id for each of `pending`, which is sorted by `id_hash`."""
    for attempt in count():
        hashes = _hash_names(pending["name"], key, attempt) if attempt else pending["id_hash"]
        ids = (hashes % len(KEYED_ID_RANGE) + KEYED_ID_RANGE.start).cast(pl.Int64)
        accepted = (
            pending.select("id_hash", person_id=ids)
            .unique("person_id", keep="first")
            .join(ledger, on="person_id", how="anti")
        )
        ledger = pl.concat([ledger, accepted])
        pending = pending.join(accepted, on="id_hash", how="anti", maintain_order="left")
        if pending.is_empty():
            break
    return ledger


def _hash_names(names: pl.Series, key: bytes, attempt: int) -> pl.Series:
    digests = (
        hashlib.blake2b(f"{name}/{attempt}".encode(), key=key, digest_size=8).digest()
        for name in names.to_list()
    )
    return pl.Series(np.frombuffer(b"".join(digests), "<u8"))
