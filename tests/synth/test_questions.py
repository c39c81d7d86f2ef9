from datetime import date

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

from housecall_data.questions.loading import load_question
from housecall_data.splitting.service import split_export
from tests.support.synth_helpers import (
    build_baseline_features,
    compute_chance_margin,
    compute_logistic_auroc,
    read_both_partitions,
    read_table,
)

# The minimum and maximum prevalence, and the maximum AUROC of logistic regression.
BOUNDS_BY_QUESTION = {
    "covid-test": (0.1, 0.3, 0.95),
    "covid-admission": (0.08, 0.2, 0.95),
    "mortality": (0.03, 0.12, 0.95),
    "rare-lung-disease": (0.01, 0.02, 0.95),
    "rheumatoid-arthritis": (0.01, 0.04, 1),
}


@pytest.fixture(scope="module", params=BOUNDS_BY_QUESTION)
def split(population, tmp_path_factory, request):
    output_directory = tmp_path_factory.mktemp("split") / request.param
    split_export(
        population, load_question(request.param), output_directory, as_of=date(2020, 12, 31)
    )
    return output_directory


@pytest.mark.slow
def test_logistic_regression_learns_real_labels_but_not_shuffled_labels(split):
    min_prevalence, max_prevalence, max_auroc = BOUNDS_BY_QUESTION[split.name]
    features, labels = build_baseline_features(split)
    shuffled = np.random.default_rng(0).permutation(labels)
    auroc = compute_logistic_auroc(features, labels)
    shuffled_auroc = compute_logistic_auroc(features, shuffled)
    print(
        f"{split.name}: {len(labels)} patients, prevalence {labels.mean():.3f}, "
        f"AUROC {auroc:.3f}, shuffled AUROC {shuffled_auroc:.3f}"
    )
    assert min_prevalence < labels.mean() < max_prevalence
    assert 0.65 < auroc < max_auroc
    assert shuffled_auroc == pytest.approx(0.5, abs=compute_chance_margin(labels))


def test_ids_and_row_order_predict_nothing(split):
    partition = split / "training"
    visits = (
        read_table(partition, "visit_occurrence")
        .group_by("person_id")
        .agg(pl.min("visit_occurrence_id"))
    )
    people = (
        read_table(partition, "person").with_row_index("person_row").join(visits, on="person_id")
    )
    gold_standard = (
        read_table(partition, "goldstandard")
        .with_row_index("gold_row")
        .join(people, on="person_id")
    )
    margin = compute_chance_margin(gold_standard["status"].to_numpy())
    for column in ("person_id", "gold_row", "person_row", "visit_occurrence_id"):
        assert roc_auc_score(gold_standard["status"], gold_standard[column]) == pytest.approx(
            0.5, abs=margin
        )


def test_every_patient_in_a_cohort_has_a_visit(split):
    ids_with_visits = set(read_both_partitions(split, "visit_occurrence")["person_id"])
    assert ids_with_visits == set(read_both_partitions(split, "goldstandard")["person_id"])
