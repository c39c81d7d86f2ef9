"""Runs each stage as a Slurm job. Slurm selects the node and the GPU, and limits the memory."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from housecall_core.errors import InputError
from housecall_worker.errors import PlatformError
from housecall_worker.runners.apptainer.node.real_data_marker import (
    NODE_MARKER_DIRECTORY,
    get_marker_path,
)
from housecall_worker.runners.apptainer.runner import RootfsRunner, get_host_platform
from housecall_worker.runners.base import CheckResult, Gpu, HostInfo
from housecall_worker.runners.probe import ProbeRunner
from housecall_worker.runners.sandbox_checks import check_gpu
from housecall_worker.runners.slurm import commands
from housecall_worker.runners.slurm.launcher import SlurmLauncher
from housecall_worker.runners.slurm.partitions import PartitionPlan, check_cluster_policy
from housecall_worker.settings import SiteSettings

_REQUIRED_COMMANDS = ("scancel", "scontrol", "setpriv", "sinfo", "squeue", "srun")
# Stands for whichever GPU Slurm allocates to a job.
_ALLOCATED_GPU = Gpu("a GPU from Slurm", uses_cdi=True)


@dataclass(frozen=True)
class SlurmGpuPool:
    """A GpuPool that never refuses a run, so that GPU runs wait in Slurm's queue."""

    gpus: Sequence[Gpu]  # One for each of the worker's slots, or none.
    run_probe: ProbeRunner

    def check_gpus(self, directory: Path) -> list[CheckResult]:
        return [check_gpu(self.run_probe, directory, gpu) for gpu in self.gpus[:1]]

    def recover_gpus(self, directory: Path) -> list[Gpu]:
        return []

    def has_free_gpu(self) -> bool:
        return bool(self.gpus)

    def acquire_gpu(
        self, directory: Path, *, wait_for_gpu: Callable[[], None]
    ) -> AbstractContextManager[Gpu]:
        if not self.gpus:
            raise PlatformError("The run needs a GPU. Set slurm.gpu_partition.")
        return nullcontext(_ALLOCATED_GPU)


class SlurmRunner(RootfsRunner):
    def __init__(
        self,
        settings: SiteSettings,
        *,
        owner_id: str,
        layer_cache_directory: Path,
        node_marker_directory: Path = NODE_MARKER_DIRECTORY,
    ) -> None:
        if missing_commands := [name for name in _REQUIRED_COMMANDS if not shutil.which(name)]:
            raise InputError(f"The slurm runner needs on PATH: {', '.join(missing_commands)}.")
        if settings.gpus not in ("all", "none"):
            raise InputError("Slurm selects the GPUs, so `gpus` must be all or none.")
        try:
            self._plan = PartitionPlan.from_settings(settings)
            cluster_name = commands.read_configuration().get("ClusterName")
        except commands.SlurmCommandError as error:
            if "Access/permission denied" in str(error):
                raise InputError(
                    "Slurm does not let this user list the nodes. Remove `nodes` from PrivateData, "
                    f"or give this user AdminLevel=Operator. ({error})"
                ) from None
            raise InputError(f"No Slurm controller answers. Is it running? ({error})") from None
        launcher = SlurmLauncher(
            settings.slurm, self._plan, owner_id=owner_id, holds_results=self._holds_results
        )
        host = HostInfo(
            # The server never runs dry runs and hidden runs at the same time on one host.
            id=f"slurm:{cluster_name}:{','.join(sorted(self._plan.nodes_by_partition))}",
            platform=get_host_platform(),
            cpu_count=self._plan.get_max_cpu_count(),
            is_sandboxed=True,
            has_job_queue=True,
        )
        super().__init__(
            settings,
            launcher,
            host,
            layer_cache_directory=layer_cache_directory,
            # The marker is the Unix user's, since a dry run must not run as the owner of real data.
            marker_path=get_marker_path(Path.home()),
            node_marker_directory=node_marker_directory,
        )
        slot_count = settings.slots if self._plan.gpu_partitions else 0
        self.gpu_pool = SlurmGpuPool([_ALLOCATED_GPU] * slot_count, self.run_probe)
        self.resource_cleaner = launcher

    def check_real_data_policy(self) -> list[CheckResult]:
        return check_cluster_policy(self._settings, self._plan)

    def _holds_results(self) -> bool:
        return self._settings.hold_seconds > 0 and self.host_inspector.has_real_data_marker()
