"""Sparse matrices with one row per patient."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy import sparse

from housecall_models.shared.features import Vocabulary
from housecall_models.tabular.partition import Partition


def build_code_matrix(
    partition: Partition, cells: pl.DataFrame, codes: pl.Series, value: pl.Expr
) -> sparse.csr_array:
    """Return a matrix of patients by `codes`. `cells` has at most one row per patient and code."""
    column = Vocabulary(codes).get_column_indices(partition.replace_records(cells))
    return build_sparse_matrix(
        cells.select("row", column, value=value), (len(partition), len(codes))
    )


def build_sparse_matrix(cells: pl.DataFrame, shape: tuple[int, int]) -> sparse.csr_array:
    """Return the matrix whose cells are given by the columns `row`, `column` and `value`."""
    nonzero_cells = cells.drop_nulls().filter(pl.col("value") != 0)
    coordinates = tuple(nonzero_cells[axis].cast(pl.Int32).to_numpy() for axis in ("row", "column"))
    return sparse.csr_array(
        (nonzero_cells["value"].cast(pl.Float32).to_numpy(), coordinates), shape=shape
    )


def hstack_sparse(blocks: Iterable[sparse.csr_array | NDArray[Any]]) -> sparse.csr_matrix:
    """Stack `blocks` horizontally as a `csr_matrix`. LightGBM and CatBoost reject `csr_array`."""
    return sparse.hstack([sparse.csr_matrix(block, dtype=np.float32) for block in blocks], "csr")
