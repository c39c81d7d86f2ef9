"""Combines the routers of the pages."""

from fastapi import APIRouter

from housecall_server.web.views import (
    account,
    auth,
    challenge_admin,
    challenges,
    invitations,
    leaderboards,
    server_admin,
    submissions,
    team_admin,
    teams,
)

router = APIRouter(include_in_schema=False)
router.include_router(leaderboards.router)
router.include_router(challenges.router)
router.include_router(auth.router)
router.include_router(account.router)
router.include_router(invitations.router)
router.include_router(teams.router)
router.include_router(submissions.router)
router.include_router(challenge_admin.router)
router.include_router(team_admin.router)
router.include_router(server_admin.router)
