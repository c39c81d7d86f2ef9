"""Leases each GPU to one run at a time, since Docker does not schedule GPUs."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from docker import APIClient
from docker.errors import NotFound

from housecall_worker.runners.base import Gpu
from housecall_worker.runners.docker.sandbox import OWNER_LABEL

_LEASE_PREFIX = "housecall-lease-"
_TOKEN_LABEL = "housecall.lease"


class GpuLeaseManager:
    """Represents each lease as an empty volume that is named after its GPU.

    Leases are stored in the engine, because the workers of a host share no other state. If two
    workers create the same volume, the volume keeps the first worker's labels. The random token in
    `_TOKEN_LABEL` therefore identifies the holder of the lease.
    """

    def __init__(self, api: APIClient, owner_id: str) -> None:
        self._api = api
        self._owner_id = owner_id
        self._tokens_pending_release: set[str] = set()

    def list_free_gpus(self, gpus: list[Gpu]) -> list[Gpu]:
        lease_names = self._list_volume_names(_TOKEN_LABEL) if gpus else []
        return [gpu for gpu in gpus if _LEASE_PREFIX + gpu.uuid not in lease_names]

    @contextmanager
    def acquire_gpu(self, gpus: list[Gpu], *, wait_for_gpu: Callable[[], None]) -> Iterator[Gpu]:
        """Lease one of `gpus` for the block, calling `wait_for_gpu` while all are in use."""
        token = secrets.token_hex(8)
        try:
            while (gpu := self._try_acquire_any_lease(gpus, token)) is None:
                wait_for_gpu()
            yield gpu
        finally:
            # If the engine is unavailable, the token remains for `release_pending_leases`.
            self._tokens_pending_release.add(token)
            self._release_lease(token)

    def release_pending_leases(self) -> None:
        for token in self._tokens_pending_release.copy():
            self._release_lease(token)

    def release_owner_leases(self, owner_id: str) -> None:
        self._remove_volumes(f"{OWNER_LABEL}={owner_id}")

    def _release_lease(self, token: str) -> None:
        self._remove_volumes(f"{_TOKEN_LABEL}={token}")
        self._tokens_pending_release.discard(token)

    def _try_acquire_any_lease(self, gpus: list[Gpu], token: str) -> Gpu | None:
        labels = {OWNER_LABEL: self._owner_id, _TOKEN_LABEL: token}
        for gpu in self.list_free_gpus(gpus):
            lease_name = _LEASE_PREFIX + gpu.uuid
            self._api.create_volume(lease_name, labels=labels)
            if lease_name in self._list_volume_names(f"{_TOKEN_LABEL}={token}"):
                return gpu
        return None

    def _list_volume_names(self, label: str) -> list[str]:
        return [volume["Name"] for volume in self._api.volumes({"label": label})["Volumes"] or []]

    def _remove_volumes(self, label: str) -> None:
        for name in self._list_volume_names(label):
            with suppress(NotFound):
                self._api.remove_volume(name)
