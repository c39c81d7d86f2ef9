"""The entry point. It imports only the requested command, which keeps start-up fast."""

import gc
import io
import os
import signal
import sys
from importlib import import_module
from typing import Annotated, NamedTuple

import typer

from housecall_cli.output.console import print_stderr, print_stdout
from housecall_core.errors import InputError, build_missing_extra_error


class CommandSpec(NamedTuple):
    """A command's entry in the top-level help, and the location of its implementation."""

    # `module:attribute` in `housecall_cli.commands`. The attribute is a function or a Typer app.
    target: str
    audience: str
    summary: str
    # The package extra to install if the module cannot be imported.
    extra: str = "all"


_ANYONE = "Anyone"
_PARTICIPANTS = "Participants"
_ORGANIZERS = "Organizers"
_SITE_OPERATORS = "Site operators"
_SERVER_OPERATORS = "Server operators"

COMMANDS = {
    "demo": CommandSpec("demo:run_demo", _ANYONE, "Run a whole challenge on this machine.", "demo"),
    "score": CommandSpec(
        "score:score_prediction_files",
        _ANYONE,
        "Score and rank prediction files, with no server.",
        "worker",
    ),
    "synth": CommandSpec(
        "synth:generate_synthetic_data", _ANYONE, "Write synthetic OMOP data.", "worker"
    ),
    "leaderboard": CommandSpec(
        "leaderboard:show_leaderboard", _ANYONE, "Show a challenge's leaderboard."
    ),
    "login": CommandSpec(
        "login:log_in", _ANYONE, "Save a team's, an organizer's or a site's token."
    ),
    "init": CommandSpec(
        "init:create_model_directory",
        _PARTICIPANTS,
        "Create a model directory from a bundled model.",
    ),
    "test": CommandSpec(
        "test:run_local_test", _PARTICIPANTS, "Run a model locally, as a site would.", "worker"
    ),
    "submit": CommandSpec(
        "submit:submit_model", _PARTICIPANTS, "Build, upload and submit a model."
    ),
    "status": CommandSpec(
        "submissions:show_status", _PARTICIPANTS, "Show submissions and the remaining quota."
    ),
    "storage": CommandSpec(
        "storage:show_storage", _PARTICIPANTS, "Show or free your team's image storage."
    ),
    "logs": CommandSpec("submissions:show_dry_run_log", _PARTICIPANTS, "Show a dry run's log."),
    "cancel": CommandSpec("submissions:cancel_submission", _PARTICIPANTS, "Cancel a submission."),
    "choose": CommandSpec(
        "submissions:choose_submission",
        _PARTICIPANTS,
        "Choose your submission for the final phase.",
    ),
    "download": CommandSpec(
        "download:download_synthetic_data",
        _PARTICIPANTS,
        "Download the challenge's synthetic data.",
    ),
    "challenge": CommandSpec(
        "challenge:app", _ORGANIZERS, "Create and update challenges; unseal a final leaderboard."
    ),
    "team": CommandSpec("team:app", _ORGANIZERS, "Add, approve and disqualify teams."),
    "organizer": CommandSpec("organizer:app", _ORGANIZERS, "Invite and remove organizers."),
    "account": CommandSpec("account:app", _ORGANIZERS, "Create a password reset link."),
    "queue": CommandSpec(
        "queue:show_queue", _ORGANIZERS, "Show the data versions, the queue and the workers."
    ),
    "rerun": CommandSpec(
        "submissions:rerun_submission", _ORGANIZERS, "Run a submission again, without using quota."
    ),
    "refund": CommandSpec(
        "submissions:refund_submission", _ORGANIZERS, "Refund a submission's quota."
    ),
    "site": CommandSpec("site:app", _ORGANIZERS, "Add a site that holds data."),
    "data": CommandSpec("data:app", _SITE_OPERATORS, "Release data versions.", "worker"),
    "worker": CommandSpec(
        "worker:start_worker", _SITE_OPERATORS, "Run submissions on this site's data.", "worker"
    ),
    "doctor": CommandSpec(
        "doctor:check_host",
        _SITE_OPERATORS,
        "Check the sandbox's guarantees on this host.",
        "worker",
    ),
    "report": CommandSpec(
        "report:create_report",
        _SITE_OPERATORS,
        "Write an HTML analysis of a challenge's results.",
        "worker",
    ),
    "ensemble": CommandSpec(
        "ensemble:create_ensemble", _SITE_OPERATORS, "Combine the best submissions.", "worker"
    ),
    "predict": CommandSpec(
        "predict:predict_patients",
        _SITE_OPERATORS,
        "Score new patients with a trained model.",
        "worker",
    ),
    "model": CommandSpec("model:app", _SITE_OPERATORS, "Export a trained model.", "worker"),
    "rule": CommandSpec(
        "rule:export_case_definition",
        _SITE_OPERATORS,
        "Review and export a learned case definition.",
        "worker",
    ),
    "serve": CommandSpec("serve:run_server", _SERVER_OPERATORS, "Run the server.", "server"),
    "token": CommandSpec(
        "token:create_organizer_token", _SERVER_OPERATORS, "Create an organizer's token.", "server"
    ),
    "audit": CommandSpec(
        "audit:app", _SERVER_OPERATORS, "Verify and export the server's or a site's audit log."
    ),
    "backup": CommandSpec(
        "backup:create_backup", _SERVER_OPERATORS, "Back up a server or a site store."
    ),
    "restore": CommandSpec("backup:restore_backup", _SERVER_OPERATORS, "Restore a backup."),
}

# Like the site operators' commands, these need POSIX file locks, permissions or process groups.
_POSIX_COMMANDS = ("test", "demo", "serve", "backup", "restore")

# By shell convention, the exit code after a fatal signal is 128 plus the signal's number.
_SIGNAL_EXIT_CODE_BASE = 128


def _print_version(is_requested: bool) -> None:
    if is_requested:
        # Imported here, because importlib.metadata would slow the start of every command.
        from importlib.metadata import version

        print_stdout(f"housecall {version('housecall')}")
        raise typer.Exit


def _handle_global_options(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Run model-to-data challenges on health records."""


def _require_posix(command_name: str) -> None:
    try:
        import_module("fcntl")
    except ImportError:
        raise InputError(
            f"`housecall {command_name}` does not run on Windows. Run it in WSL, the Windows "
            "Subsystem for Linux: https://learn.microsoft.com/windows/wsl/install"
        ) from None


def _register_command(app: typer.Typer, name: str, spec: CommandSpec) -> None:
    if spec.audience == _SITE_OPERATORS or name in _POSIX_COMMANDS:
        _require_posix(name)
    module_name, _, attribute_name = spec.target.partition(":")
    try:
        module = import_module(f"housecall_cli.commands.{module_name}")
    except ModuleNotFoundError as error:
        raise build_missing_extra_error(f"`housecall {name}`", error, spec.extra) from None
    implementation = getattr(module, attribute_name)
    if isinstance(implementation, typer.Typer):
        app.add_typer(implementation, name=name, help=spec.summary, no_args_is_help=True)
    else:
        app.command(name)(implementation)


def build_app(requested_command: str | None) -> typer.Typer:
    """Return an application in which only `requested_command` is imported and can run."""
    app = typer.Typer(
        callback=_handle_global_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    if requested_command in COMMANDS:
        _register_command(app, requested_command, COMMANDS[requested_command])
    else:
        for name, spec in COMMANDS.items():
            # A placeholder is enough to list the command in the help.
            app.command(name, help=spec.summary, rich_help_panel=spec.audience)(lambda: None)
    return app


def _build_app_quickly(requested_command: str | None) -> typer.Typer:
    """Call `build_app`, with the process-wide changes that shorten its imports."""
    # httpx imports its own command line, with Click, Rich and Pygments, unless that import fails.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    # Pydantic would search every installed distribution for plugins.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    # Imports create many objects and little garbage. Freezing those objects also excludes them from
    # all later collections, including the collection at exit.
    gc.disable()
    try:
        return build_app(requested_command)
    finally:
        gc.freeze()
        gc.enable()


def main() -> None:
    # Raising SystemExit lets `finally` blocks remove containers and stop child processes.
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(_SIGNAL_EXIT_CODE_BASE + number))
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A team's name may contain characters that the locale cannot encode.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # Each global option, such as --help, ends the program, so a command can only come first.
        requested_command = next((argument for argument in sys.argv[1:] if argument != "--"), None)
        app = _build_app_quickly(requested_command)
        # Importing Polars makes blocking system calls restart after SIGINT, so Ctrl-C would not
        # interrupt them. `siginterrupt` disables the restart.
        if hasattr(signal, "siginterrupt"):  # Windows lacks it.
            signal.siginterrupt(signal.SIGINT, True)
        try:
            app(prog_name="housecall")
        except ModuleNotFoundError as error:  # Some commands import their libraries late.
            extra = COMMANDS[str(requested_command)].extra
            raise build_missing_extra_error(
                f"`housecall {requested_command}`", error, extra
            ) from None
    except (InputError, OSError) as error:
        print_stderr(f"Error: {error}", style="red")
        sys.exit(1)
