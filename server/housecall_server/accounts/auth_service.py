"""The use cases of authentication: tokens, registration, login sessions and passwords.

A function that signs a browser in returns the secret of the new login session. The parameter
`previous_secret` identifies the browser's earlier login session, which the function deletes.
Hashing a password is slow, so it is done outside write transactions: a write transaction holds the
database's write lock.
"""

from housecall_core.errors import InputError
from housecall_server.accounts import one_time_links, passwords, tokens, users
from housecall_server.accounts.principal import Principal
from housecall_server.accounts.rate_limits import RateLimit, RateLimiter
from housecall_server.infrastructure.unit_of_work import Transaction, UnitOfWork
from housecall_server.models.accounts import Account, OneTimeTokenPurpose


def authenticate_token(unit_of_work: UnitOfWork, secret: str) -> Principal:
    """Return the API token's principal, or raise UnauthorizedError.

    The result must not be cached, because another server process may revoke the token.
    """
    with unit_of_work.begin_read() as transaction:
        return tokens.authenticate_token(transaction.session, secret)


def list_login_session_roles(unit_of_work: UnitOfWork, session_secret: str) -> frozenset[object]:
    """Return a value that changes when the login session ends, or its account's roles change."""
    with unit_of_work.begin_read() as transaction:
        return users.list_login_session_roles(transaction.session, session_secret, transaction.now)


def find_signed_in_account(unit_of_work: UnitOfWork, session_secret: str) -> Account | None:
    """Return the account of a login session, or None if the session is unknown or has expired."""
    with unit_of_work.begin_read() as transaction:
        return users.find_account_by_login_session(
            transaction.session, session_secret, transaction.now
        )


def register_account(
    unit_of_work: UnitOfWork,
    rate_limiter: RateLimiter,
    *,
    name: str,
    email: str,
    password: str,
    client_network: str,
    previous_secret: str | None,
) -> str:
    """Create an account, and return the secret of its first login session."""
    email = users.normalize_email(email)
    rate_limiter.record_attempt(RateLimit.REGISTRATIONS_PER_ADDRESS, client_network)
    password_hash = passwords.validate_and_hash_password(password, email=email)
    with unit_of_work.begin_write() as transaction:
        account = users.insert_account(
            transaction.session,
            email=email,
            name=name,
            password_hash=password_hash,
            now=transaction.now,
        )
        return _replace_login_session(transaction, account, previous_secret)


def sign_in(
    unit_of_work: UnitOfWork,
    rate_limiter: RateLimiter,
    *,
    email: str,
    password: str,
    client_network: str,
    previous_secret: str | None,
) -> str:
    """Verify the password, and return the secret of a new login session."""
    email = users.normalize_email(email)
    account = _verify_credentials(unit_of_work, rate_limiter, email, password, client_network)
    if account is None:
        raise InputError("The e-mail address or the password is wrong.")
    with unit_of_work.begin_write() as transaction:
        return _replace_login_session(transaction, account, previous_secret)


def sign_out(unit_of_work: UnitOfWork, session_secret: str) -> None:
    with unit_of_work.begin_write() as transaction:
        users.delete_login_session(transaction.session, session_secret)


def change_password(
    unit_of_work: UnitOfWork,
    account: Account,
    rate_limiter: RateLimiter,
    *,
    old_password: str,
    new_password: str,
    client_network: str,
) -> str:
    """Set the password, delete every login session, and return the secret of a new one."""
    email = account.email
    if not _verify_credentials(unit_of_work, rate_limiter, email, old_password, client_network):
        raise InputError("The current password is wrong.")
    password_hash = passwords.validate_and_hash_password(new_password, email=email)
    with unit_of_work.begin_write() as transaction:
        session = transaction.session
        stored_account = session.get_one(Account, account.id)
        users.set_password_and_revoke_sessions(session, stored_account, password_hash)
        return users.create_login_session(session, stored_account, transaction.now)


def get_reset_link_email(unit_of_work: UnitOfWork, link_secret: str) -> str:
    """Return the e-mail address of the account that a password reset link is for."""
    with unit_of_work.begin_read() as transaction:
        return _get_reset_link_account(transaction, link_secret).email


def reset_password(
    unit_of_work: UnitOfWork, link_secret: str, *, new_password: str, previous_secret: str | None
) -> str:
    """Set the password, revoke the account's credentials, and return a new session's secret."""
    email = get_reset_link_email(unit_of_work, link_secret)
    password_hash = passwords.validate_and_hash_password(new_password, email=email)
    with unit_of_work.begin_write() as transaction:
        # Another request may have used the link while the password was being hashed.
        account = _get_reset_link_account(transaction, link_secret)
        users.reset_password_and_revoke_tokens(transaction.session, account, password_hash)
        transaction.session.flush()
        return _replace_login_session(transaction, account, previous_secret)


def _get_reset_link_account(transaction: Transaction, link_secret: str) -> Account:
    link = one_time_links.get_one_time_token(
        transaction.session, link_secret, transaction.now, OneTimeTokenPurpose.RESET
    )
    return transaction.session.get_one(Account, link.account_id)


def _replace_login_session(
    transaction: Transaction, account: Account, previous_secret: str | None
) -> str:
    if previous_secret:
        users.delete_login_session(transaction.session, previous_secret)
    return users.create_login_session(transaction.session, account, transaction.now)


def _verify_credentials(
    unit_of_work: UnitOfWork,
    rate_limiter: RateLimiter,
    email: str,
    password: str,
    client_network: str,
) -> Account | None:
    """Return the account if the password is right, or raise if a rate limit is exceeded."""
    failure_counters = [
        (RateLimit.PASSWORD_FAILURES_PER_ACCOUNT_AND_ADDRESS, [email, client_network]),
        (RateLimit.PASSWORD_FAILURES_PER_ACCOUNT, [email]),
    ]
    # The attempt is counted before the password is verified, so that concurrent requests cannot
    # exceed the limits.
    rate_limiter.record_attempt(RateLimit.SIGN_INS_PER_ADDRESS, client_network)
    for limit, identifiers in failure_counters:
        rate_limiter.record_attempt(limit, *identifiers)
    with unit_of_work.begin_read() as transaction:
        account = users.find_account_by_email(transaction.session, email)
    if not passwords.verify_password(password, account.password_hash if account else None):
        return None
    for limit, identifiers in failure_counters:
        rate_limiter.clear_attempts(limit, *identifiers)
    return account
