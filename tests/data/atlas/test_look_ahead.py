"""Each way in which a definition can depend on later records is found, and no other is."""

import json

import pytest

from housecall_data.atlas.definition import parse_definition
from housecall_data.atlas.look_ahead import find_look_ahead
from tests.support.atlas_factories import build_definition, build_group, build_window

LONG_VISIT = {"VisitOccurrence": {"VisitLength": {"Op": "gt", "Value": 3}}}
ANY_VISIT = {"VisitOccurrence": {}}
END_WITH_EVENT = {"DateOffset": {"DateField": "EndDate", "Offset": 0}}


def find_reasons(definition, *, margin_days=0, is_anchored_at_end=False):
    return find_look_ahead(
        parse_definition(json.dumps(definition), name="a.json"),
        margin_days=margin_days,
        is_anchored_at_end=is_anchored_at_end,
    )


def require_group(*arguments, **keys):
    rule = {"name": "A rule", "expression": build_group(*arguments, **keys)}
    return build_definition(InclusionRules=[rule])


def nest_group(first_day, last_day):
    return {"ConditionOccurrence": {"CorrelatedCriteria": build_group(first_day, last_day)}}


def select_period(**period):
    return build_definition({"ObservationPeriod": {"UserDefinedPeriod": period}})


def adjust_dates(**adjustment):
    return build_definition({"DrugExposure": {"DateAdjustment": adjustment}})


@pytest.mark.parametrize(
    ("definition", "expected_reason"),
    [
        (build_definition(post_days=30), "requires 30 later days"),
        (build_definition(limit="Last"), "PrimaryCriteriaLimit keeps"),
        (build_definition(ExpressionLimit={"Type": "Last"}), "ExpressionLimit keeps"),
        (build_definition(LONG_VISIT), "VisitLength is known only"),
        (build_definition(AdditionalCriteria=build_group(0, 1)), "up to 1 days"),
        (build_definition(nest_group(0, 7)), "up to 7 days"),
        (require_group(-30, None), "any number of days"),
        (require_group(1, 30, Occurrence={"Type": 0, "Count": 0}), "up to 30 days"),
        (require_group(-30, -10, nest_group(0, 11)), "up to 1 days"),
        (require_group(-30, 0, LONG_VISIT), "VisitLength is known only"),
        (require_group(0, 0, StartWindow=build_window(None, 0, UseIndexEnd=True)), "any number"),
        (require_group(None, 0, ANY_VISIT, EndWindow=build_window(2, None)), "on an end date"),
        (require_group(None, 0, ANY_VISIT, EndWindow=build_window(0, 9)), "on an end date"),
        (select_period(StartDate="2020-01-01", EndDate="2020-02-01"), "UserDefinedPeriod"),
        (adjust_dates(StartOffset=-5), "up to 5 days"),
        (adjust_dates(StartWith="END_DATE", StartOffset=-2), "up to 2 days"),
    ],
)
def test_a_dependence_on_later_records_is_found(definition, expected_reason):
    [reason] = find_reasons(definition)
    assert expected_reason in reason


@pytest.mark.parametrize(
    "definition",
    [
        build_definition(limit="First", QualifiedLimit={"Type": "Last"}),
        build_definition(CensoringCriteria=[{"Death": {}}], EndStrategy=END_WITH_EVENT),
        require_group(None, 0),
        require_group(-30, -10, nest_group(0, 10)),
        # The visit is in progress on the index date.
        require_group(None, 0, ANY_VISIT, EndWindow=build_window(0, None)),
        # The visit has ended by the index date.
        require_group(None, None, LONG_VISIT, EndWindow=build_window(-30, 0)),
        adjust_dates(StartWith="END_DATE"),
        select_period(StartDate="2020-01-01"),
        select_period(StartDate="2020-01-01", EndDate="2020-01-01"),
    ],
)
def test_a_definition_that_uses_only_the_past_has_no_reason(definition):
    assert find_reasons(definition) == []


def test_a_later_index_date_allows_that_many_days():
    assert find_reasons(require_group(0, 30), margin_days=30) == []
    assert len(find_reasons(require_group(0, 30), margin_days=29)) == 1


@pytest.mark.parametrize(
    ("keys", "expected_reason"),
    [
        ({"EndStrategy": None}, "no later day is observed"),
        ({"EndStrategy": {"CustomEra": {"DrugCodesetId": 0, "GapDays": 30}}}, "no exposure"),
        ({"CollapseSettings": {"EraPad": 7}}, "no other entry follows in 7 days"),
    ],
)
def test_an_end_that_depends_on_later_records_is_found(keys, expected_reason):
    assert find_reasons(build_definition(**keys)) == []
    [reason] = find_reasons(build_definition(**keys), is_anchored_at_end=True)
    assert expected_reason in reason


def test_a_censored_entry_can_end_before_its_window_does():
    definition = require_group(0, 30) | {"EndStrategy": {"DateOffset": {"Offset": 30}}}
    assert find_reasons(definition, is_anchored_at_end=True) == []
    definition["CensoringCriteria"] = [ANY_VISIT]
    [reason] = find_reasons(definition, is_anchored_at_end=True)
    assert "up to 30 days" in reason


def test_the_length_of_a_visit_is_known_at_discharge():
    definition = build_definition(LONG_VISIT, EndStrategy=END_WITH_EVENT)
    assert find_reasons(definition, is_anchored_at_end=True) == []
