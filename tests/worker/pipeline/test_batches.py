"""Inference in batches, with the process runner and small batches that the tests write."""

import time

import numpy as np
import pytest

from housecall_core.contract import Contract, ResourceLimits, Stage
from housecall_core.states import FailureReason, RunKind
from housecall_worker.errors import SubmissionError
from housecall_worker.pipeline import batches
from housecall_worker.pipeline.batches import InferenceBatch
from housecall_worker.pipeline.stages import InferenceTask, run_inference
from housecall_worker.runners.base import ModelDirectory
from housecall_worker.runners.process import ProcessRunner

PERSON_IDS_BY_BATCH = ([30, 10, 20], [50, 40], [60])
# Gives each sample a hundredth of its id as its score.
PREDICT_SCRIPT = """
awk 'NR == 1 { print "person_id,score" } NR > 1 { print $1 "," $1 / 100 }' \
  "$DATA_DIR/person.csv" > "$OUTPUT_DIR/predictions.csv"
"""
IS_LAST_BATCH = 'grep -q 60 "$DATA_DIR/person.csv"'


class InferenceHarness:
    """A stored model and three batches, and the RunObserver of their runs."""

    def __init__(self, directory):
        self.directory = directory
        self.log_text = ""
        self.stages = []
        self.stage_usages = []
        self.model_directory = directory / "trained"
        for name in ("model", "scratch"):
            (self.model_directory / name).mkdir(parents=True)
            (self.model_directory / name / "state").write_text("trained\n")
        self.batches = []
        for number, person_ids in enumerate(PERSON_IDS_BY_BATCH):
            batch_directory = directory / f"batch-{number}"
            batch_directory.mkdir()
            rows = "".join(f"{value}\n" for value in ["person_id", *sorted(person_ids)])
            (batch_directory / "person.csv").write_text(rows)
            self.batches.append(InferenceBatch(batch_directory, np.array(person_ids)))

    def write_log(self, text):
        self.log_text += text

    def begin_stage(self, stage):
        self.stages.append(stage)

    def record_usage(self, usage):
        self.stage_usages.append(usage)

    def sleep_or_cancel(self, seconds):
        time.sleep(seconds)

    def run_script(self, script, *, contract=Contract.COVID, kind=RunKind.DRY, **limits):
        (self.directory / "app").mkdir(exist_ok=True)
        (self.directory / "app" / "infer.sh").write_text(script)
        task = InferenceTask(
            source=ModelDirectory(self.directory / "app"),
            batches=self.batches,
            model_directory=self.model_directory,
            kind=kind,
            contract=contract,
            limits=ResourceLimits(**limits),
            work_directory=self.directory / "run",
        )
        try:
            return run_inference(task, ProcessRunner(), self)
        finally:
            assert not task.work_directory.exists()

    def assert_script_fails(self, script, **options):
        with pytest.raises(SubmissionError) as exc_info:
            self.run_script(script, **options)
        return exc_info.value


@pytest.fixture
def harness(tmp_path):
    return InferenceHarness(tmp_path)


def test_scores_follow_each_batchs_person_ids_and_the_batches_are_one_stage(harness):
    scores = harness.run_script(f"sleep 0.1; printf done{PREDICT_SCRIPT}")
    assert [batch.tolist() for batch in scores] == [[0.3, 0.1, 0.2], [0.5, 0.4], [0.6]]
    assert harness.stages == [Stage.INFER] * 3
    [usage] = harness.stage_usages
    assert usage.seconds >= 0.3
    assert harness.log_text.splitlines() == [
        "[housecall] Running infer.sh.",
        "[housecall] Batch 1 of 3, with 3 samples.",
        "done",
        "[housecall] Batch 2 of 3, with 2 samples.",
        "done",
        "[housecall] Batch 3 of 3, with 1 sample.",
        "done",
        f"[housecall] infer.sh took {usage.seconds:.1f} s.",
    ]


def test_batch_cannot_change_the_scores_of_another_batch(harness):
    extra_row = f'if {IS_LAST_BATCH}; then echo 10,1 >> "$OUTPUT_DIR/predictions.csv"; fi'
    assert harness.run_script(PREDICT_SCRIPT + extra_row)[0].tolist() == [0.3, 0.1, 0.2]


@pytest.mark.parametrize(
    ("contract", "expected_state"),
    [(Contract.COVID, "trained"), (Contract.MORTALITY, "trained trained")],
)
def test_each_batch_starts_from_the_trained_model_alone(harness, contract, expected_state):
    script = f"""
        files=({{"$MODEL_DIR","$SCRATCH_DIR","$OUTPUT_DIR","$TMPDIR","$HOME"}}/state)
        echo state: $(cat "${{files[@]}}" 2> /dev/null)
        echo inferred | tee -a "${{files[@]}}" > /dev/null || exit 1
        {PREDICT_SCRIPT}
    """
    harness.run_script(script, contract=contract)
    states = [line for line in harness.log_text.splitlines() if line.startswith("state:")]
    assert states == [f"state: {expected_state}"] * 3
    assert (harness.model_directory / "model" / "state").read_text() == "trained\n"


def test_batches_share_the_time_limit(harness):
    error = harness.assert_script_fails(f"sleep 0.4{PREDICT_SCRIPT}", seconds=1)
    assert error.reason is FailureReason.OUT_OF_TIME
    [usage] = harness.stage_usages
    assert usage.seconds >= 0.8


def test_time_between_batches_counts_against_the_time_limit(harness, monkeypatch):
    monkeypatch.setattr(batches, "copy_model", lambda *_: time.sleep(1))
    assert (
        harness.assert_script_fails(PREDICT_SCRIPT, seconds=1).reason is FailureReason.OUT_OF_TIME
    )
    assert harness.stages == [Stage.INFER]


def test_batches_share_the_log_limit(harness):
    harness.run_script(f"yes | head -c 500000{PREDICT_SCRIPT}", log_mb=1)
    assert 1_000_000 < len(harness.log_text) < 1_050_000
    assert harness.log_text.count("bytes of output are omitted") == 1


def test_disk_limit_counts_one_batch_and_one_copy_of_the_model(harness):
    (harness.model_directory / "model" / "weights").write_bytes(b"1" * 800_000)
    script = f'yes | head -c 800000 > "$SCRATCH_DIR/cache"{PREDICT_SCRIPT}'
    assert len(harness.run_script(script, disk_mb=2)) == 3
    assert harness.assert_script_fails(script, disk_mb=1).reason is FailureReason.OUT_OF_DISK


@pytest.mark.parametrize(
    ("exit_code", "expected_reason", "expected_cause"),
    [
        (3, FailureReason.CRASHED, "infer.sh exited with code 3."),
        (
            0,
            FailureReason.BAD_PREDICTIONS,
            "/output/predictions.csv was not written. /output is empty.",
        ),
    ],
)
def test_failure_names_its_batch(harness, exit_code, expected_reason, expected_cause):
    error = harness.assert_script_fails(f"{IS_LAST_BATCH} && exit {exit_code}{PREDICT_SCRIPT}")
    assert (error.reason, str(error)) == (
        expected_reason,
        f"Batch 3 of 3, with 1 sample. {expected_cause}",
    )
    assert len(harness.stage_usages) == 1


@pytest.mark.parametrize("kind", [RunKind.DRY, None, RunKind.HIDDEN])
def test_missing_predictions_list_the_output_unless_the_run_is_hidden(harness, kind):
    message = str(harness.assert_script_fails('cd "$OUTPUT_DIR"; touch {10..31}.csv', kind=kind))
    expected_ending = "was not written." if kind is RunKind.HIDDEN else "'29.csv' and 2 more."
    assert message.endswith(expected_ending)


def test_file_name_with_a_carriage_return_is_explained(harness):
    message = str(harness.assert_script_fails("touch $OUTPUT_DIR/predictions.csv\r\n"))
    assert r"/output contains 'predictions.csv\r'." in message
    assert "(CRLF)" in message
