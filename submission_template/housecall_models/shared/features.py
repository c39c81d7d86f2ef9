"""Tabular features. An encoder is fitted on the training partition, and encodes any partition."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy import sparse
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

from housecall_models.shared.omop import Cohort


@dataclass(frozen=True)
class AgeEstimator:
    """Estimates age at a patient's last record, since not every split has index dates.

    For a patient without records, age is taken at `median_year`: the median, among training
    patients, of the year of the patient's last record.
    """

    median_year: float | None

    @classmethod
    def fit(cls, cohort: Cohort) -> Self:
        return cls(cohort.people.select(pl.col("last_year").median()).item())

    def compute_sex_and_age(self, cohort: Cohort) -> pl.DataFrame:
        year = pl.coalesce("last_year", pl.lit(self.median_year, dtype=pl.Float64))
        return cohort.people.select("female", age=year - pl.col("year_of_birth")).cast(pl.Float64)


@dataclass(frozen=True)
class Demographics:
    """Sex and age, standardised. An unknown age is replaced by the mean age in training."""

    ages: AgeEstimator
    scaler: Pipeline

    @classmethod
    def fit(cls, cohort: Cohort) -> Self:
        ages = AgeEstimator.fit(cohort)
        scaler = make_pipeline(SimpleImputer(keep_empty_features=True), StandardScaler())
        return cls(ages, scaler.fit(ages.compute_sex_and_age(cohort).to_numpy()))

    def encode(self, cohort: Cohort) -> NDArray[np.float64]:
        return np.asarray(self.scaler.transform(self.ages.compute_sex_and_age(cohort).to_numpy()))


@dataclass(frozen=True)
class Vocabulary:
    """The codes that at least `min_patient_count` training patients have.

    A code that fewer patients have is omitted, because it has too few examples to learn from.
    """

    # The codes are sorted, so that column indices do not depend on the order of the records.
    codes: pl.Series

    @classmethod
    def fit(cls, cohort: Cohort, *, min_patient_count: int) -> Self:
        return cls.fit_and_count(cohort, min_patient_count=min_patient_count)[0]

    @classmethod
    def fit_and_count(
        cls, cohort: Cohort, *, min_patient_count: int
    ) -> tuple[Self, sparse.csr_array]:
        """Return the vocabulary of `cohort`, and that vocabulary's `count_codes(cohort)`."""
        codes = cohort.records.lazy().select(pl.col("code").unique()).collect()
        full_vocabulary = cls(codes.to_series().sort())
        counts = full_vocabulary.count_codes(cohort)
        is_common = np.bincount(counts.indices, minlength=counts.shape[1]) >= min_patient_count
        return cls(full_vocabulary.codes.filter(is_common)), counts[:, is_common]

    def get_column_indices(self, cohort: Cohort) -> pl.Series:
        """Return the column index of each record's code, or null if the code is unknown."""
        code_columns = self.codes.to_frame("code").with_row_index("column")
        codes = cohort.records.lazy().select("code")
        joined = codes.join(code_columns.lazy(), on="code", how="left", maintain_order="left")
        return joined.select("column").collect().to_series()

    def count_codes(self, cohort: Cohort) -> sparse.csr_array:
        """Return a sparse matrix of record counts, patients by codes."""
        shape = row_count, column_count = len(cohort.people), len(self.codes)
        # 32-bit indices sort faster than 64-bit indices.
        index_type = pl.Int32 if row_count * column_count < 2**31 else pl.Int64
        code_columns = self.codes.to_frame("code").with_row_index("column").lazy()
        cell = pl.col("row").cast(index_type) * column_count + pl.col("column").cast(index_type)
        joined = cohort.records.lazy().join(code_columns, on="code").select(cell).collect()
        cells = joined.to_series().to_numpy(writable=True)
        # NumPy's sort followed by Polars' run-length encoding is faster than counting values with
        # either library alone.
        cells.sort()
        runs = pl.Series(cells).rle().struct
        unique_cells = runs["value"].to_numpy()
        counts = runs["len"].cast(pl.Int32).to_numpy(writable=True)
        row_offsets = np.arange(row_count + 1, dtype=unique_cells.dtype) * column_count
        row_starts = np.searchsorted(unique_cells, row_offsets).astype(unique_cells.dtype)
        columns = unique_cells - np.repeat(row_offsets[:-1], np.diff(row_starts))
        return sparse.csr_array((counts, columns, row_starts), shape=shape)
