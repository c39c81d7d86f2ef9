import json
from math import inf

import pytest

from housecall_core.question_description import describe_question
from housecall_data.questions import schema
from housecall_data.questions.loading import load_question
from housecall_worker.releases.question_changes import serialize_question

MEASUREMENT = {"table": "measurement", "concepts": [1]}
QUESTION = {
    "name": "q",
    "index": MEASUREMENT | {"record": "each"},
    "require": [MEASUREMENT | {"min_records": 2}],
    "outcome": MEASUREMENT | {"days": [1, 30], "min_records": 2},
    "hide": {"concepts": [3]},
    "split": {},
}
FILTER_CHANGES = {
    "table": "observation",
    "cohort": "a.json",
    "cohort_id": 0,
    "concepts": [2],
    "excluded_concepts": [2],
    "descendants": True,
    "value_concepts": [2],
    "value_at_least": 0.0,
    "value_at_most": 0.0,
}
COUNT_CHANGES = FILTER_CHANGES | {"min_records": 3, "distinct_dates": True, "days": [-5, 0]}
# For each section, its schema and a different value for each of its keys.
CHANGES_BY_SECTION = {
    "index": (
        schema.IndexSpec,
        FILTER_CHANGES
        | {"record": "last", "anchor": "end", "offset_days": 1, "max_per_person": 2}
        | {"overlapping": "merge", "from": "2020-01-01", "until": "2020-01-01"}
        | {"min_age": 0, "max_age": 0, "min_observation_days": 365},
    ),
    "require": (schema.CohortCriterion, COUNT_CHANGES),
    "outcome": (
        schema.OutcomeSpec,
        COUNT_CHANGES
        | {"any_of": [{"table": "death"}, MEASUREMENT], "until_index_end": True, "labels": "a.csv"}
        | {"already_present": "exclude", "incomplete_follow_up": "exclude", "case_finding": True},
    ),
    "hide": (
        schema.HideSpec,
        {"concepts": [4], "descendants": True, "source_text": ["x"], "last_days": 1},
    ),
    "split": (schema.PartitionSpec, {"evaluate_from": "2020-01-01", "evaluation_share": 0.25}),
}
# These keys do not change what a question means, or are described by another key.
UNDESCRIBED_KEYS = {"concept_set", "cohort_definition", "seed", "accept_finding"}


def describe_with(section, values):
    if section == "require":
        return describe_question(QUESTION | {section: [QUESTION[section][0] | values]})
    return describe_question(QUESTION | {section: QUESTION[section] | values})


def list_keys(model):
    return {field.alias or name for name, field in model.model_fields.items()} - UNDESCRIBED_KEYS


@pytest.mark.parametrize("section", CHANGES_BY_SECTION)
def test_every_key_of_the_schema_changes_the_description(section):
    model, changes = CHANGES_BY_SECTION[section]
    assert changes.keys() == list_keys(model)
    descriptions = [describe_with(section, {key: value}) for key, value in changes.items()]
    assert (
        len(set(map(json.dumps, [describe_question(QUESTION), *descriptions]))) == len(changes) + 1
    )


def test_every_top_level_key_changes_the_description():
    changes = {"name": "r", "description": "Who?", "accept": [1], "exclude": [MEASUREMENT]}
    assert changes.keys() | CHANGES_BY_SECTION.keys() == list_keys(schema.Question)
    for key, value in changes.items():
        assert describe_question(QUESTION | {key: value}) != describe_question(QUESTION)


@pytest.mark.parametrize(
    "values",
    [QUESTION, QUESTION | {"index": MEASUREMENT}, {"name": "q", "outcome": {"labels": "a.csv"}}],
)
def test_an_omitted_key_is_described_like_the_default_of_the_schema(values):
    question = schema.Question.model_validate(values)
    assert describe_question(values) == describe_question(question.model_dump(by_alias=True))


def test_the_description_of_a_shipped_question():
    assert describe_question(serialize_question(load_question("mortality"))) == {
        "Question": ["Who dies within 180 days of their last visit?"],
        "Cohort": [
            "The prediction is made on the index date: the start of a patient's last visit."
        ],
        "Outcome": [
            "A patient is a case if they have a record of death.",
            "The outcome counts from the index date to 180 days after the index date.",
            "A death before the window excludes the patient.",
            "A patient whose window is still open at the end of the data is excluded.",
            "If observation ends before the window's last day, a non-case stays a non-case.",
        ],
        "Inputs": ["A model sees the patient's records up to and including the index date."],
        "Partitions": [
            "30% of the patients are assigned to evaluation at random, and the others to training.",
            "A patient who is in an earlier data version can instead be assigned to the other "
            "partition, or be excluded.",
        ],
    }


@pytest.mark.parametrize(
    ("days", "expected_text"),
    [
        (["-Infinity", -1], "at any time up to 1 day before the index date"),
        ([-inf, inf], "counts at any time."),
        ([1, "Infinity"], "from 1 day after the index date to the end of the data"),
        ([0, 0], "on the index date"),
        ([-14, 0], "from 14 days before the index date to the index date"),
        ([1, 21], "from 1 to 21 days after the index date"),
    ],
)
def test_a_window_is_described(days, expected_text):
    assert expected_text in " ".join(describe_with("outcome", {"days": days})["Outcome"])


@pytest.mark.parametrize(
    ("values", "text", "is_expected"),
    [
        ({"any_of": [{"table": "death"}, MEASUREMENT]}, "A death before the window", True),
        ({"days": [1, inf], "until_index_end": True}, "still open", True),
        ({"until_index_end": True}, "ended on or before the index date is excluded", True),
        ({"days": [0, 0], "incomplete_follow_up": "exclude"}, "If observation ends", False),
        ({"days": [0, 0]}, "the outcome are hidden", True),
        ({"days": [1, 2]}, "the outcome are hidden", False),
        ({"already_present": "case"}, "the outcome are hidden", True),
        ({"already_present": "case", "case_finding": True}, "the outcome are hidden", False),
        ({"table": "visit_occurrence", "days": [0, 2]}, "Visits that start", True),
    ],
)
def test_the_rules_that_an_outcome_implies_are_described(values, text, is_expected):
    assert (text in json.dumps(describe_with("outcome", values))) == is_expected


def test_a_ready_split_is_not_described_as_random():
    assert describe_question(QUESTION, is_presplit=True)["Partitions"] == [
        "The site supplied the training and evaluation partitions."
    ]


def test_the_description_names_concepts_but_has_no_path_or_note():
    question = QUESTION | {
        "index": {"cohort": "/secret/celecoxib.json", "cohort_definition": "{secret}"},
        "outcome": {"labels": "/secret/labels.csv"},
        "accept_finding": [{"id": "secret", "reason": "secret"}],
    }
    text = json.dumps(describe_question(question, {1: "Sodium"}))
    assert "celecoxib" in text and "1 (Sodium)" in text
    assert "secret" not in text
