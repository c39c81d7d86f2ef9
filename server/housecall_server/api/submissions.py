"""The routes for teams' submissions and organizers' baselines."""

from typing import Annotated

from fastapi import APIRouter, Query, Request

from housecall_core.identifiers import ResourceName
from housecall_core.schemas.leaderboards import DescriptionUpdate
from housecall_core.schemas.submissions import DryRunLogPublic, SubmissionCreate, SubmissionPublic
from housecall_core.schemas.teams import PrincipalPublic
from housecall_server.api.authentication import (
    AnyPrincipalDep,
    SubmitterPrincipalDep,
    TeamPrincipalDep,
    reauthenticate_request,
)
from housecall_server.http.dependencies import (
    AppContextDep,
    ChallengeNamePathParam,
    IdPathParam,
    OffsetQuery,
    OptionalIdQuery,
    UnitOfWorkDep,
)
from housecall_server.phases import service as phase_service
from housecall_server.submissions import identity
from housecall_server.submissions import service as submission_service

router = APIRouter(prefix="/api", tags=["participants"])


@router.get("/me")
def read_identity(principal: AnyPrincipalDep, unit_of_work: UnitOfWorkDep) -> PrincipalPublic:
    return identity.get_identity(unit_of_work, principal)


@router.get("/me/can-submit", status_code=204)
def check_can_submit(
    principal: TeamPrincipalDep,
    unit_of_work: UnitOfWorkDep,
    dry_run_only: bool = False,
    gpu: bool = False,
    time_limit_seconds: int | None = None,
) -> None:
    """Return the error that a submission would get, if any, before the client builds its image."""
    submission_service.check_can_submit(
        unit_of_work,
        principal,
        dry_run_only=dry_run_only,
        needs_gpu=gpu,
        time_limit_seconds=time_limit_seconds,
    )


@router.post("/challenges/{name}/submissions", status_code=201, name="submit")
def create_submission(
    challenge_name: ChallengeNamePathParam,
    body: SubmissionCreate,
    principal: SubmitterPrincipalDep,
    context: AppContextDep,
) -> SubmissionPublic:
    return submission_service.create_submission(
        context.unit_of_work, principal, context.blob_store, challenge_name, body
    )


@router.get("/submissions")
def list_submissions(
    principal: SubmitterPrincipalDep,
    unit_of_work: UnitOfWorkDep,
    limit: Annotated[int, Query(ge=1, le=500)] = 20,
    before: OptionalIdQuery = None,
    challenge: ResourceName | None = None,
    team: ResourceName | None = None,
) -> list[SubmissionPublic]:
    """List submissions, newest first.

    For the next page, pass the last submission's ID as `before`. `team` is a team's slug.
    """
    return submission_service.list_submissions(
        unit_of_work,
        principal,
        limit=limit,
        before_id=before,
        challenge_name=challenge,
        team_slug=team,
    )


@router.get("/submissions/{submission_id}")
async def read_submission(
    submission_id: IdPathParam,
    request: Request,
    principal: SubmitterPrincipalDep,
    unit_of_work: UnitOfWorkDep,
    seen: str | None = None,
    wait: Annotated[float, Query(ge=0, le=60)] = 0,
) -> SubmissionPublic:
    """Return the submission once its revision differs from `seen`, or after `wait` seconds."""
    submission = await submission_service.wait_for_submission_change(
        unit_of_work, principal, submission_id, known_revision=seen, timeout_seconds=wait
    )
    if wait:
        await reauthenticate_request(request)
    return submission


@router.get("/submissions/{submission_id}/log")
def read_log(
    submission_id: IdPathParam,
    principal: SubmitterPrincipalDep,
    unit_of_work: UnitOfWorkDep,
    after: OffsetQuery = 0,
) -> DryRunLogPublic:
    """Return the dry run's log. A hidden run's log never reaches the server."""
    return submission_service.get_dry_run_log(
        unit_of_work, principal, submission_id, chunk_offset=after
    )


@router.post("/submissions/{submission_id}/cancel", name="cancel")
def cancel_submission(
    submission_id: IdPathParam, principal: SubmitterPrincipalDep, unit_of_work: UnitOfWorkDep
) -> SubmissionPublic:
    return submission_service.cancel_submission(unit_of_work, principal, submission_id)


@router.post("/submissions/{submission_id}/choose", name="choose")
def choose_final_submission(
    submission_id: IdPathParam, principal: SubmitterPrincipalDep, unit_of_work: UnitOfWorkDep
) -> SubmissionPublic:
    """Make the submission its team's choice for the final phase."""
    return phase_service.choose_final_submission(unit_of_work, principal, submission_id)


@router.put("/submissions/{submission_id}/description", status_code=204, name="describe")
def update_description(
    submission_id: IdPathParam,
    body: DescriptionUpdate,
    principal: SubmitterPrincipalDep,
    unit_of_work: UnitOfWorkDep,
) -> None:
    """Set the description, which is public while the submission is on a leaderboard."""
    submission_service.update_description(unit_of_work, principal, submission_id, body.description)
