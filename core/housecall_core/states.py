"""The states of a run, the transitions between them, and the fixed set of failure reasons."""

from enum import StrEnum


class RunKind(StrEnum):
    DRY = "dry"
    HIDDEN = "hidden"


class RerunPolicy(StrEnum):
    """How the submissions on a leaderboard are rerun when a new data version is released."""

    RETRAIN = "retrain"
    FROZEN = "frozen"
    NONE = "none"


class RetrainReason(StrEnum):
    """Why a frozen rerun of a bundled model trained a new model instead of loading the old one."""

    RUNTIME_UNRECORDED = "runtime_unrecorded"
    CODE_MISSING = "code_missing"
    LIBRARIES_CHANGED = "libraries_changed"
    RUNNER_CHANGED = "runner_changed"

    @property
    def description(self) -> str:
        """A clause that completes "It was retrained because ..."."""
        return _RETRAIN_DESCRIPTIONS[self]


_RETRAIN_DESCRIPTIONS = {
    RetrainReason.RUNTIME_UNRECORDED: "the site has no record of the code that trained its model",
    RetrainReason.CODE_MISSING: "the site no longer has the image or code that trained its model",
    RetrainReason.LIBRARIES_CHANGED: "Python or a library has changed since its model was trained",
    RetrainReason.RUNNER_CHANGED: "its model was trained under a different runner",
}


class RunState(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    SCORED = "scored"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def has_ended(self) -> bool:
        return not RUN_STATE_TRANSITIONS[self]


RUN_STATE_TRANSITIONS: dict[RunState, frozenset[RunState]] = {
    RunState.QUEUED: frozenset({RunState.RUNNING, RunState.CANCELLED}),
    RunState.RUNNING: frozenset(
        {RunState.QUEUED, RunState.SCORED, RunState.FAILED, RunState.CANCELLED}
    ),
    RunState.SCORED: frozenset(),
    RunState.FAILED: frozenset(),
    RunState.CANCELLED: frozenset(),
}


class FailureReason(StrEnum):
    CRASHED = "crashed"
    OUT_OF_TIME = "out_of_time"
    OUT_OF_MEMORY = "out_of_memory"
    OUT_OF_DISK = "out_of_disk"
    BAD_PREDICTIONS = "bad_predictions"
    # This reason is given only before any of the run's containers has had access to data.
    BAD_IMAGE = "bad_image"
    PLATFORM_FAULT = "platform_fault"


FAILURE_HINTS: dict[FailureReason, str] = {
    FailureReason.CRASHED: (
        "A script exited with an error, or started too many processes. Check that it handles "
        "empty tables, missing values and codes that it has not seen."
    ),
    FailureReason.OUT_OF_TIME: "A stage ran past the time limit. Try fewer features or iterations.",
    FailureReason.OUT_OF_MEMORY: "A stage ran out of memory. Read only the columns that you need.",
    FailureReason.OUT_OF_DISK: (
        "The run wrote too many bytes or files. Delete what you no longer need."
    ),
    FailureReason.BAD_PREDICTIONS: (
        "/output/predictions.csv needs person_id and a score in [0, 1], once for everyone in "
        "person.csv, including people with no records."
    ),
    FailureReason.BAD_IMAGE: (
        "The image could not be loaded or started. The dry run's log says why."
    ),
    FailureReason.PLATFORM_FAULT: (
        "The platform failed, not your submission. Contact the organizer."
    ),
}
