"""`housecall data list`, `show`, `withdraw` and `purge`: manage the data versions of a site."""

import sys
from typing import Annotated

import typer

from housecall_cli.output.console import ChallengeOption, JsonFlag, emit_result
from housecall_cli.output.data_versions import (
    print_version_details,
    print_version_table,
    serialize_version_details,
    serialize_version_status,
)
from housecall_cli.site_context import open_site
from housecall_worker.releases import catalog, retirement

VersionNameArgument = Annotated[
    str, typer.Argument(metavar="VERSION", help="See `housecall data list`.")
]
YesFlag = Annotated[bool, typer.Option("--yes", help="Do not ask for confirmation.")]


def list_versions(challenge_name: ChallengeOption = None, as_json: JsonFlag = False) -> None:
    """List the data versions that this site has released."""
    with open_site() as site:
        challenge = site.fetch_challenge(challenge_name)
        statuses = catalog.list_version_statuses(
            site.store,
            challenge.name,
            current_version_name=site.fetch_current_version_name(challenge.name),
        )
    rows = [serialize_version_status(status) for status in statuses]
    emit_result(
        {"versions": rows}, lambda: print_version_table(rows, challenge.name), as_json=as_json
    )


def show_version(
    version_name: VersionNameArgument,
    challenge_name: ChallengeOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Show how a data version was made: its question, as-of date, attrition and source files."""
    with open_site() as site:
        challenge = site.fetch_challenge(challenge_name)
        version = catalog.get_released_version(site.store, challenge.name, version_name)
    emit_result(
        serialize_version_details(version), lambda: print_version_details(version), as_json=as_json
    )


def withdraw_version(
    version_name: VersionNameArgument,
    challenge_name: ChallengeOption = None,
    skip_confirmation: YesFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Permanently stop using a data version. The previous version becomes current again."""
    with open_site() as site:
        challenge = site.fetch_challenge(challenge_name)
        version = catalog.get_released_version(site.store, challenge.name, version_name)
        if not skip_confirmation and sys.stdin.isatty():
            typer.confirm(f"Permanently withdraw {version_name}?", abort=True, err=True)
        retirement.withdraw_version(site.server_client, challenge.name, version)
        current_version_name = site.fetch_current_version_name(challenge.name)
    emit_result(
        {"withdrawn": version_name, "current_version": current_version_name},
        f"{version_name} is withdrawn. {current_version_name or 'No version'} is current.",
        as_json=as_json,
    )


def purge_version(
    version_name: VersionNameArgument,
    challenge_name: ChallengeOption = None,
    skip_confirmation: YesFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Delete a version's tables, labels, predictions, models and logs, but not its leaderboard."""
    with open_site() as site:
        challenge = site.fetch_challenge(challenge_name)
        version = catalog.get_released_version(site.store, challenge.name, version_name)
        if not skip_confirmation:
            typer.confirm(
                f"Permanently delete the patient data of {version_name}?", abort=True, err=True
            )
        retirement.purge_version(site.store, site.server_client, challenge.name, version)
    emit_result(
        {"purged": version_name},
        f"The patient data of {version_name} is deleted. Its scores stay.",
        as_json=as_json,
    )
