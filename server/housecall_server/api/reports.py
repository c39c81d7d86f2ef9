"""The routes for the reports and ensembles that a site has approved."""

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from pydantic import ValidationError

from housecall_core.schemas.reports import (
    MAX_REPORT_BYTES,
    ApprovedEnsemble,
    ApprovedReport,
    ReportManifest,
    ReportManifestRequest,
    ReportPublic,
)
from housecall_core.units import BYTES_PER_MB
from housecall_server.api.authentication import SitePrincipalDep, SubmitterPrincipalDep
from housecall_server.api.uploads import read_request_body
from housecall_server.http.dependencies import (
    AppContextDep,
    ChallengeNamePathParam,
    NamePathParam,
    OptionalNameQuery,
)
from housecall_server.http.responses import build_report_response
from housecall_server.reports import service as report_service

router = APIRouter(prefix="/api")

# The request is larger than the report, because JSON escapes quotes and line feeds.
_MAX_REPORT_REQUEST_BYTES = MAX_REPORT_BYTES * 5 // 4


@router.post("/site/rosters", tags=["sites"], name="read_roster")
def read_report_manifest(
    body: ReportManifestRequest, principal: SitePrincipalDep, context: AppContextDep
) -> ReportManifest:
    return report_service.get_report_manifest(context.unit_of_work, principal, context.cache, body)


@router.post("/site/reports/approved", tags=["sites"], status_code=204, name="send_report")
async def store_report(
    request: Request, principal: SitePrincipalDep, context: AppContextDep
) -> None:
    """Store a report. The JSON body has the keys `challenge`, `version`, `state` and `html`."""
    # The body is read explicitly. If it were declared as a parameter, FastAPI would read it with no
    # size limit, and before the token is checked.
    content = await read_request_body(
        request,
        max_bytes=_MAX_REPORT_REQUEST_BYTES,
        error_message=f"A report may have {MAX_REPORT_BYTES // BYTES_PER_MB} MB at most.",
    )
    try:
        report = await run_in_threadpool(ApprovedReport.model_validate_json, content)
    except ValidationError as error:
        raise RequestValidationError(error.errors(include_input=False)) from None
    await run_in_threadpool(
        report_service.store_report, context.unit_of_work, principal, context.cache, report
    )


@router.post("/site/ensembles", tags=["sites"], status_code=204, name="send_ensemble")
def store_ensemble(
    ensemble: ApprovedEnsemble, principal: SitePrincipalDep, context: AppContextDep
) -> None:
    report_service.store_ensemble(context.unit_of_work, principal, context.cache, ensemble)


@router.get("/challenges/{name}/reports", tags=["participants"])
def list_reports(
    challenge_name: ChallengeNamePathParam, principal: SubmitterPrincipalDep, context: AppContextDep
) -> list[ReportPublic]:
    return report_service.list_reports(
        context.unit_of_work, principal, context.cache, challenge_name
    )


@router.get(
    "/challenges/{name}/reports/{version}", tags=["participants"], response_class=HTMLResponse
)
def read_report(
    challenge_name: ChallengeNamePathParam,
    version: NamePathParam,
    principal: SubmitterPrincipalDep,
    context: AppContextDep,
    site: OptionalNameQuery = None,
) -> Response:
    report_html = report_service.get_report_html(
        context.unit_of_work,
        principal,
        context.cache,
        challenge_name,
        version_name=version,
        site_name=site,
    )
    return build_report_response(report_html)
