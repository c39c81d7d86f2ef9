"""`housecall team`: adds teams, and manages their status, tokens and members."""

from typing import Annotated

import typer

from housecall_cli.client.api import ApiClient
from housecall_cli.client.users import find_user_by_email
from housecall_cli.output.accounts import print_one_time_link
from housecall_cli.output.console import (
    ChallengeOption,
    JsonFlag,
    emit_result,
    print_stderr,
    print_stdout,
    print_table,
)
from housecall_core.errors import InputError
from housecall_core.schemas.accounts import Role, UserPublic
from housecall_core.schemas.teams import (
    MemberPublic,
    TeamCreate,
    TeamStatus,
    TeamWithMembers,
    TeamWithToken,
)
from housecall_core.validation import validate_input

app = typer.Typer()

SlugArgument = Annotated[str, typer.Argument(help="The team, as `housecall team list` shows it.")]
EmailArgument = Annotated[str, typer.Argument(help="The member's e-mail address.")]


def _print_team_token(team: TeamWithToken, server_url: str, *, as_json: bool) -> None:
    def print_text() -> None:
        print_stderr(f"The token of {team.name} ({team.slug}), which is shown only once:")
        print_stdout(team.token)
        print_stderr(f"The team logs in with: housecall login {server_url}")

    emit_result(team, print_text, as_json=as_json)


@app.command("add")
def add_team(
    name: Annotated[str, typer.Argument(help="The name to show on the leaderboard.")],
    challenge_name: ChallengeOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Add an approved team, whose code may run on the hidden data, and print its token."""
    new_team = validate_input(TeamCreate, {"name": name}, source="The team")
    with ApiClient.from_credentials(Role.ORGANIZER) as client:
        team = client.create_team(client.get_challenge(challenge_name).name, new_team)
    _print_team_token(team, client.server_url, as_json=as_json)


@app.command("token")
def replace_team_token(
    slug: SlugArgument, challenge_name: ChallengeOption = None, as_json: JsonFlag = False
) -> None:
    """Revoke all of a team's tokens, and print a new one."""
    with ApiClient.from_credentials(Role.ORGANIZER) as client:
        team = client.replace_team_token(client.get_challenge(challenge_name).name, slug)
    _print_team_token(team, client.server_url, as_json=as_json)


def _format_member(member: MemberPublic) -> str:
    verification = "" if member.email_verified else ", address not verified"
    return f"{member.name} <{member.email}>{verification}" + (
        "" if member.approved else ", awaits approval"
    )


@app.command("list")
def list_teams(challenge_name: ChallengeOption = None, as_json: JsonFlag = False) -> None:
    """List a challenge's teams, with their standing, their members and who awaits approval."""
    with ApiClient.from_credentials(Role.ORGANIZER) as client:
        teams = client.list_teams(client.get_challenge(challenge_name).name)
    rows = [
        [
            team.slug,
            team.name,
            f"{team.standing} baseline" if team.baseline else team.standing,
            "\n".join(map(_format_member, team.members)),
        ]
        for team in teams
    ]
    emit_result(
        {"teams": teams},
        lambda: print_table(["Slug", "Name", "Standing", "Members"], rows),
        as_json=as_json,
    )


def _set_team_status(
    status: TeamStatus, slug: str, challenge_name: str | None, *, as_json: bool
) -> None:
    with ApiClient.from_credentials(Role.ORGANIZER) as client:
        team = client.set_team_status(client.get_challenge(challenge_name).name, slug, status)
    emit_result(team, f"{team.name} is {team.standing}.", as_json=as_json)
    if status is TeamStatus.APPROVED:
        for member in team.members:
            member_state = (
                "can push and submit."
                if member.approved
                else "needs a separate approval. See `housecall team approve-member`."
            )
            print_stderr(f"{member.name} <{member.email}> {member_state}")


@app.command("approve")
def approve_team(
    slug: SlugArgument, challenge_name: ChallengeOption = None, as_json: JsonFlag = False
) -> None:
    """Approve a team and its creator, so that they can submit, or reinstate a disqualified team."""
    _set_team_status(TeamStatus.APPROVED, slug, challenge_name, as_json=as_json)


@app.command("unapprove")
def unapprove_team(
    slug: SlugArgument, challenge_name: ChallengeOption = None, as_json: JsonFlag = False
) -> None:
    """Withdraw a team's approval, and cancel its runs that require approval. Its scores stay."""
    _set_team_status(TeamStatus.PENDING, slug, challenge_name, as_json=as_json)


@app.command("disqualify")
def disqualify_team(
    slug: SlugArgument, challenge_name: ChallengeOption = None, as_json: JsonFlag = False
) -> None:
    """Remove a team from every leaderboard, cancel its runs and reject its new submissions."""
    _set_team_status(TeamStatus.DISQUALIFIED, slug, challenge_name, as_json=as_json)


@app.command("invite")
def invite_member(
    slug: SlugArgument, challenge_name: ChallengeOption = None, as_json: JsonFlag = False
) -> None:
    """Print a link with which one person can join the team. The new member needs approval."""
    with ApiClient.from_credentials(Role.ORGANIZER) as client:
        link = client.create_team_invitation(client.get_challenge(challenge_name).name, slug)
    print_one_time_link(client.build_link_url(link), link.expires_at, as_json=as_json)


def _get_team_and_member(
    client: ApiClient, challenge_name: str | None, email: str
) -> tuple[TeamWithMembers, UserPublic]:
    for team in client.list_teams(client.get_challenge(challenge_name).name):
        if member := find_user_by_email(team.members, email):
            return team, member
    raise InputError(f"{email} is in no team of this challenge. See `housecall team list`.")


def _set_member_approval(
    email: str, challenge_name: str | None, *, approved: bool, as_json: bool
) -> None:
    with ApiClient.from_credentials(Role.ORGANIZER) as client:
        team, member = _get_team_and_member(client, challenge_name, email)
        team = client.set_member_approval(team.challenge, team.slug, member.id, approved=approved)
    state = "approved" if approved else "not approved"
    message = f"{member.name} is {state} as a member of {team.name}, which is {team.standing}."
    emit_result(team, message, as_json=as_json)


@app.command("approve-member")
def approve_member(
    email: EmailArgument, challenge_name: ChallengeOption = None, as_json: JsonFlag = False
) -> None:
    """Approve a person who has joined a team, so that they have the team's rights."""
    _set_member_approval(email, challenge_name, approved=True, as_json=as_json)


@app.command("unapprove-member")
def unapprove_member(
    email: EmailArgument, challenge_name: ChallengeOption = None, as_json: JsonFlag = False
) -> None:
    """Withdraw a member's approval, and revoke any token from `team add` or `team token`."""
    _set_member_approval(email, challenge_name, approved=False, as_json=as_json)


@app.command("remove-member")
def remove_member(email: EmailArgument, challenge_name: ChallengeOption = None) -> None:
    """Remove a person from their team, and revoke each team token that the person may know."""
    with ApiClient.from_credentials(Role.ORGANIZER) as client:
        team, member = _get_team_and_member(client, challenge_name, email)
        client.remove_team_member(team.challenge, team.slug, member.id)
    print_stdout(f"Removed {member.name} from the team {team.name}.")
