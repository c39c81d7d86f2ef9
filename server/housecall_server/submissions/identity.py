"""The use case that tells a principal who it is, and whether it may submit."""

from housecall_core.schemas.accounts import Role
from housecall_core.schemas.teams import PrincipalPublic
from housecall_server.accounts.authorization import WAITING_MEMBER_MESSAGE, WORKER_ROLES
from housecall_server.accounts.principal import Principal
from housecall_server.infrastructure.unit_of_work import UnitOfWork
from housecall_server.models.challenges import Site
from housecall_server.models.teams import Team
from housecall_server.submissions import quota
from housecall_server.submissions import repository as submission_repository
from housecall_server.teams import repository as team_repository


def get_identity(unit_of_work: UnitOfWork, principal: Principal) -> PrincipalPublic:
    """Return the principal's role, with its site, or its team and the team's quota."""
    identity = PrincipalPublic(role=principal.role)
    if principal.role is Role.ORGANIZER:
        return identity
    with unit_of_work.begin_read() as transaction:
        session = transaction.session
        if principal.role in WORKER_ROLES:
            identity.site = session.get_one(Site, principal.site_id).name
            return identity
        team = session.get_one(Team, principal.team_id)
        identity.team = team_repository.serialize_team(team)
        if principal.is_waiting_member:
            identity.blocked_reason = WAITING_MEMBER_MESSAGE
        else:
            identity.quota = quota.compute_quota_windows(session, team, transaction.now)
            identity.blocked_reason = submission_repository.get_reason_team_blocked(
                team, dry_run_only=False
            )
        return identity
