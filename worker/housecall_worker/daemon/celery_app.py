"""The worker's only use of Celery: a message on the worker's queue makes the worker claim runs.

The worker reads the queue itself, and defines no Celery task. Celery's own worker would act on a
message's task name, schedule and callbacks, and would stop at a message that it cannot decode.
"""

import hashlib
import logging
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from celery import Celery
from kombu import Connection, Queue

from housecall_core import broker
from housecall_core.errors import InputError
from housecall_worker.settings import SiteSettings

logger = logging.getLogger(__name__)

_RETRY_INTERVAL_SECONDS = 1
# The server needs a few seconds to create the Redis user for a new token or a restarted Redis.
_OUTAGE_WARNING_SECONDS = 5


def check_broker_settings(settings: SiteSettings) -> None:
    """Raise InputError if `broker_url` has a password, or `broker_ca_file` is unusable."""
    address = broker.remove_broker_credentials(settings.effective_broker_url)
    if address != settings.effective_broker_url:
        raise InputError(
            "broker_url has a user name or a password, which could open other sites' queues. "
            f"A worker logs in with its site's token, so set broker_url to {address}. Then ask "
            "the server's operator to change the password of Redis."
        )
    if settings.broker_ca_file:
        try:
            ssl.create_default_context(cafile=settings.broker_ca_file)
        except OSError as error:
            raise InputError(
                f"broker_ca_file {settings.broker_ca_file} is not a readable PEM file: {error}"
            ) from None


def consume_wake_messages(
    settings: SiteSettings,
    *,
    site_name: str,
    site_token: str,
    on_wake: Callable[[], None],
    stop_event: threading.Event,
) -> None:
    """Call `on_wake` for each message until `stop_event` is set. Reconnect after any error."""
    queue_name = broker.get_queue_name(broker.get_queue_key(site_name, settings.run_kinds))
    healthy_at, is_outage_logged = time.monotonic(), False
    while not stop_event.is_set():
        try:
            with _create_connection(settings, queue_name, site_token) as connection:
                connection.ensure_connection(max_retries=0)
                with connection.Consumer(
                    [Queue(queue_name, no_declare=True)],
                    no_ack=True,
                    on_message=lambda _message: on_wake(),
                ):
                    while not stop_event.is_set():
                        with suppress(TimeoutError):
                            connection.drain_events(timeout=1)
                        healthy_at, is_outage_logged = time.monotonic(), False
        except Exception as error:
            # A malformed message also raises an error. That message has already left the queue.
            if not is_outage_logged and time.monotonic() - healthy_at > _OUTAGE_WARNING_SECONDS:
                logger.warning("The broker is unusable, so runs start later: %s", error)
                is_outage_logged = True
            stop_event.wait(_RETRY_INTERVAL_SECONDS)


def _create_connection(settings: SiteSettings, queue_name: str, site_token: str) -> Connection:
    url = settings.effective_broker_url
    celery = Celery("housecall", set_as_current=False)
    celery.conf.update(broker.build_celery_settings(url, ca_file=settings.broker_ca_file))
    if broker.is_embedded_broker(url):
        settings.home.mkdir(parents=True, exist_ok=True)
        return celery.connection_for_read(url)
    password = broker.derive_broker_password(hashlib.sha256(site_token.encode()).hexdigest())
    # The colon in the name of a queue for dry runs must be percent-encoded.
    credentials = f"{queue_name.replace(':', '%3A')}:{password}"
    return celery.connection_for_read(url.replace("://", f"://{credentials}@", 1))
