"""Generates this directory's data. It runs against commit 104767f (0.3.0), through the CLI only.

From the repository root, with the interpreter of an environment that has that commit installed:

    python -m tests.released.v0_3_0.generate [archive] [outputs] [interface]

Never regenerate the data with later code: a difference from it is a compatibility bug.
"""

import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.released import scenarios
from tests.released.installation import (
    ARCHIVE_PATH,
    FIXTURE_DIRECTORY,
    Installation,
    extract_archive,
)

CHALLENGE = 'name = "admission"\ntitle = "Admission"\n[limits]\ncpus = 1\n'
# Short histories and a high prevalence keep the archive small and the subgroups reportable.
WORLD = """
[people]
first_day = 2020-01-01
leaving_per_year = 0.001
ages = { 0 = 0.1, 18 = 0.6, 35 = 1.0, 50 = 1.5, 65 = 1.5, 80 = 0.6 }
[recording]
local_codes = 20
local_codes_per_visit = 0.1
[diseases.covid]
chance = 0.999
severity_by_date = { 2020-03-01 = 1.6, 2020-12-31 = 1.6 }
"""


def generate_archive(directory):
    installation = Installation(directory)
    run_command = installation.run_command
    (directory / "challenge.toml").write_text(CHALLENGE)
    (directory / "world.toml").write_text(WORLD)
    run_command("synth public --patients 450 --seed 1 --world world.toml")
    run_command("synth hidden --patients 1600 --seed 2 --world world.toml")
    with installation.run_server("--with-worker", "--runner=process"):
        run_command("challenge create")
        run_command("team add Team-A")
        release = "data release --synthetic --question covid-admission"
        run_command(f"{release} public --as-of 2020-12-31 --for-dry-runs --name dry")
        run_command(f"{release} hidden --as-of 2020-09-30 --name v1")
        for model in ("starter", "age-sex", "logistic"):
            run_command(f"submit --bundled {model}")
        run_command("report --out approved-report")
        run_command("report --send approved-report")
        run_command(f"{release} hidden --as-of 2020-12-31 --name v2 --rerun frozen")
        installation.wait_until_idle()
        run_command("report --out draft-report")
    run_command("backup server-backup")
    run_command("backup site-backup --site")
    shutil.rmtree(directory / "home/site/work")
    with tarfile.open(ARCHIVE_PATH, "w:xz", preset=8) as archive:
        for name in (
            *("home/logins.json", "home/server", "server-backup", "home/site", "site-backup"),
            "draft-report/report.html",
        ):
            archive.add(directory / name, name)


def generate_outputs(directory):
    installation = Installation(extract_archive(directory))
    save_expected("outputs", scenarios.collect_outputs(installation))


def generate_interface(directory):
    save_expected("interface", scenarios.collect_interface(Installation(directory)))


def save_expected(name, value):
    (FIXTURE_DIRECTORY / f"{name}.json").write_text(json.dumps(value, indent=1) + "\n")


if __name__ == "__main__":
    steps = {
        "archive": generate_archive,
        "outputs": generate_outputs,
        "interface": generate_interface,
    }
    for step in sys.argv[1:] or steps:
        with tempfile.TemporaryDirectory() as temporary_directory:
            steps[step](Path(temporary_directory))
