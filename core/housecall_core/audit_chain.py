"""The hash chain of the server's and the sites' audit logs. This is a stored format.

Each record's hash covers the previous record's hash, so editing, removing or reordering a record
breaks the chain. Two changes leave a valid chain: truncating the log, and rewriting it from some
record onwards. Only a checkpoint that was stored elsewhere reveals those two changes.
"""

import codecs
import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from housecall_core.errors import InputError


class AuditChainError(InputError):
    """The audit log was modified, or cannot be parsed."""


def build_modified_record_error(record_number: int) -> AuditChainError:
    return AuditChainError(f"Entry {record_number} was changed after it was written.")


class AuditCheckpoint(NamedTuple):
    """A record's number and hash, which authenticate that record and all earlier ones.

    The command line calls a checkpoint an anchor.
    """

    number: int
    hash: str

    def __str__(self) -> str:
        return f"{self.number}:{self.hash}"

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse the form NUMBER:HASH."""
        match = re.fullmatch(r"([0-9]{1,18}):([0-9a-f]{64})", text.strip().lower())
        if match is None:
            raise InputError(
                "An anchor must have the form NUMBER:HASH, as `housecall audit verify` prints it."
            )
        return cls(int(match[1]), match[2])


GENESIS_CHECKPOINT = AuditCheckpoint(0, "0" * 64)


def serialize_canonical_json(value: object) -> str:
    """Serialize `value` in the exact form that is hashed: sorted keys and no whitespace."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False)


class AuditRecord(BaseModel):
    """One entry of an audit log."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    number: int
    # The timestamp is a string, so that no database or library can reformat what was hashed.
    at: str
    actor: str
    action: str
    details: dict[str, Any]
    hash: str

    @property
    def checkpoint(self) -> AuditCheckpoint:
        return AuditCheckpoint(self.number, self.hash)

    def to_json_line(self) -> str:
        """Return the record as one line of ASCII JSON, including the line ending."""
        return json.dumps(self.model_dump()) + "\n"


def _compute_record_hash(
    previous: AuditCheckpoint, at: str, actor: str, action: str, details: dict[str, Any]
) -> str:
    content = serialize_canonical_json(
        [previous.hash, previous.number + 1, at, actor, action, details]
    )
    return hashlib.sha256(content.encode()).hexdigest()


def build_audit_record(
    previous_checkpoint: AuditCheckpoint,
    *,
    timestamp: datetime,
    actor: str,
    action: str,
    details: dict[str, Any],
) -> AuditRecord:
    """Return the record that follows `previous_checkpoint`.

    `details` must contain only JSON values, with string keys.
    """
    timestamp_text = timestamp.astimezone(UTC).isoformat(timespec="seconds")
    return AuditRecord(
        number=previous_checkpoint.number + 1,
        at=timestamp_text,
        actor=actor,
        action=action,
        details=details,
        hash=_compute_record_hash(previous_checkpoint, timestamp_text, actor, action, details),
    )


def parse_audit_records(lines: Iterable[bytes]) -> Iterator[AuditRecord]:
    """Yield the record on each non-blank line, or raise AuditChainError for an invalid line."""
    for line_number, line in enumerate(lines, start=1):
        if content := line.removeprefix(codecs.BOM_UTF8).strip():
            try:
                yield AuditRecord.model_validate(json.loads(content))
            except ValidationError, ValueError, RecursionError:
                raise AuditChainError(
                    f"Line {line_number} is not an entry of an audit log."
                ) from None


def _has_valid_hash(record: AuditRecord, previous: AuditCheckpoint) -> bool:
    try:
        return record.hash == _compute_record_hash(
            previous, record.at, record.actor, record.action, record.details
        )
    except ValueError:
        # `record.details` contains NaN. `build_audit_record` rejects NaN, so the record was
        # modified.
        return False


def verify_audit_chain(
    records: Iterable[AuditRecord], checkpoints: Iterable[AuditCheckpoint] = ()
) -> AuditCheckpoint:
    """Return the last record's checkpoint, or raise AuditChainError at the first inconsistency.

    Every one of `checkpoints` must match a record.
    """
    pending_checkpoints = sorted(set(checkpoints) - {GENESIS_CHECKPOINT}, reverse=True)
    head = GENESIS_CHECKPOINT
    for record in records:
        if record.number != head.number + 1:
            raise AuditChainError(
                f"Entry {head.number + 1} is missing or out of order: "
                f"found entry {record.number} instead."
            )
        if not _has_valid_hash(record, head):
            raise build_modified_record_error(record.number)
        head = record.checkpoint
        while pending_checkpoints and pending_checkpoints[-1].number <= head.number:
            if (checkpoint := pending_checkpoints.pop()) != head:
                raise AuditChainError(
                    f"Entry {checkpoint.number} does not match its anchor: the log was rewritten "
                    "at or before that entry, or the anchor belongs to another log."
                )
    if pending_checkpoints:
        raise AuditChainError(
            f"The log ends at entry {head.number}, but once had "
            f"{pending_checkpoints[0].number} entries."
        )
    return head
