"""The audit logs' hash chain."""

import hashlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from housecall_core import audit_chain
from housecall_core.errors import InputError
from tests.support.audit_samples import SAMPLE_AUDIT_RECORDS, build_audit_records


def test_hash_matches_the_documented_formula():
    text = f'["{"0" * 64}",1,"2030-01-07T12:00:00+00:00","a","b",{{"n":0}}]'
    assert SAMPLE_AUDIT_RECORDS[0].hash == hashlib.sha256(text.encode()).hexdigest()


JSON_VALUES = (
    st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
)


@given(st.lists(st.dictionaries(st.text(), JSON_VALUES, max_size=3), min_size=1, max_size=3))
def test_log_verifies_after_serialization_and_parsing(details):
    log = build_audit_records(details)
    lines = "".join(record.to_json_line() for record in log).encode().splitlines()
    assert (
        audit_chain.verify_audit_chain(audit_chain.parse_audit_records(lines), [log[0].checkpoint])
        == log[-1].checkpoint
    )


@pytest.mark.parametrize(
    "changed_fields",
    [
        {"at": "now"},
        {"actor": "c"},
        {"action": "c"},
        {"details": {"n": float("nan")}},
        {"hash": ""},
    ],
)
def test_error_names_the_edited_record(changed_fields):
    with pytest.raises(audit_chain.AuditChainError, match="Entry 3 was changed"):
        audit_chain.verify_audit_chain(
            [
                *SAMPLE_AUDIT_RECORDS[:2],
                SAMPLE_AUDIT_RECORDS[2].model_copy(update=changed_fields),
                *SAMPLE_AUDIT_RECORDS[3:],
            ]
        )


@pytest.mark.parametrize("indices", [[1, 2], [0, 2], [0, 2, 1], [0, 0, 1]])
def test_removed_moved_or_duplicated_record_is_detected(indices):
    with pytest.raises(audit_chain.AuditChainError, match="missing or out of order"):
        audit_chain.verify_audit_chain(SAMPLE_AUDIT_RECORDS[index] for index in indices)


def test_checkpoint_detects_a_truncated_or_rewritten_log():
    checkpoint = audit_chain.AuditCheckpoint.parse(f" {SAMPLE_AUDIT_RECORDS[3].checkpoint}\n")
    with pytest.raises(audit_chain.AuditChainError, match="ends at entry 3, but once had 4"):
        audit_chain.verify_audit_chain(SAMPLE_AUDIT_RECORDS[:3], [checkpoint])
    with pytest.raises(audit_chain.AuditChainError, match="rewritten"):
        audit_chain.verify_audit_chain(
            SAMPLE_AUDIT_RECORDS[:2]
            + build_audit_records([{}] * 3, SAMPLE_AUDIT_RECORDS[1].checkpoint),
            [checkpoint],
        )


def test_malformed_checkpoint_and_record_are_rejected():
    with pytest.raises(InputError, match="NUMBER:HASH"):
        audit_chain.AuditCheckpoint.parse("12")
    with pytest.raises(audit_chain.AuditChainError, match="Line 2"):
        list(
            audit_chain.parse_audit_records(
                [SAMPLE_AUDIT_RECORDS[0].to_json_line().encode(), b'{"number": 2']
            )
        )
