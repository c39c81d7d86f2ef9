"""API schemas for the organizers' overview of data versions, runs and workers."""

from datetime import datetime

from pydantic import BaseModel

from housecall_core.schemas.challenges import DataVersionPublic
from housecall_core.states import RunKind, RunState


class DataVersionStatus(DataVersionPublic):
    site: str
    released_at: datetime
    synthetic: bool
    for_dry_runs: bool
    # Whether new runs use this version: dry runs if `for_dry_runs` is set, and otherwise hidden
    # runs.
    current: bool
    sealed: bool
    purged: bool
    # The number of runs in each state, or None while the version is sealed.
    runs: dict[RunState, int] | None


class QueuedRun(BaseModel):
    submission: int
    team: str
    team_slug: str
    submitted_at: datetime
    kind: RunKind
    site: str
    version: str
    state: RunState
    gpu: bool
    rerun: bool
    cancelling: bool
    obstacle: str | None
    # None for a hidden run, since a change of worker would reveal that the run was retried.
    worker: str | None


class WorkerPublic(BaseModel):
    site: str
    name: str
    takes: list[RunKind]
    slots: int
    gpus: int
    sandboxed: bool
    online: bool
    # Whether the site currently blocks hidden runs on this worker. The worker's log says why.
    declines_hidden: bool
    # None while the worker is online. If the worker takes hidden runs, the time is rounded down to
    # a multiple of the site's `hold_seconds`.
    last_seen_at: datetime | None


class ChallengeOverview(BaseModel):
    """The status of a challenge. Organizers see hidden runs with the same delay as teams."""

    challenge: str
    versions: list[DataVersionStatus]
    # The runs in progress, followed by the first queued runs.
    queue: list[QueuedRun]
    # The number of unfinished runs, including those omitted from `queue`.
    unfinished: int
    workers: list[WorkerPublic]
