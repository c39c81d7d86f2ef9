"""The final phase, which scores one submission per team (the finalist) once at each site.

The results stay sealed until an organizer unseals them.
"""

from datetime import UTC, datetime

from sqlmodel import Session, col, func, select
from sqlmodel.sql.expression import SelectOfScalar

from housecall_core.challenge_spec import FinalistPolicy
from housecall_core.schemas.teams import TeamStatus
from housecall_core.states import FailureReason, RunKind
from housecall_server.challenges import data_versions
from housecall_server.challenges import repository as challenge_repository
from housecall_server.errors import ConflictError
from housecall_server.models.challenges import Challenge, DataVersion
from housecall_server.models.runs import Run, Score, Submission
from housecall_server.models.teams import Team
from housecall_server.phases import selection
from housecall_server.runs import lifecycle, workers
from housecall_server.submissions.final_status import is_final_unsealed
from housecall_server.visibility import (
    build_visibly_queued_filter,
    build_visibly_scored_filter,
    build_visibly_unfinished_filter,
)

_CHANCE_AUROC_MILLIONTHS = 500_000  # an AUROC of 0.5
_MAX_LISTED_SUBMISSION_COUNT = 10


def mark_submission_chosen(session: Session, submission: Submission, now: datetime) -> None:
    """Make `submission` its team's finalist, replacing any earlier choice."""
    phase = submission.team.challenge.spec.final_phase
    if phase is None:
        raise ConflictError("This challenge has no final phase, so there is nothing to choose.")
    if phase.finalists is FinalistPolicy.BEST_EVER:
        raise ConflictError(
            "This challenge's final takes each team's best AUROC on any data version."
        )
    if phase.has_closed(now) or is_final_unsealed(session, submission.team.challenge):
        raise ConflictError("The final phase has closed, so the choice can no longer change.")
    hidden_runs_query = select(Run.id).where(
        Run.submission_id == submission.id, Run.kind == RunKind.HIDDEN
    )
    if not session.exec(hidden_runs_query.where(build_visibly_scored_filter(now))).first():
        raise ConflictError(
            f"Submission {submission.id} has no score on a leaderboard, so it cannot be chosen."
        )
    for previous_choice in session.exec(
        select(Submission).filter_by(team_id=submission.team_id, chosen=True)
    ):
        previous_choice.chosen = False
    submission.chosen = True


def start_final_if_due(session: Session, challenge: Challenge, now: datetime) -> None:
    """Queue the finalists once the final phase has closed and all earlier runs have ended."""
    phase = challenge.spec.final_phase
    if not phase or not phase.has_closed(now):
        return
    due_versions = [
        version
        for version in data_versions.list_final_versions(session, challenge)
        if not version.has_final_started
    ]
    if (
        due_versions
        and not session.exec(_build_unfinished_submissions_query(challenge, now).limit(1)).first()
    ):
        for version in due_versions:
            finalists = _select_finalists(session, challenge, version, now)
            _start_final(session, version, list(finalists.values()), now)


def reopen_premature_final(session: Session, challenge: Challenge, now: datetime) -> None:
    """Undo the start of a final whose phase has not closed, which a wrong clock can cause.

    The finalists are selected again when the phase closes. Until that selection, runs that have
    started are kept, and stay sealed. Those runs may be valid: the final may have started at the
    correct time, and the clock may be behind at `now`.
    """
    phase = challenge.spec.final_phase
    if not phase or phase.has_closed(now):
        return
    for version in data_versions.list_final_versions(session, challenge):
        if version.has_final_started and not is_final_unsealed(session, challenge):
            version.scores_seen = None
            lifecycle.cancel_runs(session, selection.build_unstarted_rerun_filter(version), now)


def _start_final(
    session: Session, version: DataVersion, finalists: list[lifecycle.RerunRequest], now: datetime
) -> None:
    """Leave `version` with one run for each finalist, reusing the runs of a premature start.

    A premature start is one that `reopen_premature_final` has undone. No run can be queued on a
    purged version, so a purged version's final starts only if each finalist already has a run.
    """
    missing_finalists = {request.submission_id: request for request in finalists}
    runs_query = select(Run).where(Run.version_id == version.id, ~col(Run.cancelled))
    runs = session.exec(runs_query.order_by(col(Run.id).desc())).all()
    if version.purged and missing_finalists.keys() - {run.submission_id for run in runs}:
        return
    version.scores_seen = len(finalists)
    for run in runs:
        request = missing_finalists.get(run.submission_id)
        if request and (version.purged or request == _build_rerun_request(run)):
            del missing_finalists[run.submission_id]
        elif not lifecycle.cancel_runs(session, col(Run.id) == run.id, now):
            run.cancelled = True  # The run has ended, and nobody has seen its sealed result.
    lifecycle.enqueue_reruns(session, version, list(missing_finalists.values()))


def _build_rerun_request(run: Run) -> lifecycle.RerunRequest:
    return lifecycle.RerunRequest(run.submission_id, run.gpu, run.model_run_id)


def _build_unfinished_submissions_query(challenge: Challenge, now: datetime) -> SelectOfScalar[int]:
    """Select the submissions with an unfinished run. Each could still become its team's best."""
    return (
        select(Run.submission_id)
        .join(Submission)
        .where(
            selection.build_data_version_filter(
                DataVersion.challenge_id == challenge.id, ~col(DataVersion.final)
            ),
            build_visibly_unfinished_filter(now),
            ~col(Submission.dry_run_only),
        )
    )


def enqueue_late_final_runs(session: Session, team: Team, now: datetime) -> None:
    """Queue the final runs that `team` lacks.

    A team lacks a final run if it was not approved when the final started, or if that run was
    cancelled.
    """
    for version in data_versions.list_final_versions(session, team.challenge):
        if not version.has_final_started or version.purged:
            continue
        team_runs_query = select(Run.id).join(Submission).where(Submission.team_id == team.id)
        if session.exec(
            team_runs_query.where(
                Run.version_id == version.id, ~selection.build_cancelled_rerun_filter()
            )
        ).first():
            continue
        if request := _select_finalists(session, team.challenge, version, now).get(team.id):
            lifecycle.enqueue_reruns(session, version, [request])


def _select_finalists(
    session: Session, challenge: Challenge, version: DataVersion, now: datetime
) -> dict[int, lifecycle.RerunRequest]:
    run_filter = selection.build_previously_scored_filter(challenge, version, now)
    phase = challenge.spec.final_phase
    if phase and phase.finalists is FinalistPolicy.BEST_EVER:
        run_filter &= selection.build_data_version_filter(~col(DataVersion.withdrawn)) & (
            col(Score.auroc) > _CHANCE_AUROC_MILLIONTHS
        )
        best_submissions = selection.select_best_submissions(
            session, challenge, version, run_filter, now, across_versions=True
        )
        return {
            team_id: request._replace(model_run_id=None)
            for team_id, request in best_submissions.items()
        }
    best_submissions = selection.select_best_submissions(
        session, challenge, version, run_filter, now
    )
    return best_submissions | selection.select_best_submissions(
        session, challenge, version, run_filter & col(Submission.chosen), now
    )


def _list_final_versions_at_site(
    session: Session, challenge: Challenge, site_name: str | None
) -> list[DataVersion]:
    """Return the final version at `site_name`, or at every site if `site_name` is None."""
    site = (
        challenge_repository.get_challenge_site(session, challenge, site_name)
        if site_name
        else None
    )
    return [
        version
        for version in data_versions.list_final_versions(session, challenge)
        if not site or version.site_id == site.id
    ]


def retry_faulted_final_runs(session: Session, challenge: Challenge, site_name: str | None) -> int:
    """Requeue the final runs that a platform fault ended, and return how many were requeued."""
    retry_count = 0
    for version in _list_final_versions_at_site(session, challenge, site_name):
        runs_query = select(Run).where(Run.version_id == version.id).order_by(col(Run.id))
        latest_runs = {
            run.submission_id: run for run in session.exec(runs_query) if not run.cancelled
        }
        retry_requests = [
            _build_rerun_request(run)
            for run in latest_runs.values()
            if version.sealed and run.reason is FailureReason.PLATFORM_FAULT
            if run.submission.team.standing is TeamStatus.APPROVED
        ]
        lifecycle.enqueue_reruns(session, version, retry_requests)
        retry_count += len(retry_requests)
    return retry_count


def _find_unschedulable_runs(
    session: Session, versions: list[DataVersion], now: datetime
) -> dict[int, str]:
    """Return the reason, by run ID, for each run that no worker could execute even if online."""
    site_workers = workers.list_site_workers(session, [version.site_id for version in versions])
    queued_runs_query = select(Run).where(
        col(Run.version_id).in_([version.id for version in versions]),
        build_visibly_queued_filter(now),
        ~col(Run.cancelled),
    )
    return {
        run.id: missing_capability
        for run in session.exec(queued_runs_query)
        if (missing_capability := workers.get_missing_capability(site_workers, run))
    }


def cancel_unschedulable_runs(
    session: Session, challenge: Challenge, site_name: str | None, now: datetime
) -> None:
    unschedulable_runs = _find_unschedulable_runs(
        session, _list_final_versions_at_site(session, challenge, site_name), now
    )
    lifecycle.cancel_runs(session, col(Run.id).in_(unschedulable_runs), now)


def _get_reason_final_not_started(session: Session, challenge: Challenge, now: datetime) -> str:
    phase = challenge.spec.final_phase
    if phase is None or phase.closes is None:
        return f"{challenge.name} has no final phase."
    if not phase.has_closed(now):
        closes = phase.closes.astimezone(UTC)
        return f"The final phase is scored when it has closed, at {closes:%Y-%m-%d %H:%M} UTC."
    if unfinished_submission_ids := sorted(
        set(session.exec(_build_unfinished_submissions_query(challenge, now)))
    ):
        formatted_ids = ", ".join(
            map(str, unfinished_submission_ids[:_MAX_LISTED_SUBMISSION_COUNT])
        )
        if len(unfinished_submission_ids) > _MAX_LISTED_SUBMISSION_COUNT:
            formatted_ids += " and more"
        return (
            f"The final is scored when earlier runs have ended. Wait for these submissions, or "
            f"cancel them: {formatted_ids}."
        )
    for version in data_versions.list_final_versions(session, challenge):
        if version.purged and not version.has_final_started:
            return (
                f"The finalists changed after {version.name} was purged, so the site must release "
                f"the final's data again: housecall data release --phase {phase.name}"
            )
    return (
        "The final has not begun. It does within seconds of the site's release of its data: "
        f"housecall data release --phase {phase.name}"
    )


def unseal_final_versions(
    session: Session, challenge: Challenge, site_name: str | None, now: datetime
) -> list[DataVersion]:
    """Publish the final leaderboards, or raise ConflictError if any final run is outstanding."""
    versions = _list_final_versions_at_site(session, challenge, site_name)
    reopen_premature_final(session, challenge, now)
    if not versions or any(not version.has_final_started for version in versions):
        raise ConflictError(_get_reason_final_not_started(session, challenge, now))
    if unschedulable_runs := _find_unschedulable_runs(session, versions, now):
        raise ConflictError(
            f"{len(unschedulable_runs)} of the final runs cannot start. "
            f"{min(unschedulable_runs.values())} Add such a worker, or, "
            "to open the leaderboard without them, add --despite-faults."
        )
    unfinished_count_query = select(func.count()).where(
        col(Run.version_id).in_([version.id for version in versions]),
        build_visibly_unfinished_filter(now),
        ~col(Run.cancelled),
    )
    if unfinished_count := session.exec(unfinished_count_query).one():
        raise ConflictError(f"{unfinished_count} of the final runs have not ended yet.")
    for version in versions:
        version.sealed = False
    return versions
