"""The routes of the worker protocol."""

from typing import Annotated

from fastapi import APIRouter, Path
from fastapi.responses import FileResponse

from housecall_core.identifiers import RUN_ID_PATTERN
from housecall_core.schemas.worker import (
    ClaimRequest,
    Heartbeat,
    HeartbeatResponse,
    RunAssignment,
    RunResult,
    WorkerRegistration,
    WorkerRegistrationResponse,
)
from housecall_server.api.authentication import WorkerPrincipalDep
from housecall_server.http.dependencies import AppContextDep, DigestPathParam, UnitOfWorkDep
from housecall_server.http.responses import build_blob_response
from housecall_server.runs import service as run_service

router = APIRouter(prefix="/api/site", tags=["sites"])

RunNamePathParam = Annotated[str, Path(alias="name", pattern=RUN_ID_PATTERN)]


@router.post("/hello", name="greet")
def register_worker(
    registration: WorkerRegistration, principal: WorkerPrincipalDep, unit_of_work: UnitOfWorkDep
) -> WorkerRegistrationResponse:
    return run_service.register_worker(unit_of_work, principal, registration)


@router.post("/claim", name="claim")
def claim_run(
    claim: ClaimRequest, principal: WorkerPrincipalDep, unit_of_work: UnitOfWorkDep
) -> RunAssignment | None:
    return run_service.claim_run(unit_of_work, principal, claim)


@router.post("/runs/{name}/heartbeat")
def renew_lease(
    run_name: RunNamePathParam,
    heartbeat: Heartbeat,
    principal: WorkerPrincipalDep,
    unit_of_work: UnitOfWorkDep,
) -> HeartbeatResponse:
    return run_service.renew_lease(unit_of_work, principal, run_name, heartbeat)


@router.post("/runs/{name}/report", name="report")
def record_run_result(
    run_name: RunNamePathParam,
    result: RunResult,
    principal: WorkerPrincipalDep,
    unit_of_work: UnitOfWorkDep,
) -> RunAssignment | None:
    return run_service.record_run_result(unit_of_work, principal, run_name, result)


@router.get("/runs/{name}/blobs/{digest}", response_class=FileResponse)
def read_blob(
    run_name: RunNamePathParam,
    digest: DigestPathParam,
    principal: WorkerPrincipalDep,
    context: AppContextDep,
) -> FileResponse:
    run_service.authorize_blob_download(
        context.unit_of_work, principal, context.blob_store, run_name, digest
    )
    return build_blob_response(context.blob_store, digest)
