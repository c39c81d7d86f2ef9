"""Check that the export has each table and column that the question needs."""

from collections.abc import Iterator

from housecall_data.cohorts.criteria import Criterion
from housecall_data.cohorts.observation import PERIOD_END_COLUMN, PERIOD_TABLE
from housecall_data.questions.schema import OutcomeSpec, Question
from housecall_data.questions.tables import (
    CRITERION_CONCEPT_COLUMNS,
    END_DATE_COLUMN_BY_TABLE,
    SOURCE_TABLE_BY_ERA_TABLE,
)
from housecall_data.readers.omop_export import OmopExport
from housecall_data.readers.part_checks import find_missing_parts
from housecall_data.readers.schema import get_table_columns
from housecall_data.validation.findings import Finding, build_error


def list_filter_columns(criterion: Criterion) -> list[str]:
    """Return the columns that the criterion's keys refer to."""
    if criterion.table is None:
        return []
    record_filter = criterion.record_filter
    is_used_by_column = {
        CRITERION_CONCEPT_COLUMNS[criterion.table]: bool(
            record_filter.concepts or record_filter.excluded_concepts
        ),
        "value_as_concept_id": bool(record_filter.value_concepts),
        "value_as_number": record_filter.has_value_bound,
    }
    return [column for column, is_used in is_used_by_column.items() if is_used]


def check_criterion_columns(export: OmopExport, criterion: Criterion) -> Iterator[Finding]:
    """Yield an error if the criterion's table is absent, or lacks a part or a needed column."""
    table = criterion.table
    if table is None:
        return
    if table not in export.table_sources:
        yield _build_table_absent_error(export, table, criterion.label)
        return
    # `find_part_errors` checks only the tables that every split reads.
    if table in SOURCE_TABLE_BY_ERA_TABLE:
        for problem in find_missing_parts(table, export.table_sources[table]):
            yield build_error(problem.finding_id, problem.message, table)
    for column in list_filter_columns(criterion):
        yield from check_column(export, table, column, criterion.key, criterion.label)


def check_index_columns(export: OmopExport, question: Question) -> Iterator[Finding]:
    """Yield an error if an age limit, a washout or an end date needs an absent table or column."""
    index = question.index
    if index.has_age_limit:
        yield from check_column(export, "person", "year_of_birth", "age", "age limit")
    if index.table and question.uses_index_end_dates:
        end_column = END_DATE_COLUMN_BY_TABLE[index.table]
        yield from check_column(export, index.table, end_column, "index", "[index]")
    if index.min_observation_days:
        yield from _check_periods(export, "washout", "min_observation_days")


def check_follow_up_columns(export: OmopExport, outcome: OutcomeSpec) -> Iterator[Finding]:
    """Yield an error if `incomplete_follow_up` needs an absent table or column."""
    if outcome.incomplete_follow_up == "exclude" and outcome.days[1] > 0:
        label = 'incomplete_follow_up = "exclude"'
        yield from _check_periods(export, "follow-up", label, ', or choose "non-case"')


def _check_periods(
    export: OmopExport, rule_key: str, rule_label: str, alternative: str = ""
) -> Iterator[Finding]:
    if PERIOD_TABLE in export.table_sources:
        yield from check_column(export, PERIOD_TABLE, PERIOD_END_COLUMN, rule_key, rule_label)
    else:
        yield _build_table_absent_error(export, PERIOD_TABLE, rule_label, alternative)


def _build_table_absent_error(
    export: OmopExport, table: str, rule_label: str, alternative: str = ""
) -> Finding:
    return build_error(
        f"table-absent:{table}",
        f"{export.source_path} has no {table} table, which the question's {rule_label} needs. "
        f"Add the table to the export{alternative}.",
        table,
        acceptable=False,
    )


def check_column(
    export: OmopExport, table: str, column_name: str, rule_key: str, rule_label: str
) -> Iterator[Finding]:
    """Yield an error if a file of `table` lacks the column that the rule `rule_label` uses."""
    [column] = (column for column in get_table_columns(table) if column.name == column_name)
    file_names = [
        reader.name for reader in export.open_readers(table) if not reader.has_column(column)
    ]
    if file_names:
        others_text = f" and {len(file_names) - 1:,} more files" if len(file_names) > 1 else ""
        yield build_error(
            f"column-absent:{rule_key}:{table}.{column_name}",
            f"The question's {rule_label} uses {column_name}, but that column is absent from "
            f"{file_names[0]}{others_text}. Export the column, or change the question.",
            table,
            count=len(file_names),
        )
