"""The run script's quoting and its merging of batches, with a stub of the `docker` command."""

import subprocess

import pytest

from housecall_core.contract import Contract, ResourceLimits
from housecall_core.schemas.stored_models import RunSettings
from housecall_worker.deployment.run_script import write_run_script

# The image chooses its working directory.
WORKING_DIRECTORY = "/a 'b' \"c\" $(echo d) `echo e`"
FIRST_OUTPUT = "person_id,score\n1,0.1\n"
# Each container's output is the next file in the directory `outputs`.
DOCKER_STUB = """#!/bin/sh
case "$1 $2" in
  info*) echo 2 ;;
  create*) printf '%s\\n' "$@" > arguments.txt; echo container ;;
  "cp container:"*) set -- outputs/*; tar -cf - "$1"; rm "$1" ;;
esac
"""


@pytest.fixture
def run_two_batches(tmp_path, monkeypatch):
    """Return a function that runs the script, given the model's output for the second batch."""
    settings = RunSettings.model_construct(contract=Contract.COVID, gpu=False)
    write_run_script(
        tmp_path / "run.sh",
        tmp_path / "sandbox",
        settings,
        ResourceLimits(),
        as_image_user=False,
        working_directory=WORKING_DIRECTORY,
    )
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")

    def run_script(second_output):
        for name, content in {
            "docker": DOCKER_STUB,
            "data_dictionary.csv": "",
            "container-files/model.tar": "",
            "input/batch-1/person.csv": "person_id\n1\n",
            "input/batch-2/person.csv": "person_id\n2\n",
            "outputs/1": FIRST_OUTPUT,
            "outputs/2": second_output,
        }.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)
        (tmp_path / "docker").chmod(0o755)
        command = ["./run.sh", "input", "scores.csv"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    return run_script


def test_batches_are_merged_and_the_working_directory_stays_text(run_two_batches, tmp_path):
    result = run_two_batches("\nperson_id,score\n\r\n2,0.2")
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "scores.csv").read_text() == f"{FIRST_OUTPUT}2,0.2\n"
    assert f"--workdir={WORKING_DIRECTORY}" in (tmp_path / "arguments.txt").read_text().splitlines()


@pytest.mark.parametrize(
    ("second_output", "expected_message"),
    [
        ("person_id,score\n1,0.9\n2,0.2\n", "more rows"),
        ("score,person_id\n0.2,2\n", "differs from its header"),
        ("person_id,score\n", "fewer rows"),
    ],
)
def test_outputs_that_would_misassign_or_omit_a_score_are_refused(
    run_two_batches, tmp_path, second_output, expected_message
):
    result = run_two_batches(second_output)
    assert (result.returncode, expected_message in result.stderr) == (1, True)
    assert not (tmp_path / "scores.csv").exists()
