"""Ranks each table's concepts, and encodes them as a block of features."""

from dataclasses import dataclass, replace
from datetime import date
from typing import Self

import polars as pl
from scipy import sparse

from housecall_models.shared import omop
from housecall_models.tabular.matrices import build_code_matrix, hstack_sparse
from housecall_models.tabular.partition import Partition, encode_concepts, parse_number
from housecall_models.tabular.selection import count_people

BLOOD_GROUP_CODE = encode_concepts("measurement", (3003694,)).item()

_END_DATE_COLUMN_BY_TABLE = {
    "condition_occurrence": "condition_end_date",
    "drug_exposure": "drug_exposure_end_date",
    "device_exposure": "device_exposure_end_date",
}


def read_recent_records(partition: Partition, table: str, since: date) -> pl.DataFrame:
    """Return the recent records, as columns `row`, `code` and `amount`.

    A record is recent if it is dated after `since`. For a table in _END_DATE_COLUMN_BY_TABLE, the
    record's end date is compared with `since`, and a record with no end date is ongoing and
    therefore recent. Every observation counts as recent.
    """
    end_column = _END_DATE_COLUMN_BY_TABLE.get(table)
    records = partition.scan_records(table, "quantity", *([end_column] if end_column else []))
    if end_column:
        end_date = omop.parse_date(end_column)
        records = records.filter(end_date.is_null() | (end_date > since))
    elif table != "observation":
        records = records.filter(pl.col("date") > since)
    amount = parse_number("quantity").fill_null(1) if table == "drug_exposure" else pl.lit(1.0)
    return records.select("row", "code", amount=amount).collect()


def rank_codes(
    records: pl.DataFrame, labels: omop.Labels, *, max_code_count: int, min_patient_count: int
) -> pl.Series:
    """Return the codes in descending order of the number of cases who have them."""
    counts = count_people(records.lazy(), labels, min_patient_count=min_patient_count)
    ranked = counts.filter(pl.col("cases") > 0).sort("cases", "code", descending=[True, False])
    return ranked["code"].head(max_code_count)


@dataclass(frozen=True)
class CountBlock:
    """Each code's number of recent records, or its total recent quantity for a drug."""

    table: str
    codes: pl.Series
    since: date

    def truncate(self, code_count: int) -> Self:
        return replace(self, codes=self.codes.head(code_count))

    def encode(self, partition: Partition) -> list[sparse.csr_array]:
        records = read_recent_records(partition, self.table, self.since)
        # Sort first, since a floating-point sum depends on the order of its terms.
        totals = records.group_by("row", "code").agg(pl.col("amount").sort().sum())
        return [build_code_matrix(partition, totals, self.codes, pl.col("amount"))]


@dataclass(frozen=True)
class ValueBlock:
    """The minimum, maximum and mean of a patient's recent values of each measurement.

    If the patient has no recent value of a measurement, the earlier values are used.
    """

    codes: pl.Series
    since: date
    blood_groups: list[int]

    @classmethod
    def fit(cls, partition: Partition, codes: pl.Series, since: date) -> Self:
        tests = partition.scan_records("measurement", "value_as_concept_id").filter(
            code=BLOOD_GROUP_CODE
        )
        groups = (
            tests.select(omop.parse_integer("value_as_concept_id")).drop_nulls().unique().collect()
        )
        return cls(codes, since, sorted(groups.to_series()))

    def truncate(self, code_count: int) -> Self:
        return replace(self, codes=self.codes.head(code_count))

    def encode(self, partition: Partition) -> list[sparse.csr_array]:
        group = omop.parse_integer("value_as_concept_id").replace_strict(
            self.blood_groups, range(len(self.blood_groups)), default=None, return_dtype=pl.Float64
        )
        value = (
            pl.when(code=BLOOD_GROUP_CODE).then(group).otherwise(parse_number("value_as_number"))
        )
        is_recent = (pl.col("date") > self.since).fill_null(False)
        values = pl.col("value")
        summaries = (
            partition.scan_records("measurement", "value_as_number", "value_as_concept_id")
            .filter(pl.col("code").is_in(self.codes.implode()))
            .select("row", "code", value=value.fill_null(0), is_recent=is_recent)
            .filter(pl.col("is_recent") == pl.col("is_recent").max().over("row", "code"))
            .group_by("row", "code")
            .agg(min=values.min(), max=values.max(), mean=values.sort().mean())
            .collect()
        )
        return [
            build_code_matrix(partition, summaries, self.codes, pl.col(statistic))
            for statistic in ("min", "max", "mean")
        ]


def stack_first_columns(matrices: list[sparse.csr_array], code_count: int) -> sparse.csr_matrix:
    return hstack_sparse(matrix[:, :code_count] for matrix in matrices)
