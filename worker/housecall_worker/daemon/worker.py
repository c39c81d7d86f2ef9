"""Claims runs from the server, executes those that the site admits, and reports their results."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from housecall_core.errors import InputError
from housecall_core.schemas.worker import ClaimRequest, RunAssignment
from housecall_core.states import RunKind
from housecall_worker.daemon.admission import AdmissionController, RunDeclinedError
from housecall_worker.daemon.lease import retry_until_reachable
from housecall_worker.daemon.maintenance import MaintenanceScheduler
from housecall_worker.daemon.run_executor import BundledModelLoader, RunExecutor
from housecall_worker.egress.client import ServerClient
from housecall_worker.egress.run_reporter import RunOutcome, RunReporter
from housecall_worker.errors import PlatformError, RunCancelledError, SubmissionError
from housecall_worker.host.isolation import SharedHostError
from housecall_worker.pipeline.version_cache import VersionCache
from housecall_worker.runners.base import Runner
from housecall_worker.settings import SiteSettings
from housecall_worker.store.site_store import SiteStore

# The worker's log may be forwarded outside the site, so it must not contain text that a hidden run
# could influence.
logger = logging.getLogger(__name__)

_PLATFORM_ERROR_BACKOFF_SECONDS = 2


class Worker:
    def __init__(
        self,
        settings: SiteSettings,
        *,
        store: SiteStore,
        runner: Runner,
        server_client: ServerClient,
        load_bundled_model: BundledModelLoader,
    ) -> None:
        self.settings = settings
        self.stop_event = threading.Event()
        self._runner = runner
        self._server_client = server_client
        self._shared_host_error: SharedHostError | None = None
        self._slot_semaphore = threading.Semaphore(settings.slots)
        self._admission = AdmissionController(settings, store, runner, self.stop_event)
        version_cache = VersionCache()
        self._maintenance = MaintenanceScheduler(
            settings, store, runner, self._admission, version_cache, server_client
        )
        self._executor = RunExecutor(
            settings=settings,
            store=store,
            runner=runner,
            server_client=server_client,
            version_cache=version_cache,
            image_cache=self._admission.disk_budget.image_cache,
            load_bundled_model=load_bundled_model,
            check_dry_run_allowed=self._check_dry_run_allowed,
            stop_event=self.stop_event,
        )

    @contextmanager
    def open_session(self) -> Iterator[str]:
        """Check the host, register with the server, and yield the site's name.

        A SharedHostError that stops the worker during the block is raised when the block exits.
        """
        with self._maintenance.acquire_worker_lock():
            yield self._register_worker()
        if self._shared_host_error:
            raise self._shared_host_error

    def run_maintenance(self) -> None:
        with suppress(RunCancelledError), self._stop_on_shared_host_error():
            self._maintenance.run_due_tasks()

    def drain_queue(self) -> None:
        """Claim and process runs until the server has none. Return early if no slot is free."""
        if not self._slot_semaphore.acquire(blocking=False):
            return
        try:
            claim = self._build_claim()
            assignment = self._server_client.claim_run(claim) if claim else None
            while assignment:
                assignment = self._process_assignment(assignment)
        except InputError as error:
            logger.warning("%s", error)
        except RunCancelledError:
            return
        except Exception as error:
            # The error's message is not logged, because it could quote patient data.
            logger.error("Claiming or reporting a run failed: %s", type(error).__name__)
        finally:
            self._slot_semaphore.release()

    @contextmanager
    def _stop_on_shared_host_error(self) -> Iterator[None]:
        """Stop the whole worker, and raise RunCancelledError, on a SharedHostError.

        The error means that this host cannot execute both dry runs and runs on real data. If the
        worker continued with only one kind of run, the queue of the other kind would stall
        unnoticed.
        """
        try:
            yield
        except SharedHostError as error:
            self._shared_host_error = error
            self.stop_event.set()
            raise RunCancelledError from None

    def _check_dry_run_allowed(self) -> None:
        with self._stop_on_shared_host_error():
            self._admission.isolation_policy.check_dry_run_allowed()

    def _register_worker(self) -> str:
        gpu_pool = self._runner.gpu_pool
        send_registration = partial(
            self._server_client.register_worker,
            worker_name=self.settings.worker_name,
            host=self._runner.host,
            slot_count=self.settings.slots,
            gpu_count=len(gpu_pool.gpus) if gpu_pool else 0,
            run_kinds=self.settings.run_kinds,
            hold_seconds=self.settings.hold_seconds,
        )
        return retry_until_reachable(send_registration, stop_event=self.stop_event).site

    def _build_claim(self) -> ClaimRequest | None:
        return None if self.stop_event.is_set() else self._admission.build_claim()

    def _process_assignment(self, assignment: RunAssignment) -> RunAssignment | None:
        """Execute one run, report its outcome, and return the next assignment if there is one."""
        run_name = f"The {assignment.kind} run of submission {assignment.submission}"
        logger.info("%s is starting.", run_name)
        # The data version is unknown until the assignment is admitted. A reporter whose version is
        # None sends no text to the server, so it can safely report an earlier failure.
        reporter = RunReporter(self._server_client, assignment, None)
        outcome: RunOutcome
        try:
            with self._stop_on_shared_host_error():
                version = self._admission.admit_assignment(assignment)
            reporter = RunReporter(self._server_client, assignment, version)
            outcome = self._executor.execute_run(assignment, version, reporter)
            logger.info("%s is scored.", run_name)
        except SubmissionError as error:
            outcome = error
            logger.info("%s failed: %s.", run_name, error.reason)
        except RunDeclinedError as error:
            outcome = error
            logger.info("%s is requeued.", run_name)
        except RunCancelledError as error:
            outcome = error
            logger.info("%s was stopped.", run_name)
        except Exception as error:
            outcome = error
            self._handle_platform_fault(error, run_name, assignment.kind)
        next_claim = None
        # After declining a run, the worker does not claim another. The server could immediately
        # assign the same run again, and the worker would be in a busy loop.
        if not isinstance(outcome, RunDeclinedError):
            # `_build_claim` can raise if the engine is unavailable. The result must still be sent.
            with suppress(Exception):
                next_claim = self._build_claim()
        return retry_until_reachable(
            lambda: reporter.send_result(outcome, next_claim=next_claim), stop_event=self.stop_event
        )

    def _handle_platform_fault(self, error: Exception, run_name: str, run_kind: RunKind) -> None:
        self._admission.engine_needs_health_check = True
        is_safe_to_log = isinstance(error, PlatformError) or run_kind is RunKind.DRY
        cause = error if is_safe_to_log else "see the run's log in the site store"
        logger.error("%s had a platform fault: %s: %s", run_name, type(error).__name__, cause)
        # Without a delay, a transient fault would use all of the run's attempts.
        self.stop_event.wait(_PLATFORM_ERROR_BACKOFF_SECONDS)
