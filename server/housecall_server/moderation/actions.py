"""Organizers' actions on teams and runs.

An action's outcome depends only on run state that the team can already see, so the outcome reveals
nothing about a held run.
"""

from datetime import datetime

from sqlmodel import Session, col, select

from housecall_core.schemas.teams import TeamStatus
from housecall_core.states import RunKind, RunState
from housecall_server.audit import listeners
from housecall_server.challenges import data_versions
from housecall_server.challenges import repository as challenge_repository
from housecall_server.errors import ConflictError
from housecall_server.models.runs import Run, Submission
from housecall_server.models.teams import Team
from housecall_server.phases import rotation
from housecall_server.registry import images
from housecall_server.runs import lifecycle
from housecall_server.submissions import repository as submission_repository
from housecall_server.visibility import get_visible_state


def apply_team_status(session: Session, team: Team, status: TeamStatus, now: datetime) -> None:
    """Set the team's status, and cancel or queue runs accordingly.

    When a team is approved again, its reruns and its final run are queued again. Its cancelled
    submissions stay cancelled.
    """
    if team.standing is status:
        return
    team.standing = status
    if status is TeamStatus.APPROVED:
        rotation.enqueue_missed_reruns(session, team, now)
    else:
        cancelled_submission_ids = select(Submission.id).where(Submission.team_id == team.id)
        if team.can_make_dry_runs:
            cancelled_submission_ids = cancelled_submission_ids.where(~col(Submission.dry_run_only))
        lifecycle.cancel_runs(session, col(Run.submission_id).in_(cancelled_submission_ids), now)
    # The status decides whether the team's scores count, so a change of status can make reruns due.
    rotation.reconcile_runs(session, team.challenge, now)


def enqueue_submission_rerun(
    session: Session, submission_runs: list[Run], site_name: str | None, now: datetime
) -> None:
    """Rerun a submission on the current data versions, which never include a final version."""
    submission = submission_runs[0].submission
    challenge = submission.team.challenge
    submission_repository.require_eligible_team_status(
        submission.team, dry_run_only=submission.dry_run_only
    )
    images.require_image_stored(session, submission)
    site = (
        challenge_repository.get_challenge_site(session, challenge, site_name)
        if site_name
        else None
    )
    relevant_runs = [
        run
        for run in submission_runs
        if not site or run.kind is RunKind.DRY or run.site_id == site.id
    ]
    if not all(get_visible_state(run, now).has_ended for run in relevant_runs):
        raise ConflictError(f"Submission {submission.id} has a run that has not ended yet.")
    listeners.record_audit_event(
        session, "submission.rerun", {"id": submission.id, "site": site_name}
    )
    has_passed_dry_run = (
        get_visible_state(submission_repository.get_latest_dry_run(submission_runs), now)
        is RunState.SCORED
    )
    if submission.dry_run_only or not has_passed_dry_run:
        if site and not submission.dry_run_only and len(challenge.spec.site_names) > 1:
            raise ConflictError(
                f"Submission {submission.id} must repeat its dry run, and then goes to every site. "
                "Name no site."
            )
        _repeat_dry_run(session, submission, now)
        return
    scored_runs = [run for run in relevant_runs if get_visible_state(run, now) is RunState.SCORED]
    # Reject the rerun if, on some data version, the Ladder withheld all of the submission's scores.
    if {run.version_id for run in scored_runs} - {
        run.version_id for run in scored_runs if not run.withheld
    }:
        raise ConflictError(
            f"The Ladder withheld a score of submission {submission.id}, and a rerun could show it."
        )
    current_versions = data_versions.list_current_versions(session, challenge, now)
    target_versions = [
        version for version in current_versions if not site or version.site_id == site.id
    ]
    if not target_versions:
        raise ConflictError(f"{challenge.name} has no current hidden data to run it on.")
    for version in target_versions:
        lifecycle.enqueue_reruns(
            session, version, [lifecycle.RerunRequest(submission.id, submission.gpu)]
        )


def _repeat_dry_run(session: Session, submission: Submission, now: datetime) -> None:
    """Queue another dry run.

    If the submission's first dry run failed, its quota was refunded at that time. The hidden runs
    that follow the new dry run therefore use no quota.
    """
    challenge = submission.team.challenge
    if (dry_run_version := data_versions.find_dry_run_version(session, challenge)) is None:
        raise ConflictError(f"{challenge.name} has no data for dry runs.")
    lifecycle.enqueue_run(session, submission, dry_run_version, now)


def mark_submission_refunded(submission: Submission, now: datetime) -> None:
    if not submission.is_counted_against_quota(now):
        raise ConflictError(f"Submission {submission.id} does not count against its team's quota.")
    submission.refunded_at = now
