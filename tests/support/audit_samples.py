"""A valid audit chain, for tests that verify or corrupt one."""

from datetime import UTC, datetime

from housecall_core import audit_chain

SAMPLE_TIMESTAMP = datetime(2030, 1, 7, 12, tzinfo=UTC)


def build_audit_records(details_by_record, start_checkpoint=audit_chain.GENESIS_CHECKPOINT):
    records = []
    for record_details in details_by_record:
        checkpoint = records[-1].checkpoint if records else start_checkpoint
        records.append(
            audit_chain.build_audit_record(
                checkpoint,
                timestamp=SAMPLE_TIMESTAMP,
                actor="a",
                action="b",
                details=record_details,
            )
        )
    return records


SAMPLE_AUDIT_RECORDS = build_audit_records({"n": index} for index in range(5))
