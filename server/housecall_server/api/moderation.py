"""Organizers' routes to inspect the queue, rerun or refund a submission, and unseal a final."""

from typing import Annotated

from fastapi import APIRouter, Query

from housecall_core.identifiers import ResourceName
from housecall_core.schemas.leaderboards import Leaderboard
from housecall_core.schemas.overview import ChallengeOverview
from housecall_core.schemas.submissions import SubmissionPublic
from housecall_server.api.authentication import ChallengeOrganizerDep, OrganizerPrincipalDep
from housecall_server.http.dependencies import (
    AppContextDep,
    ChallengeNamePathParam,
    IdPathParam,
    UnitOfWorkDep,
)
from housecall_server.moderation import service as moderation_service

router = APIRouter(prefix="/api", tags=["organizers"])


@router.get("/challenges/{name}/overview")
def read_overview(
    challenge_name: ChallengeNamePathParam,
    principal: ChallengeOrganizerDep,
    unit_of_work: UnitOfWorkDep,
    limit: Annotated[int, Query(ge=1, le=500)] = moderation_service.DEFAULT_QUEUE_LIMIT,
) -> ChallengeOverview:
    """Return the data versions, the workers and the first `limit` unfinished runs."""
    return moderation_service.get_challenge_overview(
        unit_of_work, principal, challenge_name, queue_limit=limit
    )


@router.post("/challenges/{name}/unseal", name="open_final_board")
def unseal_final_leaderboards(
    challenge_name: ChallengeNamePathParam,
    principal: ChallengeOrganizerDep,
    context: AppContextDep,
    despite_faults: bool = False,
    site: ResourceName | None = None,
) -> Leaderboard:
    """Unseal the final at `site`, or at every site with final data if `site` is omitted.

    Return the first of the unsealed leaderboards.
    """
    return moderation_service.unseal_final_leaderboards(
        context.unit_of_work,
        principal,
        context.cache,
        challenge_name,
        site_name=site,
        despite_faults=despite_faults,
    )


@router.post("/submissions/{submission_id}/rerun", name="rerun")
def rerun_submission(
    submission_id: IdPathParam,
    principal: OrganizerPrincipalDep,
    unit_of_work: UnitOfWorkDep,
    site: ResourceName | None = None,
) -> SubmissionPublic:
    """Run the submission again on the current data version of `site`.

    If `site` is omitted, the submission runs at every site. A failed dry run is repeated first. A
    rerun does not count against the team's quota.
    """
    return moderation_service.rerun_submission(unit_of_work, principal, submission_id, site)


@router.post("/submissions/{submission_id}/refund", name="refund")
def refund_submission(
    submission_id: IdPathParam, principal: OrganizerPrincipalDep, unit_of_work: UnitOfWorkDep
) -> SubmissionPublic:
    """Stop counting the submission against its team's quota. Its scores remain."""
    return moderation_service.refund_submission(unit_of_work, principal, submission_id)
