"""The organizers' overview of a challenge's data versions, queue and workers.

The overview shows each run in the state that participants see. For a held run, that state can lag
behind the actual state.
"""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime

from sqlmodel import Session, col, func, select

from housecall_core.schemas.overview import ChallengeOverview, DataVersionStatus, QueuedRun
from housecall_core.states import RunKind, RunState
from housecall_server.challenges import data_versions
from housecall_server.challenges import repository as challenge_repository
from housecall_server.models.challenges import Challenge, Worker
from housecall_server.models.runs import Run
from housecall_server.runs import queue as run_queue
from housecall_server.runs import workers
from housecall_server.visibility import (
    build_visible_state_column,
    build_visibly_queued_filter,
    build_visibly_unfinished_filter,
    get_visible_state,
)


def build_challenge_overview(
    session: Session, challenge: Challenge, *, limit: int, now: datetime
) -> ChallengeOverview:
    released_versions = data_versions.list_data_versions(session, challenge)
    current_versions = [
        data_versions.find_dry_run_version(session, challenge),
        *data_versions.list_current_versions(session, challenge, now),
    ]
    is_unsealed = col(Run.version_id).in_(
        [version.id for version in released_versions if not version.sealed]
    )
    visible_states = (
        select(Run.version_id, build_visible_state_column(now).label("state"))
        .where(is_unsealed)
        .subquery()
    )
    run_counts: dict[int, dict[RunState, int]] = defaultdict(lambda: dict.fromkeys(RunState, 0))
    counts_query = select(
        visible_states.c.version_id, visible_states.c.state, func.count()
    ).group_by(*visible_states.c)
    for version_id, state, count in session.exec(counts_query):
        run_counts[version_id][RunState(state)] = count
    sites = challenge_repository.list_challenge_sites(session, challenge)
    site_workers = workers.list_site_workers(session, [site.id for site in sites])
    queue_query = (
        select(Run)
        .where(is_unsealed, build_visibly_unfinished_filter(now))
        .order_by(build_visibly_queued_filter(now), *run_queue.QUEUE_ORDER)
        .limit(limit)
    )
    return ChallengeOverview(
        challenge=challenge.name,
        versions=[
            DataVersionStatus(
                **version.model_dump(include=set(DataVersionStatus.model_fields)),
                site=version.site.name,
                current=version in current_versions,
                runs=None if version.sealed else run_counts[version.id],
            )
            for version in released_versions
        ],
        queue=[_serialize_queued_run(run, site_workers, now) for run in session.exec(queue_query)],
        unfinished=sum(
            state_counts[RunState.QUEUED] + state_counts[RunState.RUNNING]
            for state_counts in run_counts.values()
        ),
        workers=[
            workers.serialize_worker(worker, site, now)
            for site in sites
            for worker in site_workers
            if worker.site_id == site.id
        ],
    )


def _serialize_queued_run(run: Run, site_workers: Sequence[Worker], now: datetime) -> QueuedRun:
    state, team = get_visible_state(run, now), run.submission.team
    is_worker_visible = run.kind is RunKind.DRY and state is RunState.RUNNING
    return QueuedRun(
        submission=run.submission_id,
        team=team.name,
        team_slug=team.slug,
        submitted_at=run.submission.submitted_at,
        kind=run.kind,
        site=run.version.site.name,
        version=run.version.name,
        state=state,
        gpu=run.gpu,
        rerun=run.rerun,
        cancelling=run.cancelled,
        obstacle=workers.get_blocked_reason(site_workers, run, now)
        if state is RunState.QUEUED
        else None,
        worker=next(
            (
                worker.name
                for worker in site_workers
                if is_worker_visible and worker.id == run.worker_id
            ),
            None,
        ),
    )
