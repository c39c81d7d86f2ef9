"""Find the settings of an ATLAS definition that depend on records after a reference date.

The reference date is a sample's index date. Each number of days in this module is an upper bound,
relative to that date: 0 is that date, and a positive number or infinity is in the future.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from housecall_core.omop import ALL_TABLE_COLUMNS
from housecall_data.atlas.definition import (
    CohortDefinition,
    CorrelatedCriterion,
    CriteriaGroup,
    DateAdjustment,
    EventQuery,
    Period,
    WindowBound,
    to_atlas_key,
)

# The filters whose result is known only when the record has ended.
_END_FILTER_SUFFIXES = (
    *("_end_date", "_length", "age_at_end", "occurrence_count", "gap_days"),
    *("discharge_to", "discharge_to_cs", "stop_reason"),
)


class _LatestDays(NamedTuple):
    """The latest days on which an event can start and end."""

    start: float
    end: float


def find_look_ahead(
    definition: CohortDefinition, *, margin_days: float, is_anchored_at_end: bool
) -> list[str]:
    """Describe each setting that makes a cohort entry depend on records after the reference date.

    An entry starts at least `margin_days` before the reference date. With `is_anchored_at_end`,
    the entry also ends by then.
    """
    primary = definition.primary_criteria
    reasons: list[str] = []
    latest = _LatestDays(-margin_days, math.inf)
    if is_anchored_at_end:
        reasons += _check_exit(definition, margin_days)
        # A censored entry ends before the date that DateOffset gives.
        can_be_censored = definition.censoring_criteria or definition.censor_window.end_date
        if (date_offset := definition.end_strategy.date_offset) and not can_be_censored:
            day = -margin_days - date_offset.offset
            latest = _LatestDays(day, day if date_offset.date_field == "EndDate" else math.inf)
    if latest.start + (post_days := primary.observation_window.post_days) > 0:
        reasons.append(f"PrimaryCriteria.ObservationWindow requires {post_days} later days")
    limits = {
        "PrimaryCriteria.PrimaryCriteriaLimit": primary.primary_criteria_limit,
        "QualifiedLimit": definition.additional_criteria and definition.qualified_limit,
        "ExpressionLimit": definition.expression_limit,
    }
    reasons += [
        f"{path} keeps an event only if no later event follows"
        for path, limit in limits.items()
        if limit and limit.type == "Last"
    ]
    groups = {
        f"InclusionRules.{index}": rule.expression
        for index, rule in enumerate(definition.inclusion_rules)
    }
    if definition.additional_criteria:
        groups["AdditionalCriteria"] = definition.additional_criteria
    for index, query in enumerate(primary.criteria_list):
        reasons += _check_event(query, f"PrimaryCriteria.CriteriaList.{index}", latest)
        for path, group in groups.items():
            reasons += _check_group(group, path, _bound_dates(query, latest)[1])
    return list(dict.fromkeys(reasons))


def _check_exit(definition: CohortDefinition, margin_days: float) -> Iterator[str]:
    """Describe why the end of an entry is not known within `margin_days` of that end."""
    date_offset, custom_era = (
        definition.end_strategy.date_offset,
        definition.end_strategy.custom_era,
    )
    if custom_era and custom_era.gap_days > margin_days:
        yield f"EndStrategy ends an entry only if no exposure follows in {custom_era.gap_days} days"
    elif not (date_offset or custom_era):
        yield "without an EndStrategy, an entry ends only if no later day is observed"
    elif (
        date_offset
        and date_offset.date_field == "EndDate"
        and any(query.table.endswith("_era") for query in definition.primary_criteria.criteria_list)
    ):
        yield "EndStrategy ends an entry with an era, which ends only if no later record extends it"
    if (era_pad := definition.collapse_settings.era_pad) > margin_days:
        yield f"CollapseSettings ends an entry only if no other entry follows in {era_pad} days"


def _bound_dates(query: EventQuery, latest: _LatestDays) -> tuple[_LatestDays, _LatestDays]:
    """Return the bounds on a record's own dates, and on its event's dates after DateAdjustment."""
    adjustment = query.date_adjustment or DateAdjustment()
    days = {"START_DATE": math.inf, "END_DATE": math.inf}
    days[adjustment.start_with] = latest.start - adjustment.start_offset
    days[adjustment.end_with] = min(days[adjustment.end_with], latest.end - adjustment.end_offset)
    days["START_DATE"] = min(days.values())
    # Circe ends a record that has no end date, such as a measurement, on the next day.
    if not any(name.endswith("_end_date") for name in ALL_TABLE_COLUMNS[query.table]):
        days["END_DATE"] = min(days["END_DATE"], days["START_DATE"] + 1)
    return _LatestDays(days["START_DATE"], days["END_DATE"]), _LatestDays(
        days[adjustment.start_with] + adjustment.start_offset,
        days[adjustment.end_with] + adjustment.end_offset,
    )


def _check_event(query: EventQuery, path: str, latest: _LatestDays) -> Iterator[str]:
    path = f"{path}.{type(query).__name__}"
    record, event = _bound_dates(query, latest)
    starts_at_end = query.date_adjustment and query.date_adjustment.start_with == "END_DATE"
    if (last_day := record.end if starts_at_end else record.start) > 0:
        extent = "any number of" if math.isinf(last_day) else f"up to {last_day:g}"
        yield f"{path} can match a record that is {extent} days later"
        return
    if record.end > 0:
        yield from _check_end_filters(dict(query), path)
    if query.correlated_criteria:
        yield from _check_group(query.correlated_criteria, f"{path}.CorrelatedCriteria", event)


def _check_end_filters(filters: dict[str, object], path: str) -> Iterator[str]:
    for name, value in filters.items():
        # A UserDefinedPeriod of one day requires observation only on the event's start date.
        is_long_period = isinstance(value, Period) and value.end_date not in (
            None,
            value.start_date,
        )
        if is_long_period or (value and name.endswith(_END_FILTER_SUFFIXES)):
            yield f"{path}.{to_atlas_key(name)} is known only when the record has ended"


def _check_group(group: CriteriaGroup, path: str, anchor: _LatestDays) -> Iterator[str]:
    """Check the criteria whose windows are relative to an event with the bounds `anchor`."""
    for index, criterion in enumerate(group.criteria_list):
        yield from _check_criterion(criterion, f"{path}.CriteriaList.{index}", anchor)
    for index, filters in enumerate(group.demographic_criteria_list):
        if anchor.end > 0:
            yield from _check_end_filters(dict(filters), f"{path}.DemographicCriteriaList.{index}")
    for index, subgroup in enumerate(group.groups):
        yield from _check_group(subgroup, f"{path}.Groups.{index}", anchor)


def _check_criterion(
    criterion: CorrelatedCriterion, path: str, anchor: _LatestDays
) -> Iterator[str]:
    latest_start = latest_end = math.inf
    for window in criterion.windows:
        anchor_day = anchor.end if window.use_index_end else anchor.start
        first_day, last_day = (_to_day(bound, anchor_day) for bound in (window.start, window.end))
        latest_start = min(latest_start, last_day)
        if window.use_event_end:
            latest_end = min(latest_end, last_day)
            # On the reference date, it is known only whether a record has ended yet.
            if first_day > 1 or (last_day > 0 and window.end.days is not None):
                yield f"{path} has a window on an end date that can be later"
        elif first_day == math.inf:
            yield f"{path} has a window from an end date that can be later"
    yield from _check_event(criterion.criteria, path, _LatestDays(latest_start, latest_end))


def _to_day(bound: WindowBound, anchor_day: float) -> float:
    return bound.coeff * math.inf if bound.days is None else anchor_day + bound.coeff * bound.days
