"""Build the SQL that limits each table to what was known on each person's cutoff date.

A person's cutoff date is the index date minus the question's `hide.last_days`. The SQL refers to
the columns of an OMOP table, and to `index_date`, `status` and `evaluation` of the person.
"""

from housecall_core.omop import DATE_COLUMN_BY_TABLE
from housecall_data.cohorts.predicates import PredicateBuilder, build_window_sql
from housecall_data.questions.schema import HideSpec, OutcomeSpec
from housecall_data.splitting import open_visits
from housecall_data.splitting.column_availability import Availability, get_availability
from housecall_data.splitting.open_visits import EMERGENCY_VISIT_CONCEPT_ID, VISIT_TABLE
from housecall_data.splitting.reference_tables import build_location_number_sql

# A datetime can be in UTC while its date is local. UTC is at most 12 hours ahead of local time, so
# the datetime is less than 24 + 12 hours after the start of its date.
_MAX_DATETIME_OFFSET_SQL = "INTERVAL 36 HOUR"


def build_has_passed_sql(column: str, cutoff_date_sql: str) -> str:
    """Return a predicate for a date or datetime in `column` on or before the cutoff date."""
    if not column.endswith("_datetime"):
        return f"({column} <= {cutoff_date_sql})"
    date_column = column.removesuffix("time")
    return f"""({date_column} <= {cutoff_date_sql} AND ({column}::DATE <= {cutoff_date_sql}
        OR {column} < {date_column} + {_MAX_DATETIME_OFFSET_SQL}))"""


class Censor:
    """Removes hidden records and blanks identifiers, in a split whose index dates are unknown."""

    def __init__(self, predicate_builder: PredicateBuilder, hide: HideSpec) -> None:
        self._predicate_builder = predicate_builder
        self._hide = hide

    def build_is_retained_sql(self, table: str) -> str:
        """Return a predicate, which is never NULL, for the rows that the split contains."""
        return f"NOT {self._predicate_builder.build_hide_predicate(table, self._hide)}"

    def build_is_open_visit_sql(self) -> str:
        return "false"

    def build_is_retrospective_sql(self, table: str) -> str | None:
        """Return a predicate for the records that are removed if their visit is open."""
        return None

    def build_value_sql(self, table: str, column: str) -> str | None:
        """Return SQL for the value of `column` in the split, or None if it is always blank."""
        if get_availability(table, column) is Availability.NEVER:
            return None
        return build_location_number_sql() if column == "location_id" else column


class CutoffCensor(Censor):
    """A `Censor` that also removes every record and value that was unknown on the cutoff date.

    The records that reveal `outcome` are removed too. With `retains_only_outcome_deaths`, the only
    deaths that are retained are those of the training cases.
    """

    def __init__(
        self,
        predicate_builder: PredicateBuilder,
        hide: HideSpec,
        outcome: OutcomeSpec | None,
        *,
        retains_only_outcome_deaths: bool = False,
    ) -> None:
        super().__init__(predicate_builder, hide)
        self._outcome = outcome
        self._retains_only_outcome_deaths = retains_only_outcome_deaths
        self._cutoff_date_sql = f"(index_date - {hide.last_days})"

    def build_is_retained_sql(self, table: str) -> str:
        if table == "death" and self._outcome and self._retains_only_outcome_deaths:
            return f"status AND NOT evaluation AND {_build_in_window_sql(table, self._outcome)}"
        is_not_hidden_sql = super().build_is_retained_sql(table)
        if table in ("person", "death"):
            return is_not_hidden_sql
        return f"""{DATE_COLUMN_BY_TABLE[table]} <= {self._cutoff_date_sql} AND {is_not_hidden_sql}
            AND NOT {self._build_reveals_outcome_sql(table)}
            AND NOT {open_visits.build_reveals_death_sql(table)}"""

    def build_is_open_visit_sql(self) -> str:
        return open_visits.build_is_open_sql(self._cutoff_date_sql)

    def build_is_retrospective_sql(self, table: str) -> str | None:
        return open_visits.build_is_retrospective_sql(table)

    def build_value_sql(self, table: str, column: str) -> str | None:
        cutoff = self._cutoff_date_sql
        end_date = DATE_COLUMN_BY_TABLE.get(table, "").replace("_start_", "_end_")
        match get_availability(table, column):
            case Availability.NEVER | Availability.AT_EXPORT:
                return None
            case Availability.ON_OWN_DATE if column == "observation_period_end_date":
                # An export often ends a person's last period on their last record. An end before
                # the cutoff date would then reveal that no record follows, not even an outcome.
                end_sql = f"least({column}, {cutoff})"
                last_end_sql = f"max({end_sql}) OVER (PARTITION BY person_id, index_date)"
                return f"if({end_sql} = {last_end_sql}, {cutoff}, {end_sql})"
            case Availability.ON_OWN_DATE:
                return f"CASE WHEN {build_has_passed_sql(column, cutoff)} THEN {column} END"
            case Availability.AT_END:
                return f"CASE WHEN {end_date} <= {cutoff} THEN {column} END"
            case Availability.AFTER_END:
                return f"CASE WHEN {end_date} < {cutoff} THEN {column} END"
            case Availability.AT_START | Availability.ASSIGNED:
                return self._build_initial_value_sql(column)

    def _build_initial_value_sql(self, column: str) -> str:
        """Return SQL for `column`, without the updates that a hospital makes as a record ends."""
        is_emergency_sql = open_visits.build_is_open_emergency_sql(self._cutoff_date_sql)
        if column == "visit_concept_id":
            return f"if({is_emergency_sql}, {EMERGENCY_VISIT_CONCEPT_ID}, {column})"
        if column.startswith("admitting_source_"):
            return f"if({is_emergency_sql}, NULL, {column})"
        if column == "condition_status_concept_id":
            return f"""CASE WHEN {column} <> {open_visits.RESOLVED_STATUS_CONCEPT_ID}
                OR condition_end_date <= {self._cutoff_date_sql} THEN {column} END"""
        return column

    def _build_reveals_outcome_sql(self, table: str) -> str:
        outcome = self._outcome
        if not (outcome and can_precede_index_date(outcome)):
            return "false"
        filters = [
            alternative for alternative in outcome.alternatives if alternative.table == table
        ]
        if not filters:
            return "false"
        # Match on the concept and ignore the value. If only positive tests were removed, the
        # presence of a negative test would reveal the label.
        predicates = [
            self._predicate_builder.build_concept_predicate(table, record_filter)
            for record_filter in filters
        ]
        if table == VISIT_TABLE:
            predicates.append("visit_start_date = index_date")
            if any(EMERGENCY_VISIT_CONCEPT_ID in (item.concepts or ()) for item in filters):
                predicates.append(open_visits.build_is_open_emergency_sql(self._cutoff_date_sql))
        return f"(({' OR '.join(predicates)}) AND {_build_in_window_sql(table, outcome)})"


def can_precede_index_date(outcome: OutcomeSpec) -> bool:
    """Return whether a record on or before the index date can reveal `outcome`.

    Such a record must be removed.
    """
    return not outcome.case_finding and outcome.case_window_days[0] <= 0


def _build_in_window_sql(table: str, outcome: OutcomeSpec) -> str:
    return build_window_sql(f"{DATE_COLUMN_BY_TABLE[table]} - index_date", outcome.case_window_days)
