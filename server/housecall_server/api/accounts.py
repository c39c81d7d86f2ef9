"""The routes for organizer roles and password reset links."""

from fastapi import APIRouter

from housecall_core.schemas.accounts import OneTimeLinkPublic, PasswordResetCreate, UserPublic
from housecall_server.accounts import service as account_service
from housecall_server.api.authentication import ChallengeOrganizerDep, ServerOrganizerDep
from housecall_server.challenges import service as challenge_service
from housecall_server.http.dependencies import (
    ChallengeNamePathParam,
    NumberPathParam,
    UnitOfWorkDep,
)

router = APIRouter(prefix="/api", tags=["organizers"])


@router.get("/challenges/{name}/organizers")
def list_organizers(
    challenge_name: ChallengeNamePathParam,
    principal: ChallengeOrganizerDep,
    unit_of_work: UnitOfWorkDep,
) -> list[UserPublic]:
    """List the challenge's own organizers. Organizers of the whole server are not included."""
    return challenge_service.list_organizers(unit_of_work, principal, challenge_name)


@router.post("/challenges/{name}/organizers/invitations")
def invite_organizer(
    challenge_name: ChallengeNamePathParam,
    principal: ChallengeOrganizerDep,
    unit_of_work: UnitOfWorkDep,
) -> OneTimeLinkPublic:
    return challenge_service.invite_organizer(unit_of_work, principal, challenge_name)


@router.delete("/challenges/{name}/organizers/{number}", status_code=204)
def remove_organizer(
    challenge_name: ChallengeNamePathParam,
    account_id: NumberPathParam,
    principal: ChallengeOrganizerDep,
    unit_of_work: UnitOfWorkDep,
) -> None:
    challenge_service.remove_organizer(unit_of_work, principal, challenge_name, account_id)


@router.get("/organizers")
def list_server_organizers(
    principal: ServerOrganizerDep, unit_of_work: UnitOfWorkDep
) -> list[UserPublic]:
    return account_service.list_server_organizers(unit_of_work, principal)


@router.post("/organizers/invitations")
def invite_server_organizer(
    principal: ServerOrganizerDep, unit_of_work: UnitOfWorkDep
) -> OneTimeLinkPublic:
    return account_service.invite_server_organizer(unit_of_work, principal)


@router.delete("/organizers/{number}", status_code=204)
def remove_server_organizer(
    account_id: NumberPathParam, principal: ServerOrganizerDep, unit_of_work: UnitOfWorkDep
) -> None:
    account_service.remove_server_organizer(unit_of_work, principal, account_id)


@router.post("/resets", name="make_reset_link")
def create_reset_link(
    body: PasswordResetCreate, principal: ServerOrganizerDep, unit_of_work: UnitOfWorkDep
) -> OneTimeLinkPublic:
    """Create a password reset link. This requires the token of a server-wide organizer."""
    return account_service.create_reset_link(unit_of_work, principal, body.email)
