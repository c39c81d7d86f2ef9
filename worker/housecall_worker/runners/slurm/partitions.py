"""Selects the partition of each kind of job, and checks the cluster's policy for real data."""

from dataclasses import dataclass
from typing import Self

from housecall_core.errors import InputError
from housecall_core.states import RunKind
from housecall_worker.runners.base import CheckResult
from housecall_worker.runners.sandbox_checks import build_gap_check
from housecall_worker.runners.slurm import commands
from housecall_worker.settings import SandboxGap, SiteSettings


@dataclass(frozen=True)
class PartitionPlan:
    cpu_partitions: dict[RunKind, str]  # For each kind of run that the worker takes.
    gpu_partitions: dict[RunKind, str]  # Empty if the worker takes no GPU runs.
    nodes_by_partition: dict[str, list[commands.Node]]

    @classmethod
    def from_settings(cls, settings: SiteSettings) -> Self:
        """Resolve the defaults of `settings.slurm`. Raise InputError if a partition is unusable."""
        options, partitions = settings.slurm, commands.read_partitions()
        defaults = (name for name, fields in partitions.items() if fields.get("Default") == "YES")
        main_partition = options.partition or next(defaults, None)
        names = {
            RunKind.HIDDEN: main_partition,
            RunKind.DRY: options.dry_partition or main_partition,
        }
        cpu_partitions = {}
        for kind in settings.run_kinds:
            if (name := names[kind]) is None:
                raise InputError("The cluster has no default partition. Set slurm.partition.")
            cpu_partitions[kind] = name
        nodes_by_partition = {}
        for name in filter(None, {*cpu_partitions.values(), options.gpu_partition}):
            nodes_by_partition[name] = commands.list_nodes(name, gpu_type=options.gpu_type)
            if not nodes_by_partition[name]:
                raise InputError(
                    f"The cluster has no partition {name} with nodes. Its partitions are: "
                    f"{', '.join(partitions)}."
                )
        with_gpus = [
            name
            for name, nodes in sorted(nodes_by_partition.items())
            if any(node.gpu_count for node in nodes)
        ]
        if options.gpu_partition and options.gpu_partition not in with_gpus:
            raise InputError(
                f"slurm.gpu_partition is {options.gpu_partition}, but that partition has no GPU"
                f"{f' of the type {options.gpu_type}' if options.gpu_type else ''}."
            )
        gpu_partitions = {
            kind: options.gpu_partition or (name if name in with_gpus else with_gpus[0])
            for kind, name in cpu_partitions.items()
            if with_gpus and settings.gpus != "none"
        }
        return cls(cpu_partitions, gpu_partitions, nodes_by_partition)

    def select_partition(self, kind: RunKind | None, *, needs_gpu: bool) -> str:
        """Return the partition of a job.

        The probe's `kind` is None. It uses the partition of hidden runs if the worker takes those.
        """
        partitions = self.gpu_partitions if needs_gpu else self.cpu_partitions
        return partitions[kind or (RunKind.HIDDEN if RunKind.HIDDEN in partitions else RunKind.DRY)]

    def get_max_cpu_count(self) -> int:
        """Return the most CPUs that a job can have on one node in every partition."""
        return min(
            max(node.cpu_count for node in nodes) for nodes in self.nodes_by_partition.values()
        )


def check_cluster_policy(settings: SiteSettings, plan: PartitionPlan) -> list[CheckResult]:
    """Check that the cluster keeps hidden runs apart from other users and from dry runs."""
    names = {plan.select_partition(None, needs_gpu=False)}
    if plan.gpu_partitions:
        names.add(plan.select_partition(None, needs_gpu=True))
    try:
        private_data = commands.read_configuration().get("PrivateData", "none")
        partitions = commands.read_partitions()
        shared_names = sorted(name for name in names if not _is_exclusive(partitions.get(name, {})))
        exclusivity_detail = (
            f"set ExclusiveUser=YES on the partition {', '.join(shared_names)}"
            if shared_names
            else f"exclusive partitions: {', '.join(sorted(names))}"
        )
        is_private = "jobs" in private_data.lower().split(",")
        privacy_detail = f"PrivateData={private_data}{'' if is_private else ', expected jobs'}"
        checks = [
            build_gap_check(SandboxGap.PRIVATE_JOBS, is_private, privacy_detail),
            build_gap_check(SandboxGap.EXCLUSIVE_NODES, not shared_names, exclusivity_detail),
        ]
        if settings.slurm.dry_partition and not settings.allow_shared_host:
            checks.append(_check_separate_nodes(names, settings.slurm.dry_partition))
    except commands.SlurmCommandError as error:
        return [CheckResult("The cluster's policy can be read", False, str(error))]
    return checks


def _is_exclusive(partition: dict[str, str]) -> bool:
    """Return whether a node of `partition` runs the jobs of only one user at a time."""
    return (
        partition.get("ExclusiveUser") == "YES"
        or partition.get("OverSubscribe") == "EXCLUSIVE"
        or partition.get("Exclusive") in ("USER", "NODE", "TOPO")
    )


def _check_separate_nodes(hidden_partitions: set[str], dry_partition: str) -> CheckResult:
    description = "Dry runs use other nodes"
    hidden_nodes = {node.name for name in hidden_partitions for node in commands.list_nodes(name)}
    if not (dry_nodes := {node.name for node in commands.list_nodes(dry_partition)}):
        detail = f"slurm.dry_partition is {dry_partition}, but no such partition has nodes"
        return CheckResult(description, False, detail)
    shared_nodes = sorted(hidden_nodes & dry_nodes)
    detail = f"nodes that are also in {dry_partition}: {', '.join(shared_nodes) or 'none'}"
    return CheckResult(description, not shared_nodes, detail)
