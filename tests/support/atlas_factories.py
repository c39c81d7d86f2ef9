"""Factories for ATLAS cohort definitions, and for exports on which they can run."""

import json

from housecall_data.questions.loading import load_question
from tests.support.omop_factories import (
    BLEED_CONCEPT_ID,
    DRUG_CONCEPT_ID,
    build_question_toml,
    get_date,
    write_export,
)

DRUG_SET, BLEED_SET = 0, 1
DRUG_QUERY = {"DrugExposure": {"CodesetId": DRUG_SET}}
BLEED_QUERY = {"ConditionOccurrence": {"CodesetId": BLEED_SET}}


def build_concept_set(set_id, concept_id, **flags):
    item = {"concept": {"CONCEPT_ID": concept_id, "CONCEPT_NAME": "A name"}, **flags}
    return {"id": set_id, "name": f"Set {set_id}", "expression": {"items": [item]}}


def build_definition(query=DRUG_QUERY, *, limit="All", post_days=0, **keys):
    """Return a definition whose entries start and end on the day of each matching record."""
    return {
        "ConceptSets": [
            build_concept_set(DRUG_SET, DRUG_CONCEPT_ID),
            build_concept_set(BLEED_SET, BLEED_CONCEPT_ID),
        ],
        "PrimaryCriteria": {
            "CriteriaList": [query],
            "ObservationWindow": {"PriorDays": 0, "PostDays": post_days},
            "PrimaryCriteriaLimit": {"Type": limit},
        },
        "ExpressionLimit": {"Type": "All"},
        "EndStrategy": {"DateOffset": {"DateField": "StartDate", "Offset": 0}},
    } | keys


def build_window(first_day, last_day, **flags):
    """Return a window of days from the index event. None means no bound on that side."""
    bounds = [
        {"Coeff": direction} if day is None else {"Days": abs(day), "Coeff": -1 if day < 0 else 1}
        for day, direction in ((first_day, -1), (last_day, 1))
    ]
    return {"Start": bounds[0], "End": bounds[1], **flags}


def build_group(first_day, last_day, query=BLEED_QUERY, **keys):
    """Return a group that requires a record of `query` that starts in the window."""
    criterion = {
        "Criteria": query,
        "StartWindow": build_window(first_day, last_day),
        "Occurrence": {"Type": 2, "Count": 1},
    }
    return {"Type": "ALL", "CriteriaList": [criterion | keys]}


def write_atlas_export(directory, records, *, concept_ids=(DRUG_CONCEPT_ID, BLEED_CONCEPT_ID)):
    """Write `records`, a `concept` table, and a long observation period for each person."""
    period = {
        "observation_period_start_date": get_date(-1000),
        "observation_period_end_date": get_date(1000),
    }
    person_ids = sorted({row["person_id"] for _, row in records if "person_id" in row})
    return write_export(
        directory,
        [
            *records,
            *(("concept", {"concept_id": concept_id}) for concept_id in concept_ids),
            *(("observation_period", {"person_id": id_, **period}) for id_ in person_ids),
        ],
        is_minimal=True,
    )


def write_question(directory, definition, extra_toml="", **sections):
    """Write `definition` as cohort.json, and return a question that by default indexes on it."""
    (directory / "cohort.json").write_text(json.dumps(definition))
    sections.setdefault("index", 'cohort = "cohort.json"')
    (directory / "question.toml").write_text(build_question_toml(extra_toml, **sections))
    return load_question(str(directory / "question.toml"))
