"""Sends HTTP requests to the server, and converts failures into errors for the user."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import httpx
from pydantic import BaseModel, TypeAdapter, ValidationError

from housecall_core.errors import InputError, TransientError
from housecall_core.tls import allow_nonconforming_certificates

_TIMEOUT = httpx.Timeout(300, connect=10)


class RequestRejectedError(InputError):
    """The server has refused a request, with the HTTP status `status_code`."""

    def __init__(self, message: object, status_code: int) -> None:
        super().__init__(message)
        self.status_code = status_code


class HttpTransport:
    """A connection to one server.

    A network failure or a 5xx response raises TransientError, unless the server's disk is full. Any
    other failure raises InputError.
    """

    def __init__(self, server_url: str, token: str | None = None) -> None:
        self.server_url = server_url
        # Loading the certificate authorities is slow, and plain HTTP does not need them.
        tls_context = (
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            if server_url.startswith("http://")
            else allow_nonconforming_certificates(httpx.create_ssl_context())
        )
        self._http_client = httpx.Client(
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=_TIMEOUT,
            verify=tls_context,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http_client.close()

    def send_request(self, method: str, path: str, **httpx_options: Any) -> httpx.Response:
        """Send a request to `path`, which is relative to the server's root."""
        try:
            response = self._http_client.request(method, self.server_url + path, **httpx_options)
        except (httpx.TransportError, httpx.InvalidURL) as error:
            raise TransientError(f"The server {self.server_url} is unreachable: {error}") from None
        if response.is_success:
            return response
        message = self._get_error_message(response)
        if response.is_server_error and response.status_code != httpx.codes.INSUFFICIENT_STORAGE:
            raise TransientError(message)
        raise RequestRejectedError(message, response.status_code)

    def request_json[Result](
        self,
        response_type: type[Result],
        method: str,
        path: str,
        body: Any = None,
        **query: object,
    ) -> Result:
        """Send a request to `path` under /api, and parse the response as `response_type`.

        Query parameters whose value is None are omitted.
        """
        response = self.send_request(
            method,
            f"/api{path}",
            json=body.model_dump(mode="json") if isinstance(body, BaseModel) else body,
            params={key: value for key, value in query.items() if value is not None},
        )
        try:
            return TypeAdapter(response_type).validate_json(response.content)
        except ValidationError:
            raise InputError(
                f"The response from {self.server_url} is not valid for Housecall's API. "
                "Check the address, and that the server runs the same release."
            ) from None

    @contextmanager
    def open_stream(self, path: str) -> Iterator[httpx.Response]:
        """Yield the response to a GET request, without reading its body."""
        try:
            with self._http_client.stream("GET", self.server_url + path) as response:
                yield response.raise_for_status()
        except httpx.HTTPError as error:
            raise TransientError(f"The download from {self.server_url} failed: {error}") from None

    def _get_error_message(self, response: httpx.Response) -> object:
        try:
            body = response.json()
            # The API reports errors in `detail`, and the image registry in `errors`.
            message = body.get("detail") or body["errors"][0]["message"]
        except ValueError, LookupError, AttributeError:
            return f"{self.server_url} returned {response.status_code} {response.reason_phrase}."
        # This is FastAPI's message for a path that matches no route.
        if message == "Not Found":
            return f"{self.server_url} is not the root address of a Housecall server."
        return message
