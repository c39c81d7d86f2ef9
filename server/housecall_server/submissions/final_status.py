"""Checks whether a challenge's final is unsealed. The result is independent of the clock."""

from sqlmodel import Session

from housecall_server.challenges import data_versions
from housecall_server.models.challenges import Challenge


def is_final_unsealed(session: Session, challenge: Challenge) -> bool:
    """Return whether any site's final results are public. If so, the finalists cannot change."""
    return challenge.spec.final_phase is not None and any(
        not version.sealed for version in data_versions.list_final_versions(session, challenge)
    )
