"""Creates, queries and cancels submissions."""

from datetime import UTC, datetime

from sqlmodel import Session, col, func, select

from housecall_core.challenge_spec import ChallengeSpec
from housecall_core.schemas.accounts import Role
from housecall_core.schemas.submissions import SubmissionCreate
from housecall_core.schemas.teams import TeamStatus
from housecall_core.states import RunKind
from housecall_server.accounts.principal import Principal
from housecall_server.challenges import data_versions
from housecall_server.errors import ConflictError, ForbiddenError, NotFoundError, QuotaExceededError
from housecall_server.models.challenges import Challenge, DataVersion
from housecall_server.models.runs import Run, Submission
from housecall_server.models.teams import Team
from housecall_server.runs import lifecycle, workers
from housecall_server.submissions import quota
from housecall_server.submissions.final_status import is_final_unsealed
from housecall_server.visibility import build_visibly_unfinished_filter

MAX_UNFINISHED_SUBMISSION_COUNT = 10  # per team, since dry runs have no quota


def get_reason_team_blocked(team: Team, *, dry_run_only: bool) -> str | None:
    """Return why the team's status does not allow a submission, or None if it does."""
    if team.standing is TeamStatus.APPROVED or (dry_run_only and team.can_make_dry_runs):
        return None
    if team.standing is TeamStatus.DISQUALIFIED:
        return f"The team {team.name} is disqualified."
    restriction = (
        "it can make only dry runs: submit with --dry-run-only."
        if team.can_make_dry_runs
        else "it cannot push or submit. `housecall test` runs a model on your own machine."
    )
    return f"The team {team.name} waits for an organizer's approval. Until then {restriction}"


def require_eligible_team_status(team: Team, *, dry_run_only: bool) -> None:
    if reason := get_reason_team_blocked(team, dry_run_only=dry_run_only):
        raise ForbiddenError(reason)


def require_submission_allowed(
    session: Session,
    team: Team,
    *,
    dry_run_only: bool,
    is_image: bool,
    needs_gpu: bool,
    time_limit_seconds: int | None,
    now: datetime,
) -> DataVersion:
    """Raise an HttpError unless the team may submit now. Return the version for the dry run."""
    require_eligible_team_status(team, dry_run_only=dry_run_only)
    challenge = team.challenge
    if needs_gpu and not challenge.spec.allow_gpu:
        raise ConflictError(f"{challenge.name} allows no GPU. Submit without --gpu.")
    if time_limit_seconds and time_limit_seconds > challenge.spec.limits.seconds:
        raise ConflictError(
            f"--time-limit can only lower the time limit of {challenge.name}: expected at most "
            f"{challenge.spec.limits.seconds} seconds, got {time_limit_seconds}."
        )
    dry_run_version = data_versions.find_dry_run_version(session, challenge)
    if dry_run_version is None:
        raise ConflictError(
            f"{challenge.name} is not open yet: its site has released no data for dry runs."
        )
    hidden_versions = (
        [] if dry_run_only else data_versions.list_current_versions(session, challenge, now)
    )
    if not dry_run_only and not team.baseline:
        _require_open_phase(challenge.spec, now)
        if is_final_unsealed(session, challenge):
            raise _build_challenge_closed_error(challenge.spec)
    if not dry_run_only and not hidden_versions:
        raise ConflictError(
            f"{challenge.name} has no hidden data now. Until it does, submit with --dry-run-only."
        )
    workers.require_capable_workers(
        session, [dry_run_version, *hidden_versions], is_image=is_image, needs_gpu=needs_gpu
    )
    if not team.baseline and not dry_run_only:
        quota.require_remaining_quota(session, team, now)
    unfinished_count_query = select(func.count(col(Run.submission_id).distinct())).join(Submission)
    unfinished_count_query = unfinished_count_query.where(
        Submission.team_id == team.id, build_visibly_unfinished_filter(now), ~col(Run.rerun)
    )
    if session.exec(unfinished_count_query).one() >= MAX_UNFINISHED_SUBMISSION_COUNT:
        raise QuotaExceededError(
            f"Your team has {MAX_UNFINISHED_SUBMISSION_COUNT} unfinished submissions. "
            "Wait for one to end, or cancel one."
        )
    return dry_run_version


def _require_open_phase(spec: ChallengeSpec, now: datetime) -> None:
    phase = spec.get_latest_phase(now)
    if not spec.phases or (phase and not phase.has_closed(now)):
        return
    for later_phase in spec.phases:
        if later_phase.opens and later_phase.opens > now and not later_phase.final:
            opens_at = later_phase.opens.astimezone(UTC)
            raise ConflictError(
                f"The phase {later_phase.name} opens at {opens_at:%Y-%m-%d %H:%M} UTC. "
                "Until then, submit with --dry-run-only."
            )
    raise _build_challenge_closed_error(spec)


def _build_challenge_closed_error(spec: ChallengeSpec) -> ConflictError:
    return ConflictError(f"{spec.name} has closed, and takes only dry runs: use --dry-run-only.")


def insert_and_enqueue_submission(
    session: Session,
    team: Team,
    request: SubmissionCreate,
    *,
    image_digest: str | None,
    now: datetime,
) -> Submission:
    """Create a submission and queue its dry run.

    If the team already has a submission with `request.key`, return that submission instead.
    """
    if request.key:
        duplicate_query = select(Submission).filter_by(team_id=team.id, key=request.key)
        if submission := session.exec(duplicate_query).first():
            return submission
    dry_run_version = require_submission_allowed(
        session,
        team,
        dry_run_only=request.dry_run_only,
        is_image=bool(image_digest),
        needs_gpu=request.gpu,
        time_limit_seconds=request.time_limit_seconds,
        now=now,
    )
    submission = Submission(
        team=team,
        key=request.key,
        image=image_digest,
        bundled_model=request.bundled_model,
        description=request.description,
        dry_run_only=request.dry_run_only,
        gpu=request.gpu,
        time_limit_seconds=request.time_limit_seconds,
        submitted_at=now,
        phase=data_versions.get_current_phase_name(team.challenge, now),
    )
    session.add(submission)
    session.flush()
    lifecycle.enqueue_run(session, submission, dry_run_version, now)
    return submission


def list_submission_runs(session: Session, principal: Principal, submission_id: int) -> list[Run]:
    """Return the submission's runs, oldest first, except those on sealed versions.

    Raise NotFoundError unless `principal` is the submission's team or one of its organizers.
    """
    query = select(Run).where(Run.submission_id == submission_id).order_by(col(Run.id))
    runs = [run for run in session.exec(query) if not run.version.sealed]
    team = runs[0].submission.team if runs else None
    if not team or not (
        principal.is_organizer_of(team.challenge_id) or team.id == principal.team_id
    ):
        raise NotFoundError(f"You have no submission {submission_id}.")
    return runs


def get_latest_dry_run(submission_runs: list[Run]) -> Run:
    """Return the last dry run. A submission has several if an organizer repeated its dry run."""
    return next(run for run in reversed(submission_runs) if run.kind is RunKind.DRY)


def cancel_submission_runs(
    session: Session, principal: Principal, submission_runs: list[Run], now: datetime
) -> None:
    """Cancel the unfinished runs. Only organizers cancel reruns, and nobody cancels a final run."""
    may_cancel_reruns = principal.role is Role.ORGANIZER
    run_ids = [
        run.id
        for run in submission_runs
        if not run.rerun or (may_cancel_reruns and not run.version.final)
    ]
    if not lifecycle.cancel_runs(session, col(Run.id).in_(run_ids), now):
        raise ConflictError(f"Submission {submission_runs[0].submission_id} has already ended.")


def list_latest_submission_ids(
    session: Session,
    principal: Principal,
    *,
    limit: int,
    before_id: int | None,
    challenge_name: str | None,
    team_slug: str | None,
) -> list[int]:
    query = select(Submission.id).join(Team).order_by(col(Submission.id).desc()).limit(limit)
    if before_id:
        query = query.where(Submission.id < before_id)
    if challenge_name:
        query = query.join(Challenge).where(Challenge.name == challenge_name)
    if team_slug:
        query = query.where(Team.slug == team_slug)
    if principal.role is not Role.ORGANIZER:
        query = query.where(Submission.team_id == principal.team_id)
    elif principal.challenge_id:
        query = query.where(Team.challenge_id == principal.challenge_id)
    return list(session.exec(query))
