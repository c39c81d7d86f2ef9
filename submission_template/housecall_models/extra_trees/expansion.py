"""Expands each selected concept of a table into time steps and summary features.

The time steps are a patient's latest TIME_STEP_COUNT records of the concept, one record per step.
"""

from dataclasses import dataclass
from typing import Self

import polars as pl
from scipy import sparse

from housecall_models.tabular.matrices import build_code_matrix, hstack_sparse
from housecall_models.tabular.partition import Partition

TIME_STEP_COUNT = 12

_VALUE = pl.col("value")
# The summary features of one patient's values of a code. The values must be sorted from oldest to
# newest.
_SUMMARIES = {
    "is_present": pl.lit(1),
    "standard_deviation": _VALUE.std(ddof=0),
    "filled_step_fraction": pl.len().clip(upper_bound=TIME_STEP_COUNT) / TIME_STEP_COUNT,
    "first_value": _VALUE.first(),
    "days_since_first": pl.col("days_before").max(),
}


@dataclass(frozen=True)
class Expansion:
    table: str
    # Each code, with the `mean` and `deviation` of its training values.
    scales: pl.DataFrame

    @classmethod
    def fit(cls, partition: Partition, table: str, codes: pl.Series) -> Self:
        statistics = (
            partition.read_values(table, codes)
            .group_by("code")
            .agg(mean=_VALUE.mean(), deviation=_VALUE.std(ddof=0))
        )
        # A concept without values, such as a condition, gets a `mean` of 1. `encode` fills missing
        # values with `mean`, so each record of that concept has the value 1.
        defaults = pl.col("mean").fill_null(1), pl.col("deviation").fill_null(0).replace(0, 1)
        return cls(table, statistics.with_columns(defaults).sort("code"))

    def encode(self, partition: Partition) -> sparse.csr_matrix:
        """Return the raw steps, the standardised steps and the summaries as blocks of columns.

        Each block has one column per code. The last step is the latest. Missing values are 0.
        """
        codes = self.scales["code"]
        readings = (
            partition.read_values(self.table, codes)
            .join(self.scales, on="code", maintain_order="left")
            .with_columns(
                _VALUE.fill_null(pl.col("mean")),
                step=(pl.int_range(pl.len()) + TIME_STEP_COUNT - pl.len()).over("row", "code"),
            )
        )
        steps = [readings.filter(step=step) for step in range(TIME_STEP_COUNT)]
        standardised = (_VALUE - pl.col("mean")) / pl.col("deviation")
        summaries = readings.group_by("row", "code").agg(**_SUMMARIES)
        return hstack_sparse(
            [
                build_code_matrix(partition, step, codes, value)
                for value in (_VALUE, standardised)
                for step in steps
            ]
            + [build_code_matrix(partition, summaries, codes, pl.col(name)) for name in _SUMMARIES]
        )
