"""Every bundled model gives a sample the same score, whichever batch the sample is in."""

import runpy
import shutil
from functools import partial

import numpy as np
import polars as pl
import pytest
import torch

from housecall_models import catalog
from housecall_models.neural import training
from housecall_models.shared import omop, stages
from housecall_models.starter import model as starter
from tests.support.cohort_factories import CohortBuilder
from tests.support.model_runner import FAST_TRAINING_OPTIONS, requires_catboost

OPTIONS_BY_MODEL = FAST_TRAINING_OPTIONS | {
    "home-sweet-home": {"most_concepts": 4},
    "boosted-search": {"most_trees": 25, "splits": 1},
    "extra-trees": {"trees": 60},
    "case-definition": {"definition": "classifier", "outer_folds": 2, "inner_folds": 2},
}


@pytest.fixture(autouse=True)
def _use_one_thread():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


def write_batch(source_directory, batch_directory, person_ids):
    """Copy the tables in `source_directory`, keeping only the rows of `person_ids`."""
    batch_directory.mkdir()
    for path in source_directory.glob("*.csv"):
        rows = pl.read_csv(path, infer_schema=False)
        if "person_id" in rows.columns:
            rows = rows.filter(pl.col("person_id").cast(pl.Int64).is_in(person_ids))
        rows.write_csv(batch_directory / path.name)
    return batch_directory


def train_model(name, training_directory, work_directory, monkeypatch):
    """Train the model `name`, and return a function that scores a directory of tables."""
    if name == "starter":
        monkeypatch.setattr(starter, "DATA_DIRECTORY", training_directory)
        monkeypatch.setattr(starter, "MODEL_PATH", work_directory / "model.pickle")
        monkeypatch.setattr(starter, "PREDICTIONS_PATH", work_directory / "predictions.csv")
        starter.train()

        def infer_with_starter(data_directory):
            monkeypatch.setattr(starter, "DATA_DIRECTORY", data_directory)
            starter.infer()
            return pl.read_csv(starter.PREDICTIONS_PATH)

        return infer_with_starter
    arguments = []
    monkeypatch.setattr(stages, "run", lambda *values: arguments.extend(values))
    runpy.run_path(
        catalog.MODELS_PACKAGE_DIRECTORY / catalog.MODELS[name].package / "model.py",
        run_name="__main__",
    )
    train, infer, options_class = arguments
    options = options_class(**OPTIONS_BY_MODEL.get(name, {}))
    return partial(infer, train(training_directory, options), options=options)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[requires_catboost] if name == "boosted-search" else [])
        for name in catalog.list_model_names()
        if name != "code-counts"  # Another name for `logistic`.
    ],
)
def test_score_is_the_same_in_any_batch(name, small_split, tmp_path, monkeypatch):
    infer = train_model(name, small_split / "training", tmp_path, monkeypatch)
    evaluation_directory = shutil.copytree(small_split / "evaluation", tmp_path / "evaluation")
    people = pl.read_csv(evaluation_directory / "person.csv", infer_schema=False)
    id_without_records = 2**60
    extra_person = pl.DataFrame({"person_id": [str(id_without_records)]})
    pl.concat([people, extra_person], how="diagonal").write_csv(evaluation_directory / "person.csv")
    expected = infer(evaluation_directory).sort("score", "person_id")
    assert expected["score"].n_unique() > 1

    ids_by_score = expected["person_id"].to_list()
    # Networks compute in 32-bit floats, whose rounding depends on the shape of a matrix.
    tolerance = 1e-5 if name in FAST_TRAINING_OPTIONS else 1e-9
    batches = (ids_by_score[:20], ids_by_score[-1:], [id_without_records])
    for number, person_ids in enumerate(batches):
        actual = infer(write_batch(evaluation_directory, tmp_path / str(number), person_ids))
        expected_rows = expected.filter(pl.col("person_id").is_in(person_ids))
        assert dict(actual.rows()) == pytest.approx(dict(expected_rows.rows()), abs=tolerance)


def test_network_validation_holds_out_whole_patients(tmp_path):
    person_ids = np.arange(300)
    labels = person_ids % 7 == 0
    CohortBuilder(labels).write(tmp_path)
    cohort = omop.read_cohort(tmp_path)
    assert np.array_equal(training.read_patient_ids(tmp_path, cohort), person_ids)

    links = pl.DataFrame({"person_id": person_ids, "patient_id": person_ids % 100})
    links.reverse().write_csv(tmp_path / "index_dates.csv")
    patient_ids = training.read_patient_ids(tmp_path, cohort)
    train_rows, validation_rows = training.split_by_patient(labels, patient_ids, seed=0)
    assert sorted([*train_rows, *validation_rows]) == person_ids.tolist()
    assert len(validation_rows) == 45
    assert set(train_rows % 100).isdisjoint(validation_rows % 100)
