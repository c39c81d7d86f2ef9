"""The use cases of verifying an account's e-mail address, on a server that sends e-mail.

A verification link works only in a login session of its own account, so verification needs both the
mailbox and the account's password. An attacker may register an account with a victim's address. The
victim cannot then accidentally verify the attacker's account by opening the link.
"""

from housecall_server.accounts import one_time_links
from housecall_server.errors import ForbiddenError
from housecall_server.infrastructure.unit_of_work import Transaction, UnitOfWork
from housecall_server.models.accounts import Account, OneTimeTokenPurpose


def validate_verification_link(
    unit_of_work: UnitOfWork, account: Account, link_secret: str
) -> None:
    """Raise an HttpError unless the link is unused, unexpired and for `account`."""
    with unit_of_work.begin_read() as transaction:
        _require_own_link(transaction, account, link_secret)


def verify_email(unit_of_work: UnitOfWork, account: Account, link_secret: str) -> None:
    """Mark the account's address as verified, and delete the account's verification links."""
    with unit_of_work.begin_write() as transaction:
        _require_own_link(transaction, account, link_secret)
        transaction.session.get_one(Account, account.id).email_verified = True
        one_time_links.revoke_one_time_tokens(
            transaction.session, OneTimeTokenPurpose.VERIFY, account_id=account.id
        )


def require_verified_email(account: Account, *, can_send_email: bool) -> None:
    """Raise ForbiddenError if the server sends e-mail and the account's address is unverified."""
    if can_send_email and not account.email_verified:
        raise ForbiddenError(
            f"Verify your e-mail address first: open the link that was sent to {account.email}. "
            "Your account's page can send a new link."
        )


def _require_own_link(transaction: Transaction, account: Account, link_secret: str) -> None:
    link = one_time_links.get_one_time_token(
        transaction.session, link_secret, transaction.now, OneTimeTokenPurpose.VERIFY
    )
    if link.account_id != account.id:
        raise ForbiddenError(
            f"You are signed in as {account.email}, and this link is for another account. "
            "Sign out, and open the link again."
        )
