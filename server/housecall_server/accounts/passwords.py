"""Argon2 password hashing. A hash takes about 0.1 s, so never hash in a write transaction."""

import threading
import unicodedata

from argon2 import PasswordHasher
from argon2.exceptions import VerificationError

from housecall_core.errors import InputError

MIN_PASSWORD_LENGTH = 12
MAX_PASSWORD_LENGTH = 200

_hasher = PasswordHasher()
_hash_semaphore = threading.Semaphore(2)  # Each hash uses 64 MB of memory.


def _normalize_password(password: str) -> bytes:
    return unicodedata.normalize("NFKC", password).encode(errors="replace")


def validate_and_hash_password(password: str, *, email: str) -> str:
    if not MIN_PASSWORD_LENGTH <= len(password) <= MAX_PASSWORD_LENGTH:
        raise InputError(
            f"A password needs {MIN_PASSWORD_LENGTH} to {MAX_PASSWORD_LENGTH} characters."
        )
    if len(set(password)) < 5 or password.casefold() == email:
        raise InputError("That password is too easy to guess. A few unrelated words work well.")
    with _hash_semaphore:
        return _hasher.hash(_normalize_password(password))


def verify_password(password: str, password_hash: str | None) -> bool:
    """Return whether `password` matches `password_hash`.

    `password_hash` is None if the account does not exist. The password is then hashed anyway, so
    that the response time does not reveal who has an account.
    """
    with _hash_semaphore:
        if password_hash is None:
            _hasher.hash(_normalize_password(password))
            return False
        try:
            return _hasher.verify(password_hash, _normalize_password(password))
        except VerificationError:
            return False
