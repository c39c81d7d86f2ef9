"""The responses that serve content which teams or sites uploaded."""

from fastapi import Response
from fastapi.responses import FileResponse

from housecall_core.units import BYTES_PER_MB
from housecall_server.registry.blob_store import BlobStore

_EPOCH_HTTP_DATE = "Thu, 01 Jan 1970 00:00:00 GMT"

# A report's HTML comes from a site, and is untrusted. With these headers, the page gets an opaque
# origin, runs no script and loads no external resource.
_REPORT_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "sandbox allow-downloads; default-src 'none'; img-src data:; style-src 'unsafe-inline'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "private, no-store",
}


def build_blob_response(
    blob_store: BlobStore, digest: str, media_type: str = "application/octet-stream"
) -> FileResponse:
    headers = {
        "Docker-Content-Digest": digest,
        "ETag": f'"{digest}"',
        # The file's modification time would reveal when another team last pushed the same bytes.
        "Last-Modified": _EPOCH_HTTP_DATE,
    }
    response = FileResponse(
        blob_store.get_blob_path(digest), media_type=media_type, headers=headers
    )
    response.chunk_size = BYTES_PER_MB
    return response


def build_report_response(report_html: bytes) -> Response:
    return Response(report_html, media_type="text/html", headers=_REPORT_SECURITY_HEADERS)
