"""Extra trees on the time steps of selected concepts (see expansion.py), with oversampled cases.

A logistic regression converts the forest's predicted probability to the final score.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
from scipy import sparse
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import LogisticRegression

from housecall_models.extra_trees.expansion import Expansion
from housecall_models.shared import omop, stages
from housecall_models.shared.features import Demographics, Vocabulary
from housecall_models.shared.options import Options
from housecall_models.tabular.matrices import build_code_matrix, hstack_sparse
from housecall_models.tabular.partition import (
    Partition,
    encode_concepts,
    read_evaluation_partition,
    read_training_partition,
)
from housecall_models.tabular.selection import THREAD_COUNT, Indices, select_top_codes

CONCEPT_COUNT_BY_TABLE = {
    "condition_occurrence": 38,
    "drug_exposure": 11,
    "measurement": 207,
    "observation": 4,
}
COVID_TEST_CODES = encode_concepts("measurement", (706163,))
VALID_TEST_DAYS = 21


@dataclass(frozen=True)
class ExtraTreesOptions(Options):
    trees: int = 1800
    depth: int = 4
    # The fraction of cases after oversampling.
    positive_share: float = 0.4

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_option("trees", self.trees > 0, "1 or more")
        self.check_option("depth", self.depth > 0, "1 or more")
        self.check_option("positive_share", self.positive_share < 1, "under 1")


@dataclass(frozen=True)
class Encoder:
    demographics: Demographics
    attributes: Vocabulary
    expansions: list[Expansion]

    def encode(self, partition: Partition) -> sparse.csr_matrix:
        tests = partition.read_values("measurement", COVID_TEST_CODES).group_by("row", "code").min()
        return hstack_sparse(
            [
                self.demographics.encode(partition.cohort),
                self.attributes.count_codes(partition.read_attributes()),
                build_code_matrix(
                    partition,
                    tests,
                    COVID_TEST_CODES,
                    (pl.col("days_before") <= VALID_TEST_DAYS).cast(int),
                ),
                *(expansion.encode(partition) for expansion in self.expansions),
            ]
        )


@dataclass(frozen=True)
class Model:
    encoder: Encoder
    forest: ExtraTreesClassifier
    consensus: LogisticRegression


def oversample_cases(labels: omop.Labels, positive_share: float, seed: int) -> Indices:
    """Return all row indices, with cases repeated until they are `positive_share` of the result."""
    case_rows = np.flatnonzero(labels)
    target_case_count = int((len(labels) - len(case_rows)) * positive_share / (1 - positive_share))
    resampled_cases = np.random.default_rng(seed).choice(
        case_rows, max(0, target_case_count - len(case_rows))
    )
    return np.append(np.arange(len(labels)), resampled_cases)


def train(data_directory: Path, options: ExtraTreesOptions) -> Model:
    partition, labels = read_training_partition(data_directory)
    codes_by_table = {
        table: select_top_codes(
            partition,
            labels,
            table,
            max_code_count=code_count,
            min_patient_count=options.fewest_people,
        )
        for table, code_count in CONCEPT_COUNT_BY_TABLE.items()
    }
    encoder = Encoder(
        Demographics.fit(partition.cohort),
        Vocabulary.fit(partition.read_attributes(), min_patient_count=options.fewest_people),
        [Expansion.fit(partition, table, codes) for table, codes in codes_by_table.items()],
    )
    features = encoder.encode(partition)
    rows = oversample_cases(labels, options.positive_share, options.seed)
    forest = ExtraTreesClassifier(
        n_estimators=options.trees,
        max_depth=options.depth,
        max_features="sqrt",
        bootstrap=True,
        class_weight="balanced_subsample",
        random_state=options.seed,
        n_jobs=THREAD_COUNT,
    ).fit(features[rows], labels[rows])
    # Threads would sum the trees' votes in an arbitrary order, so floating-point rounding would
    # differ between runs.
    forest.set_params(n_jobs=1)
    votes = forest.predict_proba(features)[:, 1:]
    return Model(encoder, forest, LogisticRegression().fit(votes[rows], labels[rows]))


def infer(model: Model, data_directory: Path, options: ExtraTreesOptions) -> pl.DataFrame:
    partition = read_evaluation_partition(data_directory, options.visit_share)
    votes = model.forest.predict_proba(model.encoder.encode(partition))[:, 1:]
    return partition.cohort.people.select(
        "person_id", score=model.consensus.predict_proba(votes)[:, 1]
    )


if __name__ == "__main__":
    stages.run(train, infer, ExtraTreesOptions)
