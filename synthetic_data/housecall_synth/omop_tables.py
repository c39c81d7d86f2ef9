"""Builds OMOP tables from simulated patients and records.

Patients are generated in chunks, and person and visit ids start at 0 in each chunk.
`writer.write_tables` converts them to ids that are unique across the data set.
"""

from datetime import date

import numpy as np
import polars as pl

from housecall_core.omop import CONCEPT_COLUMN_BY_TABLE, DATE_COLUMN_BY_TABLE, PRIMARY_TABLE_COLUMNS
from housecall_synth.sampling import IntArray

# The type concept, which says where a record came from.
EHR_TYPE_CONCEPT_ID = 32817
TABLE_BY_DOMAIN = {
    "Condition": "condition_occurrence",
    "Drug": "drug_exposure",
    "Procedure": "procedure_occurrence",
    "Measurement": "measurement",
    "Observation": "observation",
    "Device": "device_exposure",
}
# The data type of a column, by the suffix of its name. All other columns are text.
_DATA_TYPE_BY_SUFFIXES: dict[tuple[str, ...], pl.DataType] = {
    ("unique_device_id",): pl.String(),
    ("_id", "_of_birth", "refills", "days_supply"): pl.Int64(),
    ("_date",): pl.Date(),
    ("_datetime",): pl.Datetime(),
    ("value_as_number", "range_low", "range_high", "quantity"): pl.Float64(),
}


def to_date_series(days: IntArray) -> pl.Series:
    """Convert days since 1970 to dates."""
    return pl.Series(days.astype(np.int32)).cast(pl.Date)


def build_person_table(
    birth_day: IntArray, *, gender: IntArray, race: IntArray, ethnicity: IntArray
) -> pl.DataFrame:
    birth_dates = to_date_series(birth_day)
    rows = {
        "person_id": np.arange(len(birth_day)),
        "gender_concept_id": gender,
        "race_concept_id": race,
        "ethnicity_concept_id": ethnicity,
        "birth_date": birth_dates,
        "year_of_birth": birth_dates.dt.year(),
        "month_of_birth": birth_dates.dt.month(),
        "day_of_birth": birth_dates.dt.day(),
    }
    return _conform_to_schema("person", pl.DataFrame(rows))


def build_observation_period_table(start_day: IntArray, end_day: IntArray) -> pl.DataFrame:
    rows = {
        "person_id": np.arange(len(start_day)),
        "observation_period_start_date": to_date_series(start_day),
        "observation_period_end_date": to_date_series(end_day),
        "period_type_concept_id": np.full(len(start_day), EHR_TYPE_CONCEPT_ID),
    }
    return _conform_to_schema("observation_period", pl.DataFrame(rows))


def build_death_table(person: IntArray, day: IntArray) -> pl.DataFrame:
    rows = {
        "person_id": person,
        "death_date": to_date_series(day),
        "death_type_concept_id": np.full(len(day), EHR_TYPE_CONCEPT_ID),
    }
    return _conform_to_schema("death", pl.DataFrame(rows))


def build_record_table(table: str, rows: pl.DataFrame) -> pl.DataFrame:
    """Build the OMOP table `table` from `rows`.

    `rows` has generic column names: `person`, `visit`, `concept_id`, `date`, `end_date` and so on.
    They are renamed for `table`: `concept_id` becomes `drug_concept_id`, for example.
    """
    prefix, date_column = table.partition("_")[0], DATE_COLUMN_BY_TABLE[table]
    column_names = {
        "person": "person_id",
        "visit": "visit_occurrence_id",
        "date": date_column,
        "concept_id": CONCEPT_COLUMN_BY_TABLE[table],
        "type_concept_id": f"{prefix}_type_concept_id",
        "source_value": f"{prefix}_source_value",
    }
    if "_start_" in date_column:
        column_names["end_date"] = date_column.replace("_start_", "_end_")
    return _conform_to_schema(table, rows.rename(column_names, strict=False))


def build_concept_table(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.select(
        "concept_id",
        "concept_name",
        "domain_id",
        "vocabulary_id",
        concept_class_id=pl.lit("Undefined"),
        standard_concept=pl.lit("S"),
        concept_code="concept_code",
        valid_start_date=date(1970, 1, 1),
        valid_end_date=date(2099, 12, 31),
        invalid_reason=pl.lit(None, pl.String),
    )


def _conform_to_schema(table: str, rows: pl.DataFrame) -> pl.DataFrame:
    """Return `rows` with the columns, order and types of `table`. Missing columns are null."""

    def build_column(column: str) -> pl.Expr:
        matching_types = (
            data_type
            for suffixes, data_type in _DATA_TYPE_BY_SUFFIXES.items()
            if column.endswith(suffixes)
        )
        data_type = next(matching_types, pl.String())
        source = column.replace("_datetime", "_date")
        return (pl.col(source) if source in rows else pl.lit(None)).cast(data_type).alias(column)

    return rows.select(build_column(column) for column in PRIMARY_TABLE_COLUMNS[table])
