"""`housecall backup` and `housecall restore`."""

from pathlib import Path
from typing import Annotated

import typer

from housecall_cli.options import SiteFlag, require_server_extra
from housecall_cli.output.backups import open_backup_progress, print_backup_summary
from housecall_cli.output.console import JsonFlag
from housecall_cli.settings import load_settings
from housecall_core.backup_archive import verify_backup
from housecall_worker.store.backup import back_up_site, restore_site


def create_backup(
    backup_directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="A new directory for the backup.")
    ],
    use_site: SiteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Back up the server or the site store on this machine. Either may be running."""
    settings = load_settings()
    with open_backup_progress() as on_progress:
        if use_site:
            manifest = back_up_site(
                settings.store_directory, backup_directory, on_progress=on_progress
            )
        else:
            # Imported here, because a site does not install the server's dependencies.
            with require_server_extra():
                from housecall_server.backups.service import back_up_server
            manifest = back_up_server(settings, backup_directory, on_progress=on_progress)
    print_backup_summary(manifest, backup_directory, outcome="is in", as_json=as_json)


def restore_backup(
    backup_directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="A directory that `housecall backup` wrote.")
    ],
    check_only: Annotated[
        bool, typer.Option("--check", help="Verify the backup without restoring it.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Restore a server or a site store to the location in the settings, which must be empty."""
    settings = load_settings()
    with open_backup_progress() as on_progress:
        manifest = verify_backup(backup_directory, on_progress=on_progress)
        if check_only:
            directory = backup_directory
        elif manifest.kind == "site":
            directory = restore_site(
                settings.store_directory, backup_directory, on_progress=on_progress
            )
        else:
            # Imported here, because a site does not install the server's dependencies.
            with require_server_extra():
                from housecall_server.backups.service import restore_server
            directory = restore_server(
                settings, backup_directory, manifest, on_progress=on_progress
            )
    outcome = "is intact, in" if check_only else "is restored to"
    print_backup_summary(manifest, directory, outcome=outcome, as_json=as_json)
