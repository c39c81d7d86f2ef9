"""Learns a case definition of one or two criteria, and prints it as a sentence."""

import json
import os
from pathlib import Path

import polars as pl

from housecall_models.case_definition.criteria_matrix import (
    build_criteria_matrix,
    read_concept_names,
)
from housecall_models.case_definition.metrics import ConfusionMatrix
from housecall_models.case_definition.options import CaseDefinitionOptions
from housecall_models.case_definition.rules import PUBLISHED_RULES, Rule
from housecall_models.case_definition.training import LearnedDefinition, learn_definition
from housecall_models.shared import stages
from housecall_models.tabular.partition import read_evaluation_partition, read_training_partition

# `housecall rule` reads this file from the stored model directory.
RULE_FILENAME = "rule.json"


def get_rule(learned: LearnedDefinition | None, options: CaseDefinitionOptions) -> Rule | None:
    return PUBLISHED_RULES.get(options.definition) or (learned.rule if learned else None)


def train(data_directory: Path, options: CaseDefinitionOptions) -> LearnedDefinition | None:
    requires_both_classes = options.definition not in PUBLISHED_RULES
    partition, labels = read_training_partition(
        data_directory, requires_both_classes=requires_both_classes
    )
    matrix = build_criteria_matrix(partition, options.text)
    learned = learn_definition(matrix, labels, options) if requires_both_classes else None
    rule = get_rule(learned, options)
    if rule is None:
        print(
            f"No code or word occurs in at least {options.fewest_people} patients "
            "(fewest_people), so every patient is classified as a non-case."
        )
        return None
    confusion = ConfusionMatrix.from_predictions(matrix.apply_rule(rule), labels)
    print(rule.format_description(dict(read_concept_names(data_directory).iter_rows())))
    print(f"On the training partition: {confusion}.")
    fields = rule.to_json() | {
        "text": options.text,
        "true_positives": confusion.true_positives,
        "false_positives": confusion.false_positives,
    }
    (Path(os.environ.get("MODEL_DIR", "/model")) / RULE_FILENAME).write_text(json.dumps(fields))
    return learned


def infer(
    learned: LearnedDefinition | None, data_directory: Path, options: CaseDefinitionOptions
) -> pl.DataFrame:
    partition = read_evaluation_partition(data_directory, options.visit_share)
    matrix = build_criteria_matrix(partition, options.text)
    if learned and options.definition == "classifier":
        scores = learned.estimator.predict_proba(matrix.evaluate_criteria(learned.criteria))[:, 1]
    else:
        rule = get_rule(learned, options)
        scores = matrix.apply_rule(rule) if rule else False
    return partition.cohort.people.select("person_id", score=pl.lit(scores).cast(pl.Float64))


if __name__ == "__main__":
    stages.run(train, infer, CaseDefinitionOptions)
