"""UWisc-Madison-BMI: LightGBM on selected conditions and measurements."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
from lightgbm import LGBMClassifier
from numpy.typing import NDArray

from housecall_models.shared import stages
from housecall_models.shared.features import AgeEstimator
from housecall_models.shared.options import Options
from housecall_models.tabular.lightgbm_defaults import create_lightgbm_classifier
from housecall_models.tabular.matrices import build_code_matrix
from housecall_models.tabular.partition import (
    Partition,
    encode_concepts,
    read_evaluation_partition,
    read_training_partition,
)
from housecall_models.tabular.selection import select_top_codes

FIXED_CONCEPT_IDS_BY_TABLE = {
    "condition_occurrence": (
        254761,  # Cough
        437663,  # Fever
        259153,  # Pain in throat
        378253,  # Headache
    ),
    "measurement": (
        3020891,  # Body temperature
        3027018,  # Heart rate
        3004249,  # Systolic blood pressure
        3012888,  # Diastolic blood pressure
        3023314,  # Hematocrit
        3013650,  # Neutrophils
        3004327,  # Lymphocytes
        3016502,  # Oxygen saturation in arterial blood
        4196147,  # Peripheral oxygen saturation
        # The respiratory virus panel:
        3044938,
        3044254,
        3042596,
        3042194,
        3038297,
    ),
}

# A condition is encoded as the days since its latest record, and a measurement as its latest value.
FEATURE_COLUMN_BY_TABLE = {"condition_occurrence": "days_before", "measurement": "value"}


@dataclass(frozen=True)
class UwiscOptions(Options):
    # The number of concepts per table to select from the training data, in addition to those in
    # FIXED_CONCEPT_IDS_BY_TABLE.
    learned_concepts: int = 20


@dataclass(frozen=True)
class Model:
    ages: AgeEstimator
    codes: dict[str, pl.Series]
    classifier: LGBMClassifier


def encode_features(
    partition: Partition, ages: AgeEstimator, codes: dict[str, pl.Series]
) -> NDArray[np.float32]:
    """Return the feature matrix. A missing value is NaN, which LightGBM handles natively."""
    blocks = [ages.compute_sex_and_age(partition.cohort).to_numpy()]
    for table, feature_column in FEATURE_COLUMN_BY_TABLE.items():
        readings = partition.read_values(table, codes[table]).drop_nulls(feature_column)
        newest = readings.group_by("row", "code").last()
        is_present, values = (
            build_code_matrix(partition, newest, codes[table], value).toarray()
            for value in (pl.lit(1), pl.col(feature_column))
        )
        blocks.append(np.where(is_present, values, np.nan))
    return np.hstack(blocks, dtype=np.float32)


def train(data_directory: Path, options: UwiscOptions) -> Model:
    partition, labels = read_training_partition(data_directory)
    codes = {}
    for table, fixed_concept_ids in FIXED_CONCEPT_IDS_BY_TABLE.items():
        learned_codes = select_top_codes(
            partition,
            labels,
            table,
            max_code_count=options.learned_concepts,
            min_patient_count=options.fewest_people,
        )
        codes[table] = (
            pl.concat([encode_concepts(table, fixed_concept_ids), learned_codes]).unique().sort()
        )
    ages = AgeEstimator.fit(partition.cohort)
    classifier = create_lightgbm_classifier(options.seed).fit(
        encode_features(partition, ages, codes), labels
    )
    return Model(ages, codes, classifier)


def infer(model: Model, data_directory: Path, options: UwiscOptions) -> pl.DataFrame:
    partition = read_evaluation_partition(data_directory, options.visit_share)
    scores = model.classifier.booster_.predict(encode_features(partition, model.ages, model.codes))
    return partition.cohort.people.select("person_id", score=np.asarray(scores))


if __name__ == "__main__":
    stages.run(train, infer, UwiscOptions)
