"""Converts exceptions to the response that the client expects: OCI JSON, API JSON or a page."""

import logging

from fastapi import FastAPI, Request, Response
from fastapi.exception_handlers import http_exception_handler
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from sqlalchemy.exc import OperationalError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from housecall_core.errors import InputError
from housecall_core.validation import format_validation_errors
from housecall_server.errors import HttpError, InvalidRequestError, UnauthorizedError
from housecall_server.web.context import FormRejectedError, RequestContext, redirect_to

log = logging.getLogger(__name__)

_REGISTRY_PATH_PREFIX = "/v2/"


def install_error_handlers(app: FastAPI) -> None:
    for error_class in (HttpError, InputError, RequestValidationError, ClientDisconnect):
        app.add_exception_handler(error_class, _handle_rejected_request)
    app.add_exception_handler(FormRejectedError, _handle_rejected_form)
    app.add_exception_handler(HTTPException, _handle_routing_error)
    app.add_exception_handler(OperationalError, _handle_database_error)


async def _handle_rejected_request(request: Request, error: Exception) -> Response:
    http_error = _convert_to_http_error(error)
    # The message may quote input that has lone surrogates, which UTF-8 cannot encode.
    message = str(http_error).encode(errors="replace").decode()
    status_code = http_error.status_code
    if request.url.path.startswith(_REGISTRY_PATH_PREFIX):
        if isinstance(http_error, InvalidRequestError):
            status_code = 400
        response = _build_registry_error(status_code, http_error.registry_code, message)
        auth_scheme = 'Basic realm="Housecall"'
    elif request.url.path.startswith(("/api/", "/metrics")):
        response, auth_scheme = JSONResponse({"detail": message}, status_code), "Bearer"
    else:
        return _render_error_page(request, status_code, message)
    if isinstance(http_error, UnauthorizedError):
        response.headers["WWW-Authenticate"] = auth_scheme
    return response


def _build_registry_error(status_code: int, registry_code: str, message: str) -> JSONResponse:
    body = {"errors": [{"code": registry_code, "message": message}]}
    return JSONResponse(body, status_code, {"Docker-Distribution-API-Version": "registry/2.0"})


async def _handle_rejected_form(_request: Request, error: Exception) -> Response:
    assert isinstance(error, FormRejectedError)
    return error.response


async def _handle_routing_error(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    if request.url.path.startswith(_REGISTRY_PATH_PREFIX):
        message = f"The registry does not support {request.method} at this address."
        return _build_registry_error(error.status_code, HttpError.registry_code, message)
    if "text/html" not in request.headers.get("accept", ""):
        return await http_exception_handler(request, error)
    is_unknown_route = error.status_code in (404, 405)
    message = "There is no page at this address." if is_unknown_route else error.detail
    return _render_error_page(request, error.status_code, message)


async def _handle_database_error(request: Request, error: Exception) -> Response:
    log.error("A request failed in the database: %s", getattr(error, "orig", error))
    detail = "The server cannot use its database at the moment. Retry in a few seconds."
    response = JSONResponse({"detail": detail}, 503)
    if request.url.path.startswith(_REGISTRY_PATH_PREFIX):
        response = _build_registry_error(503, "UNAVAILABLE", detail)
    response.headers["Retry-After"] = "5"
    return response


def _convert_to_http_error(error: Exception) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if isinstance(error, RequestValidationError):
        return InvalidRequestError(format_validation_errors(error.errors()))
    return InvalidRequestError(str(error))


def _render_error_page(request: Request, status_code: int, message: str) -> Response:
    page: RequestContext = getattr(request.state, "page", None) or RequestContext(request)
    if status_code == UnauthorizedError.status_code:
        return redirect_to("/sign-in", next=page.next_url)
    response = page.render_template("error.html", status_code=status_code, message=message)
    response.status_code = status_code
    return response
