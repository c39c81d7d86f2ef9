"""Which workers a site has, and whether any of them can execute a run."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from sqlmodel import Session, col, select

from housecall_core.schemas.overview import WorkerPublic
from housecall_core.states import RunKind
from housecall_server.errors import ConflictError
from housecall_server.models.challenges import DataVersion, Site, Worker
from housecall_server.models.runs import Run
from housecall_server.visibility import get_last_tick, get_next_tick

# `Worker.seen_at` is updated at most this often, so that most claim requests write nothing.
_CONTACT_RECORD_INTERVAL = timedelta(seconds=30)
_OFFLINE_TIMEOUT = timedelta(minutes=2)


def list_site_workers(session: Session, site_ids: Sequence[int]) -> Sequence[Worker]:
    query = select(Worker).where(col(Worker.site_id).in_(site_ids))
    return session.exec(query.order_by(col(Worker.name))).all()


def find_worker(session: Session, site_id: int, name: str, *, takes_hidden: bool) -> Worker | None:
    """Return the site's worker named `name`. Dry-run workers have a separate namespace."""
    query = select(Worker).filter_by(site_id=site_id, name=name, takes_hidden=takes_hidden)
    return session.exec(query).first()


def is_contact_record_due(recorded_at: datetime | None, now: datetime) -> bool:
    return recorded_at is None or recorded_at + _CONTACT_RECORD_INTERVAL <= now


def record_worker_contact(worker: Worker, now: datetime) -> None:
    if is_contact_record_due(worker.seen_at, now):
        worker.seen_at = now


def record_declining_status(worker: Worker, *, is_declining: bool, now: datetime) -> None:
    """Record whether the worker declines hidden runs, effective at its next tick.

    A worker reports `is_declining` with its next claim, which it sends when its previous run ends.
    Publishing the change immediately would reveal when that run ended.
    """
    tick = get_next_tick(now, worker.hold_seconds)
    if is_declining:
        if not _is_visibly_declining(worker, now):
            worker.declines_from = tick
        worker.declines_until = None
    elif worker.declines_from and not worker.declines_until:
        worker.declines_until = tick


def _is_visibly_declining(worker: Worker, now: datetime) -> bool:
    has_started = worker.declines_from is not None and worker.declines_from <= now
    has_ended = worker.declines_until is not None and worker.declines_until <= now
    return has_started and not has_ended


def _list_accepted_run_kinds(worker: Worker) -> list[RunKind]:
    is_accepted = {RunKind.DRY: worker.takes_dry, RunKind.HIDDEN: worker.takes_hidden}
    return [kind for kind in RunKind if is_accepted[kind]]


def _get_last_worker_tick(worker: Worker, timestamp: datetime) -> datetime:
    return get_last_tick(timestamp, worker.hold_seconds if worker.takes_hidden else 0)


def _is_online(worker: Worker, now: datetime) -> bool:
    """Return whether the worker was online at its last tick.

    Busy and idle workers contact the server at different intervals. Comparing `seen_at` with `now`,
    instead of with the last tick, could therefore reveal when a run ended.
    """
    return (
        worker.seen_at is not None
        and worker.seen_at > _get_last_worker_tick(worker, now) - _OFFLINE_TIMEOUT
    )


def serialize_worker(worker: Worker, site: Site, now: datetime) -> WorkerPublic:
    is_online = _is_online(worker, now)
    return WorkerPublic(
        **worker.model_dump(include={"name", "slots", "gpus", "sandboxed"}),
        site=site.name,
        takes=_list_accepted_run_kinds(worker),
        online=is_online,
        declines_hidden=worker.takes_hidden and _is_visibly_declining(worker, now),
        last_seen_at=None
        if is_online or not worker.seen_at
        else _get_last_worker_tick(worker, worker.seen_at),
    )


def _filter_workers_for_version(workers: Sequence[Worker], version: DataVersion) -> list[Worker]:
    return [
        worker
        for worker in workers
        if worker.site_id == version.site_id and version.kind in _list_accepted_run_kinds(worker)
    ]


def _get_missing_capability_for_version(
    version_workers: Sequence[Worker], version: DataVersion, *, is_image: bool, gpu: bool
) -> str | None:
    site_name = version.site.name
    capable_workers = [
        worker
        for worker in version_workers
        if worker.sandboxed or (version.synthetic and not is_image)
    ]
    if version_workers and not capable_workers:
        return (
            f"The site {site_name} has no Docker engine for {version.kind} runs, so it runs only "
            "bundled models, and only on synthetic data."
        )
    if gpu and not any(worker.gpus for worker in capable_workers):
        return f"The site {site_name} has no worker with a GPU for {version.kind} runs."
    return None


def require_capable_workers(
    session: Session, data_versions: Sequence[DataVersion], *, is_image: bool, needs_gpu: bool
) -> None:
    """Raise ConflictError unless every data version's site has a worker that can run the model.

    Offline workers count. If a site has no worker yet for the version's kind of run, the check
    passes unless `needs_gpu` is set, and the run waits in the queue.
    """
    site_workers = list_site_workers(session, [version.site_id for version in data_versions])
    for version in data_versions:
        if reason := _get_missing_capability_for_version(
            _filter_workers_for_version(site_workers, version),
            version,
            is_image=is_image,
            gpu=needs_gpu,
        ):
            raise ConflictError(reason)


def get_missing_capability(workers: Sequence[Worker], run: Run) -> str | None:
    """Return why none of `workers` could execute `run`, or None."""
    version_workers = _filter_workers_for_version(workers, run.version)
    return _get_missing_capability_for_version(
        version_workers, run.version, is_image=bool(run.submission.image), gpu=run.gpu
    )


def get_blocked_reason(workers: Sequence[Worker], run: Run, now: datetime) -> str | None:
    """Return why a queued run cannot currently start, or None."""
    online_workers = [
        worker
        for worker in _filter_workers_for_version(workers, run.version)
        if _is_online(worker, now)
    ]
    if (reason := get_missing_capability(online_workers, run)) or online_workers:
        return reason
    return f"The site {run.version.site.name} has no worker online for {run.kind} runs."
