"""The authorization rules for managing a challenge and its data versions."""

from sqlmodel import Session

from housecall_core.schemas.accounts import Role
from housecall_core.schemas.worker import DataVersionRegistration
from housecall_server.accounts.authorization import require_role, require_site_id
from housecall_server.accounts.principal import Principal
from housecall_server.challenges import data_versions
from housecall_server.challenges import repository as challenge_repository
from housecall_server.errors import ForbiddenError
from housecall_server.infrastructure.unit_of_work import UnitOfWork
from housecall_server.models.challenges import Challenge


def get_challenge_as_organizer(
    session: Session, principal: Principal, challenge_name: str
) -> Challenge:
    """Return the challenge, or raise ForbiddenError unless the principal organizes it."""
    require_role(principal, Role.ORGANIZER)
    challenge = challenge_repository.get_challenge(session, challenge_name)
    if not principal.is_organizer_of(challenge.id):
        raise ForbiddenError(f"Your token is for another challenge than {challenge_name}.")
    return challenge


def require_challenge_organizer(
    unit_of_work: UnitOfWork, principal: Principal, challenge_name: str
) -> None:
    """Apply the check of `get_challenge_as_organizer` in a transaction of its own."""
    with unit_of_work.begin_read() as transaction:
        get_challenge_as_organizer(transaction.session, principal, challenge_name)


def authorize_version_change(
    session: Session,
    principal: Principal,
    challenge_name: str,
    version_name: str,
    *,
    registration: DataVersionRegistration | None = None,
) -> tuple[Challenge, int]:
    """Return the challenge and the principal's site ID, if the principal may change the version.

    `registration` is given if the change registers the version. A dry-run token may change only
    synthetic versions for dry runs.
    """
    site_id = require_site_id(principal, allow_dry_run_host=True)
    challenge = challenge_repository.get_challenge_for_site(session, site_id, challenge_name)
    if principal.role is Role.DRY_RUN_HOST:
        stored_version = data_versions.find_data_version(session, challenge, site_id, version_name)
        for version in (stored_version, registration):
            if version and not (version.for_dry_runs and version.synthetic):
                raise ForbiddenError(
                    f"{version_name} is not synthetic data for dry runs, and this is a dry-run "
                    "token. Use the site's token, on the host for hidden runs."
                )
    return challenge, site_id
