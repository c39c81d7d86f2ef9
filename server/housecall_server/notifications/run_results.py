"""E-mails teams their run results, once those results are visible and never earlier."""

from datetime import datetime, timedelta

from sqlalchemy import or_
from sqlmodel import Session, col, select

from housecall_core.schemas.accounts import Role
from housecall_core.states import RunKind, RunState
from housecall_server.accounts.principal import Principal
from housecall_server.infrastructure.database import Database
from housecall_server.models.accounts import RunNotification
from housecall_server.models.challenges import DataVersion
from housecall_server.models.runs import Run
from housecall_server.notifications import messages
from housecall_server.notifications.smtp import OutgoingEmail, SmtpMailer
from housecall_server.submissions import repository as submission_repository
from housecall_server.submissions import serializers
from housecall_server.teams import members

POLL_INTERVAL_SECONDS = 5
# Without a maximum age, configuring SMTP would send an e-mail for every past run.
_MAX_NOTIFICATION_AGE = timedelta(days=1)
_RUN_BATCH_SIZE = 100


def _list_unnotified_runs(session: Session, now: datetime) -> list[Run]:
    is_notifiable = or_(col(Run.kind) == RunKind.HIDDEN, col(Run.state) == RunState.FAILED)
    query = (
        select(Run)
        .join(DataVersion)
        .where(
            col(Run.shown_ended_at).between(now - _MAX_NOTIFICATION_AGE, now),
            ~col(DataVersion.final),
        )
        .where(
            is_notifiable, ~col(Run.cancelled), col(Run.id).not_in(select(RunNotification.run_id))
        )
    )
    # Order by ID. Otherwise the order of the e-mails could reveal the order in which the runs
    # actually ended.
    return list(session.exec(query.order_by(col(Run.id)).limit(_RUN_BATCH_SIZE)))


def _build_run_emails(
    session: Session, run: Run, public_url: str, now: datetime
) -> list[OutgoingEmail]:
    team = run.submission.team
    team_principal = Principal(role=Role.TEAM, audit_label="mail", team_id=team.id)
    submission = serializers.serialize_submission(
        session,
        submission_repository.list_submission_runs(session, team_principal, run.submission_id),
        now,
    )
    site_and_version = run.version.site.name, run.version.name
    hidden_runs = [
        public_run
        for public_run in submission.hidden_runs
        if (public_run.site, public_run.version) == site_and_version
    ]
    public_run = hidden_runs[-1] if hidden_runs else submission.dry_run
    if public_run.state not in (RunState.SCORED, RunState.FAILED):
        return []  # The submission is being run again.
    accounts = [
        member.account for member in members.list_team_members(session, team) if member.approved
    ]
    return [
        messages.build_run_result_email(account.email, submission, public_run, public_url)
        for account in accounts
        if account.wants_results
    ]


def send_pending_result_emails(database: Database, mailer: SmtpMailer, now: datetime) -> None:
    """Send the e-mails that are due. After an SMTP failure, the rest wait for the next call."""
    with database.open_read_session() as session:
        emails_by_run_id = {
            run.id: _build_run_emails(session, run, mailer.public_url, now)
            for run in _list_unnotified_runs(session, now)
        }
    for run_id, emails in emails_by_run_id.items():
        if not mailer.send_emails(*emails):
            return
        with database.open_write_session() as session:
            session.merge(RunNotification(run_id=run_id))
