"""Check a ready split for records that reveal labels.

The functions read the people, partitions and index dates in the workspace table `cohort`.
"""

from housecall_core.contract import EVALUATION_PARTITION
from housecall_core.errors import InputError
from housecall_core.omop import ALL_TABLE_COLUMNS, DATE_COLUMN_BY_TABLE
from housecall_data.cohorts.predicates import PredicateBuilder, build_window_sql
from housecall_data.cohorts.record_dates import create_record_dates_table
from housecall_data.questions.schema import OutcomeSpec
from housecall_data.readers.omop_export import OmopExport
from housecall_data.splitting.censoring import build_has_passed_sql
from housecall_data.splitting.writer import PARTITION_PREDICATES
from housecall_data.workspace import Workspace

# In the evaluation partition, a column outside the CDM with one of these names is assumed to
# contain the labels.
_LABEL_COLUMN_NAMES = {
    "status",
    "label",
    "labels",
    "outcome",
    "target",
    "y",
    "case",
    "death_datetime",
}


def check_no_label_columns(evaluation_export: OmopExport) -> None:
    for table in evaluation_export.table_sources:
        for reader in evaluation_export.open_readers(table):
            if label_columns := sorted(_LABEL_COLUMN_NAMES.intersection(reader.ignored_columns)):
                raise InputError(
                    f"{reader.name}: the column {label_columns[0]} looks like the labels. "
                    "Remove it."
                )


def check_people_disjoint(workspace: Workspace) -> None:
    person_count, example_id = count_people(
        workspace, "(SELECT person_id FROM cohort GROUP BY ALL HAVING count(*) > 1)"
    )
    if person_count:
        raise _build_overlap_error(person_count, example_id, "person")


def check_no_outcome_records(
    partition: str, export: OmopExport, predicate_builder: PredicateBuilder, outcome: OutcomeSpec
) -> None:
    """Raise InputError if the partition has a record of `outcome` within the outcome window."""
    if outcome.case_finding:
        return
    in_window_sql = build_window_sql("record_date - index_date", outcome.case_window_days)
    for alternative in outcome.alternatives:
        table = alternative.table
        # The training partition's deaths are labels, and the evaluation partition's are not
        # released. A cohort is not a table of the split.
        if table is None or table == "death":
            continue
        create_record_dates_table(
            export, predicate_builder, table, alternative, output_table="outcome_records"
        )
        person_count, example_id = count_people(
            export.workspace,
            f"""outcome_records JOIN cohort USING (person_id)
            WHERE {PARTITION_PREDICATES[partition]} AND {in_window_sql}""",
        )
        if person_count:
            description = f"the outcome in {table}, within its window"
            raise _build_leak_error(partition, person_count, example_id, description)


def check_table_rows(partition: str, export: OmopExport, table: str, is_hidden_sql: str) -> None:
    """Raise InputError if a row's person is in the other partition, or a row has a late date.

    A date is late if it follows the person's index date. Rows that match `is_hidden_sql` are
    skipped, since the release omits them.
    """
    # Maps each predicate to the description of the rows that it matches.
    descriptions = {}
    for column in ALL_TABLE_COLUMNS[table] if table not in ("person", "death") else ():
        if column.endswith(("_date", "_datetime")):
            is_late_sql = f"{column} NOTNULL AND NOT {build_has_passed_sql(column, 'index_date')}"
            descriptions[is_late_sql] = (
                f"records in {table} from after their index date"
                if column == DATE_COLUMN_BY_TABLE[table]
                else f"a {column} after their index date"
            )
    in_other_partition_sql = f"evaluation <> {partition == EVALUATION_PARTITION}"
    aggregates = ", ".join(
        f"[count(DISTINCT person_id) FILTER ({sql}), min(person_id) FILTER ({sql})]"
        for sql in (in_other_partition_sql, *descriptions)
    )
    [((overlap_count, overlap_example_id), *late_results)] = export.query_table(
        table,
        f"SELECT {aggregates} FROM @rows JOIN cohort USING (person_id) WHERE NOT {is_hidden_sql}",
    ).fetchall()
    if overlap_count:
        raise _build_overlap_error(overlap_count, overlap_example_id, table)
    for description, (person_count, example_id) in zip(
        descriptions.values(), late_results, strict=True
    ):
        if person_count:
            raise _build_leak_error(partition, person_count, example_id, description)


def count_people(workspace: Workspace, from_clause: str) -> tuple[int, int]:
    """Return the number of people in `from_clause`, and the lowest person_id."""
    query = f"SELECT count(DISTINCT person_id), min(person_id) FROM {from_clause}"
    [(person_count, example_id)] = workspace.db.execute(query).fetchall()
    return person_count, example_id


def _build_overlap_error(person_count: int, example_id: int, table: str) -> InputError:
    return InputError(
        f"{person_count:,} people are in both partitions, such as {example_id} in {table}. "
        "A model could read their labels from the training partition."
    )


def _build_leak_error(
    partition: str, person_count: int, example_id: int, description: str
) -> InputError:
    return InputError(
        f"{person_count:,} people in the {partition} partition, such as {example_id}, have "
        f"{description}. A model could infer their labels from those records. "
        "Censor the tables with `housecall data split`."
    )
