"""The whole `housecall score` command on 20 files of 100,000 patients, against a scors loop.

Each side is a fresh process that imports, reads, draws and scores. Each file has its own row order.
An untimed first run of each fills Python's and Numba's caches. Each time is a median.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np
import polars as pl

from tests.benchmarks.scors_loop import simulate_scores

TARGET_RATIO = 8
PATIENT_COUNT = 100_000
FILE_COUNT = 20
ROUND_COUNT = 5


def write_input_files(directory):
    rng = np.random.default_rng(0)
    person_ids = rng.choice(10**9, PATIENT_COUNT, replace=False)
    labels = rng.random(PATIENT_COUNT) < 0.1
    gold_standard_path = directory / "gold.csv"
    pl.DataFrame({"person_id": person_ids, "status": labels.astype(int)}).write_csv(
        gold_standard_path
    )
    paths = [directory / f"model-{number}.csv" for number in range(FILE_COUNT)]
    for number, path in enumerate(paths):
        scores = simulate_scores(rng, labels, signal=0.8 + number / 50)
        table = pl.DataFrame({"person_id": person_ids, "score": scores})
        table[rng.permutation(PATIENT_COUNT)].write_csv(path)
    return gold_standard_path, paths


def time_command(command, directory):
    # Both get compiled bytecode, as pip leaves it, however this environment was installed.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": directory}
    start = perf_counter()
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, env=environment).stdout
    return perf_counter() - start, json.loads(output)


def main():
    with tempfile.TemporaryDirectory() as directory:
        gold_standard_path, paths = write_input_files(Path(directory))
        housecall = [Path(sys.executable).with_name("housecall"), "score", "--json", "--gold"]
        loop = [sys.executable, "-m", "tests.benchmarks.scors_loop"]
        time_command([*housecall, gold_standard_path, *paths], directory)
        time_command([*loop, gold_standard_path, paths[0]], directory)
        housecall_times, scors_times = [], []
        for _ in range(ROUND_COUNT):
            seconds, leaderboard = time_command([*housecall, gold_standard_path, *paths], directory)
            housecall_times.append(seconds)
            seconds, peer = time_command([*loop, gold_standard_path, *paths], directory)
            scors_times.append(seconds)

    assert len(leaderboard["entries"]) == FILE_COUNT
    for entry in leaderboard["entries"]:
        expected = peer[entry["name"]]
        np.testing.assert_allclose(entry["auroc"], expected["auroc"], atol=1e-9, rtol=0)
        # The two draw different resamples.
        np.testing.assert_allclose(entry["auroc_ci"], expected["auroc_ci"], atol=2e-3, rtol=0)
    for name, times in (("housecall score", housecall_times), ("scors loop", scors_times)):
        print(f"{name:16} {median(times):6.2f} s  ({min(times):.2f} to {max(times):.2f})")
    ratio = median(scors_times) / median(housecall_times)
    is_target_met = ratio >= TARGET_RATIO
    print(f"{ratio:.1f}x; the target of {TARGET_RATIO}x is {'met' if is_target_met else 'MISSED'}")
    return 0 if is_target_met else 1


if __name__ == "__main__":
    sys.exit(main())
