"""Lets a long-polling request wait for a submission to change."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

type _Subscription = tuple[int, asyncio.AbstractEventLoop, asyncio.Event]


class SubmissionChangeNotifier:
    def __init__(self) -> None:
        self._subscriptions: set[_Subscription] = set()

    @contextmanager
    def subscribe_to_submission(self, submission_id: int) -> Iterator[asyncio.Event]:
        """Yield an event that is set when the submission changes."""
        event = asyncio.Event()
        subscription = (submission_id, asyncio.get_running_loop(), event)
        self._subscriptions.add(subscription)
        try:
            yield event
        finally:
            self._subscriptions.discard(subscription)

    def notify_subscribers(self, submission_id: int) -> None:
        """Set the events of the submission's subscribers. This is thread-safe."""
        for subscribed_id, loop, event in self._subscriptions.copy():
            if subscribed_id == submission_id:
                loop.call_soon_threadsafe(event.set)
