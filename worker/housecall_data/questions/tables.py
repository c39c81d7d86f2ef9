"""The OMOP tables from which a question can select records."""

from housecall_core.omop import ALL_TABLE_COLUMNS, CONCEPT_COLUMN_BY_TABLE, DATE_COLUMN_BY_TABLE

# An era is a span of a person's records of one concept. Each value is the table of those records.
SOURCE_TABLE_BY_ERA_TABLE = {
    "condition_era": "condition_occurrence",
    "drug_era": "drug_exposure",
    "dose_era": "drug_exposure",
}
# The main concept column of each table that a criterion can name.
CRITERION_CONCEPT_COLUMNS = CONCEPT_COLUMN_BY_TABLE | {
    era_table: CONCEPT_COLUMN_BY_TABLE[source_table]
    for era_table, source_table in SOURCE_TABLE_BY_ERA_TABLE.items()
}
# The column of a record's end date, for each table whose records have a duration.
END_DATE_COLUMN_BY_TABLE = {
    table: end_column
    for table in CRITERION_CONCEPT_COLUMNS
    for end_column in ALL_TABLE_COLUMNS[table]
    if "_end_" in end_column
    and end_column == DATE_COLUMN_BY_TABLE[table].replace("_start_", "_end_")
}
