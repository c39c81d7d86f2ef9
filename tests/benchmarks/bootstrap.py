"""1,000 resamples of AUROC and AUPRC for one model, with the plan already drawn.

Housecall's time includes its sort. The scors loop gets the samples sorted, and each resample's
weights ready and in the cache, outside its time. scikit-learn gets the same, on a few resamples,
and its time is scaled up. Each time is a median, and the three must agree on the values.

Usage: python -m tests.benchmarks.bootstrap [SAMPLE_COUNT ...]
"""

import resource
import sys
from time import perf_counter, process_time

import numpy as np
from sklearn.metrics import average_precision_score, roc_auc_score

from housecall_core.ranking import RESAMPLE_COUNT
from housecall_stats.bootstrap.evaluation import draw_bootstrap_plan, evaluate_predictions
from housecall_stats.bootstrap.jit import count_usable_cores
from tests.benchmarks.scors_loop import compute_scors_metrics, simulate_scores

TARGET_RATIO = 40
TARGET_GB = 2
SAMPLE_COUNTS = (100_000, 1_000_000)
# Prevalence, the decimals that scores are rounded to, and the mean number of samples per patient.
TARGET_SHAPES = ((0.1, None, 1), (0.1, None, 3))
SHAPES = (*TARGET_SHAPES, (0.01, None, 1), (0.5, None, 1), (0.1, 2, 1))
ROUND_COUNT = 20


def time_call(function, *arguments):
    """Return the call's wall time and processor time as a pair, and the call's result."""
    wall_start, processor_start = perf_counter(), process_time()
    result = function(*arguments)
    return (perf_counter() - wall_start, process_time() - processor_start), result


def compute_sklearn_metrics(labels, scores, weights):
    return (
        roc_auc_score(labels, scores, sample_weight=weights),
        average_precision_score(labels, scores, sample_weight=weights),
    )


def measure_seconds(sample_count, prevalence, decimals, samples_per_patient):
    rng = np.random.default_rng(0)
    labels = rng.random(sample_count) < prevalence
    patient_ids = None
    if samples_per_patient > 1:
        patient_ids = np.cumsum(rng.random(sample_count) < 1 / samples_per_patient)
    scores = simulate_scores(rng, labels)
    if decimals is not None:
        scores = scores.round(decimals)
    plan = draw_bootstrap_plan(labels, seed=0, patient_ids=patient_ids)
    order = np.argsort(-scores)
    ordered = labels[order], scores[order]
    housecall, scors, sklearn = [], [], []
    # Alternating puts all three under the same load.
    for round_index, resamples in enumerate(np.split(np.arange(RESAMPLE_COUNT), ROUND_COUNT)):
        seconds, evaluation = time_call(evaluate_predictions, plan, scores)
        housecall.append(seconds)
        block = plan.resample_counts[order, resamples[0] : resamples[-1] + 1].T.copy()
        for resample, counts in zip(resamples, block, strict=True):
            weights = counts.astype(np.float64)
            expected = evaluation.auroc_resamples[resample], evaluation.auprc_resamples[resample]
            seconds, values = time_call(compute_scors_metrics, *ordered, weights)
            scors.append(seconds)
            # scors has no AUPRC (NaN) for a resample that leaves out the top score.
            metric_count = 1 if np.isnan(values[1]) else 2
            np.testing.assert_allclose(
                values[:metric_count], expected[:metric_count], rtol=0, atol=1e-9
            )
        if round_index % 4 == 0:
            seconds, values = time_call(compute_sklearn_metrics, *ordered, weights)
            sklearn.append(seconds)
            np.testing.assert_allclose(values, expected, rtol=0, atol=1e-12)
    return (
        np.median(housecall, axis=0),
        np.median(scors, axis=0) * RESAMPLE_COUNT,
        np.median(sklearn, axis=0) * RESAMPLE_COUNT,
    )


def main():
    print(f"{count_usable_cores()} cores")
    print(
        "  samples  per patient  cases  scores      housecall      scors  ratio  scikit-learn"
        "   ratio  processor: housecall      scors"
    )
    is_target_met = True
    for sample_count in list(map(int, sys.argv[1:])) or SAMPLE_COUNTS:
        for shape in SHAPES:
            (housecall, housecall_cpu), (scors, scors_cpu), (sklearn, _) = measure_seconds(
                sample_count, *shape
            )
            prevalence, decimals, samples_per_patient = shape
            ties = "distinct" if decimals is None else f"{decimals} decimals"
            print(
                f"{sample_count:9,}  {samples_per_patient:11}  {prevalence:5.0%}  {ties:10}  "
                f"{housecall * 1e3:6.1f} ms  "
                f"{scors * 1e3:6.0f} ms  {scors / housecall:4.0f}x  {sklearn:10.1f} s  "
                f"{sklearn / housecall:5.0f}x  {housecall_cpu * 1e3:17.1f} ms  "
                f"{scors_cpu * 1e3:6.0f} ms",
                flush=True,
            )
            if shape in TARGET_SHAPES:
                is_target_met &= scors / housecall >= TARGET_RATIO
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    gigabytes = peak / 1e9 * (1 if sys.platform == "darwin" else 1024)
    is_target_met &= gigabytes < TARGET_GB
    print(f"Peak memory, with the peers': {gigabytes:.2f} GB")
    print(
        f"{TARGET_RATIO}x at 10% cases, in under {TARGET_GB} GB: "
        f"{'met' if is_target_met else 'MISSED'}"
    )
    return 0 if is_target_met else 1


if __name__ == "__main__":
    sys.exit(main())
