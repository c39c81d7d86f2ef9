"""Trains CONAN on a split, and plots its embeddings and its attention over visits.

The output describes individual patients, so use synthetic data. The train and infer stages do not
use this module.
"""

import argparse
from pathlib import Path

import numpy as np
import polars as pl
import torch
from matplotlib.figure import Figure
from sklearn.manifold import TSNE
from torch import Tensor

from housecall_models.conan.algorithm import run_stage_one, run_stage_two
from housecall_models.conan.augmentation import LabelledEmbeddings
from housecall_models.conan.network import Conan
from housecall_models.conan.options import ConanOptions
from housecall_models.neural import training
from housecall_models.neural.batches import Batch
from housecall_models.shared import omop
from housecall_models.shared.options import read_options
from housecall_models.shared.visits import Histories

MAX_POINTS_PER_GROUP = 600
EXPLAINED_PATIENT_COUNT = 20


def plot_embeddings(real: LabelledEmbeddings, generated: Tensor, seed: int) -> Figure:
    """Plot a t-SNE projection of the real and the generated embeddings."""
    groups = {
        ("Real negative", "tan"): real.embeddings[~real.labels],
        ("Generated", "navy"): generated,
        ("Real positive", "red"): real.embeddings[real.labels],
    }
    # Sample each group independently. Otherwise each generated point would be drawn on top of the
    # negative that it was generated from.
    samples = [rows[torch.randperm(len(rows))[:MAX_POINTS_PER_GROUP]] for rows in groups.values()]
    points = TSNE(random_state=seed).fit_transform(torch.cat(samples).cpu().numpy())
    figure = Figure(figsize=(7, 6), layout="constrained")
    axes = figure.subplots()
    ends = np.cumsum([len(sample) for sample in samples])
    for (label, colour), group_points in zip(groups, np.split(points, ends[:-1]), strict=True):
        axes.scatter(
            group_points[:, 0], group_points[:, 1], s=8, color=colour, alpha=0.7, label=label
        )
    axes.set(title="Patient embeddings (t-SNE)", xticks=[], yticks=[])
    axes.legend()
    return figure


def compute_visit_attention(model: training.Model[Conan], data_directory: Path) -> pl.DataFrame:
    """Return each visit's attention weight, for the patients with the highest scores."""
    cohort = omop.read_cohort(data_directory, with_visits=True)
    histories = model.tokenizer.encode(cohort)
    people = cohort.people.with_columns(score=training.predict_scores(model.network, histories))
    people = people.top_k(EXPLAINED_PATIENT_COUNT, by="score").select("row", "person_id", "score")
    weights = [_compute_attention_weights(model.network, histories, row) for row in people["row"]]
    names = omop.scan_table(data_directory, "data_dictionary", "concept_id", "concept_name")
    names = names.select(omop.parse_integer("concept_id"), "concept_name").unique("concept_id")
    visits = (
        cohort.records.join(people, on="row", how="semi")
        .with_columns(concept_id=omop.decode_concept_id(pl.col("code")))
        .join(names.collect(), on="concept_id", how="left")
        .group_by("row", reverse_index=pl.col("visit").max().over("row") - pl.col("visit"))
        .agg(
            pl.col("date").min(),
            records=pl.coalesce("concept_name", "concept_id").unique().sort().str.join("; "),
        )
    )
    # Match the weights to the visits by counting back from each patient's last visit. Counting
    # forward would fail if `most_visits` has dropped the patient's earliest visits.
    reverse_index = pl.len().over("row") - 1 - pl.int_range(pl.len()).over("row")
    is_first = pl.col("row").is_first_distinct()
    return (
        people.with_columns(attention=pl.Series(weights))
        .explode("attention")
        .with_columns(reverse_index=pl.when(~is_first).then(reverse_index).cast(pl.UInt32))
        .join(visits, on=["row", "reverse_index"], how="left", maintain_order="left")
        .with_columns(pl.col("records").fill_null("Age and sex"))
        .select("person_id", "score", "date", "attention", "records")
    )


def plot_attention(visits: pl.DataFrame) -> Figure:
    figure = Figure(figsize=(10, 6), layout="constrained")
    axes = figure.subplots()
    dated_visits = visits.drop_nulls("date").sort("score", "person_id")
    labels = [
        f"{person} ({score:.2f})" for person, score in dated_visits["person_id", "score"].rows()
    ]
    areas = 4 + 600 * dated_visits["attention"]
    axes.scatter(dated_visits["date"], labels, s=areas, color="navy", alpha=0.5)
    axes.set(title="Visits, with their attention as area", ylabel="Person (score)")
    return figure


@torch.no_grad()
def _compute_attention_weights(network: Conan, histories: Histories, row: int) -> list[float]:
    batch = Batch(histories.take(np.array([row])), training.get_device(network))
    [(_, weights)] = network.encoder.attend(batch)
    return weights[0].tolist()


def write_explanation(split_directory: Path, output_directory: Path, options: ConanOptions) -> None:
    """Train CONAN, and write embeddings.png, attention.png and attention.csv."""
    output_directory.mkdir(parents=True, exist_ok=True)
    model, real = run_stage_one(split_directory / "training", options)
    generated = run_stage_two(model.network, real, options)
    plot_embeddings(real, generated, options.seed).savefig(output_directory / "embeddings.png")
    # A split with several samples for a patient has its evaluation tables in batches.
    evaluation_directory = split_directory / "evaluation"
    first_batch = min(evaluation_directory.glob("batch-*"), default=evaluation_directory)
    visits = compute_visit_attention(model, first_batch)
    visits.write_csv(output_directory / "attention.csv")
    plot_attention(visits).savefig(output_directory / "attention.png")
    print(f"Wrote embeddings.png, attention.png and attention.csv in {output_directory}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("split", type=Path, help="a directory with training/ and evaluation/")
    parser.add_argument("out", type=Path, help="a directory for the plots")
    arguments = parser.parse_args()
    if not (arguments.split / "training" / "goldstandard.csv").is_file():
        parser.error(f"{arguments.split} is not a split: training/goldstandard.csv is missing.")
    write_explanation(arguments.split, arguments.out, read_options(ConanOptions, Path()))
