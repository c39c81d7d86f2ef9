"""ASGI middleware that limits request bodies and times requests."""

import re
import time

from prometheus_client import Histogram
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from housecall_core.units import BYTES_PER_MB

MAX_REQUEST_BYTES = 2 * BYTES_PER_MB

# These routes stream their bodies, and enforce limits of their own.
_STREAMED_PATH_PATTERN = re.compile(
    r"/v2/|/api/site/reports/|/api/site/versions/.*/synthetic\.zip$"
)
_KNOWN_HTTP_METHODS = {"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"}


def build_body_limit_middleware(app: ASGIApp) -> ASGIApp:
    """Wrap `app` to reject bodies larger than MAX_REQUEST_BYTES, except on routes that stream."""
    limited_app = RequestBodyLimitMiddleware(app, max_body_size=MAX_REQUEST_BYTES)

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        is_streamed = _STREAMED_PATH_PATTERN.match(scope.get("path", ""))
        await (app if is_streamed else limited_app)(scope, receive, send)

    return handle_request


def build_timing_middleware(app: ASGIApp, *, request_seconds: Histogram) -> ASGIApp:
    """Wrap `app` to record the duration of each request, except for requests from workers.

    A worker sends a run's result as soon as the run ends. Metrics on workers' requests would
    therefore reveal when a held run ended, and that time must stay secret.
    """

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"].startswith("/api/site/"):
            await app(scope, receive, send)
            return
        start_time, status_code = time.perf_counter(), 500

        async def send_and_record_status(message: Message) -> None:
            nonlocal status_code
            status_code = message.get("status", status_code)
            await send(message)

        try:
            await app(scope, receive, send_and_record_status)
        finally:
            # Labels come from fixed sets, so that a client cannot create new time series.
            method = scope["method"] if scope["method"] in _KNOWN_HTTP_METHODS else "other"
            route_pattern = getattr(scope.get("route"), "path", "other")
            duration_seconds = time.perf_counter() - start_time
            request_seconds.labels(method, route_pattern, status_code).observe(duration_seconds)

    return handle_request
