"""The routes with which a site registers, withdraws and purges its data versions."""

from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi.concurrency import run_in_threadpool

from housecall_core.identifiers import DIGEST_PATTERN
from housecall_core.schemas.worker import DataVersionRegistration
from housecall_server.api.authentication import WorkerPrincipalDep
from housecall_server.api.uploads import append_request_body
from housecall_server.http.dependencies import (
    AppContextDep,
    ChallengeNamePathParam,
    NamePathParam,
    UnitOfWorkDep,
)
from housecall_server.phases import service as phase_service
from housecall_server.registry import download_service

router = APIRouter(prefix="/api/site/versions", tags=["sites"])


@router.post("", status_code=204, name="release")
def register_data_version(
    registration: DataVersionRegistration,
    principal: WorkerPrincipalDep,
    unit_of_work: UnitOfWorkDep,
) -> None:
    phase_service.register_data_version(unit_of_work, principal, registration)


@router.post("/{name}/{version}/withdraw", status_code=204, name="withdraw")
def withdraw_data_version(
    challenge_name: ChallengeNamePathParam,
    version: NamePathParam,
    principal: WorkerPrincipalDep,
    unit_of_work: UnitOfWorkDep,
) -> None:
    phase_service.withdraw_data_version(unit_of_work, principal, challenge_name, version)


@router.post("/{name}/{version}/purge", status_code=204, name="allow_purge")
def purge_data_version(
    challenge_name: ChallengeNamePathParam,
    version: NamePathParam,
    principal: WorkerPrincipalDep,
    unit_of_work: UnitOfWorkDep,
) -> None:
    phase_service.purge_data_version(unit_of_work, principal, challenge_name, version)


@router.put("/{name}/{version}/synthetic.zip", status_code=204, name="offer_download")
async def upload_synthetic_archive(
    challenge_name: ChallengeNamePathParam,
    version: NamePathParam,
    digest: Annotated[str, Query(pattern=DIGEST_PATTERN)],
    request: Request,
    principal: WorkerPrincipalDep,
    context: AppContextDep,
) -> None:
    unit_of_work, blob_store = context.unit_of_work, context.blob_store
    new_upload = await run_in_threadpool(
        download_service.begin_archive_upload,
        unit_of_work,
        principal,
        blob_store,
        challenge_name,
        version,
    )
    with new_upload as upload:
        await append_request_body(request, upload, team_id=None)
        await run_in_threadpool(
            download_service.finish_archive_upload,
            unit_of_work,
            principal,
            blob_store,
            upload,
            challenge_name=challenge_name,
            version_name=version,
            digest=digest,
        )
