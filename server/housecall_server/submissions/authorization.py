"""The authorization rules for pushing images, submitting, and opening a submission's page."""

from sqlmodel import Session

from housecall_core.schemas.accounts import Role
from housecall_core.schemas.submissions import SubmissionCreate
from housecall_server.accounts.authorization import require_team_id
from housecall_server.accounts.principal import Principal
from housecall_server.challenges import repository as challenge_repository
from housecall_server.challenges.authorization import get_challenge_as_organizer
from housecall_server.errors import ForbiddenError, NotFoundError
from housecall_server.infrastructure.unit_of_work import UnitOfWork
from housecall_server.models.accounts import Account
from housecall_server.models.runs import Submission
from housecall_server.models.teams import Team
from housecall_server.registry.service import RepositoryAccess
from housecall_server.submissions import repository as submission_repository
from housecall_server.teams import repository as team_repository
from housecall_server.teams.authorization import ChallengeAccess, get_challenge_access


def authorize_repository(
    unit_of_work: UnitOfWork, principal: Principal, repository_name: str
) -> RepositoryAccess:
    """Grant access to a repository in the namespace of a team that may submit dry runs."""
    team_id = require_team_id(principal)
    with unit_of_work.begin_read() as transaction:
        team = transaction.session.get_one(Team, team_id)
    submission_repository.require_eligible_team_status(team, dry_run_only=True)
    if repository_name.partition("/")[0] != team.slug:
        raise ForbiddenError(
            f"Your team's images are named {team.slug}/NAME, not {repository_name}."
        )
    return RepositoryAccess(team_id, repository_name)


def authorize_image_submission(
    session: Session, principal: Principal, challenge_name: str, request: SubmissionCreate
) -> Team:
    """Return the principal's team, if the team may submit an image to the challenge."""
    if principal.role is Role.ORGANIZER:
        get_challenge_as_organizer(session, principal, challenge_name)
        raise ForbiddenError("Organizers submit bundled models. An image needs a team's token.")
    team = _get_team_in_challenge(session, principal, challenge_name)
    if request.baseline:
        raise _build_organizer_only_error()
    submission_repository.require_eligible_team_status(team, dry_run_only=request.dry_run_only)
    return team


def authorize_baseline_submission(
    session: Session, principal: Principal, challenge_name: str, baseline_name: str
) -> Team:
    """Return the baseline's team, creating it if needed, if the principal is an organizer."""
    if principal.role is not Role.ORGANIZER:
        _get_team_in_challenge(session, principal, challenge_name)
        raise _build_organizer_only_error()
    challenge = get_challenge_as_organizer(session, principal, challenge_name)
    return team_repository.get_or_create_baseline_team(session, challenge, baseline_name)


def get_submission_access(
    unit_of_work: UnitOfWork, account: Account, submission_id: int
) -> tuple[ChallengeAccess, Principal]:
    """Return the account's roles in the submission's challenge, and the principal to act as.

    Another team's submission raises the same NotFoundError as one that does not exist.
    """
    with unit_of_work.begin_read() as transaction:
        submission = transaction.session.get(Submission, submission_id)
    if submission:
        access = get_challenge_access(unit_of_work, account, submission.team.challenge.name)
        if access.organizer_principal:
            return access, access.organizer_principal
        if access.team_slug == submission.team.slug:
            return access, access.require_member()
    raise NotFoundError(f"You have no submission {submission_id}.")


def _get_team_in_challenge(session: Session, principal: Principal, challenge_name: str) -> Team:
    team = session.get_one(Team, require_team_id(principal))
    if team.challenge.name != challenge_name:
        # An unknown challenge raises NotFoundError instead.
        challenge_repository.get_challenge(session, challenge_name)
        raise ForbiddenError(f"Your team is in {team.challenge.name}, not {challenge_name}.")
    return team


def _build_organizer_only_error() -> ForbiddenError:
    return ForbiddenError("Only an organizer may submit a bundled model or a baseline.")
