"""The checks of `housecall doctor`."""

import secrets
import shutil
import stat
from collections.abc import Callable

from housecall_core import audit_chain
from housecall_core.errors import InputError
from housecall_core.states import RunKind
from housecall_core.units import BYTES_PER_MB
from housecall_worker.egress import audit_log
from housecall_worker.host.disk_budget import DiskBudget
from housecall_worker.host.isolation import HostIsolationPolicy, SharedHostError
from housecall_worker.runners.base import CheckResult, Runner
from housecall_worker.runners.factory import create_runner
from housecall_worker.settings import RunnerName, SiteSettings
from housecall_worker.store.site_store import SiteStore

type ChecksBySection = dict[str, list[CheckResult]]


def diagnose_site(
    settings: SiteSettings, *, log_progress: Callable[[str], None]
) -> ChecksBySection:
    """Run all checks on the store and the runner that `settings` selects."""
    if settings.runner is RunnerName.PROCESS:
        raise InputError("The process runner has no sandbox to check. Unset `runner`.")
    store = SiteStore(settings.store_directory)
    runner = create_runner(
        settings, owner_id=secrets.token_hex(12), layer_cache_directory=store.layer_cache_directory
    )
    log_progress(f"Running a probe container, with the site store {store.root}")
    if runner.host.has_job_queue:
        log_progress("The probe is a job, and may wait in Slurm's queue.")
    return run_site_checks(settings, store, runner)


def run_site_checks(settings: SiteSettings, store: SiteStore, runner: Runner) -> ChecksBySection:
    """Return the results of the sections `sandbox`, `gpus` and `site`.

    The section `cluster` has the policy of a cluster whose site has real data.
    """
    if runner.host_inspector is None:
        raise InputError(f"The {settings.runner} runner cannot check its sandbox.")
    work_directory = store.root / "work"
    policy_checks = runner.host_inspector.check_real_data_policy() if store.has_real_data() else []
    return {
        "sandbox": runner.host_inspector.check_sandbox(work_directory),
        **({"cluster": policy_checks} if policy_checks else {}),
        "gpus": runner.gpu_pool.check_gpus(work_directory) if runner.gpu_pool else [],
        "site": [
            _check_store_permissions(store),
            _check_host_isolation(HostIsolationPolicy(settings, store, runner)),
            _check_disk_space(DiskBudget(settings, store, runner), store),
            _check_audit_log(store),
        ],
    }


def _check_store_permissions(store: SiteStore) -> CheckResult:
    # SiteStore sets the mode, but some network file systems ignore chmod.
    mode = stat.S_IMODE(store.root.stat().st_mode)
    return CheckResult("Only its owner can open the store", not mode & 0o077, f"mode {mode:o}")


def _check_host_isolation(policy: HostIsolationPolicy) -> CheckResult:
    if policy.settings.allow_shared_host:
        return CheckResult(
            "Dry runs may share this host with real data", True, "allow_shared_host is on"
        )
    description = "Dry runs and real data do not share this host"
    try:
        policy.check_isolation()
    except SharedHostError as error:
        return CheckResult(description, False, str(error))
    takes_dry_runs = RunKind.DRY in policy.settings.run_kinds
    detail = "the host has no real data" if takes_dry_runs else "the worker takes no dry runs"
    return CheckResult(description, True, detail)


def _check_disk_space(disk_budget: DiskBudget, store: SiteStore) -> CheckResult:
    description = "There is enough disk space for a run"
    if shortage_reason := disk_budget.get_shortage_reason():
        return CheckResult(description, False, shortage_reason)
    free_mb = shutil.disk_usage(store.root).free // BYTES_PER_MB
    cached_mb = disk_budget.image_cache.measure_used_bytes() // BYTES_PER_MB
    detail = f"{free_mb:,} MB free, and {cached_mb:,} MB of images and layers"
    return CheckResult(description, True, detail)


def _check_audit_log(store: SiteStore) -> CheckResult:
    description = "The audit log is intact"
    try:
        checkpoints = audit_log.read_audit_checkpoints(store)
        records = audit_log.read_audit_records(store)
        last_checkpoint = audit_chain.verify_audit_chain(records, checkpoints)
    except audit_chain.AuditChainError as error:
        return CheckResult(description, False, str(error))
    return CheckResult(description, True, f"records: {last_checkpoint.number:,}")
