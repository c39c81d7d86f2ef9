"""Assigns patients to subgroups, from OMOP tables or from a CSV file of attributes."""

import unicodedata
from collections import Counter
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from housecall_core.analysis_spec import AnalysisSpec, CalendarPeriod, SubgroupAttribute
from housecall_core.errors import InputError
from housecall_core.files import path_exists
from housecall_core.formatting import build_natural_sort_key
from housecall_core.omop import DATE_COLUMN_BY_TABLE, PRIMARY_TABLE_COLUMNS
from housecall_core.split_layout import INDEX_DATES_FILE
from housecall_data.readers.omop_export import OmopExport
from housecall_data.readers.person_files import read_text_columns
from housecall_data.splitting.layout import list_batch_directories, open_partition
from housecall_data.splitting.partition_cohort import load_person_file
from housecall_data.splitting.split_context import INDEX_DATE_COLUMNS
from housecall_data.workspace import open_workspace
from housecall_stats.analysis.grouping import NOT_RECORDED, Grouping

MAX_DISTINCT_VALUE_COUNT = 100
MAX_ATTRIBUTE_COUNT = 20

_MAX_GROUP_NAME_CHARS = 100
_OTHER_GROUP_NAME = "Other"
_UNKNOWN_CONCEPT_IDS = (0, 8551, 8552)
# For each attribute, its column in the person table and the group name of each concept id.
_CONCEPTS_BY_ATTRIBUTE = {
    SubgroupAttribute.SEX: ("gender_concept_id", {8532: "Female", 8507: "Male"}),
    SubgroupAttribute.RACE: (
        "race_concept_id",
        {
            8657: "American Indian or Alaska Native",
            8515: "Asian",
            8516: "Black or African American",
            8557: "Native Hawaiian or Pacific Islander",
            8527: "White",
        },
    ),
    SubgroupAttribute.ETHNICITY: (
        "ethnicity_concept_id",
        {38003563: "Hispanic or Latino", 38003564: "Not Hispanic or Latino"},
    ),
}
_DATE_DEPENDENT_ATTRIBUTES = {SubgroupAttribute.AGE, SubgroupAttribute.INDEX_DATE}
_EVENT_TABLES = [
    table
    for table in PRIMARY_TABLE_COLUMNS
    if table not in ("person", "death", "observation_period")
]
_PERIOD_END_COLUMN = "observation_period_end_date"


def load_groupings_from_file(path: Path, person_ids: NDArray[np.int64]) -> list[Grouping]:
    """Return one grouping for each column of a CSV file other than person_id."""
    columns = read_text_columns(path, person_ids, max_column_count=MAX_ATTRIBUTE_COUNT)
    groupings = []
    for column, values in columns.items():
        canonical_values = _map_to_canonical_values(Counter(values))
        if len(set(canonical_values.values())) > MAX_DISTINCT_VALUE_COUNT:
            raise InputError(
                f"{path}, column {column}: there are over {MAX_DISTINCT_VALUE_COUNT} different "
                "values. Group them into ranges, or remove the column."
            )
        group_names = np.array([canonical_values[value] for value in values])
        groupings.append(_build_grouping(column.replace("_", " "), group_names))
    return groupings


def load_groupings_from_tables(
    tables_directory: Path,
    person_ids: NDArray[np.int64],
    analysis: AnalysisSpec,
    *,
    scratch_directory: Path,
) -> list[Grouping]:
    """Return one grouping for each attribute in `analysis.subgroups`, from a partition's tables.

    The index dates come from the partition's `index_dates.csv`. Without that file, the last date of
    a person's history is used, since a split is censored at the index date. The end of the
    observation period counts as history, because the index date's records may have been removed.
    """
    if not analysis.subgroups:
        return []
    needs_dates = not _DATE_DEPENDENT_ATTRIBUTES.isdisjoint(analysis.subgroups)
    columns = _read_patient_attributes(
        tables_directory, person_ids, scratch_directory, needs_dates=needs_dates
    )
    groupings = []
    for attribute in analysis.subgroups:
        if attribute is SubgroupAttribute.AGE:
            group_names, declared_names = _assign_age_bands(columns["age"], analysis.age_bands)
        elif attribute is SubgroupAttribute.INDEX_DATE:
            group_names, declared_names = _assign_periods(columns["month"], analysis.period), []
        else:
            column, concept_names = _CONCEPTS_BY_ATTRIBUTE[attribute]
            group_names, declared_names = _assign_concept_groups(columns[column], concept_names)
        groupings.append(_build_grouping(attribute.replace("-", " "), group_names, declared_names))
    return groupings


def read_patient_ids(
    training_directory: Path, person_ids: NDArray[np.int64]
) -> NDArray[np.int64] | None:
    """Return a number for the patient of each sample, or None if no two samples share a patient."""
    path = training_directory / INDEX_DATES_FILE
    if not path_exists(path):
        return None
    columns = read_text_columns(path, person_ids, max_column_count=MAX_ATTRIBUTE_COUNT)
    if "patient_id" not in columns:
        return None
    distinct_ids, patient_ids = np.unique_inverse(columns["patient_id"])
    return patient_ids.astype(np.int64) if len(distinct_ids) < len(person_ids) else None


def _build_grouping(
    attribute: str, group_names: NDArray[np.str_], declared_names: list[str] | None = None
) -> Grouping:
    """Group patients by `group_names`, which has one name for each patient.

    The groups are in the order of `declared_names`, or in natural sort order if no names are
    declared. The group `NOT_RECORDED` is last.
    """
    distinct_names, codes = np.unique(group_names.astype(str), return_inverse=True)
    indices_by_name = {
        str(name): np.flatnonzero(codes == code) for code, name in enumerate(distinct_names)
    }
    recorded_names = declared_names or sorted(
        indices_by_name.keys() - {NOT_RECORDED}, key=build_natural_sort_key
    )
    ordered_names = (*recorded_names, NOT_RECORDED)
    groups = {name: indices_by_name[name] for name in ordered_names if name in indices_by_name}
    return Grouping(attribute, groups, declared_group_names=ordered_names if declared_names else ())


def _map_to_canonical_values(value_counts: Counter[str]) -> dict[str, str]:
    """Map each value to its most common spelling.

    Spellings may differ in case, white space, Unicode normalization or a final full stop.
    """
    spellings_by_key = {"": NOT_RECORDED}
    canonical_values = {}
    for value, _ in value_counts.most_common():
        normalized_value = " ".join(unicodedata.normalize("NFKC", value).split())
        key = normalized_value.casefold().removesuffix(".")
        spellings_by_key.setdefault(key, normalized_value[:_MAX_GROUP_NAME_CHARS])
        canonical_values[value] = spellings_by_key[key]
    return canonical_values


def _read_patient_attributes(
    tables_directory: Path,
    person_ids: NDArray[np.int64],
    scratch_directory: Path,
    *,
    needs_dates: bool,
) -> dict[str, NDArray[np.int64]]:
    """Return the columns `age` and `month` and the concept columns, in the order of `person_ids`.

    `month` counts the months from January of year 0 to the index date. `month` and `age` are
    negative where they are unknown. If `needs_dates` is false, both are unknown for everyone.
    """
    concept_columns_sql = ", ".join(
        f"coalesce(min({column}), 0) AS {column}" for column, _ in _CONCEPTS_BY_ATTRIBUTE.values()
    )
    with open_workspace(scratch_directory) as workspace:
        export = open_partition(tables_directory, workspace)
        export.require_table("person", ", which subgroups need")
        export.load_table("person")
        workspace.db.execute("CREATE TEMP TABLE last_dates (person_id BIGINT, day DATE)")
        paths = [path / INDEX_DATES_FILE for path in list_batch_directories(tables_directory)]
        if needs_dates and all(map(path_exists, paths)):
            load_person_file(export, paths, INDEX_DATE_COLUMNS, "index_dates")
            workspace.db.execute(
                "INSERT INTO last_dates SELECT person_id, index_date FROM index_dates"
            )
        elif needs_dates:
            _insert_last_dates(export)
        columns = workspace.db.execute(
            f"""SELECT person_id, coalesce(year(max(day)) - min(year_of_birth), -1) AS age,
                coalesce(year(max(day)) * 12 + month(max(day)) - 1, -1) AS month,
                {concept_columns_sql}
            FROM person LEFT JOIN last_dates USING (person_id) WHERE person_id NOTNULL
            GROUP BY person_id ORDER BY person_id"""
        ).fetchnumpy()
    table_person_ids = np.asarray(columns["person_id"])
    if missing_count := int((~np.isin(person_ids, table_person_ids)).sum()):
        raise InputError(
            f"The person table in {tables_directory} lacks {missing_count:,} of the "
            f"{len(person_ids):,} people who have labels. Use the evaluation partition's tables."
        )
    row_indices = np.searchsorted(table_person_ids, person_ids)
    return {name: np.asarray(values)[row_indices] for name, values in columns.items()}


def _insert_last_dates(export: OmopExport) -> None:
    """Add each person's last date in each table to the workspace table `last_dates`."""
    for table in _EVENT_TABLES:
        date_column = DATE_COLUMN_BY_TABLE[table]
        export.query_table(
            table,
            f"INSERT INTO last_dates SELECT person_id, max({date_column}) FROM @rows GROUP BY ALL",
            columns=("person_id", date_column),
        )
    # An end date more than a year after all records, such as 2099, is a placeholder for "still
    # observed", so it is ignored.
    export.query_table(
        "observation_period",
        f"""INSERT INTO last_dates SELECT person_id, max({_PERIOD_END_COLUMN}) FROM @rows
        WHERE {_PERIOD_END_COLUMN} <= (SELECT max(day) + 366 FROM last_dates) GROUP BY ALL""",
        columns=("person_id", _PERIOD_END_COLUMN),
    )


def _map_to_group_names(
    values: NDArray[np.int64], get_group_name: Callable[[int], str]
) -> NDArray[np.str_]:
    """Return the group name of each value, calling `get_group_name` once for each distinct one."""
    distinct_values, codes = np.unique(values, return_inverse=True)
    return np.array([get_group_name(int(value)) for value in distinct_values])[codes]


def _assign_age_bands(
    ages: NDArray[np.int64], band_edges: list[int]
) -> tuple[NDArray[np.str_], list[str]]:
    """Return each patient's age band, and the names of all bands in ascending order."""
    inner_names = [f"{low} to {high - 1}" for low, high in pairwise(band_edges)]
    band_names = [f"Under {band_edges[0]}", *inner_names, f"{band_edges[-1]} and over"]
    return np.array([NOT_RECORDED, *band_names])[np.digitize(ages, [0, *band_edges])], band_names


def _assign_periods(months: NDArray[np.int64], period: CalendarPeriod) -> NDArray[np.str_]:
    def format_period(months_since_year_zero: int) -> str:
        if months_since_year_zero < 0:
            return NOT_RECORDED
        year, month_index = divmod(months_since_year_zero, 12)
        match period:
            case CalendarPeriod.MONTH:
                return f"{year}-{month_index + 1:02}"
            case CalendarPeriod.QUARTER:
                return f"{year} Q{month_index // 3 + 1}"
            case CalendarPeriod.YEAR:
                return str(year)

    return _map_to_group_names(months, format_period)


def _assign_concept_groups(
    concept_ids: NDArray[np.int64], concept_names: dict[int, str]
) -> tuple[NDArray[np.str_], list[str]]:
    """Return each patient's group, and the names of all groups other than `NOT_RECORDED`."""
    names_by_id = concept_names | dict.fromkeys(_UNKNOWN_CONCEPT_IDS, NOT_RECORDED)
    group_names = _map_to_group_names(
        concept_ids, lambda concept_id: names_by_id.get(concept_id, _OTHER_GROUP_NAME)
    )
    return group_names, [*concept_names.values(), _OTHER_GROUP_NAME]
