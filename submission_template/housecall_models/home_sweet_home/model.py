"""Home Sweet Home: ranked concepts, two steps of feature selection, and LightGBM."""

from dataclasses import dataclass
from datetime import MAXYEAR, MINYEAR, date
from pathlib import Path
from typing import Any, Literal

import numpy as np
import polars as pl
from lightgbm import LGBMClassifier
from numpy.typing import NDArray
from scipy import sparse
from sklearn.feature_selection import SelectFromModel
from sklearn.metrics import average_precision_score
from sklearn.preprocessing import MinMaxScaler

from housecall_models.home_sweet_home.blocks import (
    CountBlock,
    ValueBlock,
    rank_codes,
    read_recent_records,
    stack_first_columns,
)
from housecall_models.shared import omop, stages
from housecall_models.shared.features import Demographics, Vocabulary
from housecall_models.shared.options import Options
from housecall_models.tabular.lightgbm_defaults import create_lightgbm_classifier
from housecall_models.tabular.matrices import hstack_sparse
from housecall_models.tabular.partition import (
    Partition,
    read_evaluation_partition,
    read_training_partition,
)
from housecall_models.tabular.selection import create_folds

# The index of age in the output of `Demographics.encode`.
AGE_COLUMNS = [1]


@dataclass(frozen=True)
class HomeSweetHomeOptions(Options):
    # The maximum number of concepts from each table.
    most_concepts: int = 100
    # Records after 1 January of `since_year` are recent. 0 infers the year from the data.
    since_year: int = 0
    # A prefix is the top N concepts of a table's ranking. If true, feature selection tries every N.
    # If false, it tries N = 1, 2, 4, ... and the whole ranking.
    every_prefix: bool = False
    # The importance by which features are selected. "split" counts the tree splits on a feature. A
    # perfect predictor needs few splits, so selection by "split" can drop it.
    importance: Literal["gain", "split"] = "gain"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_option("since_year", self.since_year <= MAXYEAR, "a year, or 0")


@dataclass(frozen=True)
class Model:
    demographics: Demographics
    attributes: Vocabulary
    blocks: list[CountBlock | ValueBlock]
    selected: NDArray[np.bool_]
    scaler: MinMaxScaler
    classifier: LGBMClassifier


def get_recency_cutoff(partition: Partition, options: HomeSweetHomeOptions) -> date:
    """Return the date after which records are recent.

    If `since_year` is 0, the date is 1 January of the latest year such that 75% of patients have a
    record in or after that year.
    """
    year = partition.cohort.people["last_year"].quantile(0.25, interpolation="lower")
    return date(options.since_year or max(int(year or 0), MINYEAR), 1, 1)


def build_ranked_blocks(
    partition: Partition, labels: omop.Labels, options: HomeSweetHomeOptions
) -> list[CountBlock | ValueBlock]:
    since = get_recency_cutoff(partition, options)
    print(f"Records after {since} are recent.")
    blocks: list[CountBlock | ValueBlock] = []
    for table in omop.RECORD_TABLES:
        codes = rank_codes(
            read_recent_records(partition, table, since),
            labels,
            max_code_count=options.most_concepts,
            min_patient_count=options.fewest_people,
        )
        blocks.append(CountBlock(table, codes, since))
        if table == "measurement":
            blocks.append(ValueBlock.fit(partition, codes, since))
    return [block for block in blocks if len(block.codes)]


def select_prefix_length(
    matrices: list[sparse.csr_array], labels: omop.Labels, options: HomeSweetHomeOptions
) -> int:
    """Return how many of the top-ranked concepts give the best AUPRC in two-fold cross-validation.

    On a tie, return the lowest number.
    """
    folds = create_folds(labels, 2, options.seed)
    # These fits are too small to benefit from threads.
    estimator = create_lightgbm_classifier(options.seed).set_params(n_jobs=1)

    def compute_auprc(prefix_length: int) -> float:
        features, total = stack_first_columns(matrices, prefix_length), 0.0
        for train_rows, test_rows in folds:
            estimator.fit(features[train_rows], labels[train_rows])
            total += average_precision_score(
                labels[test_rows], estimator.booster_.predict(features[test_rows])
            )
        return total

    max_length: int = matrices[0].shape[1]
    prefix_lengths = [
        length for length in range(1, max_length) if options.every_prefix or length.bit_count() == 1
    ]
    return max([*prefix_lengths, max_length], key=compute_auprc)


def build_final_features(
    partition: Partition, scaled: NDArray[Any], attributes: Vocabulary
) -> NDArray[Any]:
    return np.hstack(
        [scaled, attributes.count_codes(partition.read_attributes()).toarray()], dtype=np.float32
    )


def train(data_directory: Path, options: HomeSweetHomeOptions) -> Model:
    partition, labels = read_training_partition(data_directory)
    demographics = Demographics.fit(partition.cohort)
    blocks, feature_matrices = [], [demographics.encode(partition.cohort)[:, AGE_COLUMNS]]
    for block in build_ranked_blocks(partition, labels, options):
        matrices = block.encode(partition)
        prefix_length = select_prefix_length(matrices, labels, options)
        blocks.append(block.truncate(prefix_length))
        feature_matrices.append(stack_first_columns(matrices, prefix_length))
    candidates = hstack_sparse(feature_matrices)
    selector_estimator = create_lightgbm_classifier(options.seed).set_params(
        importance_type=options.importance
    )
    selected = SelectFromModel(selector_estimator).fit(candidates, labels).get_support()
    print(f"Step 1 kept {len(selected)} features, and step 2 kept {selected.sum()}.")

    scaler = MinMaxScaler()
    attributes = Vocabulary.fit(
        partition.read_attributes(), min_patient_count=options.fewest_people
    )
    scaled = scaler.fit_transform(candidates[:, selected].toarray())
    classifier = create_lightgbm_classifier(options.seed)
    classifier.fit(build_final_features(partition, scaled, attributes), labels)
    return Model(demographics, attributes, blocks, selected, scaler, classifier)


def infer(model: Model, data_directory: Path, options: HomeSweetHomeOptions) -> pl.DataFrame:
    partition = read_evaluation_partition(data_directory, options.visit_share)
    feature_matrices = [matrix for block in model.blocks for matrix in block.encode(partition)]
    candidates = hstack_sparse(
        [model.demographics.encode(partition.cohort)[:, AGE_COLUMNS], *feature_matrices]
    )
    scaled = model.scaler.transform(candidates[:, model.selected].toarray())
    scores = model.classifier.booster_.predict(
        build_final_features(partition, scaled, model.attributes)
    )
    return partition.cohort.people.select("person_id", score=np.asarray(scores))


if __name__ == "__main__":
    stages.run(train, infer, HomeSweetHomeOptions)
