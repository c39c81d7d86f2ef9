"""Translate a question's outcome window into SQL on the columns of the table `cohort`."""

import math
from datetime import date

from housecall_data.cohorts.predicates import build_window_sql
from housecall_data.questions.schema import OutcomeSpec


def build_in_outcome_window_sql(outcome: OutcomeSpec) -> str:
    """Return a predicate, which is never NULL, for a `record_date` that counts towards a case."""
    in_days_sql = build_window_sql("record_date - index_date", outcome.case_window_days)
    if outcome.until_index_end:
        return f"({in_days_sql} AND coalesce(record_date <= index_end_date, false))"
    return in_days_sql


def build_window_end_sql(outcome: OutcomeSpec, as_of: date) -> str:
    """Return SQL for the last date of the window. An unbounded window ends on `as_of`."""
    last_day = outcome.days[1]
    end_sql = f"index_date + {int(last_day)}" if last_day < math.inf else f"DATE '{as_of}'"
    return f"least({end_sql}, index_end_date)" if outcome.until_index_end else end_sql


def build_is_window_open_sql(outcome: OutcomeSpec, as_of: date) -> str | None:
    """Return a predicate for a window that has not ended by `as_of`, or None if all have ended.

    A finite last day must have passed even if the index record ended earlier. Otherwise the most
    recent samples would be selected by the length of their index records.
    """
    last_day = outcome.days[1]
    if last_day <= 0:
        return None
    if last_day == math.inf:
        return f"coalesce(index_end_date > '{as_of}', true)" if outcome.until_index_end else None
    is_open_sql = f"index_date + {int(last_day)} > '{as_of}'"
    return f"{is_open_sql} OR index_end_date ISNULL" if outcome.until_index_end else is_open_sql
