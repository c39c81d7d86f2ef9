"""Prints the table of docs/results/models.md: each definition on the arthritis cohort.

Each seed generates a new population and seeds the model. Metrics are computed on the evaluation
partition, against the simulated chart review.
"""

import argparse
import json
import tempfile
from collections import defaultdict
from pathlib import Path

import polars as pl

from housecall_models.case_definition.criteria_matrix import read_concept_names
from housecall_models.case_definition.metrics import ConfusionMatrix
from housecall_models.case_definition.model import RULE_FILENAME
from housecall_models.case_definition.rules import PUBLISHED_RULES, Rule
from tests.benchmarks.model_table import SEEDS, format_mean_interval, prepare_splits, print_table
from tests.support.model_runner import ModelRunner

QUESTION = "rheumatoid-arthritis"
METRIC_NAMES = ("sensitivity", "specificity", "ppv", "npv", "f1", "mcc")


def measure_definitions(directory, *, patient_count, seed):
    prepare_splits(directory, seed, patient_count, [QUESTION])
    split = directory / f"{QUESTION}-{seed}"
    gold_standard = pl.read_csv(split / "evaluation" / "goldstandard.csv").sort("person_id")
    labels = gold_standard["status"].to_numpy() == 1
    runner = ModelRunner("case-definition", directory / "runner", seed=seed)
    print(f"Seed {seed}: {len(labels):,} evaluation patients, {labels.sum()} cases.")
    runner.train(split)
    rule = Rule.from_json(json.loads((runner.work_directory / "model" / RULE_FILENAME).read_text()))
    print(
        rule.format_description(dict(read_concept_names(split / "training").iter_rows())),
        flush=True,
    )
    for definition in ("learned-rule", "classifier", *PUBLISHED_RULES):
        predictions = runner.infer(split, definition=definition)["score"].to_numpy() > 0.5
        yield definition, ConfusionMatrix.from_predictions(predictions, labels).compute_metrics()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--patients", type=int, default=30_000, help="in each population")
    patient_count = parser.parse_args().patients
    results = defaultdict(list)
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as directory:
            for definition, metrics in measure_definitions(
                Path(directory), patient_count=patient_count, seed=seed
            ):
                results[definition].append(metrics)
    print_table(
        ["Definition", *METRIC_NAMES],
        [
            [
                definition,
                *(format_mean_interval([run[name] for run in runs]) for name in METRIC_NAMES),
            ]
            for definition, runs in results.items()
        ],
    )


if __name__ == "__main__":
    main()
