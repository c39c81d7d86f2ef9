"""Small synthetic splits, for the demo and for testing a submission."""

from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory

from housecall_core.contract import Contract
from housecall_core.errors import InputError
from housecall_data.questions.loading import load_question
from housecall_data.splitting.service import split_export
from housecall_synth.population.config_loader import (
    BUILTIN_CONFIG_DIRECTORY,
    load_population_config,
)
from housecall_synth.population.generator import write_population

# With at least this many patients, each partition contains every race, and has enough cases.
MIN_SPLIT_PATIENT_COUNT = 300
# The fraction of each generated population that is in the question's cohort.
_COHORT_FRACTION_BY_QUESTION = {"covid-admission": 0.585, "mortality": 0.85}


def write_synthetic_split(
    output_directory: Path, *, patient_count: int, seed: int, use_mortality_contract: bool = False
) -> None:
    """Write a split whose two partitions have about `patient_count` patients in total.

    The question is covid-admission, or mortality if `use_mortality_contract` is set. The same
    arguments always give the same bytes.
    """
    if patient_count < MIN_SPLIT_PATIENT_COUNT:
        raise InputError(
            f"A split needs at least {MIN_SPLIT_PATIENT_COUNT} patients, not {patient_count}."
        )
    question_name = "mortality" if use_mortality_contract else "covid-admission"
    with TemporaryDirectory() as directory:
        export_directory = Path(directory) / "export"
        last_day = write_synthetic_export(
            export_directory, question_name=question_name, patient_count=patient_count, seed=seed
        )
        contract = Contract.MORTALITY if use_mortality_contract else Contract.COVID
        split_export(
            export_directory,
            load_question(question_name),
            output_directory,
            as_of=last_day,
            contract=contract,
        )


def write_synthetic_export(
    output_directory: Path, *, question_name: str, patient_count: int, seed: int
) -> date:
    """Write an export with about `patient_count` patients in the question's cohort.

    Return the last day of its records.
    """
    config = load_population_config(
        *(
            BUILTIN_CONFIG_DIRECTORY / "samples" / f"{name}.toml"
            for name in ("small", question_name)
        )
    )
    write_population(
        output_directory,
        patient_count=round(patient_count / _COHORT_FRACTION_BY_QUESTION[question_name]),
        seed=seed,
        population_config=config,
    )
    return config.people.last_day
