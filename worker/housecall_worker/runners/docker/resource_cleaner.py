"""Removes the containers and GPU leases that a dead worker or an engine outage has left."""

from docker import APIClient

from housecall_worker.runners.docker.container import remove_container
from housecall_worker.runners.docker.gpu_leases import GpuLeaseManager
from housecall_worker.runners.docker.sandbox import OWNER_LABEL


class DockerResourceCleaner:
    """The ResourceCleaner of the Docker runner."""

    def __init__(self, api: APIClient, gpu_leases: GpuLeaseManager) -> None:
        self.containers_pending_removal: set[str] = set()
        self._api = api
        self._gpu_leases = gpu_leases

    def remove_orphaned_resources(self, owner_id: str) -> None:
        filters = {"label": f"{OWNER_LABEL}={owner_id}"}
        for container in self._api.containers(all=True, quiet=True, filters=filters):
            remove_container(self._api, container["Id"])
        self._gpu_leases.release_owner_leases(owner_id)

    def retry_cleanup(self) -> None:
        self._api.ping()
        self.remove_pending_resources()

    def remove_pending_resources(self) -> None:
        """Retry the removals that failed earlier. The engine is called only if one is pending."""
        for name in self.containers_pending_removal.copy():
            remove_container(self._api, name)
            self.containers_pending_removal.discard(name)
        self._gpu_leases.release_pending_leases()
