"""Blobs and unfinished uploads on disk. A blob is stored only after its digest is verified."""

import os
import secrets
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from housecall_core.file_locks import acquire_file_lock, lock_open_file
from housecall_core.files import is_regular_file, path_exists
from housecall_core.identifiers import get_digest_hex
from housecall_core.oci import MAX_DOCUMENT_BYTES
from housecall_core.units import BYTES_PER_MB
from housecall_server.errors import HttpError, NotFoundError, QuotaExceededError, UploadRangeError
from housecall_server.registry.blob_digester import CHUNK_BYTES, BlobDigester

MAX_OPEN_UPLOAD_COUNT = 256  # per team: some clients start all layers' uploads at once

# Two uploads that begin with this many equal bytes are assumed to be the same blob.
DUPLICATE_PREFIX_BYTES = BYTES_PER_MB

_MAX_IDLE_DIGESTER_COUNT = 8
# A client that is still uploading sends its next request sooner than this.
_MIN_ABANDONED_SECONDS = 3

type UploadOwner = int | str  # a team's ID, or a label for a site

# Syncing gigabytes at once would delay the database's commits.
_FSYNC_INTERVAL_BYTES = 32 * BYTES_PER_MB


class Upload:
    """An unfinished blob, to which one request has exclusive access."""

    def __init__(self, path: Path, file: BinaryIO, digester: BlobDigester | None) -> None:
        self.path = path
        self.size_bytes = file.seek(0, os.SEEK_END)
        self.digester = digester if digester and digester.size_bytes == self.size_bytes else None
        self._file = file

    def append(self, content: bytes, *, max_unpacked_bytes: int) -> None:
        digester = self.get_or_create_digester(max_unpacked_bytes=max_unpacked_bytes)
        digester.update(content)
        self._file.write(content)
        self._file.flush()
        if digester.size_bytes // _FSYNC_INTERVAL_BYTES > self.size_bytes // _FSYNC_INTERVAL_BYTES:
            os.fsync(self._file.fileno())
        self.size_bytes = digester.size_bytes

    def get_or_create_digester(self, *, max_unpacked_bytes: int) -> BlobDigester:
        if self.digester is None:
            # The upload is new, or its digester was evicted or lost in a restart.
            digester = BlobDigester(max_unpacked_bytes=max_unpacked_bytes)
            self._file.seek(0)
            for content in iter(partial(self._file.read, CHUNK_BYTES), b""):
                digester.update(content)
            self.digester = digester
        return self.digester

    def verify_digest(self, expected_digest: str) -> BlobDigester:
        """Sync the upload to disk if it has `expected_digest`. Otherwise discard it and raise."""
        digester = self.get_or_create_digester(max_unpacked_bytes=sys.maxsize)
        if digester.digest != expected_digest:
            self.discard()
            raise HttpError(
                f"The upload's digest is {digester.digest}, not {expected_digest}.",
                registry_code="DIGEST_INVALID",
            )
        os.fsync(self._file.fileno())
        return digester

    def read_prefix(self) -> bytes:
        self._file.seek(0)
        return self._file.read(DUPLICATE_PREFIX_BYTES)

    def discard(self) -> None:
        self.path.unlink(missing_ok=True)


class BlobStore:
    def __init__(self, directory: Path, *, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._blob_directory = directory / "blobs"
        self._upload_directory = directory / "uploads"
        self._lock_path = directory / "blobs.lock"
        # The digesters of uploads that are between two requests, oldest first.
        self._idle_digesters: dict[Path, BlobDigester] = {}
        self._idle_digesters_lock = threading.Lock()
        self._blob_directory.mkdir(parents=True, exist_ok=True)
        self._upload_directory.mkdir(exist_ok=True)

    def get_blob_path(self, digest: str) -> Path:
        return self._blob_directory / get_digest_hex(digest)

    def read_document(self, digest: str) -> bytes:
        """Read a manifest or image configuration, up to MAX_DOCUMENT_BYTES + 1 bytes.

        The extra byte lets the parser detect a document that exceeds the limit.
        """
        with self.get_blob_path(digest).open("rb") as file:
            return file.read(MAX_DOCUMENT_BYTES + 1)

    def get_free_bytes(self) -> int:
        return shutil.disk_usage(self._blob_directory).free

    def list_upload_sizes(self, *owners: UploadOwner) -> list[int]:
        sizes, owner_prefixes = [], set(map(str, owners))
        for path in self._upload_directory.iterdir():
            if path.name.partition("-")[0] in owner_prefixes:
                with suppress(FileNotFoundError):
                    sizes.append(path.stat().st_size)
        return sizes

    def find_upload(self, owner: UploadOwner, id_prefix: str) -> str | None:
        """Return the ID of one of the owner's uploads that starts with `id_prefix`, or None."""
        paths = self._upload_directory.glob(f"{owner}-{id_prefix}*")
        return min((path.name.partition("-")[2] for path in paths), default=None)

    def begin_upload(self, owner: UploadOwner, id_prefix: str = "") -> str:
        """Create an empty upload, and return its ID: `id_prefix` and then random digits.

        An ID must never be reused. `open_upload` identifies a file and its digester by the ID, so
        reuse would let a late request change a committed blob, or verify the wrong content.
        """
        if len(self.list_upload_sizes(owner)) >= MAX_OPEN_UPLOAD_COUNT:
            raise QuotaExceededError(
                f"You have {MAX_OPEN_UPLOAD_COUNT} unfinished uploads. "
                "`housecall storage --prune` removes them.",
                registry_code="TOOMANYREQUESTS",
            )
        upload_id = id_prefix + secrets.token_hex(16)[len(id_prefix) :]
        (self._upload_directory / f"{owner}-{upload_id}").touch()
        return upload_id

    def get_upload_path(self, owner: UploadOwner, upload_id: str) -> Path:
        path = self._upload_directory / f"{owner}-{upload_id}"
        if not is_regular_file(path):
            raise NotFoundError("There is no such upload.", registry_code="BLOB_UPLOAD_UNKNOWN")
        return path

    @contextmanager
    def open_upload(self, owner: UploadOwner, upload_id: str) -> Iterator[Upload]:
        """Yield the upload under an exclusive lock.

        Without the lock, a slow request could append to a blob whose digest was already verified.
        """
        path = self.get_upload_path(owner, upload_id)
        with os.fdopen(os.open(path, os.O_RDWR | os.O_APPEND), "a+b") as file:
            if not lock_open_file(file, blocking=False):
                raise UploadRangeError("Another request is writing to this upload.")
            # Another request may have committed the upload before the lock was acquired.
            self.get_upload_path(owner, upload_id)
            with self._idle_digesters_lock:
                upload = Upload(path, file, self._idle_digesters.pop(path, None))
            yield upload
            if upload.digester and path_exists(path):
                with self._idle_digesters_lock:
                    self._idle_digesters[path] = upload.digester
                    if len(self._idle_digesters) > _MAX_IDLE_DIGESTER_COUNT:
                        del self._idle_digesters[next(iter(self._idle_digesters))]

    def commit_upload(self, upload: Upload, digest: str) -> None:
        """Store an upload that has passed `Upload.verify_digest`.

        Call this in the transaction that records the blob, so that garbage collection cannot delete
        the file before its row exists.
        """
        upload.path.replace(self.get_blob_path(digest))

    def remove_idle_uploads(
        self, owner: UploadOwner = "*", *, idle_seconds: float, prefix: bytes | None = None
    ) -> None:
        """Delete the owner's idle uploads, or only those whose `read_prefix` equals `prefix`."""
        for path in self._upload_directory.glob(f"{owner}-*"):
            # These errors mean that the upload has been committed, or is in use.
            with suppress(FileNotFoundError, NotFoundError, UploadRangeError):
                if path.stat().st_mtime <= time.time() - idle_seconds:
                    with self.open_upload(*path.name.split("-")) as upload:
                        if prefix is None or upload.read_prefix() == prefix:
                            upload.discard()

    def remove_abandoned_duplicates(
        self, owner: UploadOwner, upload: Upload, next_content: bytes = b""
    ) -> None:
        """Delete the owner's earlier attempts to upload the same blob as `upload`.

        After an interruption, `docker push` starts a new upload and never cancels the old upload.
        `next_content` is about to be appended to `upload`.
        """
        if upload.size_bytes + len(next_content) >= DUPLICATE_PREFIX_BYTES:
            prefix = (upload.read_prefix() + next_content)[:DUPLICATE_PREFIX_BYTES]
            self.remove_idle_uploads(owner, idle_seconds=_MIN_ABANDONED_SECONDS, prefix=prefix)

    def move_to_trash(self, digest: str) -> None:
        """Rename a blob for `empty_trash`. Deleting a large file is too slow for a transaction."""
        with suppress(FileNotFoundError):
            self.get_blob_path(digest).replace(
                self._upload_directory / f"discarded-{get_digest_hex(digest)}"
            )

    def empty_trash(self) -> None:
        self.remove_idle_uploads("discarded", idle_seconds=0)

    @contextmanager
    def acquire_shared_lock(self) -> Iterator[None]:
        """Prevent every process from deleting blobs until the block exits."""
        with acquire_file_lock(self._lock_path, shared=True):
            yield

    def try_acquire_exclusive_lock(self) -> AbstractContextManager[bool]:
        """Try to take the lock for deleting blobs. The context value is whether it was acquired."""
        return acquire_file_lock(self._lock_path, blocking=False)
