"""Keeps a challenge's runs consistent with its data versions and phases, at each site."""

from datetime import datetime

from sqlalchemy import ColumnElement, true
from sqlalchemy.orm import aliased
from sqlmodel import Session, col, func, select

from housecall_core.states import RerunPolicy, RunKind, RunState
from housecall_server.challenges import data_versions
from housecall_server.errors import ConflictError
from housecall_server.models.challenges import Challenge, DataVersion
from housecall_server.models.runs import Run, Submission
from housecall_server.models.teams import Team
from housecall_server.phases import finals, selection
from housecall_server.runs import lifecycle


def reconcile_runs(session: Session, challenge: Challenge, now: datetime) -> None:
    """Queue the reruns and final runs that are due.

    This function derives the due runs from the database instead of reacting to events, so it is
    safe to call at any time. It acts only on state that is visible to participants, because the
    runs that it queues would otherwise reveal hidden state.
    """
    _undo_premature_rotations(session, challenge, now)
    finals.reopen_premature_final(session, challenge, now)
    for current_version in data_versions.list_current_versions(session, challenge, now):
        if _awaits_unsealing(session, challenge, current_version):
            continue
        # `score_count` can grow after the release of `current_version`, when a run that was still
        # in progress on an earlier version is scored.
        previously_scored_filter = selection.build_previously_scored_filter(
            challenge, current_version, now
        )
        score_count = session.exec(
            select(func.count()).select_from(Run).where(previously_scored_filter)
        ).one()
        if score_count != current_version.scores_seen:
            # `_undo_premature_rotations` cancels reruns and resets `scores_seen` to None. So if
            # `scores_seen` is None, cancelled reruns count as missing, and are queued again.
            is_new_selection = current_version.scores_seen is None
            current_version.scores_seen = score_count
            _enqueue_best_submission_reruns(
                session,
                challenge,
                current_version,
                previously_scored_filter,
                now,
                ~selection.build_cancelled_rerun_filter() if is_new_selection else true(),
            )
    finals.start_final_if_due(session, challenge, now)


def _awaits_unsealing(session: Session, challenge: Challenge, version: DataVersion) -> bool:
    """Return whether the reruns on `version` need the models of a final that is still sealed.

    Such reruns would reveal which finalists were scored, and roughly how well.
    """
    if version.rerun is not RerunPolicy.FROZEN:
        return False
    final_versions = data_versions.list_final_versions(session, challenge)
    final_version = data_versions.find_preceding_final(challenge, version, final_versions)
    return final_version is not None and final_version.sealed


def _undo_premature_rotations(session: Session, challenge: Challenge, now: datetime) -> None:
    """Cancel the unstarted reruns of each phase that has not opened at `now`.

    Such reruns exist if the server's clock jumped forward and was then corrected.
    """
    unopened_phase_names = selection.list_unopened_phase_names(challenge, now)
    if not unopened_phase_names:
        return
    for version in data_versions.list_data_versions(session, challenge):
        if version.phase in unopened_phase_names and version.scores_seen is not None:
            version.scores_seen = None
            lifecycle.cancel_runs(session, selection.build_unstarted_rerun_filter(version), now)


def _build_submission_filter(*conditions: ColumnElement[bool]) -> ColumnElement[bool]:
    return (
        select(Submission.id)
        .where(Submission.id == Run.submission_id, *conditions)
        .correlate(Run)
        .exists()
    )


def retarget_challenge_runs(session: Session, challenge: Challenge, now: datetime) -> None:
    """Move or cancel runs after a release or withdrawal. A started run keeps its data version."""
    is_challenge_version = col(DataVersion.challenge_id) == challenge.id
    is_first_run = selection.build_data_version_filter(is_challenge_version) & ~col(Run.rerun)
    is_dry = col(Run.kind) == RunKind.DRY
    if dry_run_version := data_versions.find_dry_run_version(session, challenge):
        lifecycle.retarget_unstarted_runs(session, is_first_run & is_dry, dry_run_version)
    for phase in [None, *(phase.name for phase in challenge.spec.phases if not phase.final)]:
        is_in_phase = col(Submission.phase) == phase
        target_versions = data_versions.list_phase_versions(session, challenge, phase)
        for target_version in target_versions:
            is_hidden_at_site = ~is_dry & (col(Run.site_id) == target_version.site_id)
            lifecycle.retarget_unstarted_runs(
                session,
                is_first_run & is_hidden_at_site & _build_submission_filter(is_in_phase),
                target_version,
            )
        if not target_versions:
            # The phase has no data version for hidden runs, so cancel the dry runs of the
            # submissions that need a hidden run.
            needs_hidden_run = _build_submission_filter(is_in_phase, ~col(Submission.dry_run_only))
            lifecycle.cancel_runs(session, is_first_run & is_dry & needs_hidden_run, now)
    is_withdrawn = selection.build_data_version_filter(
        is_challenge_version, col(DataVersion.withdrawn)
    )
    lifecycle.cancel_runs(session, is_withdrawn & (is_dry | (col(Run.attempt) == 0)), now)


def mark_version_withdrawn(
    session: Session, challenge: Challenge, version: DataVersion, now: datetime
) -> None:
    version.withdrawn = True
    for current_version in data_versions.list_current_versions(session, challenge, now):
        # `reconcile_runs` selects reruns only if `scores_seen` differs from the score count. The
        # withdrawal leaves that count unchanged, but may change which submission is a team's best.
        # So force a selection with -1, which differs from every count. None would force one too,
        # but would also requeue the reruns that an organizer cancelled.
        if current_version.scores_seen is not None and not version.for_dry_runs:
            current_version.scores_seen = -1
    retarget_challenge_runs(session, challenge, now)
    reconcile_runs(session, challenge, now)


def mark_version_purged(
    session: Session, challenge: Challenge, version: DataVersion, now: datetime
) -> None:
    """Mark an unused version as purged, so no new run uses it or the models trained on it."""
    spec = challenge.spec
    open_phase_names: list[str | None] = [
        phase.name for phase in spec.phases if not phase.final and not phase.has_closed(now)
    ]
    if not spec.phases:
        open_phase_names = [None]
    versions_in_use = [data_versions.find_dry_run_version(session, challenge)]
    for phase in open_phase_names:
        versions_in_use += data_versions.list_phase_versions(session, challenge, phase)
    awaits_final = version.final and not version.withdrawn and not version.has_final_started
    if version in versions_in_use or awaits_final:
        raise ConflictError(
            f"{version.name} is still in use. Release another, or withdraw it first."
        )
    training_run = aliased(Run)
    training_run_ids = select(training_run.id).where(training_run.version_id == version.id)
    dependent_runs_query = select(Run.id).where(
        col(Run.state).in_([RunState.QUEUED, RunState.RUNNING]),
        (col(Run.version_id) == version.id) | col(Run.model_run_id).in_(training_run_ids),
    )
    if session.exec(dependent_runs_query.limit(1)).first():
        raise ConflictError(f"Runs still need {version.name}. Try again when they have ended.")
    version.purged = True


def enqueue_missed_reruns(session: Session, team: Team, now: datetime) -> None:
    """Queue the reruns that a team missed, or that were cancelled, while it was not approved."""
    for current_version in data_versions.list_current_versions(session, team.challenge, now):
        if _awaits_unsealing(session, team.challenge, current_version):
            continue
        previously_scored_filter = selection.build_previously_scored_filter(
            team.challenge, current_version, now
        ) & (col(Submission.team_id) == team.id)
        _enqueue_best_submission_reruns(
            session,
            team.challenge,
            current_version,
            previously_scored_filter,
            now,
            ~selection.build_cancelled_rerun_filter(),
        )
    finals.enqueue_late_final_runs(session, team, now)


def _enqueue_best_submission_reruns(
    session: Session,
    challenge: Challenge,
    current_version: DataVersion,
    previously_scored_filter: ColumnElement[bool],
    now: datetime,
    *existing_run_filters: ColumnElement[bool],
) -> None:
    is_withdrawn = selection.build_data_version_filter(col(DataVersion.withdrawn))
    # A submission that used quota on a version that was later withdrawn is entitled to a rerun.
    entitled_filter = (
        previously_scored_filter
        & is_withdrawn
        & ~col(Run.rerun)
        & (col(Run.site_id) == current_version.site_id)
    )
    rerun_requests = [
        *selection.select_best_submissions(
            session, challenge, current_version, entitled_filter, now
        ).values()
    ]
    if current_version.rerun is not RerunPolicy.NONE:
        rerun_requests += selection.select_best_submissions(
            session, challenge, current_version, previously_scored_filter & ~is_withdrawn, now
        ).values()
    existing_runs_query = select(Run.submission_id).where(
        Run.version_id == current_version.id, *existing_run_filters
    )
    existing_submission_ids = set(session.exec(existing_runs_query))
    missing_requests = {
        request.submission_id: request
        for request in rerun_requests
        if request.submission_id not in existing_submission_ids
    }
    lifecycle.enqueue_reruns(session, current_version, sorted(missing_requests.values()))
