"""Leases each GPU of the worker's host to one run at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from housecall_worker.runners.apptainer.node.leases import try_acquire_lease
from housecall_worker.runners.base import Gpu


class SocketGpuLeases:
    """The GpuLeases of the Apptainer runner."""

    def list_free_gpus(self, gpus: list[Gpu]) -> list[Gpu]:
        free_gpus = []
        for gpu in gpus:
            if lease := try_acquire_lease(gpu.uuid):
                lease.close()
                free_gpus.append(gpu)
        return free_gpus

    @contextmanager
    def acquire_gpu(self, gpus: list[Gpu], *, wait_for_gpu: Callable[[], None]) -> Iterator[Gpu]:
        while True:
            for gpu in gpus:
                if lease := try_acquire_lease(gpu.uuid):
                    with lease:
                        yield gpu
                    return
            wait_for_gpu()
