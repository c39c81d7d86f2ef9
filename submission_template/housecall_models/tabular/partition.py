"""One partition of a split, with access to the columns that `omop.Cohort` does not load."""

from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from housecall_models.shared import omop

# Nested two-fold cross-validation halves the patients twice. Each of the four parts needs a case
# and a non-case.
MIN_CLASS_SIZE = 4

_ATTRIBUTE_COLUMNS = ("gender_concept_id", "race_concept_id", "ethnicity_concept_id")
_POSITIVE_RESULT_CONCEPT_IDS = (9191, 4126681, 45877985, 45884084)
# `parse_number` rejects values of this magnitude or more. The square of this limit still fits in
# the 32-bit floats that tree models use.
_MAX_ABSOLUTE_VALUE = 1e15


@dataclass(frozen=True)
class Partition:
    data_directory: Path
    cohort: omop.Cohort
    # Whether `cohort` holds only each patient's earliest visits, because `visit_share` is below 1.
    is_truncated: bool = False

    def __len__(self) -> int:
        return len(self.cohort.people)

    def scan_records(self, table: str, *extra_columns: str) -> pl.LazyFrame:
        """Scan a clinical table as row, code, date, and `extra_columns` as text."""
        records = self._add_row_indices(
            omop.scan_records(self.data_directory, table, *extra_columns)
        )
        if self.is_truncated:
            visible_records = self.cohort.records.lazy()
            records = records.join(
                visible_records, on=["row", "code", "date"], how="semi", nulls_equal=True
            )
        return records.select("row", "code", "date", *extra_columns)

    def read_values(self, table: str, codes: pl.Series) -> pl.DataFrame:
        """Return the records of `codes`, as columns `row`, `code`, `value` and `days_before`.

        `days_before` counts the days from the record to the patient's last record in any table.
        `value` is `value_as_number` if present. Otherwise it is 1 for a positive result, 0 for
        any other result, and null for no result. Each patient's records of a code are sorted from
        oldest to newest.
        """
        is_positive = (
            omop.parse_integer("value_as_concept_id")
            .replace(0, None)
            .is_in(_POSITIVE_RESULT_CONCEPT_IDS)
        )
        last_dates = self.cohort.records.lazy().group_by("row").agg(last_date=pl.col("date").max())
        return (
            self.scan_records(table, "value_as_number", "value_as_concept_id")
            .filter(pl.col("code").is_in(codes.implode()))
            .join(last_dates, on="row")
            .select(
                "row",
                "code",
                value=pl.coalesce(parse_number("value_as_number"), is_positive.cast(pl.Float64)),
                days_before=(pl.col("last_date") - pl.col("date")).dt.total_days(),
            )
            .sort("row", "code", "days_before", "value", descending=[False, False, True, False])
            .collect()
        )

    def read_attributes(self) -> omop.Cohort:
        """Return gender, race and ethnicity as records, for one-hot encoding by a `Vocabulary`."""
        table = omop.scan_table(self.data_directory, "person", *_ATTRIBUTE_COLUMNS)
        people = self._add_row_indices(table.with_columns(omop.parse_integer("person_id")))
        codes = [
            omop.parse_integer(name) * len(_ATTRIBUTE_COLUMNS) + index
            for index, name in enumerate(_ATTRIBUTE_COLUMNS)
        ]
        records = pl.concat(people.select("row", code=code) for code in codes)
        return self.replace_records(records.drop_nulls().collect())

    def replace_records(self, records: pl.DataFrame) -> omop.Cohort:
        return replace(self.cohort, records=records)

    def _add_row_indices(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        people = self.cohort.people.lazy().select("person_id", "row")
        return rows.join(people, on="person_id")


def read_training_partition(
    data_directory: Path, *, requires_both_classes: bool = True
) -> tuple[Partition, omop.Labels]:
    cohort, labels = omop.read_labelled_cohort(
        data_directory, min_class_size=MIN_CLASS_SIZE if requires_both_classes else 0
    )
    return Partition(data_directory, cohort), labels


def read_evaluation_partition(data_directory: Path, visit_share: float) -> Partition:
    return Partition(
        data_directory,
        omop.read_cohort(data_directory, visit_share=visit_share),
        is_truncated=visit_share < 1,
    )


def parse_number(column: str) -> pl.Expr:
    """Parse a text column as floats, with null for empty, infinite and very large values."""
    value = pl.col(column).cast(pl.Float64)
    return pl.when(value.abs() < _MAX_ABSOLUTE_VALUE).then(value)


def encode_concepts(table: str, concept_ids: tuple[int, ...]) -> pl.Series:
    ids = pl.DataFrame({"id": concept_ids}, schema={"id": pl.Int64})
    return ids.select(code=omop.encode_concept(table, pl.col("id"))).to_series()


def is_from_table(table: str) -> pl.Expr:
    code = pl.col("code")
    return omop.encode_concept(table, omop.decode_concept_id(code)) == code
