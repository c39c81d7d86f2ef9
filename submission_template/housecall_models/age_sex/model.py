"""Logistic regression on age and sex: the baseline for models that use clinical records."""

from dataclasses import dataclass
from pathlib import Path

import polars as pl
from sklearn.linear_model import LogisticRegression

from housecall_models.shared import omop, stages
from housecall_models.shared.features import Demographics
from housecall_models.shared.options import Options


@dataclass(frozen=True)
class Model:
    demographics: Demographics
    classifier: LogisticRegression


def train(data_directory: Path, options: Options) -> Model:
    cohort, labels = omop.read_labelled_cohort(data_directory)
    demographics = Demographics.fit(cohort)
    return Model(demographics, LogisticRegression().fit(demographics.encode(cohort), labels))


def infer(model: Model, data_directory: Path, options: Options) -> pl.DataFrame:
    cohort = omop.read_cohort(data_directory, visit_share=options.visit_share)
    scores = model.classifier.predict_proba(model.demographics.encode(cohort))[:, 1]
    return cohort.people.select("person_id", score=scores)


if __name__ == "__main__":
    stages.run(train, infer, Options)
