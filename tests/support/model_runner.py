"""Runs an exported model through its scripts, as the process runner does."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import polars as pl
import pytest

from housecall_models import catalog

requires_catboost = pytest.mark.skipif(
    find_spec("catboost") is None, reason="CatBoost is not installed; it has no Python 3.15 build."
)

_STAGE_DIRECTORY_NAMES = ("model", "scratch", "output")

# Options that shorten the training of each network.
_SMALL_NETWORK_OPTIONS = {"epochs": 2, "width": 16, "fewest_people": 10}
FAST_TRAINING_OPTIONS = {
    "conan": _SMALL_NETWORK_OPTIONS | {"gan_steps": 20},
    "retain": _SMALL_NETWORK_OPTIONS,
    "nnpu": _SMALL_NETWORK_OPTIONS,
}


class ModelRunner:
    """Exports a bundled model to `work_directory`, and runs its stages as subprocesses."""

    def __init__(self, model_name, work_directory, **options):
        self.app_directory = work_directory / "app"
        self.work_directory = work_directory
        self.options = options
        catalog.export_model(model_name, self.app_directory)
        for name in _STAGE_DIRECTORY_NAMES:
            (work_directory / name).mkdir()

    def train(self, split_directory):
        self.run_script("train.sh", split_directory / "training")

    def infer(self, split_directory, **options):
        """Run inference on every evaluation table except the gold standard."""
        evaluation = self.work_directory / "evaluation"
        if not evaluation.exists():
            evaluation.mkdir()
            for table in (split_directory / "evaluation").iterdir():
                if table.name != "goldstandard.csv":
                    (evaluation / table.name).symlink_to(table)
        self.run_script("infer.sh", evaluation, **options)
        return pl.read_csv(self.work_directory / "output" / "predictions.csv")

    def run_script(self, script, data_directory, **options):
        write_options(self.app_directory, self.options | options)
        environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "OMP_NUM_THREADS": "1",  # Models run in parallel.
            "DATA_DIR": data_directory,
            **{
                f"{name.upper()}_DIR": self.work_directory / name for name in _STAGE_DIRECTORY_NAMES
            },
        }
        command = ["bash", self.app_directory / script]
        subprocess.run(
            command, cwd=self.app_directory, env=environment, stdout=subprocess.DEVNULL, check=True
        )


def write_options(directory, options):
    lines = [f"{name} = {json.dumps(value)}\n" for name, value in options.items()]
    (directory / "options.toml").write_text("".join(lines))


def run_housecall(*arguments):
    command = [sys.executable, "-m", "housecall_cli", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
