"""Finds a user in a list that the server returned."""

from collections.abc import Iterable

from housecall_core.schemas.accounts import UserPublic


def find_user_by_email(users: Iterable[UserPublic], email: str) -> UserPublic | None:
    """Return the user with `email`, ignoring its case and surrounding whitespace."""
    normalized_email = email.strip().lower()
    return next((user for user in users if user.email == normalized_email), None)
