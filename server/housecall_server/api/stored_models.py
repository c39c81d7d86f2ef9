"""The routes with which a site uses the models that its hidden runs have stored."""

from fastapi import APIRouter
from fastapi.responses import FileResponse

from housecall_core.schemas.reports import ReportManifestRequest
from housecall_core.schemas.stored_models import (
    EnsembleManifest,
    RunDescription,
    RunDescriptionRequest,
)
from housecall_server.api.authentication import SitePrincipalDep
from housecall_server.api.workers import RunNamePathParam
from housecall_server.http.dependencies import AppContextDep, DigestPathParam, UnitOfWorkDep
from housecall_server.http.responses import build_blob_response
from housecall_server.reports import stored_model_service

router = APIRouter(prefix="/api/site", tags=["sites"])


@router.post("/models")
def describe_runs(
    body: RunDescriptionRequest, principal: SitePrincipalDep, unit_of_work: UnitOfWorkDep
) -> list[RunDescription]:
    return stored_model_service.describe_runs(unit_of_work, principal, body)


@router.get("/models/{name}/blobs/{digest}", response_class=FileResponse)
def read_model_blob(
    run_name: RunNamePathParam,
    digest: DigestPathParam,
    principal: SitePrincipalDep,
    context: AppContextDep,
) -> FileResponse:
    stored_model_service.authorize_model_blob_download(
        context.unit_of_work, principal, context.blob_store, run_name, digest
    )
    return build_blob_response(context.blob_store, digest)


@router.post("/ensembles/manifest")
def read_ensemble_manifest(
    body: ReportManifestRequest, principal: SitePrincipalDep, unit_of_work: UnitOfWorkDep
) -> EnsembleManifest:
    return stored_model_service.get_ensemble_manifest(unit_of_work, principal, body)
