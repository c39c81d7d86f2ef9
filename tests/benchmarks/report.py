"""20 models x 100,000 patients x 20 subgroups, with 1,000 resamples.

First the whole `housecall report` command, on files. With --baseline, it alternates with that
release's command. Without --baseline, the subgroups' scores are then compared with scors, with the
plan already drawn. Housecall's time includes its sorts. The scors loop gets each group sorted and
each resample's weights ready, outside its time; it runs a twentieth of the resamples, and its time
is scaled up. The two must agree on the values. The targets are judged on wall-clock time; CPU times
are given too, since they say more on a busy machine.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter, process_time

import numpy as np
import polars as pl

from housecall_core.ranking import RESAMPLE_COUNT
from housecall_stats.analysis import subgroups
from housecall_stats.bootstrap.evaluation import draw_bootstrap_plan, evaluate_predictions
from housecall_stats.bootstrap.jit import count_usable_cores, map_in_thread_pool
from tests.benchmarks.scors_loop import compute_scors_metrics, simulate_scores

TARGET_RATIO, TARGET_SECONDS, MAX_BASELINE_RATIO = 20, 30, 1.5
MODEL_COUNT, PATIENT_COUNT, SAMPLED_RESAMPLE_COUNT, MODELS_PER_ROUND = 20, 100_000, 50, 4
GROUP_COUNTS = {"age": 5, "sex": 2, "race": 6, "ethnicity": 3, "quarter": 4}


def time_call(function, *arguments):
    """Return the wall-clock and CPU seconds of a call, and its result."""
    start = np.array([perf_counter(), process_time()])
    result = function(*arguments)
    return [perf_counter(), process_time()] - start, result


def evaluate_models(plan, models, groupings):
    return list(map_in_thread_pool(lambda scores: evaluate_model(plan, scores, groupings), models))


def evaluate_model(plan, scores, groupings):
    overall = evaluate_predictions(plan, scores)
    comparisons = [
        subgroups.compare_subgroups(plan, scores, groups, overall_evaluation=overall)
        for groups in groupings
    ]
    return [
        overall,
        *(
            evaluation
            for comparison in comparisons
            for evaluation in comparison.evaluations_by_group.values()
        ),
    ]


def time_scors_loop(plan, scores, rows, expected):
    order = rows[np.argsort(-scores[rows])]
    ordered, total = (plan.labels[order], scores[order]), 0
    for resample, counts in enumerate(
        plan.resample_counts[order, :SAMPLED_RESAMPLE_COUNT].T.copy()
    ):
        seconds, values = time_call(compute_scors_metrics, *ordered, counts.astype(np.float64))
        total += seconds
        assert abs(values[0] - expected.auroc_resamples[resample]) < 1e-9
        # scors has no AUPRC (NaN) for a resample that leaves out the top score.
        assert not abs(values[1] - expected.auprc_resamples[resample]) > 1e-9
    return total * RESAMPLE_COUNT / SAMPLED_RESAMPLE_COUNT


def time_report_commands(labels, models, attributes, executables, round_count):
    """Return the median wall-clock and CPU seconds of `housecall report`, for each executable."""
    files = {f"model-{number}.csv": {"score": scores} for number, scores in enumerate(models)}
    options = ["--gold", "gold.csv", "--groups", "groups.csv", *files]
    files |= {"gold.csv": {"status": labels.astype(int)}, "groups.csv": attributes}
    timings = np.empty((round_count + 1, len(executables), 2))
    with tempfile.TemporaryDirectory() as directory:
        for name, columns in files.items():
            pl.DataFrame({"person_id": np.arange(len(labels))} | columns).write_csv(
                f"{directory}/{name}"
            )
        for round_index, index in np.ndindex(timings.shape[:2]):
            # PYTHONPATH would make the baseline run this checkout's code.
            environment = os.environ | ({"PYTHONPATH": ""} if index else {})
            command = [executables[index], "report", "--out", f"report-{index}", *options]
            start = get_child_clocks()
            subprocess.run(command, cwd=directory, env=environment, check=True, capture_output=True)
            timings[round_index, index] = get_child_clocks() - start
    # The first round compiles and caches the kernels.
    return np.median(timings[1:], axis=0)


def get_child_clocks():
    return np.array([perf_counter(), os.times().children_user + os.times().children_system])


def compare_subgroups_with_scors(labels, models, attributes):
    """Print both times, and return how many times as long scors takes on the wall clock."""
    groupings = [
        {str(value): np.flatnonzero(values == value) for value in np.unique(values)}
        for values in attributes.values()
    ]
    row_sets = [
        np.arange(PATIENT_COUNT),
        *(rows for groups in groupings for rows in groups.values()),
    ]
    plan = draw_bootstrap_plan(labels, seed=0)
    evaluate_models(plan, models[:1], groupings)  # loads the kernels
    housecall = scors = 0
    for first in range(0, MODEL_COUNT, MODELS_PER_ROUND):  # Alternating equalizes the load.
        round_models = models[first : first + MODELS_PER_ROUND]
        seconds, results = time_call(evaluate_models, plan, round_models, groupings)
        housecall += seconds
        for scores, evaluations in zip(round_models, results, strict=True):
            scors += sum(
                time_scors_loop(plan, scores, *pair)
                for pair in zip(row_sets, evaluations, strict=True)
            )
    print(f"{count_usable_cores()} cores")
    for timer, housecall_seconds, scors_seconds in zip(
        ("clock", "CPU"), housecall, scors, strict=True
    ):
        print(
            f"Subgroups, {timer}: housecall {housecall_seconds:.2f} s, "
            f"scors {scors_seconds:.1f} s, "
            f"{scors_seconds / housecall_seconds:.0f}x"
        )
    return scors[0] / housecall[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--baseline",
        type=Path,
        help="the `housecall` executable of commit 104767f: compare with it, in place of scors",
    )
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    rng = np.random.default_rng(0)
    labels = rng.random(PATIENT_COUNT) < 0.1
    models = [
        simulate_scores(rng, labels, signal=signal) for signal in np.linspace(0.5, 1.5, MODEL_COUNT)
    ]
    attributes = {
        name: rng.integers(size, size=PATIENT_COUNT) for name, size in GROUP_COUNTS.items()
    }
    executables = [Path(sys.executable).with_name("housecall")]
    if arguments.baseline:
        executables.append(arguments.baseline.absolute())
    timings = time_report_commands(labels, models, attributes, executables, arguments.rounds)
    for executable, (seconds, cpu_seconds) in zip(executables, timings, strict=True):
        print(f"The whole report, {executable}: {seconds:.1f} s, and {cpu_seconds:.1f} s of CPU")
    if arguments.baseline:
        ratio, cpu_ratio = timings[0] / timings[1]
        print(f"{ratio:.2f}x the baseline's time, and {cpu_ratio:.2f}x its CPU time")
        target, is_target_met = f"At most {MAX_BASELINE_RATIO}x", ratio <= MAX_BASELINE_RATIO
    else:
        target = f"{TARGET_RATIO}x"
        is_target_met = compare_subgroups_with_scors(labels, models, attributes) >= TARGET_RATIO
    is_target_met &= timings[0, 0] < TARGET_SECONDS
    print(f"{target}, and under {TARGET_SECONDS} s: {'met' if is_target_met else 'MISSED'}")
    return 0 if is_target_met else 1


if __name__ == "__main__":
    sys.exit(main())
