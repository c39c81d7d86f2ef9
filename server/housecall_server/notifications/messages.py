"""The text of the server's e-mails."""

from housecall_core.schemas.submissions import DryRunPublic, HiddenRunPublic, SubmissionPublic
from housecall_core.schemas.teams import TeamWithMembers
from housecall_core.states import FAILURE_HINTS
from housecall_server.notifications.smtp import OutgoingEmail


def build_password_reset_email(recipient: str, reset_url: str) -> OutgoingEmail:
    body = (
        f"To choose a new password, open this link within two hours:\n\n{reset_url}\n\n"
        "If you did not ask for it, do nothing: your password stays as it is.\n"
    )
    return OutgoingEmail(recipient, "Reset your Housecall password", body)


def build_verification_email(recipient: str, link_path: str, public_url: str) -> OutgoingEmail:
    """Build the e-mail that carries a verification link.

    The e-mail omits the account's name. Anyone can register with the recipient's address, so the
    name may be an attacker's text.
    """
    body = (
        "To verify your e-mail address, open this link within a day, and sign in if asked:\n\n"
        f"{public_url}{link_path}\n\n"
        "If you did not register, someone else entered your address, and they cannot verify it. "
        f"To use the address yourself, reset the account's password at {public_url}/forgot\n"
    )
    return OutgoingEmail(recipient, "Verify your e-mail address for Housecall", body)


def build_team_approval_emails(team: TeamWithMembers, public_url: str) -> list[OutgoingEmail]:
    body = (
        f"Your team {team.name} is approved, so its submissions can now run on the hidden data.\n\n"
        f"{public_url}/challenges/{team.challenge}/start\n"
    )
    subject = f"[{team.challenge}] Your team is approved"
    return [
        OutgoingEmail(member.email, subject, body) for member in team.members if member.approved
    ]


def build_member_approval_email(
    recipient: str, team: TeamWithMembers, public_url: str
) -> OutgoingEmail:
    body = (
        f"You are approved as a member of {team.name}, so you can push and submit.\n\n"
        f"{public_url}/challenges/{team.challenge}/start\n"
    )
    return OutgoingEmail(recipient, f"[{team.challenge}] You are approved", body)


def build_run_result_email(
    recipient: str,
    submission: SubmissionPublic,
    run: DryRunPublic | HiddenRunPublic,
    public_url: str,
) -> OutgoingEmail:
    """Build a result e-mail from `submission` and `run`, which hold only what the team may see."""
    run_description = (
        "dry run" if isinstance(run, DryRunPublic) else f"run on {run.version} at {run.site}"
    )
    if run.reason:
        outcome, details = f"failed: {run.reason.replace('_', ' ')}", FAILURE_HINTS[run.reason]
    elif run.scores:
        outcome, details = "is scored", run.scores.format_scores()
    else:
        outcome, details = (
            "is scored",
            "The Ladder withholds this score, which is no clear improvement on your best.",
        )
    body = (
        f"Team: {submission.team}\n"
        f"Submission {submission.id}: its {run_description} {outcome}.\n\n{details}\n\n"
        f"{public_url}/submissions/{submission.id}\n\n"
        f"To stop these e-mails, see {public_url}/account\n"
    )
    return OutgoingEmail(
        recipient, f"[{submission.challenge}] Submission {submission.id} {outcome}", body
    )
