"""User accounts and their browser login sessions."""

import secrets
from datetime import datetime, timedelta

from email_validator import EmailNotValidError, validate_email
from sqlalchemy import bindparam
from sqlmodel import Session, col, delete, select

from housecall_core.errors import InputError
from housecall_core.schemas.accounts import UserPublic
from housecall_server.accounts import tokens
from housecall_server.errors import ConflictError
from housecall_server.models.accounts import Account, LoginSession, Member, OneTimeToken, Organizer

LOGIN_SESSION_LIFETIME = timedelta(days=14)

# The statement is built once, because it runs before each cached page of a signed-in user.
_LOGIN_SESSION_ROLES_QUERY = (
    select(LoginSession.account_id, Member.team_id, Member.approved, Organizer.id)
    .outerjoin(Member, col(Member.account_id) == LoginSession.account_id)
    .outerjoin(Organizer, col(Organizer.account_id) == LoginSession.account_id)
    .where(LoginSession.digest == bindparam("digest"), LoginSession.expires_at > bindparam("now"))
)


def normalize_email(raw_email: str) -> str:
    try:
        validated_email = validate_email(
            raw_email.strip(), check_deliverability=False, allow_smtputf8=False
        )
    except EmailNotValidError as error:
        raise InputError(f"That is not an e-mail address. {error}") from None
    return str(validated_email.ascii_email).lower()


def find_account_by_email(session: Session, email: str) -> Account | None:
    return session.exec(select(Account).where(Account.email == email)).first()


def serialize_account(account: Account) -> UserPublic:
    return UserPublic(id=account.id, name=account.name, email=account.email)


def insert_account(
    session: Session, *, email: str, name: str, password_hash: str, now: datetime
) -> Account:
    if find_account_by_email(session, email):
        raise ConflictError(f"{email} has an account already. Sign in, or reset its password.")
    account = Account(email=email, name=name, password_hash=password_hash, registered_at=now)
    session.add(account)
    session.flush()
    return account


def create_login_session(session: Session, account: Account, now: datetime) -> str:
    """Create a login session, and return the secret for the browser's cookie."""
    session.exec(delete(LoginSession).where(col(LoginSession.expires_at) <= now))
    secret = secrets.token_urlsafe(32)
    expires_at = now + LOGIN_SESSION_LIFETIME
    session.add(
        LoginSession(
            digest=tokens.compute_sha256_hex(secret), account_id=account.id, expires_at=expires_at
        )
    )
    return secret


def find_account_by_login_session(session: Session, secret: str, now: datetime) -> Account | None:
    query = (
        select(Account)
        .join(LoginSession)
        .where(LoginSession.digest == tokens.compute_sha256_hex(secret))
    )
    return session.exec(query.where(LoginSession.expires_at > now)).first()


def list_login_session_roles(session: Session, secret: str, now: datetime) -> frozenset[object]:
    """Return the account's memberships and organizer roles, or no row if the session has ended."""
    parameters = {"digest": tokens.compute_sha256_hex(secret), "now": now}
    return frozenset(session.connection().execute(_LOGIN_SESSION_ROLES_QUERY, parameters))


def delete_login_session(session: Session, secret: str) -> None:
    if login_session := session.get(LoginSession, tokens.compute_sha256_hex(secret)):
        session.delete(login_session)


def set_password_and_revoke_sessions(
    session: Session, account: Account, password_hash: str
) -> None:
    """Set the password, and delete the account's login sessions and one-time links."""
    account.password_hash = password_hash
    for table in (LoginSession, OneTimeToken):
        for row in session.exec(select(table).filter_by(account_id=account.id)).all():
            session.delete(row)


def reset_password_and_revoke_tokens(
    session: Session, account: Account, password_hash: str
) -> None:
    """Set the password, and delete the account's login sessions, one-time links and API tokens.

    The API tokens are deleted because an attacker who knew the old password may have created some.
    """
    set_password_and_revoke_sessions(session, account, password_hash)
    for token in tokens.list_account_tokens(session, account.id):
        session.delete(token)
