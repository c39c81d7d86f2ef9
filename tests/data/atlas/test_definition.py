"""A definition that Circe would misread is rejected, with the key that is at fault."""

import json

import pytest

from housecall_core.errors import InputError
from housecall_data.atlas.compiler import compile_definition
from housecall_data.atlas.definition import parse_definition
from housecall_data.atlas.digest import compute_definition_digest
from tests.support.atlas_factories import DRUG_SET, build_definition, build_group

DEFINITION_TEXT = json.dumps(build_definition(AdditionalCriteria=build_group(-30, 0)))


def compile_text(text):
    return compile_definition(parse_definition(text, name="a.json"), name="a.json")


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        ('"AdditionalCriteria"', '"AditionalCriteria"', "AditionalCriteria: there is no such key"),
        ('"PostDays"', '"PostDay"', "ObservationWindow.PostDay: there is no such key"),
        ('"Days": 30', '"Day": 30', "StartWindow.Start.Day: there is no such key"),
        ('"CodesetId": 1', '"CodesetID": 1', "ConditionOccurrence.CodesetID: there is no such"),
        ('"CodesetId": 1', '"CodesetId": 7', "CodesetId: ConceptSets has no id 7"),
        ('"DrugExposure"', '"DrugExposures"', "expected one of the keys .* got DrugExposures"),
        ('"CONCEPT_ID"', '"CONCEPTID"', "concept.CONCEPT_ID: Field required"),
        ('"items": [{', '"items": [{"includeDescendents": true, ', "includeDescendents: there"),
        ('"Type": "All"', '"Type": "Every"', "PrimaryCriteriaLimit.Type"),
        ('"Type": "ALL"', '"Type": "AT_LEAST"', "AT_LEAST requires Count"),
        ('"StartDate"', '"Start"', "DateOffset.DateField"),
        ('"id": 1', '"id": 0', "two concept sets have the same id"),
        ('{"ConceptSets"', '{,"ConceptSets"', "a.json is not valid JSON"),
        (DEFINITION_TEXT, "[]", "not an ATLAS cohort definition"),
        (DEFINITION_TEXT, "[" * 100_000, "a.json is (nested too deeply|not valid JSON)"),
    ],
    ids=lambda value: value[:24],
)
def test_an_invalid_definition_is_rejected(old, new, expected_message):
    assert old in DEFINITION_TEXT
    with pytest.raises(InputError, match=expected_message):
        compile_text(DEFINITION_TEXT.replace(old, new))


@pytest.mark.parametrize(
    ("query", "key"),
    [
        ({"Measurement": {"OccurrenceEndDate": {"Op": "lt", "Value": "2020-01-01"}}}, "EndDate"),
        ({"Measurement": {"UnitCS": {"CodesetId": 0, "IsExclusion": True}}}, "IsExclusion"),
        ({"VisitOccurrence": {"DateAdjustment": {"StartOffset": 1}}}, "StartWith"),
    ],
)
def test_a_filter_that_circe_ignores_is_rejected(query, key):
    with pytest.raises(InputError, match=f"{key}: Circe ignores this setting"):
        compile_text(json.dumps(build_definition(query)))


def test_a_fraction_is_rejected_only_if_circe_drops_it():
    value_range = {"Op": "gt", "Value": 0.5}
    compile_text(json.dumps(build_definition({"Measurement": {"ValueAsNumber": value_range}})))
    with pytest.raises(InputError, match=r"Quantity.Value: Circe ignores this number's fraction"):
        compile_text(json.dumps(build_definition({"DrugExposure": {"Quantity": value_range}})))


def test_the_required_columns_are_those_of_the_filters():
    filters = {
        "CodesetId": DRUG_SET,
        "DaysSupply": {"Op": "gt", "Value": 3},
        "Gender": [{"CONCEPT_ID": 8507}],
        "DrugTypeExclude": True,
        "RouteConcept": [],
        "Refills": None,
    }
    compiled = compile_text(json.dumps(build_definition({"DrugExposure": filters})))
    assert {"days_supply", "drug_concept_id"} <= {
        column for table, column in compiled.required_columns if table == "drug_exposure"
    }
    assert ("person", "gender_concept_id") in compiled.required_columns
    assert not {"refills", "route_concept_id", "quantity"} & {
        column for _, column in compiled.required_columns
    }


@pytest.mark.parametrize("expression", [DEFINITION_TEXT, json.loads(DEFINITION_TEXT)], ids=type)
def test_a_definition_from_webapi_is_unwrapped(expression):
    text = json.dumps({"id": 7, "name": "A cohort", "expression": expression})
    assert parse_definition(text, name="a") == parse_definition(DEFINITION_TEXT, name="a")
    assert compute_definition_digest(text) == compute_definition_digest(DEFINITION_TEXT)


def test_the_digest_changes_only_with_the_meaning():
    digest = compute_definition_digest(DEFINITION_TEXT)
    renamed = json.loads(DEFINITION_TEXT.replace("A name", "Other").replace("Set 0", "Drugs"))
    assert compute_definition_digest(json.dumps(renamed, indent=2, sort_keys=True)) == digest
    assert compute_definition_digest(DEFINITION_TEXT.replace('"Days": 30', '"Days": 31')) != digest
