"""The Celery configuration that the server and its workers must share.

A message only tells a worker to claim a run. A lost or duplicated message is harmless, because each
run's state is in the server's database. So Celery's redelivery, revocation and results are unused.

On Redis, each queue has an ACL user of the same name. That user can only take the queue's messages.
"""

import hmac
import re
import ssl
from collections.abc import Collection
from pathlib import Path
from typing import Any

from housecall_core.states import RunKind
from housecall_core.tls import EXCLUDED_VERIFY_FLAG

WAKE_TASK_NAME = "housecall.wake"


def build_embedded_broker_url(home_directory: Path) -> str:
    """Return the URL of the SQLite broker, which is used when `broker_url` is not set."""
    return f"sqla+sqlite:///{home_directory / 'broker.db'}"


def is_embedded_broker(broker_url: str) -> bool:
    return broker_url.startswith("sqla+")


def get_queue_name(queue_key: str) -> str:
    """Return the name of the Celery queue for a result of `get_queue_key`."""
    return f"housecall.{queue_key}"


def derive_broker_password(token_digest: str) -> str:
    """Return a queue's Redis password for the site token whose SHA-256 is `token_digest`.

    The server and the site each derive the password. The password does not reveal the token.
    """
    return hmac.new(token_digest.encode(), b"housecall broker", "sha256").hexdigest()


def remove_broker_credentials(broker_url: str) -> str:
    """Return `broker_url` without its user name and password."""
    return re.sub(r"^([a-z+]+://)[^/]*@", r"\1", broker_url)


def build_celery_settings(broker_url: str, *, ca_file: Path | None) -> dict[str, Any]:
    """Return Celery's settings. TLS trusts `ca_file` and the system's certificate authorities."""
    # The embedded transport passes its options to SQLAlchemy, which rejects Redis options.
    transport_options: dict[str, Any] = {"connect_args": {"timeout": 30}}
    if not is_embedded_broker(broker_url):
        transport_options = {
            "socket_timeout": 30,
            "socket_connect_timeout": 5,
            "socket_keepalive": True,
            # With these two options a consumer needs only BRPOP, and only on its queue's key.
            "ack_emulation": False,
            "priority_steps": [0],
        }
    tls_options = {
        "ssl_cert_reqs": ssl.CERT_REQUIRED,
        "ssl_check_hostname": True,
        "ssl_ca_certs": ca_file and str(ca_file),
        "ssl_exclude_verify_flags": [EXCLUDED_VERIFY_FLAG],
    }
    return {
        "broker_url": broker_url,
        "broker_transport_options": transport_options,
        "broker_use_ssl": broker_url.startswith("rediss://") and tls_options,
        "task_ignore_result": True,
    }


def get_queue_key(site_name: str, run_kinds: Collection[RunKind]) -> str:
    """Return the key of the queue that notifies a site's workers that accept `run_kinds`.

    Workers that accept only dry runs have a separate queue. Otherwise a worker that is busy with a
    hidden run could consume a dry run's notification. The dry run would start late, which would
    reveal that a hidden run is in progress.
    """
    return site_name if RunKind.HIDDEN in run_kinds else f"{site_name}:dry"
