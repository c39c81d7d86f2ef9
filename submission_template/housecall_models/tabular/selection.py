"""Selects codes and cross-validation folds from the training partition."""

import os

import numpy as np
import polars as pl
from numpy.typing import NDArray
from sklearn.model_selection import StratifiedKFold

from housecall_models.shared.omop import Labels
from housecall_models.tabular.partition import Partition, is_from_table

Indices = NDArray[np.intp]

# The sandbox sets OMP_NUM_THREADS to its CPU limit. By default the estimators would start one
# thread for each core of the host.
THREAD_COUNT = int(os.environ.get("OMP_NUM_THREADS", "1"))


def count_people(records: pl.LazyFrame, labels: Labels, *, min_patient_count: int) -> pl.DataFrame:
    """Return each code's number of patients (column `people`) and of cases (column `cases`).

    Only the codes that at least `min_patient_count` patients have are included.
    """
    is_case = pl.lit(pl.Series(labels)).gather(pl.col("row"))
    return (
        records.select("row", "code")
        .unique()
        .with_columns(case=is_case)
        .group_by("code")
        .agg(people=pl.len(), cases=pl.col("case").sum())
        .filter(pl.col("people") >= min_patient_count)
        .collect()
    )


def select_top_codes(
    partition: Partition, labels: Labels, table: str, *, max_code_count: int, min_patient_count: int
) -> pl.Series:
    """Return the codes of `table` with the highest chi-square statistic against `labels`.

    This ranking replaces the manual selection of concepts in the original DREAM methods.
    """
    records = partition.cohort.records.lazy().filter(is_from_table(table))
    expected = pl.col("people") * float(labels.mean())
    # Add 0.5, so that a code that every patient has gives 0 instead of 0 / 0.
    variance = pl.col("people") * (len(partition) + 0.5 - pl.col("people"))
    chi_square = (pl.col("cases") - expected) ** 2 / variance
    counts = count_people(records, labels, min_patient_count=min_patient_count)
    return counts.sort(-chi_square, "code")["code"].head(max_code_count)


def create_folds(labels: Labels, max_fold_count: int, seed: int) -> list[tuple[Indices, Indices]]:
    """Return `max_fold_count` stratified folds, or fewer so that each fold has both classes."""
    fold_count = min(max_fold_count, int(labels.sum()), int((~labels).sum()))
    return list(StratifiedKFold(fold_count, shuffle=True, random_state=seed).split(labels, labels))
