"""Decides which runs a worker claims and accepts, by the site's own settings and checks."""

import logging
import sys
import threading
import time
from datetime import UTC, datetime

from housecall_core.errors import InputError
from housecall_core.schemas.worker import ClaimRequest, RunAssignment
from housecall_core.states import RunKind
from housecall_worker.daemon.daily_limit import DailyRunLimiter
from housecall_worker.errors import PlatformError, RunCancelledError
from housecall_worker.host.disk_budget import DiskBudget
from housecall_worker.host.isolation import HostIsolationPolicy
from housecall_worker.host.sandbox_policy import format_failure_detail, list_blocking_checks
from housecall_worker.runners.base import BIND_MOUNT_CHECK_DESCRIPTION, CheckResult, Runner
from housecall_worker.settings import SiteSettings
from housecall_worker.store.data_version import DataVersion
from housecall_worker.store.site_store import SiteStore

logger = logging.getLogger(__name__)


class RunDeclinedError(RunCancelledError):
    """The site cannot start the run at present. It is requeued, and costs no quota."""


class AdmissionController:
    def __init__(
        self, settings: SiteSettings, store: SiteStore, runner: Runner, stop_event: threading.Event
    ) -> None:
        self.disk_budget = DiskBudget(settings, store, runner)
        self.isolation_policy = HostIsolationPolicy(settings, store, runner)
        self.sandbox_checks_passed = False
        self.sandbox_checked_at = time.monotonic()
        self.engine_needs_health_check = False
        self._settings = settings
        self._store = store
        self._runner = runner
        self._stop_event = stop_event
        self._work_directory = store.get_work_directory(settings.worker_name)
        self._daily_limiter = DailyRunLimiter(store, settings.hidden_runs_per_day)
        self._failed_check_descriptions: list[str] = []
        self._logged_blocked_reasons: dict[str, str | None] = {}

    def check_sandbox(self) -> None:
        """Run the sandbox checks, set `sandbox_checks_passed`, and log each new failure.

        Raise InputError if the engine cannot mount the site store.
        """
        self.sandbox_checked_at = time.monotonic()
        # The checks run in a container whose image is built from the host's bash, so they need
        # Linux. The demo must run on any system, so elsewhere they pass if no data is real.
        if sys.platform != "linux":
            self.sandbox_checks_passed = not self._store.has_real_data()
            return
        # A runner with no `host_inspector` passes, because it has no checks. `admit_assignment`
        # rejects real data on such a runner.
        failed_checks = []
        if host_inspector := self._runner.host_inspector:
            failed_checks = list_blocking_checks(
                self._settings,
                host_inspector,
                self._work_directory,
                real_data=self._store.has_real_data(),
                sleep_or_cancel=self._sleep_or_cancel,
            )
        self._record_failed_checks(failed_checks)

    def _sleep_or_cancel(self, seconds: float) -> None:
        if self._stop_event.wait(seconds):
            raise RunCancelledError

    def _record_failed_checks(self, failed_checks: list[CheckResult]) -> None:
        self.sandbox_checks_passed = not failed_checks
        for check in failed_checks:
            if check.description == BIND_MOUNT_CHECK_DESCRIPTION:
                raise InputError(f"The engine cannot mount {self._store.root}: {check.detail}")
            if check.description not in self._failed_check_descriptions:
                _log_failed_check(check)
        self._failed_check_descriptions = [check.description for check in failed_checks]

    def check_gpus(self) -> None:
        """Check each GPU. One that fails is logged and removed from the runner's pool."""
        # On a cluster this would wait for a free GPU. There, each job checks its own GPU.
        if (gpu_pool := self._runner.gpu_pool) and not self._runner.host.has_job_queue:
            for check in gpu_pool.check_gpus(self._work_directory):
                if not check.passed:
                    _log_failed_check(check)

    def check_engine_health(self) -> bool:
        """Retry any pending cleanup, and return whether the engine responded."""
        try:
            if cleaner := self._runner.resource_cleaner:
                cleaner.retry_cleanup()
            self.engine_needs_health_check = False
        except OSError:  # The Docker SDK's APIError is a subclass.
            self.engine_needs_health_check = True
        return not self.engine_needs_health_check

    def build_claim(self) -> ClaimRequest | None:
        """Return a request for a run, or None if the worker can start no run at present."""
        blocked_reason = self._get_reason_runs_blocked()
        self._log_blocked_reason_change("runs", blocked_reason)
        if blocked_reason:
            return None
        gpu_pool = self._runner.gpu_pool
        return ClaimRequest(
            worker=self._settings.worker_name,
            gpu_free=gpu_pool is not None and gpu_pool.has_free_gpu(),
            hidden=self._can_claim_hidden_run(),
        )

    def admit_assignment(self, assignment: RunAssignment) -> DataVersion:
        """Check that the site allows `assignment`, and return its data version.

        The server selects runs by the same rules. The site checks them again, because the server
        is exposed to the internet and could be compromised.
        """
        if assignment.kind not in self._settings.run_kinds:
            raise PlatformError(
                f"This worker takes no {assignment.kind} runs. If a worker on another host is "
                f"also named {self._settings.worker_name}, give one of them another --name."
            )
        version = self._store.get_assigned_version(assignment)
        if not version.metadata.synthetic:
            self._admit_real_data(assignment.kind)
        if assignment.kind is RunKind.HIDDEN and not (
            self.sandbox_checks_passed and self._daily_limiter.try_acquire()
        ):
            raise RunDeclinedError
        return version

    def _admit_real_data(self, run_kind: RunKind) -> None:
        if run_kind is RunKind.DRY:
            raise PlatformError("A dry run needs synthetic data.")
        host_inspector = self._runner.host_inspector
        if not (self._runner.host.is_sandboxed and host_inspector and sys.platform == "linux"):
            raise PlatformError(
                "Real data needs a sandbox that the worker can check: the docker, apptainer or "
                "slurm runner, on Linux."
            )
        # The data may have been released, or the policy changed, since the last periodic check.
        policy_checks = host_inspector.check_real_data_policy()
        if failed_checks := [
            check for check in policy_checks if check.is_blocking(self._settings.accepted_gaps)
        ]:
            self._record_failed_checks(failed_checks)
            raise RunDeclinedError
        self.isolation_policy.prepare_real_data_run(host_inspector)

    def _can_claim_hidden_run(self) -> bool:
        if RunKind.HIDDEN not in self._settings.run_kinds:
            return False
        blocked_reason = self._get_reason_hidden_runs_blocked()
        self._log_blocked_reason_change("hidden runs", blocked_reason)
        return blocked_reason is None

    def _get_reason_runs_blocked(self) -> str | None:
        # Without this check, a run would use all its attempts while the engine restarts.
        if self.engine_needs_health_check and not self.check_engine_health():
            engine_name = "Slurm" if self._runner.host.has_job_queue else "the Docker engine"
            return f"{engine_name} does not respond"
        return self.disk_budget.get_shortage_reason()

    def _get_reason_hidden_runs_blocked(self) -> str | None:
        if not self.sandbox_checks_passed:
            return "the sandbox fails its checks: see `housecall doctor`"
        max_run_count = self._daily_limiter.max_runs_per_day
        if not max_run_count:
            return "hidden_runs_per_day is 0"
        available_at = self._daily_limiter.get_next_available_time()
        if available_at is None:
            return None
        local_time = datetime.fromtimestamp(available_at, UTC).astimezone()
        return (
            f"the site's limit of {max_run_count:,} per day is reached until "
            f"{local_time:%a %H:%M %Z} (hidden_runs_per_day)"
        )

    def _log_blocked_reason_change(self, run_category: str, blocked_reason: str | None) -> None:
        """Log `blocked_reason` if it differs from the last one for `run_category`."""
        if blocked_reason == self._logged_blocked_reasons.get(run_category):
            return
        self._logged_blocked_reasons[run_category] = blocked_reason
        if blocked_reason:
            logger.warning("Taking no %s, since %s.", run_category, blocked_reason)
        else:
            logger.info("Taking %s again.", run_category)


def _log_failed_check(check: CheckResult) -> None:
    logger.error("Check failed: %s (%s).", check.description, format_failure_detail(check))
