"""Print the results of `housecall score`, as text or as JSON."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from housecall_cli.output.console import print_leaderboard_entries, print_stdout, print_table
from housecall_core.gold_standard import GoldStandard
from housecall_core.ranking import compute_percentile_interval
from housecall_stats.analysis.prediction_ranking import RankedPredictions

if TYPE_CHECKING:
    # Importing this module at run time would load Numba at start-up, and loading Numba is slow.
    # `rank_predictions` loads Numba later, while other threads read the prediction files.
    from housecall_stats.analysis.threshold_metrics import Estimate

# A metric's key under `clinical` is its label in lower case, with underscores for spaces.
_METRIC_LABELS = (
    "Sensitivity", "Specificity", "PPV", "NPV", "F1", "MCC", "Kappa", "Brier", "Net benefit",
)  # fmt: skip


def serialize_ranked_predictions(result: RankedPredictions) -> dict[str, Any]:
    """Return one item of `entries` in the JSON output, with unrounded scores."""
    ranking, evaluation = result.ranking, result.evaluation
    entry: dict[str, Any] = {
        "name": result.name,
        "rank": ranking.rank,
        "tie_group": ranking.tie_group,
        "auroc": evaluation.auroc,
        "auroc_ci": compute_percentile_interval(evaluation.auroc_resamples),
        "auprc": evaluation.auprc,
        "auprc_ci": compute_percentile_interval(evaluation.auprc_resamples),
        "bayes_factor": "inf" if math.isinf(ranking.bayes_factor) else ranking.bayes_factor,
        "calibration": _serialize_estimates(vars(result.calibration)),
    }
    if metrics := result.clinical_metrics:
        net_benefit = result.net_benefit
        estimates = {
            "brier": metrics.brier,
            "net_benefit": net_benefit.model if net_benefit else None,
        }
        entry["clinical"] = (
            metrics.confusion_matrix._asdict()
            | _serialize_estimates(metrics.threshold_metrics | estimates)
            | {"net_benefit_treat_all": net_benefit.treat_all if net_benefit else None}
        )
    return entry


def print_scores(
    entries: list[dict[str, Any]], gold_standard: GoldStandard, *, threshold: float | None
) -> None:
    """Print serialized `entries`: their ranking, calibration and measures at `threshold`."""
    labels = gold_standard.labels
    unit = "patients" if gold_standard.patient_ids is None else "samples"
    print_leaderboard_entries(entries, title=f"{len(labels):,} {unit}, {labels.sum():,} cases")
    print_table(
        ["Name", "Slope (95%)", "Intercept (95%)"],
        [
            [
                entry["name"],
                *(_format_metric(entry["calibration"], key) for key in ("slope", "intercept")),
            ]
            for entry in entries
        ],
        title="\nCalibration",
    )
    if threshold is None:
        return
    for entry in entries:
        print_table(
            ["Metric", "Value (95%)"],
            [
                [label, _format_metric(entry["clinical"], label.lower().replace(" ", "_"))]
                for label in _METRIC_LABELS
            ],
            title=f"\n{entry['name']}, at a threshold of {threshold}",
        )
    if (treat_all := entries[0]["clinical"]["net_benefit_treat_all"]) is not None:
        print_stdout(f"\nThe net benefit of treating everyone is {treat_all:.3f}.")


def _serialize_estimates(estimates: Mapping[str, Estimate | None]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, estimate in estimates.items():
        values[name] = estimate.value if estimate else None
        values[f"{name}_ci"] = (estimate.low, estimate.high) if estimate else None
    return values


def _format_metric(values: dict[str, Any], name: str) -> str:
    if values[name] is None:
        return "none"
    low, high = values[f"{name}_ci"]
    return f"{values[name]:.3f} ({low:.3f} to {high:.3f})"
