"""Organizer roles. A role whose challenge ID is None applies to the whole server."""

from sqlmodel import Session, col, select

from housecall_core.schemas.accounts import Role, UserPublic
from housecall_server.accounts import one_time_links, tokens, users
from housecall_server.errors import NotFoundError
from housecall_server.models.accounts import Account, OneTimeTokenPurpose, Organizer


def get_organized_challenge_ids(session: Session, account: Account) -> set[int | None]:
    return {row.challenge_id for row in _list_organizer_rows(session, account_id=account.id)}


def list_organizer_users(session: Session, challenge_id: int | None) -> list[UserPublic]:
    return [
        users.serialize_account(row.account)
        for row in _list_organizer_rows(session, challenge_id=challenge_id)
    ]


def grant_organizer_role(session: Session, account: Account, challenge_id: int | None) -> None:
    if challenge_id not in get_organized_challenge_ids(session, account):
        session.add(Organizer(account=account, challenge_id=challenge_id))


def revoke_organizer_role(session: Session, account_id: int, challenge_id: int | None) -> None:
    """Remove the role, and revoke the tokens and links that the user may have created with it."""
    rows = _list_organizer_rows(session, account_id=account_id, challenge_id=challenge_id)
    if not rows:
        raise NotFoundError("That person is not among these organizers.")
    session.delete(rows[0])
    # The tokens and links that a server organizer created may belong to any challenge.
    scope = {"challenge_id": challenge_id} if challenge_id else {}
    tokens.revoke_tokens(session, Role.ORGANIZER, account_id=account_id, **scope)
    for purpose in (OneTimeTokenPurpose.ORGANIZE, OneTimeTokenPurpose.JOIN):
        one_time_links.revoke_one_time_tokens(session, purpose, account_id=account_id, **scope)
    if challenge_id is None:
        # A server organizer may have created a reset link for any account.
        one_time_links.revoke_one_time_tokens(session, OneTimeTokenPurpose.RESET)


def _list_organizer_rows(session: Session, **filters: int | None) -> list[Organizer]:
    return list(session.exec(select(Organizer).filter_by(**filters).order_by(col(Organizer.id))))
