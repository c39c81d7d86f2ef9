"""Compare each sample's washout and outcome window with the person's observation periods.

Observation periods that overlap or adjoin are continuous.
"""

from dataclasses import dataclass

from housecall_data.questions.schema import IndexSpec
from housecall_data.readers.omop_export import OmopExport

PERIOD_TABLE = "observation_period"
PERIOD_END_COLUMN = "observation_period_end_date"
_PERIOD_START_COLUMN = "observation_period_start_date"


@dataclass(frozen=True)
class CoverageCounts:
    """How many samples were checked, and how many of those are not observed for long enough."""

    sample_count: int
    incomplete_count: int
    # The samples of people who have no observation period.
    unknown_count: int


def build_coverage_sql(condition: str) -> str:
    """Return a predicate on `cohort`: `condition` holds for the sample's row in `coverage`.

    `measure_follow_up` and `measure_washout` each replace the workspace table `coverage (person_id,
    index_date, is_complete)`. `is_complete` is NULL for a person with no observation period.
    """
    return f"""EXISTS (FROM coverage WHERE coverage.person_id = cohort.person_id
        AND coverage.index_date = cohort.index_date AND {condition})"""


def measure_follow_up(export: OmopExport, window_end_sql: str) -> CoverageCounts:
    """Create `coverage` for the cohort's non-cases.

    Follow-up is complete if an observation period contains the last date of the outcome window,
    `window_end_sql`, and observation is not interrupted between the index date and that date.
    """
    return _measure_coverage(
        export,
        f"""SELECT *, index_date AS first_date, {window_end_sql} AS last_date,
            last_date AS observed_date FROM cohort WHERE NOT status""",
    )


def measure_washout(export: OmopExport, index: IndexSpec) -> CoverageCounts:
    """Create `coverage` for the `min_observation_days` before each index date.

    Observation must last until the anchor date, which is `offset_days` before the index date. A
    period often ends with the person's last record, so requiring observation until the index date
    would select the people who have a later record.
    """
    return _measure_coverage(
        export,
        f"""SELECT *, index_date - {index.offset_days} AS last_date,
            least(index_date - {index.min_observation_days}, last_date) AS first_date,
            first_date AS observed_date FROM cohort""",
    )


def _measure_coverage(export: OmopExport, samples_sql: str) -> CoverageCounts:
    """Create `coverage` for the rows of `samples_sql`.

    A sample's coverage is complete if a period contains its `observed_date`, and every period that
    ends on or after its `first_date` and before its `last_date` is continued by another period.
    """
    export.query_table(
        PERIOD_TABLE,
        f"""CREATE OR REPLACE TEMP TABLE coverage AS
        WITH periods AS MATERIALIZED (
            SELECT person_id, {_PERIOD_START_COLUMN} AS start_date,
                coalesce({PERIOD_END_COLUMN}, DATE '9999-12-31') AS end_date
            FROM @rows
        ), marked_periods AS (
            SELECT *, EXISTS (
                FROM periods later WHERE later.person_id = periods.person_id
                    AND periods.end_date + 1 BETWEEN later.start_date AND later.end_date
            ) AS is_continued FROM periods
        )
        SELECT person_id, index_date,
            bool_or(observed_date BETWEEN start_date AND end_date) AND NOT bool_or(
                NOT is_continued AND end_date >= first_date AND end_date < last_date
            ) AS is_complete
        FROM ({samples_sql}) LEFT JOIN marked_periods USING (person_id)
        GROUP BY person_id, index_date""",
        columns=("person_id", _PERIOD_START_COLUMN, PERIOD_END_COLUMN),
    )
    [counts] = export.workspace.db.execute(
        """SELECT count(*), count(*) FILTER (NOT is_complete), count(*) FILTER (is_complete ISNULL)
        FROM coverage"""
    ).fetchall()
    return CoverageCounts(*counts)
