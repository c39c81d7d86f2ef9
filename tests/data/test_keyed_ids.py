"""The hash behind pseudonyms and sample ids, which stored data versions depend on."""

import hashlib
from datetime import date

import polars as pl
import pytest

from housecall_data.splitting.keyed_ids import LEDGER_SCHEMA, assign_keyed_ids

KEY = b"k" * 32


@pytest.mark.parametrize(
    ("subject", "hashed_text"),
    [
        ({"source_person_id": 7}, b"7/0"),
        (
            {"source_person_id": 7, "index_date": date(2020, 1, 2), "sample_number": 3},
            b"7@2020-01-02/0",
        ),
    ],
)
def test_id_is_a_fixed_function_of_the_key_and_the_subject(subject, hashed_text):
    digest = hashlib.blake2b(hashed_text, key=KEY, digest_size=8).digest()
    expected_id = 10**9 + int.from_bytes(digest, "little") % (2**31 - 10**9)
    ids, _ = assign_keyed_ids(pl.DataFrame([subject]), KEY, pl.DataFrame(schema=LEDGER_SCHEMA))
    assert list(ids) == [expected_id]
