"""The matrix of patients by criteria, which records the criteria that each patient meets.

There is one criterion for each combination of a term and an entry of FREQUENCIES. A term is either
a code, or a word or bigram from the text of a diagnosis.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy import sparse

from housecall_models.case_definition.rules import (
    DIAGNOSES,
    FREQUENCIES,
    PROBLEM_LIST,
    Criterion,
    Rule,
)
from housecall_models.shared import omop
from housecall_models.tabular.matrices import build_sparse_matrix
from housecall_models.tabular.partition import Partition, is_from_table

TextSource = Literal["source", "names"]
BoolArray = NDArray[np.bool_]

# The values of `condition_type_concept_id` that mark a problem list entry: the current concept and
# the deprecated concept.
PROBLEM_LIST_TYPE_CONCEPT_IDS = (32840, 38000245)

_WORD_PATTERN = r"[\p{L}\p{N}]+"
_TERM_KEY_COLUMNS = ["source", "term"]


@dataclass(frozen=True)
class CriteriaMatrix:
    """Which patients meet which criteria."""

    # Columns `source` and `term`. Codes come first, then words, then bigrams.
    terms: pl.DataFrame
    # Patients by criteria. Each of FREQUENCIES has a block of columns, with one column per term.
    matches: sparse.csc_array

    def get_criterion(self, column: int) -> Criterion:
        frequency_index, index = divmod(int(column), len(self.terms))
        source, term = self.terms.row(index)
        return Criterion(source, term, FREQUENCIES[frequency_index])

    def evaluate_criteria(self, criteria: Sequence[Criterion]) -> BoolArray:
        """Return a boolean matrix of patients by `criteria`.

        If a criterion's term is absent from `terms`, the criterion's column is all False.
        """
        flags = np.zeros((self.matches.shape[0], len(criteria)), bool)
        indexed_terms = self.terms.with_row_index()
        for column, (source, term, frequency) in enumerate(criteria):
            block_start = FREQUENCIES.index(frequency) * len(self.terms)
            for index in indexed_terms.filter(source=source, term=term)["index"]:
                flags[:, column] = self.matches[:, block_start + index].toarray()
        return flags

    def apply_rule(self, rule: Rule) -> BoolArray:
        """Return whether `rule` classifies each patient as a case."""
        operator = np.logical_and if rule.joined_by == "and" else np.logical_or
        return np.asarray(operator.reduce(self.evaluate_criteria(rule.criteria), axis=1))


def build_criteria_matrix(partition: Partition, text_source: TextSource) -> CriteriaMatrix:
    """Evaluate every term that occurs in `partition`, at each of FREQUENCIES, for each patient."""
    code_terms, code_occurrences = _extract_code_terms(partition)
    word_terms, word_occurrences = _extract_word_terms(
        partition, text_source, first_index=len(code_terms)
    )
    terms = pl.concat([code_terms.select(_TERM_KEY_COLUMNS), word_terms.select(_TERM_KEY_COLUMNS)])
    # Each record counts as one occurrence, even if another record has the same date.
    row, index = pl.col("row"), pl.col("index")
    is_repeat = (row == row.shift()) & (index == index.shift())
    counts = (
        pl.concat([code_occurrences, word_occurrences])
        .sort("row", "index", "date")
        .with_columns(gap_days=pl.when(is_repeat).then(pl.col("date").diff().dt.total_days()))
        .group_by("row", "index")
        .agg(pl.col("gap_days").min(), occurrence_count=pl.len())
        .collect()
    )
    frequency_conditions = (
        pl.lit(True),
        pl.col("occurrence_count") > 1,
        pl.col("gap_days") <= 730,
        pl.col("gap_days") <= 365,
    )
    blocks = [
        build_sparse_matrix(
            counts.filter(condition).select("row", column="index", value=1),
            (len(partition), len(terms)),
        )
        for condition in frequency_conditions
    ]
    return CriteriaMatrix(terms, sparse.hstack(blocks, format="csr").tocsc())


def read_concept_names(data_directory: Path) -> pl.DataFrame:
    """Return the concept names in data_dictionary.csv, as columns `term` (the id) and `name`."""
    names = omop.scan_table(data_directory, "data_dictionary", "concept_id", "concept_name")
    names_by_term = names.select(
        term=omop.parse_integer("concept_id").cast(pl.String), name="concept_name"
    )
    return names_by_term.drop_nulls().group_by("term").min().collect()


def _get_concept_term() -> pl.Expr:
    return omop.decode_concept_id(pl.col("code")).cast(pl.String)


def _extract_code_terms(partition: Partition) -> tuple[pl.DataFrame, pl.LazyFrame]:
    """Return the terms that are codes, and their occurrences.

    The occurrences have columns `row` (the patient), `index` (the term) and `date`.
    """
    source = pl.coalesce(
        pl.when(is_from_table(table)).then(pl.lit(table)) for table in omop.RECORD_TABLES
    )
    terms = (
        partition.cohort.records.select(pl.col("code").unique().sort())
        .filter(omop.decode_concept_id(pl.col("code")) > 0)
        .with_columns(source=source, term=_get_concept_term())
        .with_row_index()
    )
    occurrences = partition.cohort.records.lazy().join(
        terms.lazy().select("code", "index"), on="code"
    )
    return terms, occurrences.select("row", "index", "date")


def _extract_word_terms(
    partition: Partition, text_source: TextSource, *, first_index: int
) -> tuple[pl.DataFrame, pl.LazyFrame]:
    """Return the words and bigrams of the diagnoses, and their occurrences.

    The occurrences have columns `row` (the patient), `index` (the term) and `date`. Term indices
    start at `first_index`. Each distinct text is tokenized once.
    """
    records = partition.scan_records(
        "condition_occurrence", "condition_source_value", "condition_type_concept_id"
    )
    if text_source == "names":
        names = read_concept_names(partition.data_directory).lazy()
        records = records.with_columns(term=_get_concept_term()).join(names, on="term")
    in_problem_list = (
        omop.parse_integer("condition_type_concept_id")
        .is_in(PROBLEM_LIST_TYPE_CONCEPT_IDS)
        .fill_null(False)
    )
    text_column = "name" if text_source == "names" else "condition_source_value"
    rows = records.select(
        "row", "date", text=text_column, in_problem_list=in_problem_list
    ).collect()

    word = pl.col("term")
    words = (
        rows.select("text", "in_problem_list")
        .unique()
        .with_columns(term=pl.col("text").str.to_lowercase().str.extract_all(_WORD_PATTERN))
        .explode("term")
    )
    bigrams = words.with_columns(word + " " + word.shift(-1).over("text", "in_problem_list"))
    all_terms = pl.concat([words, bigrams]).drop_nulls().unique()
    sourced_terms = pl.concat(
        [
            all_terms.with_columns(source=pl.lit(DIAGNOSES)),
            all_terms.filter("in_problem_list").with_columns(source=pl.lit(PROBLEM_LIST)),
        ]
    )
    terms = (
        sourced_terms.select(_TERM_KEY_COLUMNS)
        .unique()
        .sort("source", word.str.contains(" "), "term")
    )
    terms = terms.with_row_index(offset=first_index)
    text_terms = sourced_terms.join(terms, on=_TERM_KEY_COLUMNS).select(
        "text", "in_problem_list", "index"
    )
    occurrences = rows.lazy().join(text_terms.lazy(), on=["text", "in_problem_list"])
    return terms, occurrences.select("row", "index", "date")
