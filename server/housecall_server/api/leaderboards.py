"""The routes for leaderboards, which need no token."""

from fastapi import APIRouter, Response

from housecall_core.schemas.leaderboards import (
    Leaderboard,
    PairwiseComparisons,
    RankedSubmissionPublic,
)
from housecall_server.http.dependencies import (
    AppContextDep,
    ChallengeNamePathParam,
    NumberPathParam,
    OptionalNameQuery,
    RankQuery,
)
from housecall_server.leaderboards import csv_export
from housecall_server.leaderboards import service as leaderboard_service

router = APIRouter(prefix="/api/challenges/{name}", tags=["public"])


@router.get("/leaderboard")
def read_leaderboard(
    challenge_name: ChallengeNamePathParam,
    context: AppContextDep,
    version: OptionalNameQuery = None,
    site: OptionalNameQuery = None,
) -> Leaderboard:
    """Return the leaderboard of one data version at one site.

    `site` defaults to the challenge's first site. `version` defaults to the site's final data
    version if that has been unsealed, and otherwise to the site's current data version.
    """
    return leaderboard_service.get_leaderboard(
        context.unit_of_work, context.cache, challenge_name, site, version
    )


@router.get(
    "/leaderboard.csv", response_class=Response, responses={200: {"content": {"text/csv": {}}}}
)
def export_leaderboard(
    challenge_name: ChallengeNamePathParam,
    context: AppContextDep,
    version: OptionalNameQuery = None,
    site: OptionalNameQuery = None,
) -> Response:
    leaderboard = leaderboard_service.get_leaderboard(
        context.unit_of_work, context.cache, challenge_name, site, version
    )
    file_name = f"{leaderboard.challenge}-{leaderboard.site}-{leaderboard.version or 'empty'}.csv"
    return Response(
        csv_export.format_leaderboard_csv(leaderboard),
        media_type="text/csv",
        headers={"Content-Disposition": f'attachment; filename="{file_name}"'},
    )


@router.get("/comparisons", name="compare_entries")
def read_comparisons(
    challenge_name: ChallengeNamePathParam,
    context: AppContextDep,
    version: OptionalNameQuery = None,
    site: OptionalNameQuery = None,
    start: RankQuery = 1,
) -> PairwiseComparisons:
    """Return the Bayes factor bands between 20 submissions, starting at rank `start`.

    The response is 409 unless the leaderboard is `closed`.
    """
    return leaderboard_service.get_comparisons(
        context.unit_of_work, context.cache, challenge_name, site, version, first_rank=start
    )


@router.get("/entries/{number}", name="read_entry")
def read_ranked_submission(
    challenge_name: ChallengeNamePathParam, submission_id: NumberPathParam, context: AppContextDep
) -> RankedSubmissionPublic:
    """Return a submission that is on a leaderboard, with its team's rank on every leaderboard."""
    return leaderboard_service.get_ranked_submission(
        context.unit_of_work, context.cache, challenge_name, submission_id
    )
