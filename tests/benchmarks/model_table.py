"""Prints the tables of docs/results/models.md: each model and question, over five seeds.

Each seed generates a new population and seeds the model. Predictions are read and scored by the
worker's code. Intervals are 95% Student's t intervals over the seeds. Splits and results are cached
in the directory, so the same command resumes an interrupted run. Use a new directory after changing
the code or --patients.
"""

import argparse
import copy
import json
import multiprocessing
import os
import shutil
import sys
import tempfile
from contextlib import redirect_stdout
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import polars as pl
import torch
from scipy import stats

from housecall_data.readers.person_files import read_gold_standard, read_predictions
from housecall_models import catalog
from housecall_models.conan import algorithm, augmentation
from housecall_models.conan.options import ConanOptions
from housecall_models.neural import training
from housecall_stats.bootstrap.evaluation import draw_bootstrap_plan, evaluate_predictions
from tests.support.model_runner import ModelRunner, run_housecall

SEEDS = range(1, 6)  # Use other seeds for tuning.
RARE_DISEASE_QUESTION = "rare-lung-disease"
QUESTIONS = (RARE_DISEASE_QUESTION, "covid-admission", "covid-test")
LAST_DAY = "2020-12-31"  # The last day of a synthetic population.
EARLY_VISIT_SHARES = (0.5, 0.2)
NO_GAN_ROW = "conan, no GAN"
UNDERSAMPLED_ROW = "conan, 10% cases"

# `code-counts` is another name for `logistic`, and `conan` is in ABLATIONS.
MODEL_AND_OPTIONS_BY_ROW = {
    name: (name, {}) for name in catalog.list_model_names() if name not in ("code-counts", "conan")
} | {
    "logistic, SMOTE": ("logistic", {"smote": True}),
    UNDERSAMPLED_ROW: ("conan", {"positive_share": 0.1}),
}
# These differ only in stage 2, so they share one stage 1.
ABLATIONS = {
    "conan": {},
    NO_GAN_ROW: {"gan": "none"},
    "conan, ordinary GAN": {"gan": "ordinary"},
    "conan, no entropy": {"entropy_weight": 0},
    "conan, swapped weights": {"adversarial_weight": 1, "distance_weight": 0.05},
}
ROWS = sorted(
    [*MODEL_AND_OPTIONS_BY_ROW, *ABLATIONS], key=lambda row: (row.startswith("conan"), row)
)
EARLY_PREDICTION_ROWS = ("logistic", "conan")
GENERATOR_ROWS = ("conan", "conan, swapped weights")


def get_visit_shares(row):
    return (1.0, *EARLY_VISIT_SHARES) if row in EARLY_PREDICTION_ROWS else (1.0,)


def run_model(split, seed, row, work_directory):
    name, options = MODEL_AND_OPTIONS_BY_ROW[row]
    runner = ModelRunner(name, work_directory, seed=seed, **options)
    runner.train(split)
    for share in get_visit_shares(row):
        yield {"row": row, "share": share}, runner.infer(split, visit_share=share)


def run_ablations(split, seed):
    trained, real = algorithm.run_stage_one(split / "training", ConanOptions(seed=seed))
    for row, overrides in ABLATIONS.items():
        model, options = copy.deepcopy(trained), ConanOptions(seed=seed, **overrides)
        generated = algorithm.run_stage_two(model.network, real, options)
        details = {"row": row}
        if row in GENERATOR_ROWS:
            details |= augmentation.measure_displacement(model.network.detector, real, generated)
        for share in get_visit_shares(row):
            early_options = replace(options, visit_share=share)
            yield (
                details | {"share": share},
                training.infer(model, split / "evaluation", early_options),
            )
    # This process may now stay idle while other jobs need the GPU memory.
    torch.cuda.empty_cache()


def prepare_splits(directory, seed, patient_count, questions):
    missing = [
        question for question in questions if not (directory / f"{question}-{seed}").exists()
    ]
    if not missing:
        return
    with tempfile.TemporaryDirectory(dir=directory) as population:
        run_housecall("synth", population, "--patients", patient_count, "--seed", seed)
        # `data split` writes atomically, so a directory that exists is complete.
        for question in missing:
            output_directory = directory / f"{question}-{seed}"
            question_options = ("--question", question, "--as-of", LAST_DAY)
            run_housecall("data", "split", population, *question_options, "--out", output_directory)


def measure_cached(directory, row, question, seed):
    cache_path = directory / f"{row}-{question}-{seed}.json"
    if not cache_path.exists():
        work_directory, start = Path(tempfile.mkdtemp(dir=directory)), sum(os.times()[:4])
        results = measure_model(
            directory / f"{question}-{seed}", work_directory, row, question, seed
        )
        seconds = sum(os.times()[:4]) - start
        print(f"{row}, {question}, seed {seed}: {seconds:.0f} s of processor time", file=sys.stderr)
        (work_directory / "results.json").write_text(json.dumps(results))
        (work_directory / "results.json").rename(cache_path)
        shutil.rmtree(work_directory)
    return json.loads(cache_path.read_text())


def measure_model(split, work_directory, row, question, seed):
    gold_standard = read_gold_standard(split / "evaluation" / "goldstandard.csv")
    plan = draw_bootstrap_plan(gold_standard.labels, seed)
    metadata = {"question": question, "seed": seed}
    metadata |= {"people": len(gold_standard.labels), "cases": int(gold_standard.labels.sum())}
    runs = (
        run_ablations(split, seed)
        if row == "conan"
        else run_model(split, seed, row, work_directory)
    )
    results = []
    with redirect_stdout(sys.stderr):
        for details, predictions in runs:
            predictions.write_csv(work_directory / "predictions.csv")
            scores = read_predictions(
                work_directory / "predictions.csv", gold_standard.person_ids, name=row
            )
            evaluation = evaluate_predictions(plan, scores)
            results.append(
                metadata | details | {"auroc": evaluation.auroc, "auprc": evaluation.auprc}
            )
            print(json.dumps(results[-1]))
    return results


def format_mean_interval(values, format_spec=".3f"):
    if not len(values):
        return "-"
    half_width = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return f"{np.mean(values):{format_spec}} ± {half_width:{format_spec.lstrip('+')}}"


def print_table(header, lines):
    for cells in (header, ["---"] * len(header), *lines):
        print("| " + " | ".join(cells) + " |")
    print()


def print_report(results):
    rows = [row for row in ROWS if row in results["row"]]
    questions = results["question"].unique(maintain_order=True)
    columns = list(product(questions, ("auroc", "auprc")))
    header = [f"{question} {metric.upper()}" for question, metric in columns]

    def get_values(question, column, row, share=1.0):
        return (
            results.filter(question=question, row=row, share=share).sort("seed")[column].to_numpy()
        )

    for question in questions:
        people, cases = (
            get_values(question, count, rows[0]).mean() for count in ("people", "cases")
        )
        print(f"{question}: {people:,.0f} evaluation patients and {cases:,.0f} cases on average.\n")
    lines = [
        [row, *(format_mean_interval(get_values(*column, row)) for column in columns)]
        for row in rows
    ]
    lines += [
        [f"{row}, first {share:.0%} of visits"]
        + [format_mean_interval(get_values(*column, row, share)) for column in columns]
        for row, share in product(EARLY_PREDICTION_ROWS, EARLY_VISIT_SHARES)
        if row in rows
    ]
    print_table(["Model", *header], lines)
    if "conan" not in rows:
        return
    print_table(
        ["Paired difference", *header],
        [
            [f"({row}) less ({other})"]
            + [
                format_mean_interval(get_values(*column, row) - get_values(*column, other), "+.4f")
                for column in columns
            ]
            for row, other in (
                ("conan", "logistic"),
                ("conan", NO_GAN_ROW),
                ("conan", "conan, no entropy"),
                ("conan, ordinary GAN", "conan, no entropy"),
                ("conan, swapped weights", "conan, no entropy"),
            )
            if other in rows
        ],
    )
    statistics = ("displacement", "spread", "positive_before", "positive_after")
    print_table(
        [
            "Generator",
            "Question",
            *(statistic.replace("_", " ").capitalize() for statistic in statistics),
        ],
        [
            [
                row,
                question,
                *(
                    format_mean_interval(get_values(question, statistic, row))
                    for statistic in statistics
                ),
            ]
            for row, question in product(GENERATOR_ROWS, questions)
        ],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="cache for splits and results")
    parser.add_argument("--patients", type=int, default=100_000, help="in each population")
    parser.add_argument("--jobs", type=int, default=2, help="models that run in parallel")
    parser.add_argument("--questions", nargs="+", default=QUESTIONS)
    parser.add_argument(
        "--models",
        nargs="+",
        choices=catalog.list_model_names(),
        default=catalog.list_model_names(),
    )
    arguments = parser.parse_args()
    # The jobs run in parallel, so each gets one thread.
    os.environ["OMP_NUM_THREADS"] = "1"
    directory, questions = arguments.directory.absolute(), arguments.questions
    directory.mkdir(parents=True, exist_ok=True)
    with multiprocessing.get_context("spawn").Pool(arguments.jobs) as pool:
        pool.starmap(
            prepare_splits, [(directory, seed, arguments.patients, questions) for seed in SEEDS]
        )
        models = {"conan": "conan"} | {
            row: MODEL_AND_OPTIONS_BY_ROW[row][0] for row in reversed(MODEL_AND_OPTIONS_BY_ROW)
        }
        slowest_first = [row for row, model in models.items() if model in arguments.models]
        jobs = [
            (directory, row, question, seed)
            for row, question, seed in product(slowest_first, questions, SEEDS)
            # The other questions have over 10% cases without undersampling.
            if row != UNDERSAMPLED_ROW or question == RARE_DISEASE_QUESTION
        ]
        runs = pool.starmap(measure_cached, jobs, 1)
    print_report(pl.DataFrame([result for run in runs for result in run], infer_schema_length=None))


if __name__ == "__main__":
    main()
