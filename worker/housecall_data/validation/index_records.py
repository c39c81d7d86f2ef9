"""Check the end dates, the overlaps and the washout of the records that set index dates."""

from collections.abc import Iterator
from datetime import date

from housecall_data.cohorts.index_dates import (
    ASSUMED_DURATION_DAYS,
    build_index_records_query,
    build_spans_query,
)
from housecall_data.cohorts.observation import PERIOD_TABLE, CoverageCounts
from housecall_data.cohorts.predicates import build_between_sql
from housecall_data.questions.schema import IndexSpec, Question
from housecall_data.questions.tables import SOURCE_TABLE_BY_ERA_TABLE
from housecall_data.validation.findings import (
    Finding,
    build_error,
    build_warning,
    reaches_error_threshold,
)
from housecall_data.workspace import Workspace

# OMOP's usual algorithm ends an era only after this many days without another record.
_ERA_GAP_DAYS = 30


def check_end_dates(workspace: Workspace, question: Question, as_of: date) -> Iterator[Finding]:
    """Report the index records whose end is unknown, or that overlap, if the question uses ends."""
    if not question.uses_index_end_dates:
        return
    index = question.index
    records_sql = build_index_records_query("index_records", as_of, has_end_dates=True)
    # Only the records that can set an index date are counted. A recent record may still be open.
    [(record_count, invalid_count, overlapping_count)] = workspace.db.execute(
        f"""SELECT count(*),
            count(*) FILTER (coalesce(end_date > '{as_of}', true)
                AND start_date + {ASSUMED_DURATION_DAYS} < '{as_of}'),
            count(*) FILTER (span_start_date < start_date)
        FROM ({build_spans_query(records_sql, as_of)})
        WHERE {build_between_sql("start_date", None, index.until)}
            AND {build_between_sql("coalesce(end_date, start_date)", index.earliest, None)}"""
    ).fetchall()
    records_text = f"of the {record_count:,} records in {index.source_name} that match [index]"
    if invalid_count:
        message = (
            f"{invalid_count:,} {records_text} have an end date that is missing, precedes their "
            f"start or follows the as-of date, although they started over {ASSUMED_DURATION_DAYS} "
            "days before the as-of date. They count as not ended."
        )
        if reaches_error_threshold(invalid_count, record_count):
            message += " Correct those end dates."
            yield build_error("index-end-unknown", message, index.table, count=invalid_count)
        else:
            yield build_warning(f"index-end-unknown:{invalid_count}", message, index.table)
    if overlapping_count and index.overlapping is None:
        message = (
            f"{overlapping_count:,} {records_text} start on or before the last day of an earlier "
            "one, as a transfer does."
        )
        if reaches_error_threshold(overlapping_count, record_count):
            yield build_error(
                "index-records-overlap",
                f"{message} Add one of these lines to [index]:\n"
                '    overlapping = "merge"     # Such records are one stay, with one end.\n'
                '    overlapping = "separate"  # Each record has its own end.',
                index.table,
                acceptable=False,
            )
        else:
            message += ' Each keeps its own end, unless [index] has overlapping = "merge".'
            yield build_warning("index-records-overlap", message, index.table)


def check_era_end(index: IndexSpec) -> Iterator[Finding]:
    """Yield an error if an index date is the end of an era, since later records decide that end."""
    is_era_end = index.table in SOURCE_TABLE_BY_ERA_TABLE and index.anchor == "end"
    if is_era_end and index.offset_days < _ERA_GAP_DAYS:
        yield build_error(
            "index-era-end",
            f"An era in {index.table} ends only if no record follows within {_ERA_GAP_DAYS} days, "
            'so anchor = "end" selects the cohort by records after the index date. Set '
            f"offset_days to {_ERA_GAP_DAYS} or more in [index].",
            index.table,
        )


def check_washout(counts: CoverageCounts | None) -> Iterator[Finding]:
    """Report the samples that `min_observation_days` excluded for lack of any period."""
    if counts is None or not counts.unknown_count:
        return
    message = (
        f"{counts.unknown_count:,} of {counts.sample_count:,} samples are of people with no row in "
        f"{PERIOD_TABLE}, so min_observation_days leaves them out."
    )
    if reaches_error_threshold(counts.unknown_count, counts.sample_count):
        message += " Export their periods."
        yield build_error("washout-unknown", message, PERIOD_TABLE, count=counts.unknown_count)
    else:
        yield build_warning(f"washout-unknown:{counts.unknown_count}", message, PERIOD_TABLE)
