"""`housecall submit`: builds, uploads and submits a model."""

import secrets
from typing import Annotated

import typer

from housecall_cli import docker_cli
from housecall_cli.client import registry
from housecall_cli.client.api import ApiClient
from housecall_cli.client.settings_loader import load_client_settings
from housecall_cli.commands.submissions import follow_and_print_submission
from housecall_cli.images.layer_export import select_platform
from housecall_cli.output.console import JsonFlag, print_stderr
from housecall_cli.output.submissions import print_submission
from housecall_core.errors import InputError
from housecall_core.schemas.accounts import Role
from housecall_core.schemas.submissions import SubmissionCreate
from housecall_core.validation import validate_input
from housecall_models import catalog


def submit_model(
    target: Annotated[
        str, typer.Argument(metavar="DIR|IMAGE", help="A directory to build, or an image.")
    ],
    description: Annotated[
        str,
        typer.Option(
            help="A description, which is public once the submission is on a leaderboard."
        ),
    ] = "",
    dry_run_only: Annotated[
        bool, typer.Option("--dry-run-only", help="Stop after the dry run, which uses no quota.")
    ] = False,
    gpu: Annotated[
        bool, typer.Option("--gpu", help="Run with a GPU, if the challenge allows it.")
    ] = False,
    time_limit_seconds: Annotated[
        int | None,
        typer.Option(
            "--time-limit",
            metavar="SECONDS",
            min=1,
            help="Lower the challenge's time limit for each stage, to get the result sooner.",
        ),
    ] = None,
    build_arguments: docker_cli.BuildArgumentsOption = None,
    is_pushed: Annotated[
        bool,
        typer.Option("--pushed", help="IMAGE was already pushed with docker, podman or skopeo."),
    ] = False,
    is_bundled: Annotated[
        bool,
        typer.Option("--bundled", help="For organizers: submit a bundled model as a baseline."),
    ] = False,
    challenge_name: Annotated[
        str | None,
        typer.Option(
            "--challenge", help="Needed with --bundled if the server has several challenges."
        ),
    ] = None,
    follow: Annotated[bool, typer.Option(help="Show the run's progress until it ends.")] = True,
    as_json: JsonFlag = False,
) -> None:
    """Build an image, upload the layers that the server lacks, submit it and follow its runs."""
    fields = {
        "bundled_model" if is_bundled else "image": target,
        "description": description,
        "dry_run_only": dry_run_only,
        "gpu": gpu,
        "time_limit_seconds": time_limit_seconds,
        "key": secrets.token_hex(16),
    }
    new_submission = validate_input(SubmissionCreate, fields, source="The submission")
    with ApiClient.from_credentials(Role.ORGANIZER if is_bundled else Role.TEAM) as client:
        if is_bundled:
            catalog.validate_model_name(target)
            challenge_name = client.get_challenge(challenge_name).name
        else:
            team = client.get_principal().team
            if team is None:
                raise InputError("Submitting an image needs a team's token.")
            challenge_name = challenge_name or team.challenge
            # Check for a rejection before the build and the upload, which can take minutes.
            client.check_can_submit(
                dry_run_only=dry_run_only, gpu=gpu, time_limit_seconds=time_limit_seconds
            )
            if not is_pushed:
                new_submission.image = _build_and_push_image(
                    client,
                    target,
                    build_arguments=build_arguments or [],
                    team_slug=team.slug,
                    platform=client.get_challenge(challenge_name).platform,
                )
        submission = client.create_submission(challenge_name, new_submission)
        if follow:
            follow_and_print_submission(client, submission, as_json=as_json)
        else:
            print_submission(submission, as_json=as_json)


def _build_and_push_image(
    client: ApiClient, target: str, *, build_arguments: list[str], team_slug: str, platform: str
) -> str:
    """Return the digest of the pushed image."""
    try:
        image_metadata = docker_cli.build_or_inspect_image(
            target,
            platform=platform,
            network=load_client_settings().build_network,
            log_sink=lambda line: print_stderr(line, end="", style="dim"),
            build_arguments=build_arguments,
        )
    except InputError, FileNotFoundError:
        if docker_cli.is_docker_available():
            raise
        raise InputError(
            "Submitting needs Docker, but no engine is reachable. Start Docker, or see --pushed."
        ) from None
    image = select_platform(image_metadata, platform)
    return registry.push_image(client, image, repository=f"{team_slug}/entry")
