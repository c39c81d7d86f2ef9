"""The use cases in which organizers act on teams, runs and the final leaderboard."""

from functools import partial

from sqlmodel import Session

from housecall_core.schemas.accounts import Role
from housecall_core.schemas.leaderboards import Leaderboard
from housecall_core.schemas.overview import ChallengeOverview
from housecall_core.schemas.submissions import SubmissionPublic
from housecall_core.schemas.teams import TeamStatus, TeamWithMembers
from housecall_server.accounts.authorization import require_role
from housecall_server.accounts.principal import Principal
from housecall_server.challenges.authorization import get_challenge_as_organizer
from housecall_server.errors import ConflictError
from housecall_server.infrastructure.cache import TickAlignedCache
from housecall_server.infrastructure.unit_of_work import DeferTask, UnitOfWork
from housecall_server.leaderboards import ranking
from housecall_server.models.accounts import Member
from housecall_server.models.runs import Run
from housecall_server.moderation import actions, overview
from housecall_server.notifications import messages
from housecall_server.notifications.smtp import SmtpMailer
from housecall_server.phases import finals
from housecall_server.runs.service import notify_workers_of_queued_runs
from housecall_server.submissions import serializers
from housecall_server.submissions.service import list_authorized_runs
from housecall_server.teams import members
from housecall_server.teams import repository as team_repository

DEFAULT_QUEUE_LIMIT = 50


def get_challenge_overview(
    unit_of_work: UnitOfWork,
    principal: Principal,
    challenge_name: str,
    *,
    queue_limit: int = DEFAULT_QUEUE_LIMIT,
) -> ChallengeOverview:
    """Return the data versions, the workers and the first `queue_limit` unfinished runs."""
    with unit_of_work.begin_read() as transaction:
        challenge = get_challenge_as_organizer(transaction.session, principal, challenge_name)
        return overview.build_challenge_overview(
            transaction.session, challenge, limit=queue_limit, now=transaction.now
        )


def set_team_status(
    unit_of_work: UnitOfWork,
    principal: Principal,
    mailer: SmtpMailer,
    defer_task: DeferTask,
    *,
    challenge_name: str,
    team_slug: str,
    status: TeamStatus,
) -> TeamWithMembers:
    """Set the status of a team or baseline. A newly approved team's members get an e-mail.

    The approval of a team does not approve its waiting members.
    """
    with unit_of_work.begin_write() as transaction:
        session = transaction.session
        challenge = get_challenge_as_organizer(session, principal, challenge_name)
        team = team_repository.get_team(session, challenge, team_slug, include_baselines=True)
        is_newly_approved = status is TeamStatus.APPROVED and team.standing is not status
        if is_newly_approved:
            for member in members.list_team_members(session, team):
                if member.approved:
                    _require_verified_member(member, mailer)
        actions.apply_team_status(session, team, status, transaction.now)
        team_details = members.build_team_details(session, [team])[0]
        notify_workers_of_queued_runs(transaction)
    if is_newly_approved:
        emails = messages.build_team_approval_emails(team_details, mailer.public_url)
        defer_task(partial(mailer.send_emails, *emails))
    return team_details


def set_member_approval(
    unit_of_work: UnitOfWork,
    principal: Principal,
    mailer: SmtpMailer,
    defer_task: DeferTask,
    *,
    challenge_name: str,
    team_slug: str,
    account_id: int,
    approved: bool,
) -> TeamWithMembers:
    """Give a member the team's rights, or withdraw those rights.

    A newly approved member gets an e-mail if the team is approved too.
    """
    with unit_of_work.begin_write() as transaction:
        session = transaction.session
        challenge = get_challenge_as_organizer(session, principal, challenge_name)
        team = team_repository.get_team(session, challenge, team_slug)
        member = members.get_team_member(session, team, account_id)
        is_newly_approved = approved and not member.approved
        if is_newly_approved:
            _require_verified_member(member, mailer)
            member.approved = True
        elif not approved:
            members.withdraw_member_approval(session, member)
        team_details = members.build_team_details(session, [team])[0]
    if is_newly_approved and team_details.standing is TeamStatus.APPROVED:
        email = messages.build_member_approval_email(
            member.account.email, team_details, mailer.public_url
        )
        defer_task(partial(mailer.send_emails, email))
    return team_details


def _require_verified_member(member: Member, mailer: SmtpMailer) -> None:
    if mailer.is_configured and not member.account.email_verified:
        raise ConflictError(
            f"The address {member.account.email} is not verified, so its account cannot be "
            "approved. The member can request a verification link on their account's page. To "
            "approve a team without this member, first unapprove or remove the member."
        )


def rerun_submission(
    unit_of_work: UnitOfWork, principal: Principal, submission_id: int, site_name: str | None = None
) -> SubmissionPublic:
    """Queue a rerun, free of quota, at one site or at every site."""
    with unit_of_work.begin_write() as transaction:
        session, now = transaction.session, transaction.now
        earlier_runs = _list_runs_as_organizer(session, principal, submission_id)
        actions.enqueue_submission_rerun(session, earlier_runs, site_name, now)
        notify_workers_of_queued_runs(transaction)
        transaction.notify_subscribers_after_commit(submission_id)
        all_runs = _list_runs_as_organizer(session, principal, submission_id)
        return serializers.serialize_submission(session, all_runs, now)


def refund_submission(
    unit_of_work: UnitOfWork, principal: Principal, submission_id: int
) -> SubmissionPublic:
    """Stop counting the submission against its team's quota. Its scores remain."""
    with unit_of_work.begin_write() as transaction:
        runs = _list_runs_as_organizer(transaction.session, principal, submission_id)
        actions.mark_submission_refunded(runs[0].submission, transaction.now)
        return serializers.serialize_submission(transaction.session, runs, transaction.now)


def unseal_final_leaderboards(
    unit_of_work: UnitOfWork,
    principal: Principal,
    cache: TickAlignedCache,
    challenge_name: str,
    *,
    site_name: str | None,
    despite_faults: bool,
) -> Leaderboard:
    """Unseal the final at `site_name`, or at every site with final data if `site_name` is None.

    Return the leaderboard of the first of those sites. If any final runs failed with a platform
    fault and `despite_faults` is not set, queue those runs again and raise ConflictError instead.
    """
    if not despite_faults:
        # The retries need their own transaction, because raising ConflictError inside that
        # transaction would roll them back.
        with unit_of_work.begin_write() as transaction:
            challenge = get_challenge_as_organizer(transaction.session, principal, challenge_name)
            retry_count = finals.retry_faulted_final_runs(transaction.session, challenge, site_name)
        if retry_count:
            raise ConflictError(
                f"{retry_count} of the final runs had platform faults, and are queued again. See "
                "the worker's log. To open the leaderboard without them, add --despite-faults."
            )
    with unit_of_work.begin_write() as transaction:
        session, now = transaction.session, transaction.now
        challenge = get_challenge_as_organizer(session, principal, challenge_name)
        if despite_faults:
            finals.cancel_unschedulable_runs(session, challenge, site_name, now)
        version = finals.unseal_final_versions(session, challenge, site_name, now)[0]
        return ranking.get_leaderboard(
            session,
            challenge,
            version_name=version.name,
            site_name=version.site.name,
            now=now,
            cache=cache,
        )


def _list_runs_as_organizer(
    session: Session, principal: Principal, submission_id: int
) -> list[Run]:
    require_role(principal, Role.ORGANIZER)
    return list_authorized_runs(session, principal, submission_id)
