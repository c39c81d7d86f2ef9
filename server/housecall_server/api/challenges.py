"""The routes for challenges and sites."""

from fastapi import APIRouter
from fastapi.responses import FileResponse

from housecall_core.challenge_spec import ChallengeSpec
from housecall_core.schemas.challenges import ChallengePublic, SiteCreate, SiteWithToken
from housecall_server.api.authentication import ChallengeOrganizerDep, ServerOrganizerDep
from housecall_server.challenges import service as challenge_service
from housecall_server.http.dependencies import AppContextDep, ChallengeNamePathParam, UnitOfWorkDep
from housecall_server.http.responses import build_blob_response
from housecall_server.registry import download_service

router = APIRouter(prefix="/api")


@router.get("/challenges", tags=["public"])
def list_challenges(unit_of_work: UnitOfWorkDep) -> list[ChallengePublic]:
    return challenge_service.list_challenges(unit_of_work)


@router.get("/challenges/{name}", tags=["public"])
def read_challenge(
    challenge_name: ChallengeNamePathParam, unit_of_work: UnitOfWorkDep
) -> ChallengePublic:
    return challenge_service.get_challenge(unit_of_work, challenge_name)


@router.get("/challenges/{name}/synthetic.zip", tags=["public"], response_class=FileResponse)
def download_synthetic_split(
    challenge_name: ChallengeNamePathParam, context: AppContextDep
) -> FileResponse:
    digest = download_service.get_archive_digest(context.unit_of_work, challenge_name)
    return build_blob_response(context.blob_store, digest, "application/zip")


@router.post("/challenges", tags=["organizers"], status_code=201)
def create_challenge(
    spec: ChallengeSpec, principal: ServerOrganizerDep, unit_of_work: UnitOfWorkDep
) -> ChallengePublic:
    return challenge_service.create_challenge(unit_of_work, principal, spec)


@router.put("/challenges/{name}", tags=["organizers"])
def update_challenge(
    challenge_name: ChallengeNamePathParam,
    spec: ChallengeSpec,
    principal: ChallengeOrganizerDep,
    unit_of_work: UnitOfWorkDep,
) -> ChallengePublic:
    return challenge_service.update_challenge(unit_of_work, principal, challenge_name, spec)


@router.post("/sites", tags=["organizers"], status_code=201)
def add_site(
    body: SiteCreate,
    principal: ServerOrganizerDep,
    unit_of_work: UnitOfWorkDep,
    replace: bool = False,
) -> SiteWithToken:
    return challenge_service.create_site(unit_of_work, principal, body, replace_token=replace)
