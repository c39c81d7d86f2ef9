"""`housecall test`, which runs a model on the participant's machine."""

import pytest

from tests.support.images import PREDICT_SCRIPT
from tests.support.stack import CliUser


@pytest.fixture
def user(tmp_path):
    return CliUser(tmp_path / "home")


def test_new_model_passes_without_docker(user, tmp_path):
    user("init", tmp_path / "model")
    result = user("test", tmp_path / "model", env={"DOCKER_HOST": f"unix://{tmp_path}/none.sock"})
    assert "Passed. AUROC 0." in result.stdout
    assert "no sandbox" in result.stderr


def test_failure_reports_the_reason_and_leaves_no_copy_of_the_data(user, tmp_path, small_split):
    model_directory, temporary_directory = tmp_path / "model", tmp_path / "temporary"
    model_directory.mkdir()
    temporary_directory.mkdir()
    (model_directory / "infer.sh").write_text(
        f"{PREDICT_SCRIPT} sed -i 2p $OUTPUT_DIR/predictions.csv"
    )
    arguments = ["test", model_directory, "--runner", "process", "--data", small_split]
    result = user.run_json(
        *arguments, expected_exit_code=1, env={"TMPDIR": str(temporary_directory)}
    )
    assert (result["state"], result["reason"]) == ("failed", "bad_predictions")
    assert result["auroc"] is None
    assert "already in row 2" in result["detail"]
    assert list(temporary_directory.iterdir()) == []


def test_directory_runs_in_the_sandbox_under_the_mortality_contract(user, images):
    context_directory = images.write_build_context(
        f"test ! -e /infer/death.csv || exit 1{PREDICT_SCRIPT}", train_script="cat /train/death.csv"
    )
    result = user("test", context_directory, "--contract", "mortality")
    assert "Passed" in result.stdout
    assert "person_id,death_date" in result.stderr


def test_model_that_fails_on_one_sample_fails_on_a_split_with_batches(
    user, tmp_path, readmission_split
):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "infer.sh").write_text(
        f'test "$(wc -l < "$DATA_DIR/person.csv")" -gt 2 || exit 1{PREDICT_SCRIPT}'
    )
    arguments = ["test", tmp_path / "model", "--runner", "process", "--data", readmission_split]
    result = user.run_json(*arguments, expected_exit_code=1)
    assert result["detail"].endswith("with 1 sample. infer.sh exited with code 1.")
    assert [usage["stage"] for usage in result["usage"]] == ["infer"]
