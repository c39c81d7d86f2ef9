"""Combines the routers of the API and the registry.

A route's function name is its OpenAPI operation ID, unless the decorator gives a `name`.
"""

from fastapi import APIRouter

from housecall_server.api import (
    accounts,
    challenges,
    data_versions,
    leaderboards,
    moderation,
    monitoring,
    registry,
    reports,
    stored_models,
    submissions,
    teams,
    workers,
)

router = APIRouter()
# Routes are matched in this order, so the most frequent requests come first.
router.include_router(workers.router)
router.include_router(data_versions.router)
router.include_router(submissions.router)
router.include_router(leaderboards.router)
router.include_router(challenges.router)
router.include_router(teams.router)
router.include_router(accounts.router)
router.include_router(moderation.router)
router.include_router(reports.router)
router.include_router(stored_models.router)
router.include_router(registry.oci_router)
router.include_router(registry.storage_router)
router.include_router(monitoring.router)
