"""Regularised logistic regression on age, sex and a patient's record count per concept."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import NearestNeighbors

from housecall_models.shared import omop, stages
from housecall_models.shared.features import Demographics, Vocabulary
from housecall_models.shared.options import Options

SMOTE_NEIGHBOUR_COUNT = 5


@dataclass(frozen=True)
class LogisticOptions(Options):
    inverse_penalty: float = 0.03
    smote: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_option("inverse_penalty", self.inverse_penalty > 0, "above 0")


@dataclass(frozen=True)
class Model:
    demographics: Demographics
    vocabulary: Vocabulary
    classifier: LogisticRegression


def apply_smote(
    features: sparse.csr_array, labels: omop.Labels, rng: np.random.Generator
) -> tuple[sparse.csr_array, omop.Labels]:
    """Balance the classes with new cases, each interpolated between a case and a neighbour."""
    cases = features[labels]
    new_case_count = len(labels) - 2 * cases.shape[0]
    if new_case_count <= 0 or cases.shape[0] < 2:
        return features, labels
    search = NearestNeighbors(n_neighbors=min(SMOTE_NEIGHBOUR_COUNT, cases.shape[0] - 1)).fit(cases)
    neighbours = search.kneighbors(return_distance=False)
    starts = rng.integers(len(neighbours), size=new_case_count)
    ends = neighbours[starts, rng.integers(neighbours.shape[1], size=new_case_count)]
    weights = sparse.diags_array(rng.random(new_case_count))
    new_cases = cases[starts] + weights @ (cases[ends] - cases[starts])
    balanced_features = sparse.vstack([features, new_cases], format="csr")
    return balanced_features, np.append(labels, np.ones(new_case_count, bool))


def build_features(
    demographics: Demographics, cohort: omop.Cohort, counts: sparse.csr_array
) -> sparse.csr_array:
    blocks = [sparse.csr_array(demographics.encode(cohort)), counts.log1p()]
    return sparse.hstack(blocks, format="csr")


def train(data_directory: Path, options: LogisticOptions) -> Model:
    cohort, labels = omop.read_labelled_cohort(data_directory)
    demographics = Demographics.fit(cohort)
    vocabulary, counts = Vocabulary.fit_and_count(cohort, min_patient_count=options.fewest_people)
    features = build_features(demographics, cohort, counts)
    if options.smote:
        features, labels = apply_smote(features, labels, np.random.default_rng(options.seed))
    classifier = LogisticRegression(alpha=1 / options.inverse_penalty, max_iter=1000)
    return Model(demographics, vocabulary, classifier.fit(features, labels))


def infer(model: Model, data_directory: Path, options: LogisticOptions) -> pl.DataFrame:
    cohort = omop.read_cohort(data_directory, visit_share=options.visit_share)
    features = build_features(model.demographics, cohort, model.vocabulary.count_codes(cohort))
    return cohort.people.select("person_id", score=model.classifier.predict_proba(features)[:, 1])


if __name__ == "__main__":
    stages.run(train, infer, LogisticOptions)
