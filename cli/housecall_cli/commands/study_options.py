"""The options that the commands `report`, `ensemble` and `score` share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from housecall_core.analysis_spec import AnalysisSpec
from housecall_core.challenge_spec import ChallengeSpec
from housecall_core.errors import InputError
from housecall_core.ranking import AuprcMethod
from housecall_core.validation import read_toml, validate_input

if TYPE_CHECKING:
    from housecall_stats.analysis.study import Study

_LOCAL_FILES_HELP_PANEL = "On local files, with no server"
_DEFAULT_CHALLENGE_VALUES = {"name": "files", "title": "Comparison of models"}
_MAX_SEED = 2**63 - 1


def build_local_files_option(
    flag: str, metavar: str, help_text: str, **option_settings: Any
) -> Any:
    """Return a Typer option that applies only with `--gold`. `--help` groups all such options."""
    return typer.Option(
        flag,
        metavar=metavar,
        help=help_text,
        rich_help_panel=_LOCAL_FILES_HELP_PANEL,
        **option_settings,
    )


PredictionsArgument = Annotated[
    list[str] | None,
    typer.Argument(help="With --gold: CSV files with person_id and score, one for each model."),
]
VersionOption = Annotated[
    str | None,
    typer.Option(
        "--version",
        metavar="NAME",
        help="The data version. By default, this site's latest with a leaderboard.",
    ),
]
GoldStandardOption = Annotated[
    Path | None,
    build_local_files_option(
        "--gold", "FILE", "The gold standard: a CSV file with person_id and status."
    ),
]
ChallengeSpecOption = Annotated[
    Path | None,
    build_local_files_option("--rules", "FILE", "A challenge.toml to read the settings from."),
]
AuprcOption = Annotated[
    AuprcMethod | None,
    typer.Option(
        "--auprc",
        help="prroc is the integral that DREAM used.",
        rich_help_panel=_LOCAL_FILES_HELP_PANEL,
    ),
]
SeedOption = Annotated[
    int | None,
    build_local_files_option(
        "--seed", "N", "The seed of the resamples and folds. By default 0.", min=0, max=_MAX_SEED
    ),
]


def check_options_unset(reason: str, **options: object) -> None:
    """Raise InputError if any of `options` is not None.

    The message is the flag of the first such option, followed by `reason`.
    """
    for name, value in options.items():
        if value is not None:
            display_name = name.upper() if name == "predictions" else f"--{name}"
            raise InputError(f"{display_name} {reason}.")


def check_local_file_options_unset(**options: object) -> None:
    """Raise InputError if any of `options` is set. These options apply only with `--gold`."""
    check_options_unset(
        "requires --gold. Without it, the challenge's rules and the site store supply the value",
        **options,
    )


def check_site_options_unset(**options: object) -> None:
    """Raise InputError if any of `options` is set. These options apply only without `--gold`."""
    check_options_unset("cannot be used with --gold", **options)


def load_study_from_options(
    gold_standard_path: Path,
    prediction_paths: list[str] | None,
    *,
    spec_path: Path | None,
    auprc_method: AuprcMethod | None,
    seed: int | None,
    **analysis_options: object,
) -> Study:
    """Load a study from local files.

    `analysis_options` are fields of `AnalysisSpec`. If one of those fields or `auprc_method` is not
    None, its value overrides the matching setting in the file at `spec_path`.
    """
    # This import loads Numba and DuckDB, which `housecall score` must not load at start-up.
    from housecall_worker.reports.study_loading import load_study_from_files

    if not prediction_paths:
        raise InputError("--gold requires at least one file of predictions.")
    spec_values = read_toml(spec_path) if spec_path else _DEFAULT_CHALLENGE_VALUES
    spec = validate_input(ChallengeSpec, spec_values, source=spec_path)
    overrides = {key: value for key, value in analysis_options.items() if value is not None}
    return load_study_from_files(
        gold_standard_path,
        prediction_paths,
        title=spec.title,
        seed=seed or 0,
        auprc_method=auprc_method or spec.auprc,
        analysis=validate_input(AnalysisSpec, dict(spec.analysis) | overrides, source="An option"),
    )
