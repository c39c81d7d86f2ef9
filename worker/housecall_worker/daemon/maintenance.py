"""A worker's start-up checks and periodic tasks. They are not part of executing any run."""

import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from housecall_core.errors import InputError
from housecall_core.files import path_exists
from housecall_worker.daemon.admission import AdmissionController
from housecall_worker.egress.audit_log import AuditLog
from housecall_worker.egress.client import ServerClient
from housecall_worker.egress.run_descriptions import backfill_run_settings
from housecall_worker.filesystem import remove_tree
from housecall_worker.host.isolation import SharedHostError, get_dry_run_lock_name
from housecall_worker.pipeline.version_cache import VersionCache
from housecall_worker.runners.base import Runner
from housecall_worker.settings import SiteSettings
from housecall_worker.store import run_results
from housecall_worker.store.site_store import SiteStore
from housecall_worker.store.workspaces import remove_stale_workspaces

logger = logging.getLogger(__name__)

MAINTENANCE_INTERVAL_SECONDS = 5
_SANDBOX_CHECK_TTL_SECONDS = 600


@dataclass
class _PeriodicTask:
    name: str
    callback: Callable[[], object]
    interval_seconds: float = 0
    next_run_at: float = 0
    is_failing: bool = False


class MaintenanceScheduler:
    def __init__(
        self,
        settings: SiteSettings,
        store: SiteStore,
        runner: Runner,
        admission: AdmissionController,
        version_cache: VersionCache,
        server_client: ServerClient,
    ) -> None:
        self._server_client = server_client
        self._settings = settings
        self._store = store
        self._runner = runner
        self._admission = admission
        self._audit_log = AuditLog(store)
        self._background = ThreadPoolExecutor(1)
        self._sandbox_check_future: Future[None] | None = None
        self._liveness_path = store.root / f"worker-{settings.worker_name}.alive"
        self._tasks = [
            _PeriodicTask("Checking for real data", admission.isolation_policy.check_isolation),
            _PeriodicTask("Checking the engine", self._touch_liveness_file),
            _PeriodicTask("Cleaning up dead workers", self._clean_up_dead_workers),
            _PeriodicTask("Removing stale workspaces", partial(remove_stale_workspaces, store)),
            _PeriodicTask("Recording the images of models", self._backfill_run_settings, 60),
            _PeriodicTask("Evicting cached images", admission.disk_budget.evict_images),
            _PeriodicTask("Evicting purged versions", version_cache.evict_purged_versions),
            _PeriodicTask("Writing an audit checkpoint", self._audit_log.write_checkpoint),
            _PeriodicTask("Checking the sandbox", self._recheck_sandbox, 20),
            _PeriodicTask("Checking failed GPUs", self._recover_gpus, 20),
            _PeriodicTask("Releasing the images of purged versions", self._release_runtimes, 60),
            _PeriodicTask("Deleting expired logs", self._delete_expired_logs, 3600),
            _PeriodicTask("Logging the audit checkpoint", self._log_audit_checkpoint, 3600),
        ]

    @contextmanager
    def acquire_worker_lock(self) -> Iterator[None]:
        """Hold the lock on the worker's name until the block exits.

        Before the block starts, remove the resources of dead workers, and check the host.
        """
        worker_name = self._settings.worker_name
        with ExitStack() as stack:
            with self._store.acquire_lock("start", blocking=True):
                if not stack.enter_context(self._store.acquire_lock(f"worker-{worker_name}")):
                    raise InputError(
                        f"The worker {worker_name} is already running. "
                        "Give this worker another --name."
                    )
                stack.callback(self._liveness_path.unlink, missing_ok=True)
                if self._admission.isolation_policy.forbids_real_data:
                    lock_name = get_dry_run_lock_name(worker_name)
                    stack.enter_context(self._store.acquire_lock(lock_name))
                self._clean_up_worker(worker_name)
            self._clean_up_dead_workers()
            self._admission.isolation_policy.check_isolation()
            self._admission.check_sandbox()
            self._admission.check_gpus()
            stack.callback(self._background.shutdown)
            yield
            self._log_audit_checkpoint()

    def run_due_tasks(self) -> None:
        """Run each task that is due.

        Only SharedHostError propagates. After any other error, the remaining tasks still run. If a
        task fails several times in a row, only its first failure is logged.
        """
        for task in self._tasks:
            if time.monotonic() < task.next_run_at:
                continue
            task.next_run_at = time.monotonic() + task.interval_seconds
            try:
                task.callback()
                task.is_failing = False
            except SharedHostError:
                raise
            except Exception as error:
                if not task.is_failing:
                    # The text of an unexpected error could contain a file name from a hidden run.
                    cause = error if isinstance(error, InputError) else type(error).__name__
                    logger.warning("%s failed: %s", task.name, cause)
                task.is_failing = True

    def _touch_liveness_file(self) -> None:
        if self._admission.check_engine_health():
            self._liveness_path.touch()

    def _clean_up_dead_workers(self) -> None:
        with self._store.acquire_lock("start", blocking=True):
            for worker_name in self._store.list_worker_names():
                with self._store.acquire_lock(f"worker-{worker_name}") as is_dead:
                    if is_dead and path_exists(self._store.get_work_directory(worker_name)):
                        self._clean_up_worker(worker_name)

    def _clean_up_worker(self, worker_name: str) -> None:
        if cleaner := self._runner.resource_cleaner:
            cleaner.remove_orphaned_resources(self._store.get_owner_id(worker_name))
        remove_tree(self._store.get_work_directory(worker_name))

    def _recheck_sandbox(self) -> None:
        """Repeat the sandbox checks if they failed, or are older than _SANDBOX_CHECK_TTL_SECONDS.

        A worker can run for months, and the engine's settings and version can change in that time.
        """
        age_seconds = time.monotonic() - self._admission.sandbox_checked_at
        if age_seconds < _SANDBOX_CHECK_TTL_SECONDS and self._admission.sandbox_checks_passed:
            return
        if not self._runner.host.has_job_queue:
            self._admission.check_sandbox()
            return
        # The probe can wait in the cluster's queue for hours, and the other tasks must not.
        future = self._sandbox_check_future
        if future is None or future.done():
            self._sandbox_check_future = self._background.submit(self._admission.check_sandbox)
            if future:
                future.result()  # Raises the error of the previous check, so that it is logged.

    def _recover_gpus(self) -> None:
        if gpu_pool := self._runner.gpu_pool:
            work_directory = self._store.get_work_directory(self._settings.worker_name)
            for gpu in gpu_pool.recover_gpus(work_directory):
                logger.info("%s works again.", gpu.uuid)

    def _backfill_run_settings(self) -> None:
        backfill_run_settings(self._store, self._server_client)

    def _release_runtimes(self) -> None:
        if image_store := self._runner.image_store:
            versions = self._store.list_versions()
            image_store.release_runtimes(
                [version.metadata.digest for version in versions if version.is_purged]
            )

    def _delete_expired_logs(self) -> None:
        retention_days = self._settings.keep_logs_days
        if log_count := run_results.delete_expired_logs(self._store, retention_days=retention_days):
            logger.info("Deleted %d hidden logs that had expired.", log_count)

    def _log_audit_checkpoint(self) -> None:
        logger.info("The audit log's anchor is %s", self._audit_log.write_checkpoint())
