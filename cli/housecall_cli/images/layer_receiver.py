"""A temporary registry on loopback, to which the engine pushes a local image.

The engine has no call that exports one layer, and `docker save` takes time in proportion to the
whole image. A push sends each layer separately. Docker's classic image store sends the top layers
first, and its containerd image store skips the blobs that the registry reports as present. The
caller ends the push when the needed layers have arrived.

A diff ID is the digest of a layer's uncompressed content.
"""

import gzip
import hashlib
import secrets
import socket
import threading
import zlib
from collections.abc import Collection, Iterator, Mapping
from compression import zstd
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer
from typing import Any, override
from urllib.parse import parse_qs, urlsplit

from housecall_core import oci
from housecall_core.units import BYTES_PER_MB

_TLS_HANDSHAKE_BYTE = b"\x16"


class LayerReceiver(ThreadingTCPServer):
    """Stores the pushed layers that have one of `diff_ids` in `directory`.

    `present_blob_sizes` has the size of each blob that the engine need not send, by digest.
    `done_event` is set when all layers have arrived, or when a blob exceeds `max_blob_bytes`.
    """

    request_queue_size = oci.MAX_LAYER_COUNT

    def __init__(
        self,
        directory: Path,
        diff_ids: Collection[str],
        *,
        present_blob_sizes: Mapping[str, int],
        max_blob_bytes: int,
    ) -> None:
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.directory = directory
        self.diff_ids = set(diff_ids)
        self.present_blob_sizes = dict(present_blob_sizes)
        self.max_blob_bytes = max_blob_bytes
        # Other users of this machine can read this name in the process list, and then upload. No
        # request returns a blob, and `add_blob` records only content that has a needed diff ID.
        self.repository = f"housecall-export-{secrets.token_hex(16)}"
        self.layer_paths: dict[str, Path] = {}
        self.connected_event = threading.Event()
        self.done_event = threading.Event()
        self._connections: list[socket.socket] = []
        self._accept_thread = threading.Thread(target=self._accept_connections)
        self._is_closing = False
        self._accept_thread.start()

    @property
    def image_name(self) -> str:
        return f"127.0.0.1:{self.server_address[1]}/{self.repository}"

    def _accept_connections(self) -> None:
        # `serve_forever` would notice a shutdown only at its next poll.
        while not self._is_closing:
            self.handle_request()

    @override
    def verify_request(self, request: Any, client_address: Any) -> bool:
        self._connections.append(request)
        return True

    @override
    def server_close(self) -> None:
        """Close every connection, and wait for the threads that write to `directory`."""
        self._is_closing = True
        socket.create_connection(("127.0.0.1", self.server_address[1])).close()
        self._accept_thread.join()
        for connection in self._connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        super().server_close()

    def add_blob(self, path: Path, *, keep_compressed: bool) -> None:
        """Record the blob at `path` if the blob is one of the needed layers."""
        # A later request can append to `path`. No request can name the copy, which has a suffix.
        path = path.copy(self.directory / f"{secrets.token_hex(16)}.blob")
        with path.open("rb") as file:
            compression = oci.detect_layer_compression(file.read(4))
        uncompressed_path, hasher = path.with_suffix(".tar"), hashlib.sha256()
        open_blob: Any = {"gzip": gzip.open, "zstd": zstd.open, None: open}[compression]
        with open_blob(path, "rb") as source, uncompressed_path.open("wb") as destination:
            while chunk := source.read(BYTES_PER_MB):
                hasher.update(chunk)
                if not keep_compressed:
                    destination.write(chunk)
        if (diff_id := f"sha256:{hasher.hexdigest()}") in self.diff_ids:
            self.layer_paths[diff_id] = path if keep_compressed else uncompressed_path
            if len(self.layer_paths) == len(self.diff_ids):
                self.done_event.set()


class _RequestHandler(BaseHTTPRequestHandler):
    """Implements the part of the OCI distribution protocol that uploads blobs."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: LayerReceiver

    @override
    def handle(self) -> None:
        # These errors mean that the push ended in the middle of a blob.
        with suppress(OSError, EOFError, ValueError, zlib.error, zstd.ZstdError):
            if self.request.recv(1, socket.MSG_PEEK) == _TLS_HANDSHAKE_BYTE:
                # The engine tries HTTPS first. This reply makes the engine use HTTP.
                self.request.recv(BYTES_PER_MB)
                self.request.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            else:
                super().handle()

    @override
    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing."""

    def do_GET(self) -> None:
        self._respond(HTTPStatus.OK if self.path == "/v2/" else HTTPStatus.NOT_FOUND)

    def do_HEAD(self) -> None:
        digest = self._get_resource().removeprefix("blobs/")
        if size_bytes := self.server.present_blob_sizes.get(digest):
            self._respond(
                HTTPStatus.OK,
                {"Content-Length": str(size_bytes), "Docker-Content-Digest": digest},
            )
        else:
            self._respond(HTTPStatus.NOT_FOUND)

    def do_POST(self) -> None:
        if self._get_resource() == "blobs/uploads/":
            location = urlsplit(self.path).path + secrets.token_hex(8)
            self._respond(HTTPStatus.ACCEPTED, {"Location": location, "Range": "0-0"})
        else:
            self._respond(HTTPStatus.NOT_FOUND)

    def do_PATCH(self) -> None:
        # Docker's classic image store uses PATCH, and compresses the layer while it sends it.
        if path := self._receive_blob(keep_compressed=False):
            headers = {"Location": self.path, "Range": f"0-{path.stat().st_size - 1}"}
            self._respond(HTTPStatus.ACCEPTED, headers)

    def do_PUT(self) -> None:
        # The containerd image store sends its stored blob in the PUT request. That blob is kept as
        # it is, so that the next push finds the blob's digest in `present_blob_sizes`.
        if path := self._receive_blob(keep_compressed=True):
            digest = parse_qs(urlsplit(self.path).query).get("digest", [""])[0]
            self.server.present_blob_sizes[digest] = path.stat().st_size
            self._respond(HTTPStatus.CREATED, {"Docker-Content-Digest": digest})

    def _get_resource(self) -> str:
        """Return the request's path relative to the repository, or "" for any other path."""
        _, _, resource = urlsplit(self.path).path.partition(f"/v2/{self.server.repository}/")
        if resource:
            self.server.connected_event.set()
        return resource

    def _receive_blob(self, *, keep_compressed: bool) -> Path | None:
        """Append the body to its upload, and return the upload's file, or None if it is refused."""
        collection, _, upload_id = self._get_resource().rpartition("/")
        if collection != "blobs/uploads" or not upload_id.isalnum():
            self.close_connection = True
            self._respond(HTTPStatus.FORBIDDEN)
            return None
        path, received_bytes = self.server.directory / upload_id, 0
        with path.open("ab") as file:
            for chunk in self._read_body():
                received_bytes += file.write(chunk)
                if received_bytes > self.server.max_blob_bytes:
                    self.server.done_event.set()
                    self.close_connection = True
                    return None
        if received_bytes:
            self.server.add_blob(path, keep_compressed=keep_compressed)
        return path

    def _read_body(self) -> Iterator[bytes]:
        if self.headers["Transfer-Encoding"] != "chunked":
            yield from self._read_exactly(int(self.headers.get("Content-Length", 0)))
            return
        while size_bytes := int(self.rfile.readline(), 16):
            yield from self._read_exactly(size_bytes)
            self.rfile.readline()
        self.rfile.readline()

    def _read_exactly(self, size_bytes: int) -> Iterator[bytes]:
        while size_bytes > 0:
            if not (chunk := self.rfile.read(min(size_bytes, BYTES_PER_MB))):
                raise EOFError
            size_bytes -= len(chunk)
            yield chunk

    def _respond(self, status: HTTPStatus, headers: Mapping[str, str] | None = None) -> None:
        self.send_response(status)
        for name, value in {"Content-Length": "0", **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
