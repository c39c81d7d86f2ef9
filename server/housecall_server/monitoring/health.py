"""Checks whether the database, the broker and the disk are usable."""

from sqlalchemy.exc import SQLAlchemyError
from sqlmodel import select

from housecall_core.units import BYTES_PER_MB
from housecall_server.infrastructure.unit_of_work import UnitOfWork
from housecall_server.models.challenges import Site
from housecall_server.registry.blob_store import BlobStore
from housecall_server.settings import ServerSettings


def run_health_checks(
    unit_of_work: UnitOfWork, blob_store: BlobStore, settings: ServerSettings
) -> dict[str, bool]:
    """Return whether each check passes, by the check's name."""
    return {
        "database": _is_database_reachable(unit_of_work),
        "broker": unit_of_work.worker_notifier.is_broker_healthy,
        "disk": blob_store.get_free_bytes() >= settings.min_free_disk_mb * BYTES_PER_MB,
    }


def get_health_status(check_results: dict[str, bool]) -> str:
    """Return "ok", "degraded" or "down".

    The status is "down" only if the database check fails, since the server can serve leaderboards
    without the message broker or free disk space.
    """
    if all(check_results.values()):
        return "ok"
    return "degraded" if check_results["database"] else "down"


def _is_database_reachable(unit_of_work: UnitOfWork) -> bool:
    try:
        with unit_of_work.begin_read() as transaction:
            transaction.session.exec(select(Site.id).limit(1))
    except SQLAlchemyError:
        return False
    return True
