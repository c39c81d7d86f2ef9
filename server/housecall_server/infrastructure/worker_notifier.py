"""Notifies workers of queued runs from a background thread, so no request waits for the broker.

A queue key identifies the broker queue that a group of a site's workers consumes. A probe is a
message that no worker consumes, and that only exercises the connection to the broker.
"""

import logging
import queue
import threading
from collections.abc import Collection, Mapping
from typing import Any

from celery import Celery

from housecall_core.broker import (
    WAKE_TASK_NAME,
    build_celery_settings,
    get_queue_name,
    is_embedded_broker,
)
from housecall_core.settings import SharedSettings
from housecall_server.infrastructure import redis_users

PROBE_QUEUE_KEY = "none"  # No worker consumes this queue.

log = logging.getLogger(__name__)


class WorkerNotifier:
    def __init__(self, settings: SharedSettings) -> None:
        broker_url = settings.effective_broker_url
        self.has_user_accounts = not is_embedded_broker(broker_url)
        self._celery = Celery("housecall", set_as_current=False)
        self._celery.conf.update(build_celery_settings(broker_url, ca_file=settings.broker_ca_file))
        self._pending_queue_keys: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=self._run_send_loop, name="worker-notifier", daemon=True
        )
        self.is_broker_reachable = True  # as of the last message
        self._are_users_current = True

    @property
    def is_broker_healthy(self) -> bool:
        """Whether the last message was sent, and the last update of the users succeeded."""
        return self.is_broker_reachable and self._are_users_current

    def start(self) -> None:
        # The embedded broker is a SQLite database whose tables are created on first use. The probe
        # creates the tables before workers can race to create them.
        self._send_notification(PROBE_QUEUE_KEY)
        self._thread.start()

    def stop(self) -> None:
        self._pending_queue_keys.put(None)
        self._thread.join(timeout=5)
        self._celery.close()

    def notify_workers(self, *queue_keys: str) -> None:
        """Queue a notification for each key, and return immediately.

        Call this after the commit. If a message is lost, the sweeper sends another.
        """
        for queue_key in queue_keys:
            self._pending_queue_keys.put(queue_key)

    def update_users(self, passwords_by_queue_name: Mapping[str, Collection[str]]) -> None:
        """Give each Redis queue a user with exactly these passwords.

        A failure is logged, unless the previous call also failed.
        """
        try:
            with self._celery.producer_or_acquire() as producer:
                producer.connection.ensure_connection(max_retries=0)
                channel: Any = producer.channel
                redis_users.update_queue_users(channel.client, passwords_by_queue_name)
        except Exception as error:
            if self._are_users_current:
                log.warning("Workers cannot use the broker, so they poll for runs. %s", error)
            self._are_users_current = False
        else:
            self._are_users_current = True

    def _run_send_loop(self) -> None:
        while True:
            queue_keys = {self._pending_queue_keys.get()}
            while not self._pending_queue_keys.empty():
                queue_keys.add(self._pending_queue_keys.get())
            if None in queue_keys:
                return
            for queue_key in filter(None, queue_keys):
                self._send_notification(queue_key)

    def _send_notification(self, queue_key: str) -> None:
        try:
            with self._celery.producer_or_acquire() as producer:
                producer.connection.ensure_connection(max_retries=0)
                # One pending message is enough, since the server sends another after each claim.
                producer.channel.queue_purge(get_queue_name(queue_key))
                self._celery.send_task(
                    WAKE_TASK_NAME, queue=get_queue_name(queue_key), producer=producer, retry=False
                )
        except Exception as error:
            if self.is_broker_reachable:
                log.warning("The broker is unreachable, so runs start later: %s", error)
            self.is_broker_reachable = False
        else:
            if not self.is_broker_reachable:
                log.info("The broker is reachable again.")
            self.is_broker_reachable = True
