"""Copy the tables of a ready split that do not refer to people, such as `concept` and `location`.

Many sites give each person one location, whose `location_id` equals the person's source id. So
location ids are replaced, like person ids.
"""

from collections.abc import Mapping

from housecall_core.contract import EVALUATION_PARTITION
from housecall_core.omop import ALL_TABLE_COLUMNS
from housecall_data.readers.omop_export import OmopExport
from housecall_data.workspace import Workspace


def create_location_numbers(workspace: Workspace, exports: Mapping[str, OmopExport]) -> None:
    """Create the table that `build_location_number_sql` reads. `exports` is keyed by partition.

    Locations are numbered in the order of their contents, and equal locations share a number.
    """
    contents = [
        name
        for name in ALL_TABLE_COLUMNS["location"]
        if name not in ("location_id", "location_source_value")
    ]
    _stage_source_rows("location", exports)
    workspace.db.execute(
        f"""CREATE OR REPLACE TEMP TABLE location_numbers AS
        SELECT location_id AS source_id, evaluation AS is_evaluation, min(number) AS new_id
        FROM (
            SELECT *, dense_rank() OVER (ORDER BY {", ".join(contents)}) AS number FROM staged_rows
        ) GROUP BY ALL"""
    )


def build_location_number_sql() -> str:
    """Return SQL for the new `location_id` of a row that also has the column `evaluation`."""
    return """(SELECT new_id FROM location_numbers
        WHERE source_id = source_row.location_id AND is_evaluation = evaluation)"""


def stage_reference_rows(
    workspace: Workspace,
    table: str,
    exports: Mapping[str, OmopExport],
    *,
    includes_home_locations: bool,
) -> None:
    """Fill `staged_rows` with the rows of `table`, sorted by partition and then by contents.

    Without `includes_home_locations`, `location` has only the locations of care sites.
    """
    select_list, where_sql = "*", "true"
    if "location_id" in ALL_TABLE_COLUMNS[table]:
        select_list = f"* REPLACE ({build_location_number_sql()} AS location_id)"
    if table == "location":
        select_list = f"""DISTINCT * REPLACE (
            {build_location_number_sql()} AS location_id, NULL::VARCHAR AS location_source_value)"""
        if not includes_home_locations:
            _stage_source_rows("care_site", exports)
            workspace.db.execute("CREATE OR REPLACE TEMP TABLE care_sites AS FROM staged_rows")
            where_sql = """EXISTS (FROM care_sites
                WHERE care_sites.evaluation = source_row.evaluation
                AND care_sites.location_id = source_row.location_id)"""
    _stage_source_rows(table, exports)
    workspace.db.execute(
        f"""CREATE OR REPLACE TEMP TABLE staged_rows AS
        FROM (SELECT {select_list} FROM staged_rows source_row WHERE {where_sql}) ORDER BY ALL"""
    )


def _stage_source_rows(table: str, exports: Mapping[str, OmopExport]) -> None:
    statement = "CREATE OR REPLACE TEMP TABLE staged_rows AS"
    for partition, export in exports.items():
        is_evaluation = partition == EVALUATION_PARTITION
        export.query_table(table, f"{statement} SELECT {is_evaluation} AS evaluation, * FROM @rows")
        statement = "INSERT INTO staged_rows"
