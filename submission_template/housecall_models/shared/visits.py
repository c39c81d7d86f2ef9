"""Patient histories as flat arrays with offsets.

The arrays have no padding, so their size is proportional to the number of records.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from housecall_models.shared.features import AgeEstimator, Vocabulary
from housecall_models.shared.omop import Cohort

IntArray = NDArray[np.int64]

AGE_BAND_YEARS = 10
AGE_BAND_COUNT = 10

# The order of tokens: padding, rare code (any code outside the vocabulary), two sexes, unknown age,
# the age bands, then the vocabulary's codes.
PADDING_TOKEN = 0
_RARE_CODE_TOKEN = 1
_FIRST_SEX_TOKEN = 2
_UNKNOWN_AGE_TOKEN = 4
_FIRST_AGE_TOKEN = 5
_FIRST_CODE_TOKEN = _FIRST_AGE_TOKEN + AGE_BAND_COUNT


@dataclass(frozen=True)
class Histories:
    """Each patient's visits, as sets of tokens.

    Each history starts with an artificial visit that holds sex and age, so no history is empty.
    """

    tokens: IntArray
    # The index in `tokens` of each visit's first token, followed by the total token count.
    visit_starts: IntArray
    # The index in `visit_starts` of each patient's first visit, followed by the total visit count.
    person_starts: IntArray

    def __len__(self) -> int:
        return len(self.person_starts) - 1

    def take(self, rows: IntArray) -> Histories:
        visits, person_starts = _concatenate_ranges(self.person_starts, rows)
        tokens, visit_starts = _concatenate_ranges(self.visit_starts, visits)
        return Histories(self.tokens[tokens], visit_starts, person_starts)


@dataclass(frozen=True)
class Tokenizer:
    ages: AgeEstimator
    vocabulary: Vocabulary
    # A patient with more visits than this keeps only the latest `max_visit_count` visits.
    max_visit_count: int

    @classmethod
    def fit(cls, cohort: Cohort, *, min_patient_count: int, max_visit_count: int) -> Self:
        return cls(
            AgeEstimator.fit(cohort),
            Vocabulary.fit(cohort, min_patient_count=min_patient_count),
            max_visit_count,
        )

    @property
    def size(self) -> int:
        return _FIRST_CODE_TOKEN + len(self.vocabulary.codes)

    def encode(self, cohort: Cohort) -> Histories:
        """Return the histories of `cohort`. The cohort must be read with `with_visits=True`."""
        columns = self.vocabulary.get_column_indices(cohort)
        token = (columns + _FIRST_CODE_TOKEN).fill_null(_RARE_CODE_TOKEN)
        record_tokens = cohort.records.select("row", pl.col("visit") + 1, token=token).filter(
            pl.col("visit") + self.max_visit_count > pl.col("visit").max().over("row")
        )
        rows = pl.concat([*self._build_demographic_visits(cohort), record_tokens])
        rows = rows.sort("row", "visit", "token")
        # After sorting, duplicates are adjacent. Comparing adjacent rows to remove them uses far
        # less memory than hashing.
        starts_visit = _differs_from_previous("row") | _differs_from_previous("visit")
        rows = rows.filter(starts_visit | _differs_from_previous("token"))
        visit_first_rows = rows.with_row_index("start").filter(starts_visit)
        return Histories(
            tokens=rows["token"].cast(pl.Int64).to_numpy(),
            visit_starts=np.append(visit_first_rows["start"].cast(pl.Int64), len(rows)),
            person_starts=np.append(
                np.flatnonzero(visit_first_rows["visit"] == 0), len(visit_first_rows)
            ),
        )

    def _build_demographic_visits(self, cohort: Cohort) -> list[pl.DataFrame]:
        band = (pl.col("age") // AGE_BAND_YEARS).clip(0, AGE_BAND_COUNT - 1)
        people = self.ages.compute_sex_and_age(cohort).with_row_index("row")
        return [
            people.select("row", visit=0, token=token).cast(pl.UInt32)
            for token in (
                pl.col("female") + _FIRST_SEX_TOKEN,
                (band + _FIRST_AGE_TOKEN).fill_null(_UNKNOWN_AGE_TOKEN),
            )
        ]


def _differs_from_previous(column: str) -> pl.Expr:
    return pl.col(column).ne_missing(pl.col(column).shift())


def _concatenate_ranges(starts: IntArray, selected: IntArray) -> tuple[IntArray, IntArray]:
    """Concatenate `range(starts[i], starts[i + 1])` for each `i` in `selected`.

    Return the concatenation, and the offset of each range in it followed by the total length.
    """
    lengths = starts[selected + 1] - starts[selected]
    new_starts = np.append(0, np.cumsum(lengths))
    shifts = np.repeat(starts[selected] - new_starts[:-1], lengths)
    return np.arange(new_starts[-1]) + shifts, new_starts
