"""The routes `/health`, which is public, and `/metrics`, which requires `metrics_token`."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST

from housecall_server.errors import NotFoundError
from housecall_server.http.dependencies import AppContextDep
from housecall_server.monitoring import health

router = APIRouter(include_in_schema=False)


@router.get("/health")
def read_health(context: AppContextDep) -> Response:
    check_results = health.run_health_checks(
        context.unit_of_work, context.blob_store, context.settings
    )
    status = health.get_health_status(check_results)
    return JSONResponse({"status": status, **check_results}, 503 if status == "down" else 200)


@router.get("/metrics")
def read_metrics(request: Request, context: AppContextDep) -> Response:
    if context.metrics is None:
        raise NotFoundError("This server offers no metrics until its metrics_token is set.")
    content = context.metrics.export_metrics(request.headers.get("authorization", ""))
    return Response(content, media_type=CONTENT_TYPE_LATEST)
