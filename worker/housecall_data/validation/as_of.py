"""Infer the as-of date, and check it against the end of each table that the question uses."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date

import numpy as np

from housecall_core.omop import CONCEPT_COLUMN_BY_TABLE, DATE_COLUMN_BY_TABLE
from housecall_data.cohorts.criteria import Criterion
from housecall_data.questions.schema import Question
from housecall_data.readers.omop_export import OmopExport
from housecall_data.validation.external_cohorts import list_source_tables
from housecall_data.validation.findings import Finding, build_error
from housecall_data.validation.timeline import MIN_DATE_COUNT, MIN_RECORD_COUNT, Timeline
from housecall_data.workspace import Workspace

# A table that ends fewer days than this before the as-of date is never an error.
MIN_GAP_DAYS = 14
# The last days of an export may be only partly loaded. So an inferred as-of date is moved back
# until at least this fraction of the records is dated on or after it.
_UNSETTLED_RECORD_FRACTION = 0.001
_VISIT_TABLE = "visit_occurrence"
_EPOCH_ORDINAL = date(1970, 1, 1).toordinal()


@dataclass(frozen=True)
class AsOfResult:
    # None if no date was given and none can be inferred.
    as_of: date | None
    findings: list[Finding]
    # The latest date that all the tables cover.
    covered_date: date | None = None


def load_timeline(workspace: Workspace, counts_table: str) -> Timeline:
    """Return the timeline of a workspace table with `record_date` and `record_count`."""
    columns = workspace.db.execute(
        f"""SELECT record_date - DATE '1970-01-01' + {_EPOCH_ORDINAL} AS day,
            sum(record_count)::BIGINT AS count
        FROM {counts_table} WHERE record_date BETWEEN '0001-01-01' AND '9999-12-31'
        GROUP BY ALL ORDER BY day"""
    ).fetchnumpy()
    return Timeline(np.asarray(columns["day"], np.int64), np.asarray(columns["count"], np.int64))


class AsOfChecker:
    """The workspace must have the `records_table` of each of `criteria`.

    With `for_prediction`, the outcome's tables are not checked, and the last days are kept.
    """

    def __init__(
        self,
        export: OmopExport,
        question: Question,
        criteria: Sequence[Criterion],
        given_date: date | None,
        *,
        for_prediction: bool = False,
    ) -> None:
        self._export = export
        self._question = question
        self._given_date = given_date
        self._for_prediction = for_prediction
        # Records have local dates, so the local date is the upper bound.
        self._upper_bound = given_date or date.today()  # noqa: DTZ011
        # The keys are the names of tables. A cohort with unknown source tables counts as a table.
        self._timelines: dict[str, Timeline] = {}
        self._index_tables: set[str] = set()
        self._outcome_tables: set[str] = set()
        for criterion in criteria:
            if criterion.section == "outcome" and for_prediction:
                continue
            timelines = self._load_criterion_timelines(criterion)
            self._timelines |= timelines
            if criterion.section == "index":
                self._index_tables.update(timelines)
            elif criterion.section == "outcome":
                self._outcome_tables.update(timelines)
        self._disallow_outcome_decline()
        # The estimated end of each table that has enough records.
        self._end_dates = {
            table: timeline.estimate_end()
            for table, timeline in self._timelines.items()
            if timeline.has_enough_records
        }

    def determine_as_of(self) -> AsOfResult:
        """Return the given or inferred as-of date, with an error for each table that ends early."""
        if self._given_date is None and (findings := self._check_record_counts()):
            return AsOfResult(None, findings if self._is_as_of_required() else [])
        findings = self._discount_scheduled_visits()
        as_of = self._given_date or self._infer_as_of()
        early_end_dates = {}
        for table in self._end_dates:
            if end_date := self._find_early_end(table, as_of):
                early_end_dates[table] = end_date
        covered_date = min(early_end_dates.values(), default=as_of)
        findings += [
            self._build_early_end_error(table, end_date, as_of, covered_date)
            for table, end_date in early_end_dates.items()
        ]
        if self._given_date is None and self._index_tables and not self._for_prediction:
            as_of = min(as_of, self._compute_percentile_date())
        return AsOfResult(as_of, findings, min(as_of, covered_date))

    def _load_criterion_timelines(self, criterion: Criterion) -> dict[str, Timeline]:
        """Return the timelines of the tables on which the criterion's records depend."""
        record_filter = criterion.record_filter
        if criterion.table:
            return {criterion.table: self._load_timeline(criterion.records_table)}
        timelines = {}
        tables = list_source_tables(record_filter) if record_filter.is_cohort else []
        if not tables:
            # The tables behind the entries are unknown, so the visits show where the export ends.
            # An index cohort or a labels file may cover a shorter period on purpose.
            tables = [_VISIT_TABLE]
            if criterion.section != "index":
                timelines[record_filter.source_name] = self._load_timeline(criterion.records_table)
        return timelines | {
            table: self._timelines.get(table) or self._scan_timeline(table)
            for table in tables
            if table in self._export.table_sources
        }

    def _load_timeline(self, counts_table: str) -> Timeline:
        return load_timeline(self._export.workspace, counts_table).truncate(self._upper_bound)

    def _disallow_outcome_decline(self) -> None:
        """Treat a gradual decline as the end of the outcome's table, unless both tables decline.

        When an epidemic subsides, the daily record counts decline in both the index table and the
        outcome's table. When a registry reports outcomes late, only the counts of the outcome's
        table decline.
        """
        outcome_tables = self._outcome_tables - self._index_tables
        if outcome_tables and not any(
            self._timelines[table].has_gradual_decline() for table in self._index_tables
        ):
            for table in outcome_tables:
                self._timelines[table] = replace(self._timelines[table], may_decline=False)

    def _is_as_of_required(self) -> bool:
        """Return whether a label or an index date can depend on where the export ends."""
        question = self._question
        return (
            (question.outcome.days[1] > 0 and not self._for_prediction)
            or question.index.record == "last"
            or question.index.offset_days > 0
            or question.uses_index_end_dates
        )

    def _check_record_counts(self) -> list[Finding]:
        descriptions = [
            f"{table} has {timeline.record_count:,} records on {len(timeline.days):,} dates"
            + (f", the last on {timeline.last_date}" if len(timeline.days) else "")
            for table, timeline in self._timelines.items()
            if not timeline.has_enough_records
        ]
        if not self._timelines:
            return [_build_as_of_required_error(f"The export has no {_VISIT_TABLE} table.")]
        if not descriptions:
            return []
        return [
            _build_as_of_required_error(
                f"Up to today, {'; '.join(descriptions)}. A table needs {MIN_RECORD_COUNT} records "
                f"on {MIN_DATE_COUNT} dates to show where it ends."
            )
        ]

    def _infer_as_of(self) -> date:
        """Return the latest end of any table.

        If the outcome's table stops fewer than MIN_GAP_DAYS before that date, return the end of the
        outcome's table. Such a short gap is not an error, but people whose outcomes are missing
        from the gap must not become non-cases.
        """
        as_of = max(self._end_dates.values())
        return min(
            (self._limit_to_outcome_table(as_of, table) for table in self._outcome_tables),
            default=as_of,
        )

    def _limit_to_outcome_table(self, as_of: date, outcome_table: str) -> date:
        timeline, end_date = self._timelines[outcome_table], self._end_dates[outcome_table]
        if end_date < as_of:
            is_short_gap = (as_of - end_date).days < MIN_GAP_DAYS
            return end_date if is_short_gap and timeline.find_early_end(as_of) else as_of
        # The outcome's table ends last. If its records are sparse after all other tables end, treat
        # those records as stray, even if they look plausible within the outcome's table.
        other_end_date = max(
            (end for table, end in self._end_dates.items() if table != outcome_table), default=as_of
        )
        if other_end_date < as_of and timeline.is_sparse_between(other_end_date, as_of):
            return other_end_date
        return as_of

    def _compute_percentile_date(self) -> date:
        """Return the date by which the index and outcome tables have nearly all their records."""
        timelines = [
            self._timelines[table].truncate(self._end_dates[table])
            for table in self._index_tables | self._outcome_tables
        ]
        days = np.concatenate([timeline.days for timeline in timelines])
        counts = np.concatenate([timeline.counts for timeline in timelines])
        descending_order = np.argsort(-days)
        tail_fractions = counts[descending_order].cumsum() / counts.sum()
        index = np.searchsorted(tail_fractions, _UNSETTLED_RECORD_FRACTION)
        return date.fromordinal(days[descending_order][index])

    def _discount_scheduled_visits(self) -> list[Finding]:
        """Move the end of the visits back to the end of the other tables, if later visits are few.

        Visits can be scheduled in advance, but diagnoses, results and deaths cannot.
        """
        visit_end_date = self._end_dates.get(_VISIT_TABLE)
        if visit_end_date is None:
            return []
        other_end_date = self._find_end_of_other_tables(visit_end_date)
        if other_end_date is None:
            return []
        if self._timelines[_VISIT_TABLE].is_sparse_between(other_end_date, visit_end_date):
            self._end_dates[_VISIT_TABLE] = other_end_date
            self._timelines[_VISIT_TABLE] = self._timelines[_VISIT_TABLE].truncate(other_end_date)
        elif (
            self._given_date is None
            and self._timelines.keys() <= {_VISIT_TABLE, "death"}
            and (visit_end_date - other_end_date).days >= MIN_GAP_DAYS
        ):
            return [
                _build_as_of_required_error(
                    f"{_VISIT_TABLE} continues until {visit_end_date}, but every other table ends "
                    f"by {other_end_date}, so the later visits may be only scheduled."
                )
            ]
        return []

    def _find_end_of_other_tables(self, visit_end_date: date) -> date | None:
        """Return the latest end of the non-visit tables, if they stop before `visit_end_date`.

        The question's own tables are tried first. The result is None as soon as one table is found
        to continue until about `visit_end_date`.
        """
        export = self._export
        tables = [
            table
            for table in CONCEPT_COLUMN_BY_TABLE
            if table != _VISIT_TABLE and table in export.table_sources
        ]
        tables.sort(key=lambda table: (table not in self._timelines, self._get_size_bytes(table)))
        end_dates = []
        has_stopped_table = False
        for table in tables:
            timeline = self._timelines.get(table) or self._scan_timeline(table)
            if timeline.has_enough_records:
                end_dates.append(timeline.estimate_end())
                if end_dates[-1] >= visit_end_date:
                    return None
                if timeline.find_early_end(visit_end_date):
                    has_stopped_table |= table != "death"
                elif (visit_end_date - end_dates[-1]).days < MIN_GAP_DAYS:
                    return None
        return max(end_dates) if has_stopped_table else None

    def _get_size_bytes(self, table: str) -> int:
        return sum(reader.csv_size_bytes for reader in self._export.open_readers(table))

    def _scan_timeline(self, table: str) -> Timeline:
        date_column = DATE_COLUMN_BY_TABLE[table]
        with self._export.workspace.track_step(f"Finding where {table} ends"):
            self._export.query_table(
                table,
                f"""CREATE OR REPLACE TEMP TABLE daily_counts AS
                SELECT {date_column} AS record_date, count(*) AS record_count
                FROM @rows GROUP BY ALL""",
                columns=[date_column],
            )
        return self._load_timeline("daily_counts")

    def _find_early_end(self, table: str, as_of: date) -> date | None:
        """Return the end of `table` if it is implausibly long before the last date needed."""
        index = self._question.index
        needed_date = as_of
        # Only the outcome's tables are searched after the last possible index date, unless a later
        # record can extend an index record.
        is_extensible = index.overlapping == "merge" and self._question.outcome.until_index_end
        if index.until and table not in self._outcome_tables and not is_extensible:
            needed_date = date.fromordinal(
                min(as_of.toordinal(), index.until.toordinal() + index.offset_days)
            )
        timeline = self._timelines[table]
        end_date = timeline.find_early_end(needed_date, min_gap_days=MIN_GAP_DAYS)
        if end_date is None:
            return None
        # Search again with no minimum gap. If the likeliest end is fewer than MIN_GAP_DAYS before
        # `needed_date`, the gap is too short to be an error.
        latest_end_date = timeline.find_early_end(needed_date) or end_date
        if (needed_date - latest_end_date).days < MIN_GAP_DAYS:
            return None
        return timeline.truncate(end_date).estimate_end()

    def _build_early_end_error(
        self, table: str, end_date: date, as_of: date, covered_date: date
    ) -> Finding:
        timeline = self._timelines[table].truncate(as_of)
        stray_count = timeline.record_count - timeline.truncate(end_date).record_count
        origin = "--as-of is" if self._given_date else "the other tables continue until"
        return build_error(
            f"table-ends-early:{table}",
            f"{table} ends on {end_date}, but {origin} {as_of}. The {(as_of - end_date).days:,} "
            f"days between have {stray_count:,} records, which is implausible at the table's "
            "recent rate. Missing records would change the cohort or turn cases into non-cases. "
            f"Give --as-of {covered_date}, or export the table again.",
            table,
            count=(as_of - end_date).days,
        )


def _build_as_of_required_error(cause: str) -> Finding:
    return build_error(
        "as-of-required",
        f"The as-of date cannot be inferred. {cause} Give the last date that the export covers, "
        "as --as-of YYYY-MM-DD.",
        acceptable=False,
    )
