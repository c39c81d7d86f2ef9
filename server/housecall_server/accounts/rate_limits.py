"""Rate limits on password attempts, registrations, new teams and outgoing e-mail."""

import math
import time
from contextlib import suppress
from enum import Enum
from ipaddress import IPv6Address, IPv6Network

from limits import parse
from limits.storage import MemoryStorage
from limits.strategies import MovingWindowRateLimiter

from housecall_server.errors import QuotaExceededError


class RateLimit(Enum):
    """A maximum rate, and its description for error messages.

    The limits per IP address are high, because all users at a hospital may share one address.
    """

    SIGN_INS_PER_ADDRESS = "100 per 15 minutes", "attempts to sign in from your address"
    PASSWORD_FAILURES_PER_ACCOUNT_AND_ADDRESS = "5 per 15 minutes", "wrong passwords"
    PASSWORD_FAILURES_PER_ACCOUNT = "50 per hour", "wrong passwords for this account"
    REGISTRATIONS_PER_ADDRESS = "30 per hour", "registrations from your address"
    RESETS_PER_ADDRESS = "20 per hour", "reset requests from your address"
    RESETS_PER_ACCOUNT = "3 per hour", "reset requests for this account"
    VERIFICATIONS_PER_ACCOUNT = "3 per hour", "verification e-mails to this address"
    TEAMS_PER_ACCOUNT = "10 per day", "new teams"
    INVITATIONS_PER_ACCOUNT = "50 per day", "invitations"

    def __init__(self, rate: str, description: str) -> None:
        self.rate = parse(rate)
        self.description = description


def get_client_network(host: str) -> str:
    """Return the rate limit key for `host`.

    The key of an IPv6 address is its /64 network, because one client can use every address in it.
    """
    with suppress(ValueError):
        address = IPv6Address(host)
        return str(address.ipv4_mapped or IPv6Network((int(address), 64), strict=False))
    return host


class RateLimiter:
    def __init__(self) -> None:
        self._limiter = MovingWindowRateLimiter(MemoryStorage())

    def record_attempt(self, limit: RateLimit, *identifiers: str) -> None:
        """Count one attempt, or raise QuotaExceededError if the limit has been reached."""
        # A `reset_time` this far in the future means that attempts were recorded while the system
        # clock was ahead. They are cleared, or they would keep counting until `reset_time`.
        window = self._limiter.get_window_stats(limit.rate, limit.name, *identifiers)
        if window.reset_time > time.time() + 2 * limit.rate.get_expiry():
            self.clear_attempts(limit, *identifiers)
        if not self._limiter.hit(limit.rate, limit.name, *identifiers):
            reset_time = self._limiter.get_window_stats(
                limit.rate, limit.name, *identifiers
            ).reset_time
            minutes = max(math.ceil((reset_time - time.time()) / 60), 1)
            raise QuotaExceededError(
                f"There have been too many {limit.description}. Try again in {minutes} min."
            )

    def clear_attempts(self, limit: RateLimit, *identifiers: str) -> None:
        self._limiter.clear(limit.rate, limit.name, *identifiers)
