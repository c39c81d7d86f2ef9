"""Keeps dry runs off a host that has real data.

A hidden run can leave traces of patient data in its host's kernel and on the host's disks. A later
dry run could print those traces to its log, and the submitting team reads that log.

The workers of one host may use different site stores, so a worker cannot rely on its own store to
detect real data. A worker that uses real data therefore also creates a marker that every worker on
the host can see: a Docker volume, or a directory.
"""

from dataclasses import dataclass

from housecall_core.errors import InputError
from housecall_core.states import RunKind
from housecall_worker.runners.base import HostInspector, Runner
from housecall_worker.settings import SiteSettings
from housecall_worker.store.site_store import SiteStore

_REMEDIATION_MESSAGE = (
    "A malicious submission could leave records in this host's kernel, for a later dry run to "
    "print. Start the worker here with HOUSECALL_TAKES=hidden. On another host, or as another "
    "Unix user of a cluster, release the synthetic data with --for-dry-runs and start a worker "
    "with HOUSECALL_TAKES=dry. If you trust everyone who may start a dry run, accept the risk "
    "instead by starting the worker with HOUSECALL_ALLOW_SHARED_HOST=true."
)


class SharedHostError(InputError):
    """Dry runs and real data would share this host, so the worker or the release must stop."""


@dataclass(frozen=True)
class HostIsolationPolicy:
    settings: SiteSettings
    store: SiteStore
    runner: Runner

    @property
    def forbids_real_data(self) -> bool:
        return RunKind.DRY in self.settings.run_kinds and not self.settings.allow_shared_host

    def check_isolation(self) -> None:
        """Raise SharedHostError if the worker takes dry runs, and its store or host has real data.

        Call this at start-up and then periodically, since data is released while workers run.
        """
        if self.forbids_real_data and self.store.has_real_data():
            raise self._build_shared_host_error()
        self.check_dry_run_allowed()

    def prepare_real_data_run(self, host_inspector: HostInspector) -> None:
        """Raise SharedHostError if `forbids_real_data` is true.

        Otherwise create the host's real-data marker, unless `allow_shared_host` is set.
        """
        if self.forbids_real_data:
            raise self._build_shared_host_error()
        if not self.settings.allow_shared_host:
            host_inspector.mark_real_data()

    def check_dry_run_allowed(self) -> None:
        """Raise SharedHostError if the worker takes dry runs, and the host has run real data."""
        host_inspector = self.runner.host_inspector
        if self.forbids_real_data and host_inspector and host_inspector.has_real_data_marker():
            raise SharedHostError(
                "This worker takes dry runs, but this host has run submissions on real data. "
                f"{_REMEDIATION_MESSAGE} If the real data has been deleted permanently, restart "
                f"the host and run: {host_inspector.marker_removal_command}"
            )

    def _build_shared_host_error(self) -> SharedHostError:
        return SharedHostError(
            f"This worker takes dry runs, but {self.store.root} has real data. "
            f"{_REMEDIATION_MESSAGE}"
        )


def get_dry_run_lock_name(worker_name: str) -> str:
    """Return the name of the lock that a worker holds while it forbids real data."""
    return f"dry-{worker_name}"


def check_no_dry_run_workers(store: SiteStore) -> None:
    """Raise SharedHostError if a running worker of `store` forbids real data."""
    with store.acquire_lock("start", blocking=True):
        for worker_name in store.list_worker_names():
            with store.acquire_lock(get_dry_run_lock_name(worker_name)) as is_acquired:
                if not is_acquired:
                    raise SharedHostError(
                        f"The worker {worker_name} takes dry runs on this host, so real data is "
                        f"not released here. {_REMEDIATION_MESSAGE}"
                    )
