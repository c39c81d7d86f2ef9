"""The page of one submission, for its team and its organizers."""

import secrets

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse

from housecall_core.formatting import strip_ansi
from housecall_core.schemas.leaderboards import DescriptionUpdate
from housecall_server.accounts.principal import Principal
from housecall_server.http.dependencies import NumberPathParam, OffsetQuery, UnitOfWorkDep
from housecall_server.infrastructure.unit_of_work import UnitOfWork
from housecall_server.moderation import service as moderation_service
from housecall_server.phases import service as phase_service
from housecall_server.submissions import service as submission_service
from housecall_server.submissions.authorization import get_submission_access
from housecall_server.web.context import SECURITY_HEADERS, RequestContextDep, redirect_to

router = APIRouter(prefix="/submissions/{number}")

SUBMISSION_PAGE_SIZE = 20


def build_submission_list_context(
    unit_of_work: UnitOfWork,
    principal: Principal,
    *,
    before_id: int | None,
    team_slug: str | None = None,
) -> dict[str, object]:
    """Return the template variables for one page of submissions and for the submission form."""
    # The limit is one more than the page size, to detect whether there is another page.
    submissions = submission_service.list_submissions(
        unit_of_work,
        principal,
        limit=SUBMISSION_PAGE_SIZE + 1,
        before_id=before_id,
        team_slug=team_slug,
    )
    return {
        "submissions": submissions[:SUBMISSION_PAGE_SIZE],
        "has_older": len(submissions) > SUBMISSION_PAGE_SIZE,
        "before_id": before_id,
        "idempotency_key": secrets.token_hex(16),
    }


@router.get("")
def show_submission(
    submission_id: NumberPathParam,
    page: RequestContextDep,
    unit_of_work: UnitOfWorkDep,
    log: bool = True,
) -> Response:
    """Render the page. Its script polls with `log=false`, and fetches new log text separately."""
    access, principal = get_submission_access(unit_of_work, page.require_account(), submission_id)
    submission = submission_service.get_submission(unit_of_work, principal, submission_id)
    dry_run_log = None
    if log:
        dry_run_log = submission_service.get_dry_run_log(unit_of_work, principal, submission_id)
    return page.render_challenge_template(
        "submissions/submission.html", access, submission=submission, log=dry_run_log
    )


@router.get("/log")
def read_log(
    submission_id: NumberPathParam,
    page: RequestContextDep,
    unit_of_work: UnitOfWorkDep,
    after: OffsetQuery = 0,
) -> Response:
    _, principal = get_submission_access(unit_of_work, page.require_account(), submission_id)
    # The state is read before the log, so that the log is complete whenever `ended` is true.
    dry_run = submission_service.get_submission(unit_of_work, principal, submission_id).dry_run
    log = submission_service.get_dry_run_log(
        unit_of_work, principal, submission_id, chunk_offset=after
    )
    body = {"text": strip_ansi(log.text), "pieces": log.pieces, "ended": dry_run.state.has_ended}
    return JSONResponse(body, headers=SECURITY_HEADERS)


@router.post("/cancel")
def cancel_submission(
    submission_id: NumberPathParam, page: RequestContextDep, unit_of_work: UnitOfWorkDep
) -> Response:
    _, principal = get_submission_access(unit_of_work, page.require_account(), submission_id)
    with page.redisplay_form_on_error(lambda: show_submission(submission_id, page, unit_of_work)):
        submission_service.cancel_submission(unit_of_work, principal, submission_id)
    return redirect_to(f"/submissions/{submission_id}", notice="cancelled")


@router.post("/choose")
def choose_final_submission(
    submission_id: NumberPathParam, page: RequestContextDep, unit_of_work: UnitOfWorkDep
) -> Response:
    _, principal = get_submission_access(unit_of_work, page.require_account(), submission_id)
    with page.redisplay_form_on_error(lambda: show_submission(submission_id, page, unit_of_work)):
        phase_service.choose_final_submission(unit_of_work, principal, submission_id)
    return redirect_to(f"/submissions/{submission_id}", notice="chosen")


@router.post("/description")
def update_description(
    submission_id: NumberPathParam, page: RequestContextDep, unit_of_work: UnitOfWorkDep
) -> Response:
    _, principal = get_submission_access(unit_of_work, page.require_account(), submission_id)
    with page.redisplay_form_on_error(lambda: show_submission(submission_id, page, unit_of_work)):
        description = page.parse_form(DescriptionUpdate).description
        submission_service.update_description(unit_of_work, principal, submission_id, description)
    return redirect_to(f"/submissions/{submission_id}", notice="saved")


@router.post("/rerun")
def rerun_submission(
    submission_id: NumberPathParam, page: RequestContextDep, unit_of_work: UnitOfWorkDep
) -> Response:
    access, _ = get_submission_access(unit_of_work, page.require_account(), submission_id)
    principal = access.require_organizer()
    with page.redisplay_form_on_error(lambda: show_submission(submission_id, page, unit_of_work)):
        moderation_service.rerun_submission(unit_of_work, principal, submission_id)
    return redirect_to(f"/submissions/{submission_id}", notice="rerun")


@router.post("/refund")
def refund_submission(
    submission_id: NumberPathParam, page: RequestContextDep, unit_of_work: UnitOfWorkDep
) -> Response:
    access, _ = get_submission_access(unit_of_work, page.require_account(), submission_id)
    principal = access.require_organizer()
    with page.redisplay_form_on_error(lambda: show_submission(submission_id, page, unit_of_work)):
        moderation_service.refund_submission(unit_of_work, principal, submission_id)
    return redirect_to(f"/submissions/{submission_id}", notice="refunded")
