"""The peer: a loop over `scors`, the fastest library found for weighted AUROC and AUPRC.

Run as a module, it does the job of `housecall score`: GOLD PREDICTIONS...
"""

import json
import sys

import numpy as np
import polars as pl
import scors

RESAMPLE_COUNT = 1000


def compute_scors_metrics(labels, scores, weights):
    """Return AUROC and AUPRC of arrays sorted by descending score, in scors' fastest dtype."""
    order = scors.Order.DESCENDING
    return (
        scors.roc_auc(labels, scores, weights, order),
        scors.average_precision(labels, scores, weights, order),
    )


def simulate_scores(rng, labels, *, signal=1.0):
    return 1 / (1 + np.exp(-(rng.normal(size=len(labels)) + signal * labels - 2)))


def score_files(gold_path, paths):
    """Read with Polars, sort each model once, and draw each resample once for all the models."""
    gold_standard = pl.read_csv(gold_path)
    labels = gold_standard["status"].to_numpy() == 1
    models = []
    for path in paths:
        joined = gold_standard.join(
            pl.read_csv(path), on="person_id", how="left", maintain_order="left"
        )
        scores = joined["score"].to_numpy()
        order = np.argsort(-scores)
        models.append((order, labels[order], scores[order]))

    rng = np.random.default_rng(0)
    strata = np.flatnonzero(labels), np.flatnonzero(~labels)
    weights, ordered_weights = np.empty(len(labels)), np.empty(len(labels))
    values = np.empty((len(models), RESAMPLE_COUNT, 2))
    for resample in range(RESAMPLE_COUNT):
        for members in strata:
            size = len(members)
            weights[members] = np.bincount(rng.integers(size, size=size), minlength=size)
        for model, (order, *ordered) in enumerate(models):
            weights.take(order, out=ordered_weights, mode="wrap")  # the default mode buffers
            values[model, resample] = compute_scors_metrics(*ordered, ordered_weights)
    return {
        path: {
            "auroc": compute_scors_metrics(*ordered, None)[0],
            "auroc_ci": np.percentile(resamples[:, 0], [2.5, 97.5]).tolist(),
        }
        for path, (_, *ordered), resamples in zip(paths, models, values, strict=True)
    }


if __name__ == "__main__":
    print(json.dumps(score_files(sys.argv[1], sys.argv[2:])))
