"""The site's audit log: a hash chain that records each disclosure before it happens.

The log is two files in the site store:

audit.jsonl   The records, one on each line.
audit.anchor  The checkpoint: the number and hash of the last record known to be on disk. A hash
              chain cannot reveal that its last records were removed, but the checkpoint does.
"""

import hashlib
import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from getpass import getuser
from pathlib import Path
from typing import IO, Any

from housecall_core.audit_chain import (
    GENESIS_CHECKPOINT,
    AuditChainError,
    AuditCheckpoint,
    AuditRecord,
    build_audit_record,
    parse_audit_records,
)
from housecall_core.errors import InputError
from housecall_core.files import path_exists, write_atomically
from housecall_worker.store.site_store import SiteStore

AUDIT_LOG_FILE = "audit.jsonl"
AUDIT_CHECKPOINT_FILE = "audit.anchor"
_CHECKPOINT_FILE_MODE = 0o644


def read_audit_records(store: SiteStore) -> Iterator[AuditRecord]:
    """Yield the log's records, skipping a last line that was only partly written.

    To verify the log, call `read_audit_checkpoints` before this function. Workers may be appending
    to the log, so in the opposite order a checkpoint could refer to a record that was appended
    after this function finished.
    """
    with suppress(FileNotFoundError), (store.root / AUDIT_LOG_FILE).open("rb") as file:
        yield from parse_audit_records(line for line in file if _is_complete_line(line))


def read_audit_checkpoints(store: SiteStore) -> list[AuditCheckpoint]:
    """Return the saved checkpoint as a one-element list, or an empty list if there is none."""
    path = store.root / AUDIT_CHECKPOINT_FILE
    try:
        return [AuditCheckpoint.parse(path.read_text(errors="replace"))]
    except FileNotFoundError:
        return []
    except InputError:
        raise AuditChainError(
            f"{path} is damaged. Restore it from a backup, or remove it to continue."
        ) from None


def compute_fingerprint(content: bytes) -> dict[str, Any]:
    """Return the size and SHA-256 digest that an audit record stores instead of `content`."""
    return {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}


def check_export_path_unused(output_path: Path) -> None:
    """Raise InputError if an export to `output_path` would replace a file."""
    if path_exists(output_path):
        raise InputError(
            f"There is already a file at {output_path}. Remove it, or choose another with --out."
        )


def export_audited_file(
    store: SiteStore, action: str, text: str, *, output_path: Path, **details: Any
) -> None:
    """Record an export in the audit log, and then write `text` for the operator to share.

    The record holds `action`, `details`, and the file's path, size and digest.
    """
    content = text.encode()
    AuditLog(store).append_record(
        action, {"file": str(output_path.absolute()), **compute_fingerprint(content), **details}
    )
    output_path.parent.mkdir(parents=True, exist_ok=True)
    output_path.write_bytes(content)


class AuditLog:
    """Appends records to a site's audit log. Threads and processes may append concurrently.

    `actor` is the name that each record is attributed to. It defaults to the operating system user.
    """

    def __init__(self, store: SiteStore, *, actor: str | None = None) -> None:
        self._store = store
        self._actor = actor or _get_os_user_name()
        # The log's size and last checkpoint after this instance's latest append. If the file still
        # has this size, no other writer has appended, and the cached checkpoint can be used without
        # reading the last line.
        self._cached_log_size = -1
        self._cached_checkpoint = GENESIS_CHECKPOINT

    def append_record(self, action: str, details: dict[str, Any], *, sync: bool = True) -> None:
        """Append a record to the log.

        With `sync=False`, the record survives a crash of the process, but survives a power failure
        only after the next call of `write_checkpoint`.
        """
        with self._store.acquire_lock("audit", blocking=True), self._open_log_file() as file:
            record = build_audit_record(
                self._recover_last_checkpoint(file),
                timestamp=datetime.now(UTC),
                actor=self._actor,
                action=action,
                details=details,
            )
            file.write(record.to_json_line().encode())
            file.flush()
            self._cached_log_size, self._cached_checkpoint = file.tell(), record.checkpoint
        if sync:
            self.write_checkpoint()

    def write_checkpoint(self) -> AuditCheckpoint:
        """Sync the log to disk, and then save and return the checkpoint of its last record.

        The sync comes first, so that a power failure cannot leave a checkpoint whose record was
        lost. Verification would report such a checkpoint as tampering.
        """
        with self._store.acquire_lock("audit-anchor", blocking=True), self._open_log_file() as file:
            with self._store.acquire_lock("audit", blocking=True):
                checkpoint = self._recover_last_checkpoint(file)
            if checkpoint != self._read_saved_checkpoint():
                os.fsync(file.fileno())
                write_atomically(
                    self._store.root / AUDIT_CHECKPOINT_FILE,
                    f"{checkpoint}\n".encode(),
                    mode=_CHECKPOINT_FILE_MODE,
                )
        return checkpoint

    def _open_log_file(self) -> IO[bytes]:
        return (self._store.root / AUDIT_LOG_FILE).open("a+b")

    def _read_saved_checkpoint(self) -> AuditCheckpoint:
        return next(iter(read_audit_checkpoints(self._store)), GENESIS_CHECKPOINT)

    def _recover_last_checkpoint(self, file: IO[bytes]) -> AuditCheckpoint:
        """Repair an interrupted write, and return the checkpoint that the next record must follow.

        If the log was truncated or its last line is corrupt, return the saved checkpoint. The hash
        chain then stays broken, so that later records cannot conceal the damage.
        """
        if file.seek(0, os.SEEK_END) == self._cached_log_size:
            return self._cached_checkpoint
        last_line = _read_last_line(file)
        if not _is_complete_line(last_line):
            # The last write was interrupted by a crash or a full disk. Data is disclosed only after
            # its record is fully written, so nothing was disclosed, and the partial line can be
            # removed.
            file.truncate(file.seek(-len(last_line), os.SEEK_END))
            last_line = _read_last_line(file)
        if last_line and not last_line.endswith(b"\n"):
            file.write(b"\n")
            file.flush()
        saved_checkpoint = self._read_saved_checkpoint()
        line_checkpoint = _parse_line_checkpoint(last_line)
        if line_checkpoint and line_checkpoint.number > saved_checkpoint.number:
            return line_checkpoint
        return saved_checkpoint


def _read_last_line(file: IO[bytes]) -> bytes:
    if not (size := file.seek(0, os.SEEK_END)):
        return b""
    with mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ) as content:
        return content[content.rfind(b"\n", 0, size - 1) + 1 :]


def _parse_line_checkpoint(line: bytes) -> AuditCheckpoint | None:
    """Return the checkpoint of the record in `line`, or None if it is not a valid record."""
    with suppress(AuditChainError):
        return next((record.checkpoint for record in parse_audit_records([line])), None)
    return None


def _is_complete_line(line: bytes) -> bool:
    """Return whether `line` is empty, has a line ending, or parses as a record.

    Any other line is the result of an interrupted write.
    """
    return not line or line.endswith(b"\n") or _parse_line_checkpoint(line) is not None


def _get_os_user_name() -> str:
    try:
        return getuser()
    except KeyError, OSError:
        # In a container, the user may have no name.
        return f"uid {os.getuid()}"
