"""API tokens. Only their hashes are stored. Tokens are random, so a fast hash is sufficient."""

import hashlib
import secrets
from datetime import datetime
from typing import Any

from sqlalchemy import and_, bindparam
from sqlmodel import Session, col, select

from housecall_core.schemas.accounts import Role
from housecall_server.accounts.principal import Principal
from housecall_server.errors import ConflictError, NotFoundError, UnauthorizedError
from housecall_server.models.accounts import Member, Token

MAX_TOKEN_COUNT_PER_USER = 50

# The statement is built once, because it runs in every request that has a token.
_AUTHENTICATION_QUERY = (
    select(Token, Member.approved)
    .outerjoin(
        Member,
        and_(col(Member.account_id) == Token.account_id, col(Member.team_id) == Token.team_id),
    )
    .where(Token.digest == bindparam("digest"))
)


def compute_sha256_hex(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def issue_token(session: Session, role: Role, **column_values: Any) -> str:
    """Create a token, and return its secret."""
    secret = f"hc_{role}_{secrets.token_hex(24)}"
    session.add(Token(digest=compute_sha256_hex(secret), role=role, **column_values))
    return secret


def issue_personal_token(
    session: Session, principal: Principal, *, name: str, now: datetime
) -> str:
    """Create a token with the user's rights in one team or as an organizer. Return its secret."""
    if len(list_account_tokens(session, principal.account_id)) >= MAX_TOKEN_COUNT_PER_USER:
        raise ConflictError(f"You have {MAX_TOKEN_COUNT_PER_USER} tokens. Revoke one first.")
    return issue_token(
        session,
        principal.role,
        account_id=principal.account_id,
        team_id=principal.team_id,
        challenge_id=principal.challenge_id,
        name=name,
        made_at=now,
    )


def list_account_tokens(session: Session, account_id: int | None, **filters: object) -> list[Token]:
    query = select(Token).filter_by(account_id=account_id, **filters)
    return list(session.exec(query.order_by(col(Token.id))))


def revoke_tokens(session: Session, role: Role, **filters: object) -> None:
    for token in session.exec(select(Token).filter_by(role=role, **filters)).all():
        session.delete(token)


def revoke_personal_token(session: Session, account_id: int, token_id: int) -> None:
    matching_tokens = list_account_tokens(session, account_id, id=token_id)
    if not matching_tokens:
        raise NotFoundError("You have no such token. It may have been revoked already.")
    session.delete(matching_tokens[0])


def authenticate_token(session: Session, secret: str) -> Principal:
    parameters = {"digest": compute_sha256_hex(secret)}
    token = session.connection().execute(_AUTHENTICATION_QUERY, parameters).first()
    if token is None:
        raise UnauthorizedError(
            "The token is not known to this server. It may have been revoked, or its owner's "
            "password reset. Get a new one, and log in again."
        )
    account_suffix = f" of account {token.account_id}" if token.account_id else ""
    return Principal(
        audit_label=f"token {token.id}{account_suffix}",
        role=token.role,
        account_id=token.account_id,
        team_id=token.team_id,
        site_id=token.site_id,
        challenge_id=token.challenge_id,
        # A team token with no account is a shared token. An organizer issued it to the whole team,
        # so member approval does not apply to it.
        is_waiting_member=bool(token.team_id and token.account_id and not token.approved),
    )


def has_token(session: Session, role: Role, *, site_id: int | None = None) -> bool:
    query = select(Token.id).where(Token.role == role, Token.site_id == site_id)
    return session.exec(query).first() is not None
