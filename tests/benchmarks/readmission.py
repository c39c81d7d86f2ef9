"""Times `housecall data split` for readmission against meds-etl and ACES making only the labels.

    uv venv ETL_VENV && uv pip install --python ETL_VENV meds-etl==0.3.11 'polars<2'
    uv venv ACES_VENV && uv pip install --python ACES_VENV es-aces==0.7.3
    python -m tests.benchmarks.readmission DIRECTORY ETL_VENV ACES_VENV [--times N] [--world NAME]

Each command is a fresh process, and each time is a median that includes start-up. The benchmark
fails if any label differs from the peers'. Then it splits `--times` as many patients, once.

The peers need a discharge event, and meds-etl reads only CDM 5.4's column for it. That column is
added to the peers' copy of the export beforehand, and the time for this step is not counted.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import NamedTuple

import polars as pl

TARGET_SPEEDUP = 4
TARGET_GB = 4
AS_OF = "2020-12-31"
INPATIENT_CONCEPT_ID = "9201"
DISCHARGE_CONCEPT_ID = "1999999999"
HOUSECALL_COMMAND = (sys.executable, "-m", "housecall_cli")


class Usage(NamedTuple):
    seconds: float
    processor_seconds: float
    peak_gb: float

    def __str__(self):
        return (
            f"{self.seconds:6.1f} s, processor {self.processor_seconds:6.1f} s, "
            f"peak {self.peak_gb:.2f} GB"
        )


def measure_command(directory, *command):
    log_path = directory / "command.log"
    start = perf_counter()
    with log_path.open("wb") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        _, wait_status, usage = os.wait4(process.pid, 0)
    seconds = perf_counter() - start
    if wait_status:
        sys.exit(log_path.read_text())
    return Usage(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9)


def write_export(directory, patient_count, world):
    options = ("--patients", str(patient_count), *(("--world", world) if world else ()))
    shutil.rmtree(directory / "export", ignore_errors=True)
    measure_command(directory, *HOUSECALL_COMMAND, "synth", directory / "export", *options)
    os.sync()
    print(f"{patient_count:,} patients, {count_rows(directory / 'export'):,} rows")


def write_peer_export(directory):
    """Copy the export, with discharges. Visits lose their times, since the question counts days."""
    peer_export = shutil.copytree(directory / "export", directory / "peer-export")
    visits = pl.read_csv(peer_export / "visit_occurrence.csv", infer_schema=False)
    is_inpatient = pl.col("visit_concept_id") == INPATIENT_CONCEPT_ID
    visits.drop(
        "visit_start_datetime", "visit_end_datetime", "visit_source_concept_id"
    ).with_columns(
        discharged_to_concept_id=pl.when(is_inpatient).then(pl.lit(DISCHARGE_CONCEPT_ID))
    ).write_csv(peer_export / "visit_occurrence.csv")
    concepts = pl.read_csv(peer_export / "concept.csv", infer_schema=False)
    discharge = pl.DataFrame(
        {
            "concept_id": DISCHARGE_CONCEPT_ID,
            "vocabulary_id": "Benchmark",
            "concept_code": "DISCHARGE",
        }
    )
    pl.concat([concepts, discharge], how="diagonal").write_csv(peer_export / "concept.csv")


def count_rows(directory):
    """Return the number of rows in the CSV files under `directory`."""
    return sum(
        pl.scan_csv(path, infer_schema=False).select(pl.len()).collect().item()
        for path in directory.rglob("*.csv")
    )


def measure_split(directory):
    shutil.rmtree(directory / "split", ignore_errors=True)
    options = ("--question", "readmission", "--as-of", AS_OF, "--out", directory / "split")
    return measure_command(
        directory, *HOUSECALL_COMMAND, "data", "split", directory / "export", *options
    )


def measure_peers(directory, etl_venv, aces_venv):
    meds_directory = directory / "meds"
    shutil.rmtree(meds_directory, ignore_errors=True)
    etl = measure_command(
        directory,
        *(etl_venv / "bin/meds_etl_omop", directory / "peer-export", meds_directory),
        *("--num_shards", "2"),
    )
    aces = measure_command(
        directory,
        *(aces_venv / "bin/python", "-P", Path(__file__).with_name("aces_labels.py")),
        *(meds_directory, directory / "peer-labels.parquet"),
    )
    return Usage(
        etl.seconds + aces.seconds,
        etl.processor_seconds + aces.processor_seconds,
        max(etl.peak_gb, aces.peak_gb),
    )


def check_labels(directory):
    """Compare each sample's label with ACES's. ACES also labels the excluded stays."""
    split = directory / "split"
    labels = pl.concat(
        pl.read_csv(path, columns=["person_id", "status"])
        for path in split.glob("*/goldstandard.csv")
    ).join(pl.read_csv(split / "samples.csv", try_parse_dates=True), on="person_id")
    peer_labels = pl.read_parquet(directory / "peer-labels.parquet").select(
        source_person_id="subject_id",
        index_date=pl.col("index_timestamp").dt.date(),
        status=(pl.col("label") > 0).cast(pl.Int64),
    )
    different_labels = labels.join(peer_labels, on=peer_labels.columns, how="anti")
    assert different_labels.is_empty(), different_labels
    print(f"All {len(labels):,} labels, with {labels['status'].sum():,} cases, equal ACES's.")


def compute_median_usage(usages):
    return Usage(*map(median, zip(*usages, strict=True)))


def run_benchmark(directory, options):
    """Print the measurements, and return whether every target is met."""
    write_export(directory, options.patients, options.world)
    write_peer_export(directory)
    rounds = [
        (measure_split(directory), measure_peers(directory, options.etl_venv, options.aces_venv))
        for _ in range(options.rounds)
    ]
    check_labels(directory)
    split, peers = map(compute_median_usage, zip(*rounds, strict=True))
    row_count = count_rows(directory / "split")
    speedup = peers.seconds / split.seconds
    print(f"meds-etl and ACES {peers}")
    print(f"Housecall         {split}, wrote {row_count:,} rows")
    print(
        f"{speedup:.2f}x as fast (target {TARGET_SPEEDUP}x), "
        f"or {peers.processor_seconds / split.processor_seconds:.2f}x in processor time"
    )
    if options.times == 1:
        return speedup >= TARGET_SPEEDUP
    write_export(directory, options.times * options.patients, options.world)
    large_split = measure_split(directory)
    large_row_count = count_rows(directory / "split")
    time_growth, row_growth = large_split.seconds / split.seconds, large_row_count / row_count
    print(f"Housecall         {large_split}, wrote {large_row_count:,} rows")
    print(f"{time_growth:.1f}x the time for {row_growth:.1f}x the rows (limit {TARGET_GB} GB)")
    return (
        speedup >= TARGET_SPEEDUP and large_split.peak_gb < TARGET_GB and time_growth <= row_growth
    )


def main():
    parser = argparse.ArgumentParser()
    for name in ("directory", "etl_venv", "aces_venv"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--patients", type=int, default=20_000)
    parser.add_argument("--times", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--world", help="hospital has about six times as many samples.")
    options = parser.parse_args()
    with TemporaryDirectory(dir=options.directory) as directory:
        if not run_benchmark(Path(directory), options):
            sys.exit("MISSED")


if __name__ == "__main__":
    main()
