"""Renews a run's lease during the run, and cancels the run if the server refuses a renewal."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from housecall_core.contract import Stage
from housecall_core.schemas.worker import StageUsage
from housecall_worker.egress.client import RequestRejectedError, ServerUnavailableError
from housecall_worker.egress.run_reporter import RunReporter
from housecall_worker.errors import RunCancelledError
from housecall_worker.run_log import LogSink

logger = logging.getLogger(__name__)

_LIVE_LOG_INTERVAL_SECONDS = 0.5
_RENEWAL_INTERVAL_SECONDS = 3
_RETRY_INTERVAL_SECONDS = 1


def retry_until_reachable[Result](
    send_request: Callable[[], Result], *, stop_event: threading.Event
) -> Result:
    """Retry `send_request` until it gets a response, so that a server restart loses no run.

    Raise RunCancelledError if `stop_event` is set first.
    """
    has_warned = False
    while True:
        try:
            return send_request()
        except ServerUnavailableError as error:
            if stop_event.wait(_RETRY_INTERVAL_SECONDS):
                raise RunCancelledError from None
            if not has_warned:
                logger.warning("%s. Retrying until the request succeeds.", str(error).rstrip("."))
                has_warned = True


class RunLease:
    """The RunObserver of a run that the server has assigned."""

    def __init__(
        self,
        reporter: RunReporter,
        *,
        log_sink: LogSink,
        stop_event: threading.Event,
        before_container: Callable[[], None] | None,
    ) -> None:
        self._before_container = before_container
        self._reporter = reporter
        self._log_sink = log_sink
        self._stop_event = stop_event
        self._lost_event = threading.Event()
        self._stage: Stage | None = None

    def write_log(self, text: str) -> None:
        self._log_sink(text)

    def begin_stage(self, stage: Stage) -> None:
        """Record `stage`. Before a hidden run's first stage, tell the server to charge quota."""
        if self._before_container and stage is not Stage.SCORE:
            self._before_container()
        is_first_stage = self._stage is None
        self._stage = stage
        if is_first_stage and self._reporter.consumes_quota:
            should_continue = retry_until_reachable(
                lambda: self._reporter.send_heartbeat(stage=stage, starting=True),
                stop_event=self._stop_event,
            )
            if not should_continue:
                self._lost_event.set()
        self.sleep_or_cancel(0)

    def record_usage(self, usage: StageUsage) -> None:
        self._reporter.record_usage(usage)

    def sleep_or_cancel(self, seconds: float) -> None:
        if self._lost_event.wait(seconds) or self._stop_event.is_set():
            raise RunCancelledError

    @contextmanager
    def renew_in_background(self) -> Iterator[None]:
        """Send heartbeats from another thread until the block exits."""
        done_event = threading.Event()
        thread = threading.Thread(target=self._run_renewal_loop, args=(done_event,), daemon=True)
        thread.start()
        try:
            yield
        finally:
            done_event.set()
            thread.join()

    def _run_renewal_loop(self, done_event: threading.Event) -> None:
        has_live_log = self._reporter.can_send_text
        interval_seconds = _LIVE_LOG_INTERVAL_SECONDS if has_live_log else _RENEWAL_INTERVAL_SECONDS
        while not done_event.wait(interval_seconds):
            try:
                with suppress(ServerUnavailableError):
                    if not self._reporter.send_heartbeat(stage=self._stage):
                        self._lost_event.set()
            except RequestRejectedError:
                self._lost_event.set()
