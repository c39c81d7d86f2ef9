"""A site's settings. The server cannot override any of them."""

import re
import socket
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from housecall_core.contract import ResourceLimits
from housecall_core.identifiers import ResourceName
from housecall_core.schemas.worker import QUARTER_HOUR_SECONDS
from housecall_core.settings import AbsolutePath, SharedSettings
from housecall_core.states import RunKind
from housecall_core.units import SECONDS_PER_DAY

_GPU_UUID_PATTERN = "(GPU|MIG)-[0-9a-f-]+"
_DEFAULT_SLURM_SLOT_COUNT = 16
_SlurmName = Annotated[str, Field(pattern=r"^[\w.+-]+$")]


class RunnerName(StrEnum):
    DOCKER = "docker"
    APPTAINER = "apptainer"
    SLURM = "slurm"
    PROCESS = "process"


class SandboxGap(StrEnum):
    """A guarantee that a host may be unable to make, and that an operator can waive."""

    MEMORY = "memory"
    SWAP = "swap"
    CPUS = "cpus"
    PROCESSES = "processes"
    SYSTEM_CALLS = "system_calls"
    ENGINE_FILES = "engine_files"
    PRIVATE_JOBS = "private_jobs"
    EXCLUSIVE_NODES = "exclusive_nodes"


class SlurmSettings(BaseModel):
    """The options of each job. None selects the default that `docs/reference/settings.md` gives."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    partition: _SlurmName | None = None
    dry_partition: _SlurmName | None = None
    gpu_partition: _SlurmName | None = None
    account: _SlurmName | None = None
    qos: _SlurmName | None = None
    gpu_type: _SlurmName | None = None


class ResourceCaps(ResourceLimits):
    """The upper bounds that this site puts on the limits of any challenge."""

    memory_mb: int = Field(default=65_536, ge=32, le=2**24)
    cpus: int = Field(default=16, ge=1, le=1024)
    processes: int = Field(default=4096, ge=16, le=2**22)
    seconds: int = Field(default=SECONDS_PER_DAY, ge=1, le=30 * SECONDS_PER_DAY)
    disk_mb: int = Field(default=102_400, ge=1, le=2**24)
    log_mb: int = Field(default=16, ge=1, le=16)


def _get_default_worker_name() -> str:
    return "-".join(re.findall("[a-z0-9]+", socket.gethostname().lower()[:60])) or "worker"


class SiteSettings(SharedSettings):
    site_store: AbsolutePath | None = None
    worker_name: ResourceName = Field(default_factory=_get_default_worker_name)
    runner: RunnerName = RunnerName.DOCKER
    slots: int = Field(default=1, ge=1, le=256)
    takes: Literal["all", "dry", "hidden"] = "all"
    hold_seconds: int = Field(default=QUARTER_HOUR_SECONDS, ge=0, le=SECONDS_PER_DAY)
    caps: ResourceCaps = ResourceCaps()
    allow_image_user: bool = False
    allow_shared_host: bool = False
    hidden_runs_per_day: int = Field(default=300, ge=0)
    keep_logs_days: int = Field(default=30, ge=1, le=36_500)
    disk_budget_mb: int = Field(default=204_800, ge=1)
    gpus: str = "all"
    gpu_driver: Literal["auto", "nvidia", "cdi"] = "auto"
    bundled_base_image: str | None = None
    bundled_image_directory: AbsolutePath | None = None
    # The union with None lets an environment variable give a list that is not JSON.
    accepted_gaps: list[SandboxGap] | None = None
    slurm: SlurmSettings = SlurmSettings()

    @model_validator(mode="after")
    def _set_default_slot_count(self) -> Self:
        if self.runner is RunnerName.SLURM and "slots" not in self.model_fields_set:
            self.slots = _DEFAULT_SLURM_SLOT_COUNT
        return self

    @field_validator("accepted_gaps", mode="before")
    @classmethod
    def _split_gap_names(cls, names: object) -> object:
        return names.replace(",", " ").split() if isinstance(names, str) else names

    @field_validator("gpus")
    @classmethod
    def _validate_gpus(cls, text: str) -> str:
        if not re.fullmatch(f"all|none|{_GPU_UUID_PATTERN}(, *{_GPU_UUID_PATTERN})*", text):
            raise ValueError("expected all, none, or comma-separated UUIDs from `nvidia-smi -L`")
        return text

    @property
    def store_directory(self) -> Path:
        return self.site_store or self.home / "site"

    @property
    def run_kinds(self) -> list[RunKind]:
        return [kind for kind in RunKind if self.takes in ("all", kind)]
