"""Times the feature library against pandas' read and pivot, from CSV files to equal outputs.

The features are each patient's code counts, sex, and age at the last record. pandas is also timed
on the counts alone. The implementations alternate, and each time is a median with cached files.
"""

import argparse
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from time import perf_counter, process_time

import numpy as np
import pandas as pd
from scipy import sparse

from housecall_models.shared import omop
from housecall_models.shared.features import AgeEstimator, Vocabulary
from tests.support.model_runner import run_housecall

TARGET_RATIO = 10
ROUND_COUNT = 7


def run_library(data_directory):
    cohort = omop.read_cohort(data_directory)
    counts = Vocabulary.fit_and_count(cohort, min_patient_count=1)[1]
    return counts, AgeEstimator.fit(cohort).compute_sex_and_age(cohort).to_numpy()


def run_pandas(data_directory, *, with_ages=True):
    people = pd.read_csv(data_directory / "person.csv", index_col="person_id").sort_index()
    tables, last_days = [], []
    for table, (concept_column, date_column) in omop.RECORD_TABLES.items():
        rows = pd.read_csv(data_directory / f"{table}.csv", low_memory=False)
        counts = rows.pivot_table(
            index="person_id",
            columns=concept_column,
            values=date_column,
            aggfunc="count",
            fill_value=0,
        )
        tables.append(counts.reindex(people.index, fill_value=0))
        if with_ages:
            last_days.append(pd.to_datetime(rows[date_column]).groupby(rows["person_id"]).max())
    counts = pd.concat(tables, axis=1, keys=range(len(tables)))
    if not with_ages:
        return counts, None
    year = pd.concat(last_days).groupby(level=0).max().dt.year.reindex(people.index)
    age = year.fillna(year.median()) - people["year_of_birth"]
    return counts, np.column_stack([people["gender_concept_id"] == omop.FEMALE_CONCEPT_ID, age])


def run_pandas_counts_only(data_directory):
    return run_pandas(data_directory, with_ages=False)


def assert_equal_outputs(data_directory):
    library_counts, library_demographics = run_library(data_directory)
    pandas_counts, pandas_demographics = run_pandas(data_directory)
    by_concept = pandas_counts.swaplevel(axis=1).sort_index(axis=1)
    assert library_counts.shape == by_concept.shape
    assert (library_counts != sparse.csr_array(by_concept.to_numpy())).nnz == 0
    np.testing.assert_array_equal(library_demographics, pandas_demographics)
    print(
        f"{library_counts.sum():,} records, {library_counts.shape[0]:,} patients, "
        f"{library_counts.shape[1]:,} codes"
    )


def compare_implementations(data_directory):
    assert_equal_outputs(data_directory)
    timings = defaultdict(list)
    for _ in range(ROUND_COUNT):
        for implementation in (run_library, run_pandas, run_pandas_counts_only):
            start = np.array([perf_counter(), process_time()])
            implementation(data_directory)
            timings[implementation].append([perf_counter(), process_time()] - start)
    medians = {
        implementation: np.median(times, axis=0) for implementation, times in timings.items()
    }
    ratios = {
        implementation: seconds / medians[run_library][0]
        for implementation, (seconds, _) in medians.items()
    }
    for implementation, (seconds, cpu_seconds) in medians.items():
        print(
            f"{implementation.__name__:25} {seconds:6.2f} s, CPU {cpu_seconds:6.2f} s, "
            f"{ratios[implementation]:5.1f}x"
        )
    return ratios[run_pandas]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--patients", type=int, default=50_000)
    with tempfile.TemporaryDirectory() as directory:
        run_housecall("synth", directory, "--patients", parser.parse_args().patients)
        ratio = compare_implementations(Path(directory))
    is_met = ratio >= TARGET_RATIO
    print(f"{ratio:.1f}x; the target of {TARGET_RATIO}x is {'met' if is_met else 'MISSED'}")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
