"""The synthetic populations and splits that tests share."""

from datetime import date
from pathlib import Path

import pytest

from housecall_data import questions
from housecall_data.questions.loading import load_question
from housecall_data.splitting.service import split_export
from housecall_synth.population.config_loader import load_population_config
from housecall_synth.population.generator import write_population
from housecall_synth.writer import FileFormat

HOSPITAL_AS_OF = date(2020, 12, 31)


def write_hospital_export(directory, *, patient_count, seed):
    """Write an export in which many patients have several admissions."""
    config = load_population_config(Path("hospital"))
    write_population(directory, patient_count=patient_count, seed=seed, population_config=config)
    return directory


def write_readmission_question(path, *, max_per_person):
    """Write the shipped question `readmission` with few batches and a small training partition."""
    text = (Path(questions.__file__).parent / "builtin" / "readmission.toml").read_text()
    text = text.replace("[index]\n", f"[index]\nmax_per_person = {max_per_person}\n")
    path.write_text(f"{text}\n[split]\nevaluation_share = 0.5\n")
    return path


@pytest.fixture(scope="session")
def population(tmp_path_factory):
    """Write a read-only population of several chunks, with enough cases of the rare disease."""
    directory = tmp_path_factory.mktemp("population")
    write_population(directory, patient_count=40_000, seed=101, file_format=FileFormat.PARQUET)
    return directory


@pytest.fixture(scope="session")
def readmission_split(tmp_path_factory):
    """Return a read-only split of `readmission`, whose evaluation partition has two batches."""
    directory = tmp_path_factory.mktemp("readmission")
    export = write_hospital_export(directory / "export", patient_count=800, seed=1)
    question_path = write_readmission_question(directory / "readmission.toml", max_per_person=2)
    split_export(
        export, load_question(str(question_path)), directory / "split", as_of=HOSPITAL_AS_OF
    )
    return directory / "split"
