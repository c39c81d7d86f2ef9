"""The container contract: the script, mounts and resource limits of each stage."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

from pydantic import BaseModel, ConfigDict, Field

GOLD_STANDARD_FILE = "goldstandard.csv"
PREDICTIONS_FILE = "predictions.csv"
TRAINING_PARTITION = "training"
EVALUATION_PARTITION = "evaluation"
MOUNT_POINTS = ("/data", "/train", "/infer", "/model", "/scratch", "/output")


class Contract(StrEnum):
    COVID = "covid"
    MORTALITY = "mortality"


class Stage(StrEnum):
    TRAIN = "train"
    INFER = "infer"
    SCORE = "score"


@dataclass(frozen=True)
class StageMount:
    """A directory that is mounted into a stage's container."""

    target: str
    # If `read_only` is set, this names a partition of the split. Otherwise it names a directory
    # that belongs to the run.
    directory_name: str
    # The environment variable that holds the directory's path. A model that reads the variable can
    # also run without Docker, where nothing is mounted at `target`.
    environment_variable: str
    read_only: bool = False


def get_script_name(stage: Stage) -> str:
    return f"{stage}.sh"


def list_stage_mounts(contract: Contract, stage: Stage) -> list[StageMount]:
    is_mortality = contract is Contract.MORTALITY
    partition = TRAINING_PARTITION if stage is Stage.TRAIN else EVALUATION_PARTITION
    return [
        StageMount(f"/{stage}" if is_mortality else "/data", partition, "DATA_DIR", read_only=True),
        StageMount("/model", "model", "MODEL_DIR"),
        StageMount("/scratch", "scratch" if is_mortality else f"scratch-{stage}", "SCRATCH_DIR"),
        # What training writes to /output is discarded.
        StageMount("/output", "output" if stage is Stage.INFER else "output-train", "OUTPUT_DIR"),
    ]


def get_shared_directory_names(contract: Contract) -> set[str]:
    """Return the names of the directories through which training can pass files to inference."""
    training_names, inference_names = (
        {mount.directory_name for mount in list_stage_mounts(contract, stage)}
        for stage in (Stage.TRAIN, Stage.INFER)
    )
    return training_names & inference_names


def is_training_enabled(
    contract: Contract, *, image_labels: Mapping[str, str], has_train_script: bool
) -> bool:
    """Return whether a run of the image has a training stage."""
    if contract is Contract.MORTALITY:
        return True
    label_value = image_labels.get("enable_training", "").strip().lower()
    if image_labels.get("challenge") == "covid19":
        # In the COVID-19 DREAM Challenge, training was disabled unless the image enabled it.
        return has_train_script and label_value == "true"
    return has_train_script and label_value != "false"


class ResourceLimits(BaseModel):
    """The limits of a run's containers.

    `seconds` and `log_mb` apply to each stage, so the batches of inference share them. `disk_mb`
    applies to the run.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    memory_mb: int = Field(default=10_240, ge=32, le=2**24)
    cpus: int = Field(default=4, ge=1, le=1024)
    processes: int = Field(default=1024, ge=16, le=2**22)
    seconds: int = Field(default=3600, ge=1, le=30 * 86_400)
    disk_mb: int = Field(default=10_240, ge=1, le=2**24)
    log_mb: int = Field(default=4, ge=1, le=16)

    def apply_caps(self, caps: ResourceLimits) -> ResourceLimits:
        """Return these limits, each lowered to at most its value in `caps`."""
        return ResourceLimits(**{name: min(value, getattr(caps, name)) for name, value in self})
