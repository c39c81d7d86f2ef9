"""Maintains one Redis ACL user for each queue. That user can only take the queue's messages."""

import hashlib
from collections.abc import Collection, Mapping
from typing import Any

from redis import Redis, ResponseError

from housecall_core.errors import InputError

_ALLOWED_COMMANDS = ("+brpop", "+ping", "+select")
_LOOPBACK_ADDRESSES = {"127.0.0.1", "::1", "-127.0.0.1", "-::1", "localhost"}


def update_queue_users(
    client: Redis, passwords_by_queue_name: Mapping[str, Collection[str]]
) -> None:
    """Create, replace or delete each queue's user, so that exactly the given passwords work.

    If other machines can use Redis without a password, any site could write to any queue. In that
    case, delete the users, so that no worker reads a queue, and raise InputError.
    """
    try:
        is_open = _accepts_anonymous_remote_clients(client)
        for queue_name, passwords in passwords_by_queue_name.items():
            _update_queue_user(client, queue_name, () if is_open else passwords)
    except ResponseError as error:
        raise InputError(
            "The server creates a Redis user for each site, so its broker_url needs Redis 6.2 or "
            f"later, and a user who may run ACL commands. Redis answered: {error}"
        ) from None
    if is_open:
        raise InputError(
            "Redis accepts clients from other machines without a password. Set `requirepass` in "
            "its configuration, and put that password in the server's broker_url."
        )


def _get_user(client: Redis, name: str) -> Any:
    return client.acl_getuser(name)


def _accepts_anonymous_remote_clients(client: Redis) -> bool:
    if not {"on", "nopass"} <= set(_get_user(client, "default")["flags"]):
        return False
    config: Any = client.config_get("protected-mode")
    if config != {"protected-mode": "yes"}:
        return True
    # In protected mode, a Redis with no password accepts only clients on its own machine. In Redis
    # 6, however, any `bind` directive disables protected mode.
    server_info: Any = client.info("server")
    if not server_info["redis_version"].startswith("6."):
        return False
    config = client.config_get("bind")
    return not set((config["bind"] or "").split()) <= _LOOPBACK_ADDRESSES


def _update_queue_user(client: Redis, queue_name: str, passwords: Collection[str]) -> None:
    expected_hashes = {hashlib.sha256(password.encode()).hexdigest() for password in passwords}
    user = _get_user(client, queue_name)
    actual_hashes = set(user["passwords"]) if user else set()
    if actual_hashes - expected_hashes:
        # Deleting the user closes its connections. Removing only a password would leave them open.
        client.acl_deluser(queue_name)
    if expected_hashes and actual_hashes != expected_hashes:
        rules = ["reset", "resetchannels", "on", f"~{queue_name}", *_ALLOWED_COMMANDS]
        rules += (f"#{password_hash}" for password_hash in expected_hashes)
        client.execute_command("ACL SETUSER", queue_name, *rules)  # type: ignore[no-untyped-call]
