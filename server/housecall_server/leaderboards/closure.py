"""Decides whether a leaderboard is closed, which means that it takes no more runs.

Only an organizer or a site can reopen a closed leaderboard, for example by extending a phase or by
withdrawing a later data version. The decision uses only state that participants can already see.
"""

from datetime import datetime

from sqlmodel import Session, col, func, select

from housecall_core.states import RunKind
from housecall_server.challenges import data_versions
from housecall_server.models.challenges import Challenge, DataVersion
from housecall_server.models.runs import Run, Submission
from housecall_server.phases import selection
from housecall_server.visibility import build_visibly_unfinished_filter


def is_leaderboard_closed(
    session: Session, challenge: Challenge, version: DataVersion, now: datetime
) -> bool:
    """Return whether every run on `version` has ended, and no team can cause a new run on it."""

    def is_used_by_any_phase(phase_names: set[str | None]) -> bool:
        return any(
            version in data_versions.list_phase_versions(session, challenge, phase_name)
            for phase_name in phase_names
        )

    phases = challenge.spec.phases
    open_phase_names: set[str | None] = {
        phase.name for phase in phases if not phase.final and not phase.has_closed(now)
    }
    if is_used_by_any_phase(open_phase_names if phases else {None}):
        return False
    unfinished_runs = session.exec(
        select(Run.version_id, Run.kind, Submission.phase, DataVersion.final)
        .join(Submission)
        .join(DataVersion)
        .where(DataVersion.challenge_id == challenge.id, ~col(Submission.dry_run_only))
        .where(build_visibly_unfinished_filter(now), ~col(Run.cancelled))
        .distinct()
    ).all()
    if any(version_id == version.id for version_id, _, _, _ in unfinished_runs):
        return False
    # A dry run that passes is followed by hidden runs in its submission's phase.
    if is_used_by_any_phase(
        {phase for _, kind, phase, _ in unfinished_runs if kind is RunKind.DRY}
    ):
        return False
    if version not in data_versions.list_current_versions(session, challenge, now):
        return True
    # A new score on another data version can cause a rerun on a current version. `scores_seen` is
    # the number of such scores when reruns were last queued, so it differs from `score_count` until
    # the sweeper has processed the new score.
    score_count = session.exec(
        select(func.count())
        .select_from(Run)
        .where(selection.build_previously_scored_filter(challenge, version, now))
    ).one()
    return score_count == version.scores_seen and all(is_final for *_, is_final in unfinished_runs)
