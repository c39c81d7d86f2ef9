"""The authorization rules that depend on the principal alone."""

from housecall_core.schemas.accounts import Role
from housecall_server.accounts.principal import Principal
from housecall_server.errors import ForbiddenError

SUBMITTER_ROLES = (Role.TEAM, Role.ORGANIZER)
WORKER_ROLES = (Role.SITE, Role.DRY_RUN_HOST)
WAITING_MEMBER_MESSAGE = (
    "You are waiting for an organizer to approve you as a member of your team. Until then you "
    "cannot push, submit or see the team's submissions."
)


def require_role(
    principal: Principal, *allowed_roles: Role, allow_waiting_member: bool = False
) -> None:
    """Raise ForbiddenError unless the principal has one of `allowed_roles`.

    A team member who is not approved is rejected too, unless `allow_waiting_member` is set.
    """
    if principal.role not in allowed_roles:
        role_names = " or ".join(f"'{role}'" for role in allowed_roles)
        raise ForbiddenError(
            f"This endpoint requires role {role_names}; the token has role '{principal.role}'."
        )
    if principal.is_waiting_member and not allow_waiting_member:
        raise ForbiddenError(WAITING_MEMBER_MESSAGE)


def require_team_id(principal: Principal) -> int:
    """Return the ID of the principal's team, or raise ForbiddenError for another role."""
    require_role(principal, Role.TEAM)
    assert principal.team_id is not None
    return principal.team_id


def require_site_id(principal: Principal, *, allow_dry_run_host: bool = False) -> int:
    """Return the ID of the principal's site, or raise ForbiddenError for another role.

    A caller that sets `allow_dry_run_host` must limit that role to dry runs and their data.
    """
    require_role(principal, *(WORKER_ROLES if allow_dry_run_host else [Role.SITE]))
    assert principal.site_id is not None
    return principal.site_id


def require_server_organizer(principal: Principal) -> None:
    """Raise ForbiddenError unless the principal organizes the whole server."""
    require_role(principal, Role.ORGANIZER)
    if not principal.is_organizer_of(None):
        raise ForbiddenError(
            "Your token is for one challenge; this endpoint requires one for the whole server."
        )
