"""`housecall synth`: generates a synthetic population, or the twin of a profile."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from housecall_cli.output.console import (
    JsonFlag,
    create_progress_bar,
    emit_result,
    print_stdout,
    print_table,
)
from housecall_core.errors import InputError
from housecall_synth.population.config_loader import load_population_config
from housecall_synth.population.generator import write_population
from housecall_synth.twin.generator import COMPARISON_FILENAME, write_twin
from housecall_synth.twin.profile_loader import read_profile
from housecall_synth.writer import FileFormat


def generate_synthetic_data(
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new or empty directory.")],
    patients: Annotated[
        int | None, typer.Option(help="Number of patients. Default with --like: the profile's.")
    ] = None,
    seed: Annotated[int, typer.Option(help="The same seed gives the same files.")] = 0,
    like: Annotated[
        Path | None,
        typer.Option(metavar="PROFILE", help="Generate a twin of a file from `data profile`."),
    ] = None,
    file_format: Annotated[
        FileFormat, typer.Option("--format", help="File format of the tables.")
    ] = FileFormat.CSV,
    world: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            help="TOML that adds or changes diseases, or `hospital` for many admissions. "
            "May be repeated.",
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a synthetic OMOP data set: a simulated population, or the twin of a profile."""
    if like and world:
        raise InputError("--world cannot be used with --like, because a twin has no diseases.")
    if like:
        profile = read_profile(like)
        patients = profile.people if patients is None else patients
        write_data_set = partial(write_twin, profile=profile)
    elif patients is None:
        raise InputError("Set the number of patients with --patients, or a profile with --like.")
    else:
        write_data_set = partial(
            write_population, population_config=load_population_config(*world or [])
        )
    with create_progress_bar() as progress_bar:
        advance_progress = partial(
            progress_bar.advance, progress_bar.add_task("Patients", total=patients)
        )
        row_counts = write_data_set(
            out,
            patient_count=patients,
            seed=seed,
            file_format=file_format,
            advance_progress=advance_progress,
        )

    report_path = out / COMPARISON_FILENAME if like else None

    def print_summary() -> None:
        print_table(
            ["Table", "Rows"], [(table, f"{count:,}") for table, count in row_counts.items()]
        )
        print_stdout(f"Written to {out}.")
        if report_path:
            print_stdout(f"{report_path} compares the twin with the profile.")

    tables = {table: {"rows": count} for table, count in row_counts.items()}
    emit_result(
        {"folder": out, "tables": tables, "page": report_path}, print_summary, as_json=as_json
    )
