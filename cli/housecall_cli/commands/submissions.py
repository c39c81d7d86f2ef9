"""The commands for existing submissions: status, logs, cancel, choose, rerun and refund."""

import sys
from typing import Annotated

import typer

from housecall_cli.client.api import ApiClient
from housecall_cli.client.polling import follow_submission
from housecall_cli.output.console import (
    JsonFlag,
    emit_result,
    print_stderr,
    strip_control_characters,
)
from housecall_cli.output.submissions import (
    format_run,
    print_submission,
    print_submissions_and_quota,
)
from housecall_core.schemas.accounts import Role
from housecall_core.schemas.submissions import SubmissionPublic
from housecall_core.states import RunState

SubmissionIdArgument = Annotated[
    int,
    typer.Argument(metavar="NUMBER", min=1, help="The submission, as `housecall status` lists it."),
]


def follow_and_print_submission(
    client: ApiClient, submission: SubmissionPublic, *, as_json: bool
) -> None:
    """Follow a submission until it ends. Exit with status 1 unless every site scored it."""
    print_stderr(f"Following submission {submission.id}. Ctrl-C stops following, but not the run.")
    submission = follow_submission(
        client, submission, log_sink=lambda text: print_stderr(text, end="", style="dim")
    )
    print_submission(submission, as_json=as_json)
    states = {submission.state, *(run.state for run in submission.hidden_runs if not run.rerun)}
    if states != {RunState.SCORED}:
        raise typer.Exit(1)


def show_status(
    submission_id: Annotated[
        int | None, typer.Argument(metavar="NUMBER", min=1, help="Show only this submission.")
    ] = None,
    follow: Annotated[
        bool,
        typer.Option(
            "--follow", help="Follow the submission, by default the latest, until it ends."
        ),
    ] = False,
    limit: Annotated[int, typer.Option(min=1, max=500, help="How many submissions to list.")] = 20,
    before_id: Annotated[
        int | None, typer.Option("--before", min=1, help="List submissions before this number.")
    ] = None,
    challenge_name: Annotated[
        str | None, typer.Option("--challenge", help="For organizers: list only this challenge.")
    ] = None,
    team_slug: Annotated[
        str | None,
        typer.Option("--team", help="For organizers: list only the team with this slug."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """List your latest submissions and the remaining quota, or show one submission."""
    with ApiClient.from_credentials(Role.TEAM, Role.ORGANIZER) as client:
        if follow:
            follow_and_print_submission(
                client, client.get_submission(submission_id), as_json=as_json
            )
            return
        if submission_id is not None:
            print_submission(client.get_submission(submission_id), as_json=as_json)
            return
        principal = client.get_principal()
        submissions = client.list_submissions(
            limit=limit, before_id=before_id, challenge_name=challenge_name, team_slug=team_slug
        )
    emit_result(
        principal.model_dump(mode="json") | {"submissions": submissions},
        lambda: print_submissions_and_quota(submissions, principal.quota or {}),
        as_json=as_json,
    )


def _write_log_text(text: str) -> None:
    sys.stdout.write(strip_control_characters(text))
    sys.stdout.flush()


def show_dry_run_log(
    submission_id: Annotated[
        int | None,
        typer.Argument(metavar="NUMBER", min=1, help="By default, the latest submission."),
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", help="Print new output until the dry run ends.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show a submission's dry-run log. A hidden run's log never leaves the site."""
    log_chunks: list[str] = []
    with ApiClient.from_credentials(Role.TEAM, Role.ORGANIZER) as client:
        submission = follow_submission(
            client,
            client.get_submission(submission_id),
            log_sink=log_chunks.append if as_json else _write_log_text,
            stop_condition=lambda submission: submission.dry_run.state.has_ended or not follow,
        )

    def explain_empty_log() -> None:
        if not submission.dry_run.log_pieces:
            print_stderr(f"There is no log. {format_run(submission.dry_run)}")

    emit_result(
        {"id": submission.id, "log": "".join(log_chunks)}, explain_empty_log, as_json=as_json
    )


def cancel_submission(submission_id: SubmissionIdArgument, as_json: JsonFlag = False) -> None:
    """Cancel a submission. It still counts against the quota if its hidden run has started."""
    with ApiClient.from_credentials(Role.TEAM, Role.ORGANIZER) as client:
        submission = client.cancel_submission(submission_id)
    print_submission(submission, as_json=as_json)


def choose_submission(submission_id: SubmissionIdArgument, as_json: JsonFlag = False) -> None:
    """Choose a scored submission for the final phase, instead of your best on the leaderboard."""
    with ApiClient.from_credentials(Role.TEAM, Role.ORGANIZER) as client:
        submission = client.choose_submission(submission_id)
    print_submission(submission, as_json=as_json)


def rerun_submission(
    submission_id: SubmissionIdArgument,
    site_name: Annotated[
        str | None, typer.Option("--site", help="The site to run at. By default, every site.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Run a submission on the current data, using no quota. A failed dry run is repeated first."""
    with ApiClient.from_credentials(Role.ORGANIZER) as client:
        submission = client.rerun_submission(submission_id, site_name=site_name)
    print_submission(submission, as_json=as_json)


def refund_submission(submission_id: SubmissionIdArgument, as_json: JsonFlag = False) -> None:
    """Stop counting a submission against its team's quota. Its scores are unchanged."""
    with ApiClient.from_credentials(Role.ORGANIZER) as client:
        submission = client.refund_submission(submission_id)
    emit_result(
        submission,
        f"Submission {submission.id} no longer counts against the quota of {submission.team}.",
        as_json=as_json,
    )
