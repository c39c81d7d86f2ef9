"""The columns of each OMOP table, with their types and their names in other CDM versions."""

from functools import cache

from housecall_core.omop import ALL_TABLE_COLUMNS, DATE_COLUMN_BY_TABLE
from housecall_data.readers import column_types
from housecall_data.readers.column_types import Column, ColumnType

VOCABULARY_TABLES = ("concept", "concept_ancestor", "concept_relationship")
# The table of OHDSI's cohorts. It shows who will enter a cohort and when, so it is not among
# ALL_TABLE_COLUMNS, the tables that may be copied into a data version.
COHORT_TABLE = "cohort"
COHORT_COLUMNS = (
    Column("cohort_definition_id", column_types.ID, required=True),
    Column("subject_id", column_types.ID, required=True),
    Column("cohort_start_date", column_types.DATE, required=True),
    Column("cohort_end_date", column_types.DATE),
)

_COLUMN_NAMES_BY_TYPE = {
    column_types.NUMBER: ("value_as_number", "range_low", "range_high", "quantity", "dose_value"),
    column_types.INTEGER: (
        "year_of_birth",
        "month_of_birth",
        "day_of_birth",
        "refills",
        "days_supply",
        "gap_days",
        "condition_occurrence_count",
        "drug_exposure_count",
        "min_levels_of_separation",
        "max_levels_of_separation",
    ),
    column_types.ID: ("concept_id_1", "concept_id_2"),
    column_types.TEXT: (
        "unique_device_id",
        "specimen_source_id",
        "domain_id",
        "vocabulary_id",
        "concept_class_id",
        "relationship_id",
    ),
    column_types.FREE_TEXT: ("note_text",),
}
# Exceptions to _TYPE_BY_SUFFIX. A column that is in neither mapping is text.
_TYPE_BY_COLUMN_NAME = {
    name: column_type for column_type, names in _COLUMN_NAMES_BY_TYPE.items() for name in names
}
_TYPE_BY_SUFFIX = {
    "id": column_types.ID,
    "date": column_types.DATE,
    "datetime": column_types.DATETIME,
}
_COLUMN_ALIASES = {
    "admitting_source_concept_id": ("admitted_from_concept_id",),
    "admitting_source_value": ("admitted_from_source_value",),
    "discharge_to_concept_id": ("discharged_to_concept_id",),
    "discharge_to_source_value": ("discharged_to_source_value",),
    "modifier_source_value": ("qualifier_source_value",),
    "visit_detail_parent_id": ("parent_visit_detail_id",),
}


@cache
def get_table_columns(table: str) -> tuple[Column, ...]:
    if table == COHORT_TABLE:
        return COHORT_COLUMNS
    names = ALL_TABLE_COLUMNS[table]
    # A record needs a person_id and a date to be classified as before or after an index date.
    required_names = (names[0], DATE_COLUMN_BY_TABLE.get(table))
    return tuple(
        Column(
            name,
            _get_column_type(name),
            required=name in required_names,
            aliases=_COLUMN_ALIASES.get(name, ()),
            fallback_column=_get_fallback_column(name),
        )
        for name in names
    )


def _get_column_type(name: str) -> ColumnType:
    suffix = name.rpartition("_")[2]
    return _TYPE_BY_COLUMN_NAME.get(name) or _TYPE_BY_SUFFIX.get(suffix, column_types.TEXT)


def _get_fallback_column(name: str) -> Column | None:
    if name == "year_of_birth":
        return Column("birth_datetime", column_types.DATETIME)
    return Column(f"{name}time", column_types.DATETIME) if name.endswith("_date") else None
