"""A grid search over AdaBoost and CatBoost, with one binary feature for each concept."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy import sparse
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import AdaBoostClassifier
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedShuffleSplit
from sklearn.tree import DecisionTreeClassifier

from housecall_models.shared import omop, stages
from housecall_models.shared.features import Demographics, Vocabulary
from housecall_models.shared.options import Options
from housecall_models.tabular.matrices import hstack_sparse
from housecall_models.tabular.partition import (
    Partition,
    read_evaluation_partition,
    read_training_partition,
)
from housecall_models.tabular.selection import THREAD_COUNT

try:
    from catboost import CatBoostClassifier
except ModuleNotFoundError:  # `train` reports that CatBoost is not installed.
    CatBoostClassifier = None

# The tree depths and the learning rates to try, by model family.
GRID_BY_FAMILY = {"AdaBoost": ((1, 2), (0.5,)), "CatBoost": ((2, 4), (0.1,))}
# The ensemble sizes to try are multiples of this number of trees.
TREE_COUNT_STEP = 25


@dataclass(frozen=True)
class SearchOptions(Options):
    splits: int = 3
    most_trees: int = 100

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_option("splits", self.splits > 0, "1 or more")
        step_count, remainder = divmod(self.most_trees, TREE_COUNT_STEP)
        self.check_option(
            "most_trees", step_count > 0 and not remainder, f"a multiple of {TREE_COUNT_STEP}"
        )


class Candidate(NamedTuple):
    """One point of the hyperparameter grid."""

    family: str
    depth: int
    learning_rate: float
    tree_count: int

    def fit(self, features: sparse.csr_matrix, labels: omop.Labels, seed: int) -> Any:
        if self.family == "AdaBoost":
            estimator = AdaBoostClassifier(
                DecisionTreeClassifier(max_depth=self.depth),
                n_estimators=self.tree_count,
                learning_rate=self.learning_rate,
                random_state=seed,
            )
        else:
            estimator = CatBoostClassifier(
                depth=self.depth,
                iterations=self.tree_count,
                learning_rate=self.learning_rate,
                random_seed=seed,
                thread_count=THREAD_COUNT,
                allow_writing_files=False,
                silent=True,
            )
        return estimator.fit(features.tocsc(), labels.astype(int))

    def compute_staged_scores(
        self, estimator: Any, features: sparse.csr_matrix
    ) -> Iterator[tuple[Candidate, NDArray[np.float64]]]:
        """Return the scores of each ensemble size up to `tree_count`, from one fitted `estimator`.

        An ensemble of N trees is the first N trees of any larger ensemble, so one fit covers all
        sizes.
        """
        sizes = range(TREE_COUNT_STEP, self.tree_count + 1, TREE_COUNT_STEP)
        if self.family == "AdaBoost":
            all_stages = list(estimator.staged_decision_function(features))
            # AdaBoost stops early at a perfect fit, so there may be fewer than `size` stages.
            staged_scores = [all_stages[:size][-1] for size in sizes]
        else:
            staged_scores = list(
                estimator.staged_predict(features, "RawFormulaVal", eval_period=TREE_COUNT_STEP)
            )
        return zip((self._replace(tree_count=size) for size in sizes), staged_scores, strict=True)


@dataclass(frozen=True)
class Encoder:
    demographics: Demographics
    attributes: Vocabulary  # Gender, race and ethnicity.
    concepts: Vocabulary

    def encode(self, partition: Partition) -> sparse.csr_matrix:
        return hstack_sparse(
            [
                self.demographics.encode(partition.cohort),
                self.attributes.count_codes(partition.read_attributes()),
                self.concepts.count_codes(partition.cohort).sign(),
            ]
        )


@dataclass(frozen=True)
class Model:
    encoder: Encoder
    classifier: Any


def run_grid_search(
    features: sparse.csr_matrix, labels: omop.Labels, options: SearchOptions
) -> dict[Candidate, float]:
    """Return each candidate's mean AUROC over the same random 50/50 splits."""
    aurocs = defaultdict(list)
    splitter = StratifiedShuffleSplit(options.splits, test_size=0.5, random_state=options.seed)
    for train_rows, test_rows in splitter.split(features, labels):
        for family, grid in GRID_BY_FAMILY.items():
            for depth, learning_rate in product(*grid):
                largest = Candidate(family, depth, learning_rate, options.most_trees)
                estimator = largest.fit(features[train_rows], labels[train_rows], options.seed)
                staged_scores = largest.compute_staged_scores(estimator, features[test_rows])
                for candidate, scores in staged_scores:
                    aurocs[candidate].append(roc_auc_score(labels[test_rows], scores))
    return {candidate: float(np.mean(split_aurocs)) for candidate, split_aurocs in aurocs.items()}


def train(data_directory: Path, options: SearchOptions) -> Model:
    if CatBoostClassifier is None:
        raise SystemExit(
            "boosted-search requires CatBoost, which is not installed for Python "
            f"{sys.version_info.major}.{sys.version_info.minor}. CatBoost has no build for Python "
            "3.15. Use the Docker runner, or install housecall[models] on Python 3.14."
        )
    partition, labels = read_training_partition(data_directory)
    encoder = Encoder(
        Demographics.fit(partition.cohort),
        Vocabulary.fit(partition.read_attributes(), min_patient_count=options.fewest_people),
        Vocabulary.fit(partition.cohort, min_patient_count=options.fewest_people),
    )
    features = encoder.encode(partition)
    # CatBoost raises an error if every feature is constant.
    if not (features.max(axis=0) - features.min(axis=0)).nnz:
        return Model(encoder, DummyClassifier().fit(features, labels))
    aurocs = run_grid_search(features, labels, options)
    best_candidate = max(aurocs, key=aurocs.__getitem__)
    print(
        f"The best of {len(aurocs)} candidates is {best_candidate}, "
        f"with a mean AUROC of {aurocs[best_candidate]:.3f}."
    )
    return Model(encoder, best_candidate.fit(features, labels, options.seed))


def infer(model: Model, data_directory: Path, options: SearchOptions) -> pl.DataFrame:
    partition = read_evaluation_partition(data_directory, options.visit_share)
    scores = model.classifier.predict_proba(model.encoder.encode(partition))[:, 1]
    return partition.cohort.people.select("person_id", score=scores)


if __name__ == "__main__":
    stages.run(train, infer, SearchOptions)
