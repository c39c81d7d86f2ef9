"""Issues tokens to an operator who has direct access to the database.

Such an operator can already read and change everything, so these functions take no principal.
A "local token" is an API token for an organizer of the whole server, or for the site named `local`.
"""

from collections.abc import Collection
from typing import Literal

from sqlmodel import Session, select

from housecall_core.challenge_spec import LOCAL_SITE_NAME
from housecall_core.schemas.accounts import Role
from housecall_core.states import RunKind
from housecall_server.accounts import tokens
from housecall_server.errors import UnauthorizedError
from housecall_server.infrastructure.database import Database
from housecall_server.models.challenges import Site

type LocalRole = Literal[Role.ORGANIZER, Role.SITE, Role.DRY_RUN_HOST]


def get_worker_role(run_kinds: Collection[RunKind]) -> LocalRole:
    """Return the role of the token that a worker needs in order to take `run_kinds`."""
    return Role.SITE if RunKind.HIDDEN in run_kinds else Role.DRY_RUN_HOST


def issue_organizer_token(database: Database, *, revoke_existing: bool) -> str:
    """Return a new organizer token, first revoking all organizer tokens if `revoke_existing`."""
    with database.open_write_session() as session:
        if revoke_existing:
            tokens.revoke_tokens(session, Role.ORGANIZER)
        return tokens.issue_token(session, Role.ORGANIZER)


def is_valid_local_token(database: Database, role: LocalRole, token: str) -> bool:
    """Return whether this server accepts `token` as the local token of `role`."""
    with database.open_read_session() as session:
        try:
            principal = tokens.authenticate_token(session, token)
        except UnauthorizedError:
            return False
        return principal.role is role and (
            principal.site_id is None
            or session.get_one(Site, principal.site_id).name == LOCAL_SITE_NAME
        )


def get_or_issue_local_token(
    database: Database, role: LocalRole, saved_token: str | None = None
) -> str:
    """Return `saved_token` if it is a valid local token of `role`, and otherwise a new one."""
    if saved_token and is_valid_local_token(database, role, saved_token):
        return saved_token
    with database.open_write_session() as session:
        site_id = None if role is Role.ORGANIZER else _get_or_create_local_site(session).id
        return tokens.issue_token(session, role, site_id=site_id)


def _get_or_create_local_site(session: Session) -> Site:
    site = session.exec(select(Site).where(Site.name == LOCAL_SITE_NAME)).first()
    if site is None:
        site = Site(name=LOCAL_SITE_NAME)
        session.add(site)
        session.flush()
    return site
