"""Serves repeated leaderboard requests from the cache, before they reach a route or a thread."""

import asyncio
import gzip
import hashlib
import re
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from housecall_server.infrastructure.cache import TickAlignedCache

# Each of these responses depends only on the URL and the signed-in user, and sets no cookie.
_CACHED_PATH_PATTERN = re.compile(
    r"/api/challenges/[^/]+/(leaderboard(\.csv)?|comparisons)"
    r"|/challenges/[^/]+(/history|/comparisons)?"
)

type _Headers = list[tuple[bytes, bytes]]


@dataclass(frozen=True)
class _CachedResponse:
    status_code: int
    headers: _Headers
    body: bytes
    gzipped_body: bytes
    etag: bytes


class ResponseCacheMiddleware:
    """Caches successful responses with their ETag and gzipped body.

    `load_user_roles` returns the current roles of a request's signed-in user. They are part of the
    cache key, so a user who has lost a role is never sent a page that was rendered for that role.
    """

    def __init__(
        self,
        app: ASGIApp,
        cache: TickAlignedCache,
        load_user_roles: Callable[[Scope], Awaitable[Hashable]],
    ) -> None:
        self._app = app
        self._load_user_roles = load_user_roles
        self._cache = cache.responses

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "GET" or not _CACHED_PATH_PATTERN.fullmatch(scope["path"]):
            await self._app(scope, receive, send)
            return
        request_headers = dict(scope["headers"])
        cookies = [value for name, value in scope["headers"] if name == b"cookie"]
        roles = await self._load_user_roles(scope) if cookies else None
        key = scope["path"], scope["query_string"], request_headers.get(b"host"), roles, *cookies
        cache_entry = self._cache.get_or_create_entry(key, asyncio.Lock)
        response: _CachedResponse | None = cache_entry.value
        if response is None:
            async with cache_entry.lock:
                response = cache_entry.value or await self._capture_response(scope, receive)
                cache_entry.value = response if response.status_code == 200 else None
        status_code, headers, body = response.status_code, response.headers, response.body
        if status_code == 200 and request_headers.get(b"if-none-match") == response.etag:
            status_code, body = 304, b""
        else:
            if b"gzip" in request_headers.get(b"accept-encoding", b""):
                headers, body = [*headers, (b"content-encoding", b"gzip")], response.gzipped_body
            headers = [*headers, (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": status_code, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def _capture_response(self, scope: Scope, receive: Receive) -> _CachedResponse:
        messages: list[Message] = []

        async def capture_message(message: Message) -> None:
            messages.append(message)

        await self._app(scope, receive, capture_message)
        body = b"".join(message["body"] for message in messages[1:])
        etag = b'W/"%s"' % hashlib.sha256(body).hexdigest()[:24].encode()
        headers = [header for header in messages[0]["headers"] if header[0] != b"content-length"]
        headers += [(b"etag", etag), (b"vary", b"Accept-Encoding, Cookie")]
        return _CachedResponse(messages[0]["status"], headers, body, gzip.compress(body, 4), etag)
