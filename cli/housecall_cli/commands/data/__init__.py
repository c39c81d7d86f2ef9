"""`housecall data`: the commands that check, split, release and retire a site's data."""

import typer

from housecall_cli.commands.data.check import check_export
from housecall_cli.commands.data.log import print_hidden_log
from housecall_cli.commands.data.profile import write_profile
from housecall_cli.commands.data.release import release_data
from housecall_cli.commands.data.split import create_split
from housecall_cli.commands.data.twin import create_twin
from housecall_cli.commands.data.versions import (
    list_versions,
    purge_version,
    show_version,
    withdraw_version,
)

app = typer.Typer()
app.command("check")(check_export)
app.command("split")(create_split)
app.command("release")(release_data)
app.command("profile")(write_profile)
app.command("twin")(create_twin)
app.command("log")(print_hidden_log)
app.command("list")(list_versions)
app.command("show")(show_version)
app.command("withdraw")(withdraw_version)
app.command("purge")(purge_version)
