"""`housecall data twin`: make the data for dry runs from a released version."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from housecall_cli.output.console import (
    ChallengeOption,
    JsonFlag,
    create_progress_bar,
    emit_result,
    print_stderr,
)
from housecall_cli.settings import load_settings
from housecall_core.errors import InputError
from housecall_core.files import check_absent_or_empty
from housecall_data.readers.sources import is_connection_string
from housecall_worker.egress.profile import export_profile, find_version_to_profile
from housecall_worker.store.site_store import SiteStore


def create_twin(
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty directory.")],
    version_name: Annotated[
        str | None,
        typer.Argument(metavar="[VERSION]", help="By default, the latest version for hidden runs."),
    ] = None,
    challenge_name: ChallengeOption = None,
    patients: Annotated[
        int | None, typer.Option(min=1, help="Number of patients. By default, the profile's.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="The same seed gives the same files.")] = 0,
    as_json: JsonFlag = False,
) -> None:
    """Write a released version's profile, and from it a synthetic split for dry runs."""
    # Imported here, because Matplotlib would slow the start of every `data` command.
    from housecall_synth.twin.generator import COMPARISON_FILENAME, write_twin

    if version_name and is_connection_string(version_name):
        raise InputError("VERSION must be the name of a data version, not a URL.")
    store = SiteStore(load_settings().store_directory)
    version = find_version_to_profile(store, challenge_name, version_name)
    check_absent_or_empty(out)
    profile_path = Path(f"{out.resolve()}-profile.json")
    profile = export_profile(store, version.directory, profile_path, log_progress=print_stderr)
    patient_count = patients or profile.people
    try:
        with create_progress_bar() as progress_bar:
            task = progress_bar.add_task("Patients", total=patient_count)
            write_twin(
                out,
                profile,
                seed=seed,
                patient_count=patient_count,
                advance_progress=partial(progress_bar.advance, task),
            )
    except BaseException:
        # The file would block the next attempt, which writes the same profile.
        profile_path.unlink()
        raise
    emit_result(
        {
            "version": version.name,
            "profile": str(profile_path),
            "out": str(out),
            "people": patient_count,
            "page": str(out / COMPARISON_FILENAME),
        },
        f"{out} is a synthetic split of {patient_count:,} patients, made only from the profile of "
        f"{version.name}.\n"
        f"Nothing was sent. Read {profile_path}: the split reveals that file's content to every "
        "participant.\n"
        f"If you approve all of that content, copy {out} to the host for dry runs, and run there:\n"
        f"    housecall data release {out.resolve().name} --synthetic --for-dry-runs",
        as_json=as_json,
    )
