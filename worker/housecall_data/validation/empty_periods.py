"""Find long periods in which the outcome's table has no record, although cases are expected."""

import math
from collections.abc import Iterator
from datetime import date

import numpy as np
from numpy.typing import NDArray

from housecall_data.cohorts.criteria import Criterion, list_outcome_criteria
from housecall_data.cohorts.outcome_window import build_in_outcome_window_sql
from housecall_data.questions.schema import Question
from housecall_data.validation.as_of import MIN_GAP_DAYS
from housecall_data.validation.findings import Finding, build_error
from housecall_data.workspace import Workspace

# A period with no record at all is implausible if this many cases are expected in it.
_MIN_EXPECTED_CASE_COUNT = 15

_Dates = NDArray[np.datetime64]


def check_empty_periods(workspace: Workspace, question: Question, as_of: date) -> Iterator[Finding]:
    """Yield an error if a table of the outcome starts late, or has a long gap before `as_of`."""
    outcome = question.outcome
    if outcome.case_window_days[0] >= 0 and outcome.days[1] > 0:
        for criterion in list_outcome_criteria(question):
            yield from _check_criterion(workspace, question, criterion, as_of)


def _check_criterion(
    workspace: Workspace, question: Question, criterion: Criterion, as_of: date
) -> Iterator[Finding]:
    first_dates, last_dates = _fetch_dates(
        workspace,
        f"""SELECT * FROM (
            SELECT coalesce(
                    lag(record_date) OVER (ORDER BY record_date) + 1,
                    (SELECT min(index_date) FROM cohort)
                ) AS first_date, record_date - 1 AS last_date
            FROM (
                SELECT DISTINCT record_date FROM {criterion.records_table}
                WHERE record_date <= '{as_of}'
            )
        ) WHERE last_date - first_date + 1 >= {MIN_GAP_DAYS} ORDER BY first_date""",
    )
    if not len(first_dates):
        return
    expected_counts = _estimate_case_counts(workspace, question, criterion, first_dates, last_dates)
    is_implausible = expected_counts >= _MIN_EXPECTED_CASE_COUNT
    period_count = int(is_implausible.sum())
    if not period_count:
        return
    first_date, last_date = first_dates[is_implausible][0], last_dates[is_implausible][-1]
    period_text = "" if period_count == 1 else f"in {period_count:,} periods "
    yield build_error(
        f"empty-period:{criterion.source_key}:{first_date}:{last_date}:{period_count}",
        f"{criterion.record_filter.source_name} has no record {period_text}from {first_date} to "
        f"{last_date}, where about {expected_counts[is_implausible].sum():,.0f} cases are "
        "expected. Export the missing records, or avoid those dates with `from` or `until` in "
        "[index].",
        criterion.table,
    )


def _estimate_case_counts(
    workspace: Workspace,
    question: Question,
    criterion: Criterion,
    first_dates: _Dates,
    last_dates: _Dates,
) -> NDArray[np.float64]:
    """Return the number of cases expected in each period.

    For each number of days after the index date, the risk is the fraction of the cohort whose first
    outcome is on that day. The estimate applies the same risks to every sample, and sums them for
    the days that fall in the period. An outcome that is in the windows of several samples counts
    once.
    """
    outcome = question.outcome
    [index_dates] = _fetch_dates(workspace, "SELECT index_date FROM cohort ORDER BY ALL")
    offset_counts = workspace.db.execute(
        f"""SELECT offset_days, count(*) FROM (
            SELECT min(outcome_date - index_date) AS offset_days FROM (
                SELECT person_id, index_date, min(record_date) AS outcome_date
                FROM {criterion.records_table} JOIN cohort USING (person_id)
                WHERE status AND {build_in_outcome_window_sql(outcome)}
                GROUP BY person_id, index_date
            ) GROUP BY person_id, outcome_date
        ) GROUP BY ALL"""
    ).fetchall()
    sample_count = len(index_dates)
    if question.index.record == "last" and sample_count and outcome.days[1] < math.inf:
        # People whose last record is in the export's first months have mostly moved away, so their
        # risk of a recorded outcome is lower than the cohort's. The estimate omits them.
        first_window_end = index_dates[0] + np.timedelta64(int(outcome.days[1]), "D")
        index_dates = index_dates[index_dates > first_window_end]
    expected_counts = np.zeros(len(first_dates))
    for offset_days, case_count in offset_counts:
        offset = np.timedelta64(offset_days, "D")
        end_indexes = np.searchsorted(index_dates, last_dates - offset, side="right")
        exposed_counts = end_indexes - np.searchsorted(index_dates, first_dates - offset)
        expected_counts += exposed_counts * case_count / sample_count
    return expected_counts


def _fetch_dates(workspace: Workspace, query: str) -> list[_Dates]:
    columns = workspace.db.execute(query).fetchnumpy()
    return [np.asarray(column).astype("datetime64[D]") for column in columns.values()]
