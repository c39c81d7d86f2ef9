"""Derive index dates from the records that match a question's `[index]`.

A record's anchor date is its start date or, with `anchor = "end"`, its end date. The index date is
`offset_days` after the anchor date.
"""

from datetime import date

from housecall_data.cohorts.predicates import build_between_sql
from housecall_data.questions.schema import IndexSpec

# A record that has not ended by the as-of date is assumed to last this many days. Without a limit,
# a record with a missing end date would absorb all of the person's later records.
ASSUMED_DURATION_DAYS = 90
# An aggregate for the end of several records. The end is unknown if any record's end is unknown.
_LATEST_END_SQL = "CASE WHEN bool_and(end_date NOTNULL) THEN max(end_date) END"


def build_index_dates_query(
    index: IndexSpec, *, matches_table: str, as_of: date | None, has_end_dates: bool = False
) -> str:
    """Return a query for `(person_id, index_date, index_end_date)`, with one row for each sample.

    `matches_table` is a `create_record_dates_table` table, which has `end_date` if `has_end_dates`.
    The workspace must have the table `birth_dates`. A record dated before birth sets no index date,
    and a person who has only such records gets a NULL index date.

    `index_end_date` is the end of the index record, or NULL if that end is unknown. It follows
    `as_of` if the record is still in progress. With `anchor = "end"`, a record that has not ended
    by `as_of` instead has a NULL end, and its start date is its anchor date. The caller must
    exclude that sample.
    """
    records_sql = build_index_records_query(matches_table, as_of, has_end_dates=has_end_dates)
    if index.overlapping == "merge":
        records_sql = f"""SELECT person_id, is_before_birth, span_start_date AS start_date,
                {_LATEST_END_SQL} AS end_date
            FROM ({build_spans_query(records_sql, as_of)})
            GROUP BY person_id, is_before_birth, span_start_date"""
    anchor_sql, end_sql = "start_date", _LATEST_END_SQL
    if index.anchor == "end":
        known_end_sql = f"if({build_between_sql('end_date', None, as_of)}, end_date, NULL)"
        anchor_sql, end_sql = f"coalesce({known_end_sql}, start_date)", f"max({known_end_sql})"
    # Grouping takes time, and is needed only if the records of one date must become one row.
    is_grouped = has_end_dates or index.record == "each"
    dates_sql = f"""SELECT person_id,
            if(is_before_birth, NULL, {anchor_sql} + {index.offset_days}) AS index_date,
            {end_sql if is_grouped else "end_date"} AS index_end_date
        FROM ({records_sql}) WHERE {build_between_sql(anchor_sql, index.earliest, index.until)}
        {"GROUP BY person_id, index_date" if is_grouped else ""}"""
    if index.record == "each":
        return f"""FROM ({dates_sql})
            QUALIFY index_date NOTNULL OR count(index_date) OVER (PARTITION BY person_id) = 0"""
    extreme = "min" if index.record == "first" else "max"
    return f"""SELECT person_id, {extreme}(index_date) AS index_date,
            arg_{extreme}_null(index_end_date, index_date) AS index_end_date
        FROM ({dates_sql}) GROUP BY person_id"""


def build_index_records_query(
    matches_table: str, as_of: date | None, *, has_end_dates: bool
) -> str:
    """Return a query for `(person_id, is_before_birth, start_date, end_date, record_count)`.

    The query selects the matching records that start by `as_of`. An end date that precedes its
    start date is NULL. A record that has no end date, and starts at most ASSUMED_DURATION_DAYS
    before `as_of`, is in progress: its `end_date` is the day after `as_of`.
    """
    end_sql = "NULL::DATE"
    if has_end_dates:
        end_sql = "CASE WHEN end_date >= record_date THEN end_date"
        if as_of:
            end_sql += f""" WHEN end_date ISNULL
                AND record_date + {ASSUMED_DURATION_DAYS} >= '{as_of}' THEN DATE '{as_of}' + 1"""
        end_sql += " END"
    return f"""SELECT person_id, coalesce(record_date < birth_date, false) AS is_before_birth,
            record_date AS start_date, {end_sql} AS end_date, record_count
        FROM {matches_table} LEFT JOIN birth_dates USING (person_id)
        WHERE person_id NOTNULL AND {build_between_sql("record_date", None, as_of)}"""


def build_spans_query(records_sql: str, as_of: date | None) -> str:
    """Return `records_sql`, a `build_index_records_query` query, with a column `span_start_date`.

    A span is a chain of one person's records in which each record starts on or before the last day
    of an earlier record, as a transfer does.
    """
    last_date_sql = f"""if(end_date NOTNULL AND {build_between_sql("end_date", None, as_of)},
        end_date, start_date + {ASSUMED_DURATION_DAYS})"""
    window_sql = "PARTITION BY person_id, is_before_birth ORDER BY start_date"
    return f"""SELECT *, max(if(continues_span, NULL, start_date)) OVER ({window_sql})
            AS span_start_date
        FROM (
            SELECT *, start_date <= max({last_date_sql}) OVER (
                {window_sql} ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
            ) AS continues_span FROM ({records_sql})
        )"""
