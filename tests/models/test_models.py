"""Runs each exported model through its scripts."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

from housecall_cli.sample_data import write_synthetic_split
from tests.support.model_runner import FAST_TRAINING_OPTIONS, ModelRunner

# These two ids are equal when converted to floats.
ID_WITHOUT_RECORDS, ID_WITHOUT_BIRTH_YEAR = 2**60 + 1, 2**60 + 2
TABULAR_MODELS = ("starter", "age-sex", "logistic")
RECORD_BASED_MODELS = ("starter", "logistic")


def train_and_predict(name, split, work_directory):
    runner = ModelRunner(name, work_directory, **FAST_TRAINING_OPTIONS.get(name, {}))
    runner.train(split)
    return runner.infer(split)


def predict_with_each_model(split, work_directory, names=TABULAR_MODELS):
    with ThreadPoolExecutor() as pool:
        futures = {
            name: pool.submit(train_and_predict, name, split, work_directory / name)
            for name in names
        }
    return {name: future.result() for name, future in futures.items()}


def compute_auroc(predictions, split):
    gold_standard = pl.read_csv(split / "evaluation" / "goldstandard.csv")
    joined = gold_standard.join(predictions, on="person_id", how="left", validate="1:1")
    return roc_auc_score(joined["status"], joined["score"])


def edit_csv(path, transform):
    transform(pl.read_csv(path, infer_schema=False)).write_csv(path)


@pytest.fixture(scope="module", autouse=True)
def _treat_warnings_as_errors():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONWARNINGS", "error")
        yield


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("split")
    write_synthetic_split(output_directory, patient_count=3000, seed=0)
    return output_directory


@pytest.fixture(scope="module")
def predictions_by_model(split, tmp_path_factory):
    return predict_with_each_model(split, tmp_path_factory.mktemp("work"))


def test_age_and_sex_beat_chance_and_the_records_beat_age_and_sex(split, predictions_by_model):
    scores = {
        name: compute_auroc(predictions, split)
        for name, predictions in predictions_by_model.items()
    }
    assert scores["age-sex"] > 0.62
    for name in RECORD_BASED_MODELS:
        assert scores["age-sex"] < scores[name] < 0.95


def test_scores_do_not_depend_on_row_order(split, predictions_by_model, tmp_path):
    shuffled = shutil.copytree(split, tmp_path / "shuffled")
    for path in shuffled.rglob("*.csv"):
        edit_csv(path, lambda rows: rows.sample(fraction=1, shuffle=True, seed=0))
    for name, predictions in predict_with_each_model(
        shuffled, tmp_path, RECORD_BASED_MODELS
    ).items():
        assert predictions.equals(predictions_by_model[name]), name


def test_every_patient_is_scored_despite_missing_tables_values_and_codes(split, tmp_path):
    incomplete_split = shutil.copytree(split, tmp_path / "incomplete")
    training, evaluation = incomplete_split / "training", incomplete_split / "evaluation"
    (training / "procedure_occurrence.csv").unlink()
    (evaluation / "measurement.csv").unlink()
    edit_csv(training / "observation.csv", pl.DataFrame.clear)
    edit_csv(evaluation / "drug_exposure.csv", pl.DataFrame.clear)
    edit_csv(training / "drug_exposure.csv", lambda rows: rows.with_columns(drug_concept_id=None))
    edit_csv(
        evaluation / "condition_occurrence.csv",
        lambda rows: rows.with_columns(condition_concept_id=123.0, condition_start_date=None),
    )
    extra_patients = pl.DataFrame(
        {"person_id": [ID_WITHOUT_RECORDS, ID_WITHOUT_BIRTH_YEAR], "year_of_birth": [1950, None]}
    )
    edit_csv(
        evaluation / "person.csv",
        lambda rows: pl.concat([rows, extra_patients], how="diagonal_relaxed"),
    )

    expected_ids = sorted(pl.read_csv(evaluation / "person.csv")["person_id"])
    for name, predictions in predict_with_each_model(
        incomplete_split, tmp_path, [*TABULAR_MODELS, *FAST_TRAINING_OPTIONS]
    ).items():
        assert sorted(predictions["person_id"]) == expected_ids, name
        assert all(0 <= score <= 1 for score in predictions["score"]), name


@pytest.mark.slow
def test_record_based_models_beat_chance_on_the_gibleed_data(gibleed_split, tmp_path):
    for name, predictions in predict_with_each_model(
        gibleed_split, tmp_path, RECORD_BASED_MODELS
    ).items():
        assert 0.55 < compute_auroc(predictions, gibleed_split) < 0.7, name
