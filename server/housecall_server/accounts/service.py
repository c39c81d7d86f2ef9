"""The use cases of user profiles, users' own API tokens and organizers of the whole server."""

from housecall_core.schemas.accounts import OneTimeLinkPublic, UserPublic
from housecall_server.accounts import one_time_links, organizers, tokens, users
from housecall_server.accounts.authorization import (
    SUBMITTER_ROLES,
    require_role,
    require_server_organizer,
)
from housecall_server.accounts.principal import Principal
from housecall_server.errors import NotFoundError
from housecall_server.infrastructure.unit_of_work import UnitOfWork
from housecall_server.models.accounts import Account, OneTimeTokenPurpose


def update_profile(
    unit_of_work: UnitOfWork, account: Account, *, name: str, wants_results: bool
) -> None:
    with unit_of_work.begin_write() as transaction:
        stored_account = transaction.session.get_one(Account, account.id)
        stored_account.name, stored_account.wants_results = name, wants_results


def create_personal_token(unit_of_work: UnitOfWork, principal: Principal, token_name: str) -> str:
    """Issue an API token with the principal's role and scope, and return its secret.

    A team member's token has the team's rights only while that member is approved.
    """
    require_role(principal, *SUBMITTER_ROLES, allow_waiting_member=True)
    with unit_of_work.begin_write() as transaction:
        return tokens.issue_personal_token(
            transaction.session, principal, name=token_name, now=transaction.now
        )


def revoke_personal_token(unit_of_work: UnitOfWork, account: Account, token_id: int) -> None:
    with unit_of_work.begin_write() as transaction:
        tokens.revoke_personal_token(transaction.session, account.id, token_id)


def list_server_organizers(unit_of_work: UnitOfWork, principal: Principal) -> list[UserPublic]:
    require_server_organizer(principal)
    with unit_of_work.begin_read() as transaction:
        return organizers.list_organizer_users(transaction.session, None)


def invite_server_organizer(unit_of_work: UnitOfWork, principal: Principal) -> OneTimeLinkPublic:
    require_server_organizer(principal)
    with unit_of_work.begin_write() as transaction:
        return one_time_links.create_one_time_link(
            transaction.session,
            OneTimeTokenPurpose.ORGANIZE,
            transaction.now,
            account_id=principal.account_id,
        )


def remove_server_organizer(
    unit_of_work: UnitOfWork, principal: Principal, account_id: int
) -> None:
    require_server_organizer(principal)
    with unit_of_work.begin_write() as transaction:
        organizers.revoke_organizer_role(transaction.session, account_id, None)


def create_reset_link(
    unit_of_work: UnitOfWork, principal: Principal, email: str
) -> OneTimeLinkPublic:
    """Create a password reset link for another user's account.

    The link gives access to the account in every challenge, so only an organizer of the whole
    server may create it.
    """
    require_server_organizer(principal)
    email = users.normalize_email(email)
    with unit_of_work.begin_write() as transaction:
        account = users.find_account_by_email(transaction.session, email)
        if account is None:
            raise NotFoundError(f"No account has the address {email}.")
        return one_time_links.create_one_time_link(
            transaction.session, OneTimeTokenPurpose.RESET, transaction.now, account_id=account.id
        )
