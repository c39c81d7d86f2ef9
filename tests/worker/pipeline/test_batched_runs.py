"""A worker's runs on a data version with batches."""

import numpy as np
import polars as pl
import pytest

from housecall_core.ranking import to_millionths
from housecall_stats.bootstrap.evaluation import draw_bootstrap_plan, evaluate_predictions
from tests.support.stub_server import WorkerHarness

# Fails unless /model is as training left it, and scores each sample by the day of its index date.
INFER_SCRIPT = """
test "$(cat "$MODEL_DIR/state")" = trained || exit 1
echo inferred >> "$MODEL_DIR/state"
awk -F '[,-]' 'NR == 1 { print "person_id,score" } NR > 1 { print $1 "," $4 / 100 }' \
  "$DATA_DIR/index_dates.csv" > "$OUTPUT_DIR/predictions.csv"
"""


@pytest.fixture
def site(tmp_path, readmission_split):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "train.sh").write_text('echo trained > "$MODEL_DIR/state"')
    return WorkerHarness(tmp_path, readmission_split)


def test_hidden_run_and_frozen_rerun_score_every_sample_by_patient(site, readmission_split):
    assignment = site.create_assignment("hidden", synthetic=False)
    messages = site.run_assignment(assignment, INFER_SCRIPT)
    *heartbeats, result = messages
    assert all(set(heartbeat) == {"attempt", "starting"} for heartbeat in heartbeats)
    assert sum(heartbeat["starting"] for heartbeat in heartbeats) == 1
    assert set(result) == {"attempt", "state", "scores"}
    batch_count = len(site.version.batch_directories)
    assert site.execution_count == batch_count > 1

    samples = (
        pl.read_csv(readmission_split / "samples.csv", try_parse_dates=True)
        .join(pl.read_csv(readmission_split / "evaluation" / "goldstandard.csv"), on="person_id")
        .sort("source_person_id", "index_date")
    )
    expected_scores = samples["index_date"].dt.day().to_numpy() / 100
    [predictions_path] = site.store.root.glob("results/c/v1/*/predictions.npy")
    assert np.array_equal(np.load(predictions_path), expected_scores)
    plan = draw_bootstrap_plan(
        samples["status"].to_numpy(),
        site.version.metadata.seed,
        patient_ids=samples["source_person_id"].to_numpy(),
    )
    expected_resamples = to_millionths(evaluate_predictions(plan, expected_scores).auroc_resamples)
    assert result["scores"]["auroc_resamples"] == expected_resamples.tolist()

    frozen_from = {"version": "v1", "run": assignment.run, "attempt": 1}
    rerun = site.build_assignment("hidden", run="1" * 24, frozen_from=frozen_from)
    assert site.run_assignment(rerun, INFER_SCRIPT)[-1] == result
    assert site.execution_count == 2 * batch_count
    logs = [path.read_text() for path in sorted(site.store.root.glob("results/c/v1/*/log.txt"))]
    assert ["Running train.sh" in log for log in logs] == [True, False]


def test_failure_in_a_later_batch_of_a_hidden_run_sends_only_its_reason(site, caplog):
    caplog.set_level("INFO")
    script = f'[[ "$DATA_DIR" = */batch-2 ]] && exit 1{INFER_SCRIPT}'
    messages = site.run_assignment(site.create_assignment("hidden", synthetic=False), script)
    assert messages[-1] == {"attempt": 1, "state": "failed", "reason": "crashed"}
    assert "Batch" not in caplog.text
    assert "Failed: Batch 2 of" in next(site.store.root.glob("results/c/v1/*/log.txt")).read_text()


def test_dry_run_reports_one_inference_stage_and_leaves_no_copy_of_the_model(site):
    result = site.run_assignment(site.create_assignment("dry", synthetic=True), INFER_SCRIPT)[-1]
    assert result["state"] == "scored"
    assert [usage["stage"] for usage in result["usage"]] == ["train", "infer"]
    assert list(site.store.root.rglob("state")) == []
