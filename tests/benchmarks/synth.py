"""Times `housecall synth` against Polars writing the same tables from memory.

python -m tests.benchmarks.synth [--format parquet] [--patients N] [--times 10]

As CSV, the large run needs about 10 GB in the temporary directory.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import polars as pl

from housecall_synth.writer import DATETIME_FORMAT


def time_synth(output_directory, patient_count, file_format):
    """Run the command. Return its seconds including start-up, peak megabytes and row count."""
    options = ["--patients", str(patient_count), "--format", file_format, "--json"]
    command = [sys.executable, "-m", "housecall_cli", "synth", str(output_directory), *options]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        tables = json.load(process.stdout)["tables"]
        usage = os.wait4(process.pid, 0)[2]
    seconds = time.perf_counter() - start
    print(f"  ({patient_count:,}: {seconds:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} s of CPU)")
    return seconds, usage.ru_maxrss / 1024, sum(table["rows"] for table in tables.values())


def time_polars_write(source, output_directory, file_format):
    """Return the seconds that Polars takes to write the tables, excluding the time to read."""
    output_directory.mkdir()
    seconds = 0
    for path in source.glob("*.parquet"):
        rows = pl.read_parquet(path)
        start = time.perf_counter()
        if file_format == "csv":
            rows.write_csv(output_directory / path.stem, datetime_format=DATETIME_FORMAT)
        else:
            rows.write_parquet(output_directory / path.stem)
        seconds += time.perf_counter() - start
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", choices=["csv", "parquet"], default="csv")
    parser.add_argument("--patients", type=int, default=100_000)
    parser.add_argument("--times", type=int, default=10, help="the large run's size; 0 skips it")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    # Polars runs in a separate process, because a child inherits its parent's peak memory.
    with (
        TemporaryDirectory() as temporary_directory,
        ProcessPoolExecutor(1, get_context("spawn")) as pool,
    ):
        parquet_directory, output_directory = (
            Path(temporary_directory) / "typed",
            Path(temporary_directory) / "out",
        )
        time_synth(parquet_directory, options.patients, "parquet")
        synth_timings, polars_timings = [], []
        for _ in range(options.repeats):
            seconds, megabytes, row_count = time_synth(
                output_directory, options.patients, options.format
            )
            synth_timings.append(seconds)
            shutil.rmtree(output_directory)
            polars_timings.append(
                pool.submit(
                    time_polars_write, parquet_directory, output_directory, options.format
                ).result()
            )
            shutil.rmtree(output_directory)
        synth_seconds, polars_seconds = median(synth_timings), median(polars_timings)
        print(
            f"{options.patients:,} patients, {row_count:,} rows, "
            f"{options.format}, {megabytes:.0f} MB"
        )
        print(
            f"  synth {synth_seconds:.2f} s, Polars {polars_seconds:.2f} s: "
            f"{synth_seconds / polars_seconds:.2f}x (target: 3x)"
        )
        if options.times:
            patient_count = options.patients * options.times
            seconds, megabytes, row_count = time_synth(
                output_directory, patient_count, options.format
            )
            print(
                f"{patient_count:,} patients, {row_count:,} rows, "
                f"{megabytes:.0f} MB (target: 2,000)"
            )
            print(
                f"  synth {seconds:.1f} s: "
                f"{seconds / synth_seconds:.1f}x the small run (target: 11x)"
            )


if __name__ == "__main__":
    main()
