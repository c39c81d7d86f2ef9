"""`housecall predict`, against a split of the same export plus the model's own inference.

    python -m tests.benchmarks.predict DIRECTORY [PATIENTS] [ROUNDS] [MODEL]

Each side is a fresh process; each time is a median. The bundled MODEL runs on the process runner.
Its own inference is infer.sh alone, on the tables that `predict` writes.
"""

import os
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

from housecall_cli.sample_data import write_synthetic_export
from housecall_data.questions.loading import load_question
from housecall_data.readers.omop_export import OmopExport
from housecall_data.splitting.prediction_batches import write_prediction_batches
from housecall_data.workspace import open_workspace
from housecall_models import catalog
from housecall_server.app import open_database
from housecall_server.settings import ServerSettings
from housecall_worker.store import run_results
from tests.support.model_site import open_model_site

TARGET_RATIO = 1.2
QUESTION_NAME = "covid-admission"


def measure_command(*command, **options):
    """Return the wall seconds and the processor seconds of `command` and its children."""
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), perf_counter()
    result = subprocess.run(command, check=False, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    seconds, after = perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    return seconds, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def train_model(site, export, model_name):
    """Score the bundled model on a release of `export`, and return its run."""
    question, dry_run_export = load_question(QUESTION_NAME), site.directory / "dry"
    write_synthetic_export(dry_run_export, question_name=QUESTION_NAME, patient_count=2000, seed=1)
    site.release_export(dry_run_export, question=question, for_dry_runs=True)
    site.release_export(export, question=question)
    catalog.export_model(model_name, site.directory / "models" / model_name)
    body = {"bundled_model": model_name}
    site.server.organizer.request_json("POST", "/api/challenges/c/submissions", body)
    site.run_worker()
    [run] = run_results.list_scored_runs(site.store, 1)
    return run


def write_model_inputs(site, export):
    with open_workspace(site.directory) as workspace:
        [data_directory] = write_prediction_batches(
            OmopExport(export, workspace),
            load_question(QUESTION_NAME),
            site.directory / "inputs",
            as_of=None,
            pseudonymize=None,
        ).directories.values()
    shutil.copy(site.store.root / "versions/c/v1/training/data_dictionary.csv", data_directory)
    return data_directory


def measure_round(export, run, data_directory, output_directory):
    output_directory.mkdir()
    housecall = (sys.executable, "-m", "housecall_cli")
    code_directory = run_results.get_code_directory(run.directory)
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "DATA_DIR": str(data_directory),
        "MODEL_DIR": str(run_results.get_trained_directory(run.directory) / "model"),
        "SCRATCH_DIR": str(output_directory),
        "OUTPUT_DIR": str(output_directory),
    }
    split_options = ("--question", QUESTION_NAME, "--out", output_directory / "split")
    times = {
        "split": measure_command(*housecall, "data", "split", export, *split_options),
        "inference": measure_command("bash", code_directory / "infer.sh", env=environment),
        "predict": measure_command(
            *housecall, "predict", "1", export, "--out", output_directory / "scores.csv"
        ),
    }
    shutil.rmtree(output_directory)
    return times


def main(parent, patient_count="100000", round_count="3", model_name="logistic"):
    with tempfile.TemporaryDirectory(dir=parent) as name:
        directory = Path(name).absolute()
        export, template_settings = (
            directory / "export",
            ServerSettings(home=directory / "template"),
        )
        open_database(template_settings).close()
        write_synthetic_export(
            export, question_name=QUESTION_NAME, patient_count=int(patient_count), seed=2
        )
        with open_model_site(
            directory, template_settings.server_directory, runner="process"
        ) as site:
            run = train_model(site, export, model_name)
            data_directory = write_model_inputs(site, export)
            rounds = [
                measure_round(export, run, data_directory, directory / "out")
                for _ in range(int(round_count))
            ]
    medians = {
        side: [median(times[side][index] for times in rounds) for index in (0, 1)]
        for side in rounds[0]
    }
    for side, (seconds, processor_seconds) in medians.items():
        print(f"{side:10} {seconds:7.2f} s   processor {processor_seconds:7.2f} s")
    ratio, processor_ratio = (
        medians["predict"][index] / (medians["split"][index] + medians["inference"][index])
        for index in (0, 1)
    )
    print(
        f"predict / (split + inference): {ratio:.2f}x, processor {processor_ratio:.2f}x"
        f"{'' if ratio <= TARGET_RATIO else '  MISSED'}"
    )
    return int(ratio > TARGET_RATIO)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
