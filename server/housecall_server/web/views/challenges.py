"""The list of challenges, and each challenge's rules, instructions and reports."""

from fastapi import APIRouter, Response

from housecall_server.challenges import service as challenge_service
from housecall_server.http.dependencies import (
    AppContextDep,
    ChallengeNamePathParam,
    NamePathParam,
    UnitOfWorkDep,
)
from housecall_server.http.responses import build_report_response
from housecall_server.leaderboards.service import get_leaderboard
from housecall_server.reports import service as report_service
from housecall_server.submissions.identity import get_identity
from housecall_server.teams.authorization import get_challenge_access, is_server_organizer
from housecall_server.web.context import RequestContextDep

router = APIRouter()


@router.get("/")
def show_challenges(page: RequestContextDep, context: AppContextDep) -> Response:
    unit_of_work = context.unit_of_work
    return page.render_template(
        "home.html",
        challenges_with_leaderboards=[
            (challenge, get_leaderboard(unit_of_work, context.cache, challenge.name))
            for challenge in reversed(challenge_service.list_challenges(unit_of_work))
        ],
        is_server_organizer=is_server_organizer(unit_of_work, page.account),
    )


@router.get("/challenges/{name}/about")
def show_rules(
    challenge_name: ChallengeNamePathParam, page: RequestContextDep, unit_of_work: UnitOfWorkDep
) -> Response:
    access = get_challenge_access(unit_of_work, page.account, challenge_name)
    return page.render_challenge_template("challenges/about.html", access)


@router.get("/challenges/{name}/start")
def show_instructions(
    challenge_name: ChallengeNamePathParam, page: RequestContextDep, unit_of_work: UnitOfWorkDep
) -> Response:
    access = get_challenge_access(unit_of_work, page.account, challenge_name)
    principal = access.member_principal
    team = get_identity(unit_of_work, principal).team if principal else None
    return page.render_challenge_template("challenges/start.html", access, team=team)


@router.get("/challenges/{name}/reports/{site}/{version}")
def show_report(
    challenge_name: ChallengeNamePathParam,
    site: NamePathParam,
    version: NamePathParam,
    page: RequestContextDep,
    context: AppContextDep,
) -> Response:
    access = get_challenge_access(context.unit_of_work, page.account, challenge_name)
    page.require_account()
    principal = access.organizer_principal or access.require_member()
    report_html = report_service.get_report_html(
        context.unit_of_work,
        principal,
        context.cache,
        challenge_name,
        version_name=version,
        site_name=site,
    )
    return build_report_response(report_html)
