import json

import numpy as np
import pytest
from scipy import sparse

from housecall_models.case_definition import model
from housecall_models.case_definition.criteria_matrix import build_criteria_matrix
from housecall_models.case_definition.metrics import ConfusionMatrix
from housecall_models.case_definition.options import CaseDefinitionOptions
from housecall_models.case_definition.rules import DIAGNOSES, FREQUENCIES, Criterion, Rule
from housecall_models.case_definition.training import (
    compare_families,
    enumerate_rules,
    shortlist_criteria,
)
from housecall_models.tabular.partition import read_evaluation_partition
from tests.support.cohort_factories import (
    CONDITION_CONCEPT_ID,
    DRUG_CONCEPT_ID,
    PROBLEM_LIST_TYPE_CONCEPT_ID,
    CohortBuilder,
    build_planted_cohort,
)

ZEBRA_CLAUSE = 'the text "zebra" is in any diagnosis at least twice'
CONDITION_CLAUSE = f"concept {CONDITION_CONCEPT_ID} is in condition_occurrence at least once"
DRUG_CLAUSE = f"concept {DRUG_CONCEPT_ID} is in drug_exposure at least once"


def evaluate_criteria(cohort, directory, criteria, text_source="source"):
    matrix = build_criteria_matrix(
        read_evaluation_partition(cohort.write(directory), 1), text_source
    )
    return matrix.evaluate_criteria(criteria).astype(int).tolist()


@pytest.mark.parametrize(
    ("is_case", "metric", "clauses"),
    [
        (lambda has_word_twice, has_condition, has_drug: has_word_twice, "mcc", ZEBRA_CLAUSE),
        (
            lambda has_word_twice, has_condition, has_drug: has_word_twice & has_drug,
            "mcc",
            f"{DRUG_CLAUSE}, and {ZEBRA_CLAUSE}",
        ),
        (
            lambda has_word_twice, has_condition, has_drug: has_condition | has_drug,
            "f1",
            f"{CONDITION_CLAUSE}, or {DRUG_CLAUSE}",
        ),
    ],
    ids=["single", "and", "or"],
)
def test_a_planted_rule_is_recovered_and_printed(
    is_case, metric, clauses, tmp_path, model_directory, capsys
):
    options = CaseDefinitionOptions(metric=metric)
    learned = model.train(build_planted_cohort(is_case).write(tmp_path / "training"), options)
    sentence = f"A person is a case if {clauses}."
    assert sentence in capsys.readouterr().out.splitlines()
    assert Rule.from_json(json.loads((model_directory / "rule.json").read_text())) == learned.rule
    evaluation_cohort = build_planted_cohort(is_case, seed=1, label_error_rate=0)
    assert (
        list(model.infer(learned, evaluation_cohort.write(tmp_path), options)["score"])
        == evaluation_cohort.labels
    )


@pytest.mark.parametrize(
    ("definition", "expected_scores"),
    [("published-abstract", [0, 1, 1, 1, 0, 0]), ("published-conclusion", [1, 0, 0, 1, 0, 0])],
)
def test_each_published_rule_selects_the_expected_patients(definition, expected_scores, tmp_path):
    cohort = CohortBuilder([False] * 6)
    cohort.add_diagnosis(0, "Rheumatoid arthritis", type_concept_id=PROBLEM_LIST_TYPE_CONCEPT_ID)
    for day in (0, 913):  # 30 months apart
        cohort.add_diagnosis(1, "Rheumatoid arthritis", day)
    for day in (0, 10):
        cohort.add_diagnosis(2, "rheumatoid nodule", day)
        cohort.add_diagnosis(3, "RHEUMATOID ARTHRITIS, seropositive", day)
    cohort.add_diagnosis(4, "Rheumatoid arthritis")
    predictions = model.infer(
        None, cohort.write(tmp_path), CaseDefinitionOptions(definition=definition)
    )
    assert list(predictions["score"]) == expected_scores


def test_time_windows_are_inclusive_and_require_two_dates(tmp_path):
    days = [[0], [0, 0], [0, 365], [0, 366], [0, 730], [0, 731], [0, None], [0, 2000, 2100]]
    cohort = CohortBuilder([False] * len(days))
    for person, person_days in enumerate(days):
        for day in person_days:
            cohort.add_diagnosis(person, "gout, gout", day)
    matches = evaluate_criteria(
        cohort, tmp_path, [Criterion(DIAGNOSES, "gout", frequency) for frequency in FREQUENCIES]
    )
    assert [sum(flags) for flags in matches] == [1, 4, 4, 3, 3, 2, 2, 4]


def test_terms_match_whole_words_within_one_record(tmp_path):
    cohort = CohortBuilder([False] * 3)
    for person, text in ((0, "Sjögren-Syndrome"), (1, "sjögren"), (1, "syndrome"), (2, "sjögrens")):
        cohort.add_diagnosis(person, text)
    criteria = [Criterion(DIAGNOSES, term, "once") for term in ("sjögren", "sjögren syndrome")]
    assert evaluate_criteria(cohort, tmp_path, criteria) == [[1, 1], [1, 0], [0, 0]]


@pytest.mark.parametrize(("text_source", "expected"), [("source", [[0, 1]]), ("names", [[1, 0]])])
def test_words_can_come_from_the_names_of_concepts(text_source, expected, tmp_path):
    cohort = CohortBuilder([False])
    cohort.add_diagnosis(0, "714.0", concept=80809)
    (tmp_path / "data_dictionary.csv").write_text("concept_id,concept_name\n80809,Arthritis\n")
    criteria = [Criterion(DIAGNOSES, term, "once") for term in ("arthritis", "714")]
    assert evaluate_criteria(cohort, tmp_path, criteria, text_source) == expected


def test_shortlist_drops_duplicates_and_criteria_with_under_11_patients():
    people = np.arange(100)[:, None]
    matches = sparse.csc_array(people < [10, 11, 11, 30])
    assert shortlist_criteria(matches, people.ravel() < 10, CaseDefinitionOptions()).tolist() == [
        1,
        3,
    ]


def test_shortlist_is_full_despite_duplicates_and_ranks_sensitive_criteria_first():
    """Use 200 cases in 1,000 patients, and 250 duplicated criteria that match 15 cases each."""
    people, labels = np.arange(1000)[:, None], np.arange(1000) < 200
    rng = np.random.default_rng(0)
    specific_criteria = np.column_stack(
        [np.isin(people, rng.choice(200, 15, False)) for _ in range(250)]
    )
    matches = sparse.csc_array(np.column_stack([specific_criteria.repeat(2, axis=1), people < 900]))
    with_minimum, without_minimum = (
        shortlist_criteria(matches, labels, CaseDefinitionOptions(least_sensitivity=minimum))
        for minimum in (0.1, 0)
    )
    assert with_minimum.tolist() == [*range(0, 398, 2), 500]
    assert without_minimum.tolist() == [*range(0, 400, 2)]


def test_cross_validated_mcc_is_near_zero_on_noise():
    """Guard against leakage: a shortlist that saw the test fold would give a positive MCC."""
    rng = np.random.default_rng(0)
    matches = sparse.csc_array(rng.random((120, 20_000)) < 0.25)
    confusion_by_family = compare_families(
        matches, np.arange(120) < 60, CaseDefinitionOptions(inner_folds=2)
    )
    assert all(
        abs(confusion.compute_metrics()["mcc"]) < 0.2 for confusion in confusion_by_family.values()
    )


def test_a_published_rule_needs_no_cases(tmp_path):
    cohort, options = (
        CohortBuilder([False] * 3),
        CaseDefinitionOptions(definition="published-abstract"),
    )
    for day in (0, 1):
        cohort.add_diagnosis(1, "Rheumatoid", day=day)
    learned = model.train(cohort.write(tmp_path), options)
    assert model.infer(learned, tmp_path, options)["score"].to_list() == [0, 1, 0]


def test_ten_criteria_give_100_rules_with_the_single_ones_first():
    rules = enumerate_rules([Criterion(DIAGNOSES, str(term), "once") for term in range(10)])
    assert len(set(rules)) == 100
    assert [len(rule.criteria) for rule in rules] == [1] * 10 + [2] * 90


def test_metrics_match_the_validation_table_of_the_paper():
    assert list(ConfusionMatrix(164, 51, 37, 2525).compute_metrics().values()) == pytest.approx(
        [0.815920, 0.980202, 0.762791, 0.985558, 0.788462, 0.771866], abs=1e-6
    )


def test_rule_json_has_the_keys_that_the_worker_reads():
    rule = Rule((Criterion(DIAGNOSES, "gout", "twice"),))
    assert rule.to_json() == {
        "criteria": [{"place": "diagnoses", "term": "gout", "seen": "twice"}],
        "joined_by": "and",
    }
