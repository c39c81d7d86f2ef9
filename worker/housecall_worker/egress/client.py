"""The site's HTTP client for the server. A site sends requests, and never accepts any.

Every request is recorded in the audit log before it is sent. If the record cannot be written, the
request is not sent.
"""

import hashlib
import tempfile
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import httpx

from housecall_core.errors import InputError, TransientError
from housecall_core.schemas.worker import (
    ClaimRequest,
    DataVersionRegistration,
    ProtocolMessage,
    RunAssignment,
    WorkerRegistration,
    WorkerRegistrationResponse,
)
from housecall_core.states import RerunPolicy, RunKind
from housecall_core.tls import allow_nonconforming_certificates
from housecall_worker.egress.audit_log import AuditLog, compute_fingerprint
from housecall_worker.errors import PlatformError
from housecall_worker.runners.base import HostInfo
from housecall_worker.store.data_version import DataVersion
from housecall_worker.store.site_store import SiteStore
from housecall_worker.store.split_archive import write_split_archive

# For requests to these paths, the audit record is not synced to disk immediately, so that a run
# never waits for the sync. The worker's periodic maintenance syncs the log instead.
_DEFERRED_SYNC_PATH_PREFIXES = ("/claim", "/runs/")
_MAX_CACHED_PATH_COUNT = 256
_REQUEST_TIMEOUT = httpx.Timeout(20, connect=5)
_UPLOAD_TIMEOUT_SECONDS = 300


class ServerUnavailableError(TransientError):
    """The request could not be audited, sent or processed. The same request may succeed later."""


class RequestRejectedError(InputError):
    """The server received the request and rejected it, so retrying cannot succeed."""


class ServerClient:
    """Sends audited requests to the server's `/api/site` endpoints with the site's token.

    `actor` is the name under which the audit log records the requests.
    """

    def __init__(
        self, server_url: str, site_token: str, store: SiteStore, *, actor: str | None = None
    ) -> None:
        self._http = httpx.Client(
            base_url=f"{server_url.rstrip('/')}/api/site",
            headers={"Authorization": f"Bearer {site_token}"},
            timeout=_REQUEST_TIMEOUT,
            verify=allow_nonconforming_certificates(httpx.create_ssl_context()),
        )
        # Audit records and error messages must not contain a password from the URL.
        self._redacted_server_url = str(httpx.URL(server_url).copy_with(userinfo=b""))
        self._audit_log = AuditLog(store, actor=actor)
        self._last_details_by_path: dict[str, object] = {}
        self._audit_lock = threading.Lock()

    def close(self) -> None:
        self._http.close()

    def register_worker(
        self,
        *,
        worker_name: str,
        host: HostInfo,
        slot_count: int,
        gpu_count: int,
        run_kinds: Sequence[RunKind],
        hold_seconds: int,
    ) -> WorkerRegistrationResponse:
        """Send a worker's name and capabilities. The host is identified only by a hash."""
        registration = WorkerRegistration(
            worker=worker_name,
            host=f"sha256:{hashlib.sha256(host.id.encode()).hexdigest()}",
            platform=host.platform,
            slots=slot_count,
            gpus=gpu_count,
            takes=list(run_kinds),
            sandboxed=host.is_sandboxed,
            hold_seconds=hold_seconds,
        )
        return WorkerRegistrationResponse.model_validate(self.send_message("/hello", registration))

    def register_version(
        self, challenge: str, version: DataVersion, *, rerun: RerunPolicy = RerunPolicy.RETRAIN
    ) -> None:
        """Register a data version by its name, digest and purpose. No counts are sent."""
        registration = DataVersionRegistration(
            challenge=challenge,
            name=version.name,
            digest=version.metadata.digest,
            synthetic=version.metadata.synthetic,
            for_dry_runs=version.metadata.for_dry_runs,
            phase=version.metadata.phase,
            rerun=rerun,
        )
        self.send_message("/versions", registration)

    def withdraw_version(self, challenge: str, version: DataVersion) -> None:
        """Ask the server to stop using `version`."""
        self._send_request("POST", f"/versions/{challenge}/{version.name}/withdraw")

    def request_purge(self, challenge: str, version: DataVersion) -> None:
        """Tell the server that the data of `version` will be deleted. The server may refuse."""
        self._send_request("POST", f"/versions/{challenge}/{version.name}/purge")

    def upload_synthetic_data(self, challenge: str, version: DataVersion) -> None:
        """Upload every table and label of `version`, for anyone to download.

        This is the only request that contains table rows. It is allowed only for the synthetic data
        of dry runs. That data is not secret: a submission could print it to the dry run's log, and
        the team can read that log.
        """
        if not (version.metadata.synthetic and version.metadata.for_dry_runs):
            raise InputError("Only the synthetic data of dry runs may be offered for download.")
        with tempfile.TemporaryFile() as file:
            write_split_archive(version, file)
            file.seek(0)
            digest = f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"
            file.seek(0)
            self._send_request(
                "PUT",
                f"/versions/{challenge}/{version.name}/synthetic.zip",
                content=file,
                params={"digest": digest},
                timeout=_UPLOAD_TIMEOUT_SECONDS,
            )

    def claim_run(self, claim: ClaimRequest) -> RunAssignment | None:
        """Return the run that the server assigns, or None if it has none for this worker."""
        response_body = self.send_message("/claim", claim)
        return RunAssignment.model_validate(response_body) if response_body else None

    def fetch_blob(self, run_id: str, digest: str) -> Iterator[bytes]:
        """Stream one blob of a run's image. The calling code must verify its digest."""
        return self._stream_response(f"/runs/{run_id}/blobs/{digest}")

    def fetch_model_blob(self, run_id: str, digest: str) -> Iterator[bytes]:
        """Stream one blob of a scored run's image. The calling code must verify its digest."""
        try:
            yield from self._stream_response(f"/models/{run_id}/blobs/{digest}")
        except httpx.HTTPError as error:
            cause = type(error).__name__
            if isinstance(error, httpx.HTTPStatusError):
                cause = f"status {error.response.status_code}"
            # A runner would report an InputError as a fault of the image.
            raise PlatformError(
                f"The model's image is not on this host, and fetching {digest} from "
                f"{self._redacted_server_url} failed ({cause}). Check that the server is running."
            ) from None

    def send_message(self, path: str, message: ProtocolMessage) -> Any:
        """POST `message` to `path`, and return the response's JSON body, or None if it is empty."""
        return self._send_request("POST", path, json=message.model_dump(mode="json"))

    def _stream_response(self, path: str) -> Iterator[bytes]:
        self._audit_request("GET", path, {})
        with self._http.stream("GET", path) as response:
            yield from response.raise_for_status().iter_raw()

    def _audit_request(self, method: str, path: str, request_options: dict[str, Any]) -> None:
        """Record a request, unless it is identical to the previous request to the same path.

        Identical requests include retries, the claims of an idle worker, and heartbeats with no new
        content. They disclose nothing new.
        """
        details = {
            "to": self._redacted_server_url,
            "request": f"{method} {path}",
            **_describe_payload(request_options),
        }
        with self._audit_lock:
            if self._last_details_by_path.get(path) == details:
                return
            try:
                self._audit_log.append_record(
                    "sent", details, sync=not path.startswith(_DEFERRED_SYNC_PATH_PREFIXES)
                )
            except OSError as error:
                raise ServerUnavailableError(
                    f"The request was not sent, because the audit log cannot be written: {error}"
                ) from None
            if len(self._last_details_by_path) >= _MAX_CACHED_PATH_COUNT:
                self._last_details_by_path.clear()
            self._last_details_by_path[path] = details

    def _send_request(self, method: str, path: str, **request_options: Any) -> Any:
        self._audit_request(method, path, request_options)
        try:
            response = self._http.request(method, path, **request_options)
        except (httpx.TransportError, httpx.InvalidURL) as error:
            raise ServerUnavailableError(
                f"The server {self._redacted_server_url} does not answer: {error}"
            ) from None
        if response.is_success:
            return response.json() if response.content else None
        if response.is_client_error and response.headers.get("content-type") == "application/json":
            raise RequestRejectedError(str(response.json().get("detail")))
        raise ServerUnavailableError(
            f"The server {self._redacted_server_url} responded with status {response.status_code}."
        )


def _describe_payload(request_options: dict[str, Any]) -> dict[str, Any]:
    """Return a request's JSON message or query parameters, as the audit log records them.

    A chunk of a dry run's log can be megabytes long, so only its size and digest are recorded.
    """
    if "json" not in request_options:
        return dict(request_options.get("params", {}))
    message = request_options["json"]
    if log_chunk := message.get("log"):
        fingerprint = compute_fingerprint(log_chunk["text"].encode())
        message = message | {"log": {"number": log_chunk["number"], **fingerprint}}
    return {"message": message}
