"""The use cases that e-mail a link: to reset a password, or to verify an address."""

from functools import partial

from housecall_core.errors import InputError
from housecall_server.accounts import one_time_links, users
from housecall_server.accounts.rate_limits import RateLimit, RateLimiter
from housecall_server.infrastructure.unit_of_work import DeferTask, UnitOfWork
from housecall_server.models.accounts import Account, OneTimeTokenPurpose
from housecall_server.notifications import messages
from housecall_server.notifications.smtp import SmtpMailer


def request_password_reset(
    unit_of_work: UnitOfWork,
    rate_limiter: RateLimiter,
    mailer: SmtpMailer,
    defer_task: DeferTask,
    *,
    email: str,
    client_network: str,
) -> None:
    """Send a password reset link, if an account has the address.

    The account is looked up after the response, so that neither the response nor its timing
    reveals whether the account exists.
    """
    if not mailer.is_configured:
        raise InputError("This server sends no e-mail. Ask an organizer for a reset link.")
    email = users.normalize_email(email)
    rate_limiter.record_attempt(RateLimit.RESETS_PER_ADDRESS, client_network)
    rate_limiter.record_attempt(RateLimit.RESETS_PER_ACCOUNT, email)
    defer_task(partial(_send_reset_link, unit_of_work, mailer, email))


def request_email_verification(
    unit_of_work: UnitOfWork,
    account: Account,
    rate_limiter: RateLimiter,
    mailer: SmtpMailer,
    defer_task: DeferTask,
) -> None:
    """Send a verification link to the account's address."""
    if not mailer.is_configured:
        raise InputError("This server sends no e-mail, so it verifies no addresses.")
    if account.email_verified:
        raise InputError(f"The address {account.email} is already verified.")
    rate_limiter.record_attempt(RateLimit.VERIFICATIONS_PER_ACCOUNT, account.email)
    with unit_of_work.begin_write() as transaction:
        link = one_time_links.create_one_time_link(
            transaction.session, OneTimeTokenPurpose.VERIFY, transaction.now, account_id=account.id
        )
    email = messages.build_verification_email(account.email, link.path, mailer.public_url)
    defer_task(partial(mailer.send_emails, email))


def _send_reset_link(unit_of_work: UnitOfWork, mailer: SmtpMailer, email: str) -> None:
    with unit_of_work.begin_write() as transaction:
        account = users.find_account_by_email(transaction.session, email)
        if account is None:
            return
        link = one_time_links.create_one_time_link(
            transaction.session, OneTimeTokenPurpose.RESET, transaction.now, account_id=account.id
        )
    mailer.send_emails(messages.build_password_reset_email(email, mailer.public_url + link.path))
