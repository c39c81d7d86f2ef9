"""Single-use links to join a team, become an organizer, reset a password or verify an address."""

import secrets
from datetime import datetime, timedelta
from typing import Any

from sqlmodel import Session, col, delete, select

from housecall_core.schemas.accounts import OneTimeLinkPublic
from housecall_server.accounts import tokens
from housecall_server.errors import NotFoundError
from housecall_server.models.accounts import OneTimeToken, OneTimeTokenPurpose

LIFETIME_BY_PURPOSE = {
    OneTimeTokenPurpose.JOIN: timedelta(days=7),
    OneTimeTokenPurpose.ORGANIZE: timedelta(days=7),
    OneTimeTokenPurpose.RESET: timedelta(hours=2),
    OneTimeTokenPurpose.VERIFY: timedelta(days=1),
}
_PATH_PREFIX_BY_PURPOSE = {
    OneTimeTokenPurpose.JOIN: "/invitations",
    OneTimeTokenPurpose.ORGANIZE: "/invitations",
    OneTimeTokenPurpose.RESET: "/reset",
    OneTimeTokenPurpose.VERIFY: "/verify",
}


def create_one_time_link(
    session: Session, purpose: OneTimeTokenPurpose, now: datetime, **scope_ids: Any
) -> OneTimeLinkPublic:
    session.exec(delete(OneTimeToken).where(col(OneTimeToken.expires_at) <= now))
    secret = secrets.token_hex(24)
    expires_at = now + LIFETIME_BY_PURPOSE[purpose]
    session.add(
        OneTimeToken(
            digest=tokens.compute_sha256_hex(secret),
            purpose=purpose,
            expires_at=expires_at,
            **scope_ids,
        )
    )
    return OneTimeLinkPublic(
        path=f"{_PATH_PREFIX_BY_PURPOSE[purpose]}/{secret}", expires_at=expires_at
    )


def get_one_time_token(
    session: Session, secret: str, now: datetime, *purposes: OneTimeTokenPurpose
) -> OneTimeToken:
    """Return the unexpired token for `secret`, which must have one of `purposes`."""
    query = select(OneTimeToken).where(
        OneTimeToken.digest == tokens.compute_sha256_hex(secret), OneTimeToken.expires_at > now
    )
    token = session.exec(query).first()
    if token is None or token.purpose not in purposes:
        raise NotFoundError("This link has been used, or has expired. Ask for a new one.")
    return token


def revoke_one_time_tokens(
    session: Session, purpose: OneTimeTokenPurpose, **filters: int | None
) -> None:
    for token in session.exec(select(OneTimeToken).filter_by(purpose=purpose, **filters)).all():
        session.delete(token)
