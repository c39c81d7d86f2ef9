"""Properties that the four DREAM methods and the case definition share."""

import shutil

import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

from housecall_models.boosted_search import model as boosted_search
from housecall_models.case_definition import model as case_definition
from housecall_models.case_definition.options import CaseDefinitionOptions
from housecall_models.extra_trees import model as extra_trees
from housecall_models.home_sweet_home import model as home_sweet_home
from housecall_models.uwisc import model as uwisc
from tests.support.cohort_factories import CohortBuilder, build_planted_cohort
from tests.support.model_runner import requires_catboost

FAST_OPTIONS = {
    home_sweet_home: home_sweet_home.HomeSweetHomeOptions(most_concepts=4),
    boosted_search: boosted_search.SearchOptions(most_trees=25, splits=1),
    extra_trees: extra_trees.ExtraTreesOptions(trees=60),
    uwisc: uwisc.UwiscOptions(),
    case_definition: CaseDefinitionOptions(definition="classifier", outer_folds=2, inner_folds=2),
}

pytestmark = pytest.mark.parametrize(
    "model",
    [
        pytest.param(model, marks=[requires_catboost] if model is boosted_search else [])
        for model in FAST_OPTIONS
    ],
    ids=lambda model: model.__package__,
)


def train_and_predict(model, training, evaluation):
    return model.infer(model.train(training, FAST_OPTIONS[model]), evaluation, FAST_OPTIONS[model])


def test_a_planted_code_is_learned(model, tmp_path):
    training, evaluation = (
        build_planted_cohort(lambda _, has_condition, __: has_condition, seed=seed)
        for seed in (0, 1)
    )
    predictions = train_and_predict(
        model, training.write(tmp_path / "a"), evaluation.write(tmp_path / "b")
    )
    assert roc_auc_score(evaluation.labels, predictions["score"]) > 0.93


def test_scores_do_not_depend_on_row_order(model, small_split, tmp_path):
    for path in shutil.copytree(small_split, tmp_path / "shuffled").rglob("*.csv"):
        rows = pl.read_csv(path, infer_schema=False)
        rows.sample(fraction=1, shuffle=True, seed=1).write_csv(path)
    predictions, shuffled_predictions = (
        train_and_predict(model, split / "training", split / "evaluation")
        for split in (small_split, tmp_path / "shuffled")
    )
    assert predictions["score"].n_unique() > 1
    assert predictions.equals(shuffled_predictions)


def build_malformed_cohort():
    """Build a cohort with unseen codes, null dates, non-finite values and empty histories."""
    cohort = CohortBuilder([True, False] * 8)
    cohort.add_diagnosis(0, None, day=None, concept=77)
    for person in range(8):
        cohort.add_diagnosis(person, "?!", day=None)
        cohort.add_record(person, "drug_exposure", 78, quantity="inf")
        for value in ("inf", "NaN", "1e300", None):
            cohort.add_record(person, "measurement", 3020891, value_as_number=value)
    return cohort


@pytest.mark.parametrize("training_kind", ["complete", "malformed", "empty"])
def test_every_patient_is_scored_despite_empty_tables_and_malformed_records(
    model, training_kind, small_split, tmp_path
):
    directories = {
        "complete": small_split / "training",
        "malformed": build_malformed_cohort().write(tmp_path / "malformed"),
        "empty": CohortBuilder([True] * 4 + [False] * 30).write(tmp_path / "empty"),
    }
    (directories["empty"] / "measurement.csv").write_text("person_id,measurement_concept_id\n")
    trained = model.train(directories[training_kind], FAST_OPTIONS[model])
    for directory in directories.values():
        predictions = model.infer(trained, directory, FAST_OPTIONS[model])
        assert list(predictions["person_id"]) == sorted(
            pl.read_csv(directory / "person.csv")["person_id"]
        )
        assert all(0 <= score <= 1 for score in predictions["score"])


def test_too_few_cases_error_gives_the_class_sizes(model, tmp_path):
    with pytest.raises(SystemExit, match=r"at least 4 of each.*gives 1 and 30"):
        model.train(CohortBuilder([True] + [False] * 30).write(tmp_path), FAST_OPTIONS[model])
